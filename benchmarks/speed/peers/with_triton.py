"""Triton's Python backend, from the server that nvidia-pytriton bundles, with dynamic batching.

Run as a program this starts the server, which then imports this same file as its model.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
from labeller import Labeller


class TritonPythonModel:
    def initialize(self, _) -> None:
        self.model = Labeller()

    def execute(self, requests):
        import triton_python_backend_utils as triton

        batches = [request.inputs()[0].as_numpy() for request in requests]
        if self.model.takes_images:
            answers = [self.model.label_file(batch.ravel()[0]) for batch in batches]
        else:
            ends = np.cumsum([len(batch) for batch in batches])[:-1]
            answers = np.split(self.model.labels(np.concatenate(batches)), ends)
        return [triton.InferenceResponse([triton.Tensor("label", a[:, None])]) for a in answers]


if __name__ == "__main__":
    images, folder = Labeller().takes_images, Path("models/model")
    (folder / "1").mkdir(parents=True)
    shutil.copy(__file__, folder / "1/model.py")
    shutil.copy(Path(__file__).with_name("labeller.py"), folder / "1")
    (folder / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: {1 if images else 4096}
        input {{ name: "x" data_type: {"TYPE_STRING" if images else "TYPE_FP32"} dims: -1 }}
        output {{ name: "label" data_type: TYPE_INT64 dims: 1 }}
        instance_group {{ count: {os.environ["CORES"] if images else 1} kind: KIND_CPU }}
        dynamic_batching {{}}""")
    packages = Path(sysconfig.get_path("purelib"))
    home, version = packages / "pytriton/tritonserver", sysconfig.get_python_version()
    stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not (expected := home / "backends/python" / stub.name).exists():
        shutil.copy(stub, expected)
    libraries = [
        sysconfig.get_config_var("LIBDIR"),
        packages / "nvidia_pytriton.libs",
        home / "lib",
    ]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
    # The stub ignores PYTHONPATH, and takes the environment of the first python3 on PATH.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["--model-repository=models", f"--backend-directory={home / 'backends'}"]
    flags += ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1"]
    os.execv(
        home / "bin/tritonserver", ["tritonserver", *flags, f"--grpc-port={os.environ['PORT']}"]
    )
