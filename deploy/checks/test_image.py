"""Builds each image with buildah, and runs it.

BASE replaces the base image, and BUILD_FLAGS are added to `buildah build`.
"""

import json
import os
import shlex
import signal
import subprocess
from dataclasses import dataclass

import pytest
from PIL import Image
from programs import background, eventually, free_port, run

import conceptserve
from test_deploy import ROOT

PYTHON = ("python3", "-c")


@dataclass
class Container:
    name: str
    device: str
    config: dict

    def command(self, *command, flags=()):
        return ["buildah", "run", "--network=host", *flags, self.name, "--", *command]

    def run(self, *command, flags=(), check=True):
        return run(*self.command(*command, flags=flags), check=check, timeout=120)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def container(request):
    image = f"localhost/conceptserve-check:{request.param}"
    flags = [f"--build-arg=DEVICE={request.param}", *shlex.split(os.getenv("BUILD_FLAGS", ""))]
    if base := os.getenv("BASE"):
        flags.append(f"--build-arg=BASE={base}")
    # The OCI format has no HEALTHCHECK.
    run("buildah", "build", "--format=docker", f"--tag={image}", *flags, ROOT)
    print(run("buildah", "images", "--format={{.Name}}:{{.Tag}} {{.Size}}", image).stdout)
    config = json.loads(run("buildah", "inspect", "--type=image", image).stdout)["Docker"]["config"]
    name = run("buildah", "from", "--pull-never", image).stdout.strip()
    yield Container(name, request.param, config)
    run("buildah", "rm", name)
    run("buildah", "rmi", image)


def server_pid(parent):
    """The server among buildah's descendants: the process that an engine would signal."""
    table = [line.split() for line in run("ps", "-eo", "pid=,ppid=,comm=").stdout.splitlines()]
    family = [str(parent)]
    for member in family:
        family.extend(pid for pid, ppid, *_ in table if ppid == member)
    return next((int(row[0]) for row in table if row[0] in family and "conceptserve" in row), None)


def test_it_isnt_root_and_listens_beyond_the_container(container):
    assert container.run("id", "-u").stdout.strip() == "65532"
    assert "CONCEPTSERVE_HOST=0.0.0.0" in container.config["Env"]


def test_it_has_one_runtime_and_no_torch(container):
    listing = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    names = container.run(*PYTHON, listing).stdout.split()
    cuda = container.device == "cuda"
    runtimes = [name for name in names if name.startswith(("onnxruntime", "torch"))]
    assert runtimes == ["onnxruntime-gpu" if cuda else "onnxruntime"]
    assert any(name.startswith("nvidia") for name in names) == cuda


def test_the_cuda_provider_lacks_only_the_driver(container):
    if container.device == "cpu":
        pytest.skip("has no CUDA provider")
    script = """cd /opt/conceptserve/lib/*/site-packages
        LD_LIBRARY_PATH=$(printf %s: nvidia/*/lib)onnxruntime/capi \
        ldd onnxruntime/capi/libonnxruntime_providers_cuda.so"""
    libraries = container.run("sh", "-c", script).stdout.splitlines()
    assert any("libcudart" in line for line in libraries)
    assert {line.split()[0] for line in libraries if "not found" in line} <= {"libcuda.so.1"}


def test_the_cuda_image_wont_serve_without_a_gpu(container):
    if container.device == "cpu":
        pytest.skip("needs no GPU")
    flags = [f"--volume={ROOT}/exported:/models:ro", "--env=CONCEPTSERVE_HOST=127.0.0.1"]
    done = container.run("conceptserve", "serve", "--no-http", "--grpc-port=0", "--metrics-port=0",
                         flags=flags, check=False)  # fmt: skip
    assert done.returncode
    assert "can't use CUDA" in done.stderr


def test_it_serves_with_nowhere_to_write_and_exits_cleanly_on_sigterm(container, tmp_path):
    # `buildah run` has no --read-only, so cover whatever the user could write to.
    search = ["sh", "-c", "find / -xdev -writable ! -type l || true"]  # some folders are closed
    writable = set(container.run(*search).stdout.split())
    assert {"/tmp"} <= writable <= {"/tmp", "/var/tmp", "/run/lock"}
    tmp_path.chmod(0o777)
    flags = [f"--volume={tmp_path}:{path}:ro" for path in writable]
    assert container.run(*search, flags=flags).stdout == ""

    port = free_port()
    flags += [
        f"--volume={ROOT}/exported:/models:ro",
        "--env=CONCEPTSERVE_DEVICE=cpu",
        "--env=CONCEPTSERVE_HOST=127.0.0.1",  # the network is the host's
        f"--env=CONCEPTSERVE_HTTP_PORT={free_port()}",
        f"--env=CONCEPTSERVE_GRPC_PORT={port}",
        f"--env=CONCEPTSERVE_METRICS_PORT={free_port()}",
    ]
    form, *healthcheck = container.config["Healthcheck"]["Test"]

    def healthy():
        return container.run(*healthcheck, flags=flags, check=False).returncode == 0

    assert form == "CMD"
    assert not healthy()
    assert container.config["Entrypoint"] == ["conceptserve"]  # no shell to swallow the signal
    command = container.command("conceptserve", *container.config["Cmd"], flags=flags)
    with background(*command, stdin=subprocess.DEVNULL) as buildah:
        pid = eventually(lambda: server_pid(buildah.pid))
        try:
            eventually(healthy)
            picture = tmp_path / "gradient.png"
            Image.linear_gradient("L").save(picture)
            with conceptserve.Client(f"127.0.0.1:{port}") as client:
                served = client.predict("fashion", picture)
        finally:
            os.kill(pid, signal.SIGTERM)
        assert buildah.wait(30) == 0
    local = conceptserve.load(ROOT / "exported/fashion").predict(picture)
    assert served.label == local.label
    assert served.probability == pytest.approx(local.probability, abs=1e-4)
