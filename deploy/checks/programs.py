"""Running other programs, on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest


def run(*command, check=True, **options):
    _require(command[0])
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@contextmanager
def background(*command, **options):
    _require(command[0])
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(probe, seconds=90):
    """The first true result of `probe`, which may fail to connect until then."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := probe():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(0.5)


def _require(program):
    if not shutil.which(program):
        pytest.fail(f"{program} isn't on PATH; docs/deployment.md says where to get it")
