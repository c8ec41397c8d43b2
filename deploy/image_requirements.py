"""Prints the requirements of the image for a device, from ./pyproject.toml."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", choices=["cpu", "cuda"])
device = parser.parse_args().device

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
if device == "cuda":
    requirements = project["dependencies"] + project["optional-dependencies"]["cuda"]
else:  # the same module, without the CUDA provider that is most of the GPU wheel
    requirements = [r.replace("onnxruntime-gpu", "onnxruntime") for r in project["dependencies"]]
print("\n".join(requirements))
