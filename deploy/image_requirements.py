"""Prints the requirements of the image for a device, from ./pyproject.toml."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", choices=["cpu", "cuda"])
parser.add_argument("--heic", choices=["yes", "no"], default="yes", help="its reader is GPL 2.0")
parser.add_argument("--dicom", choices=["yes", "no"], default="no")
parser.add_argument("--stores", choices=["yes", "no"], default="no")
parser.add_argument("--traces", choices=["yes", "no"], default="no")
options = parser.parse_args()

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
if options.device == "cuda":
    requirements = project["dependencies"] + project["optional-dependencies"]["cuda"]
else:  # the same module, without the CUDA provider that is most of the GPU wheel
    requirements = [r.replace("onnxruntime-gpu", "onnxruntime") for r in project["dependencies"]]
if options.heic == "no":
    requirements = [r for r in requirements if not r.startswith("pillow-heif")]
for extra in ("dicom", "stores", "traces"):
    if getattr(options, extra) == "yes":
        requirements += project["optional-dependencies"][extra]
print("\n".join(requirements))
