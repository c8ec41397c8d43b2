"""Running a server in a subprocess on free loopback ports, for benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conceptserve.errors import ConceptServeError
from conceptserve.server.ports import Addresses

FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


@contextmanager
def spawn_server(directory: Path, *flags: str) -> Iterator[Addresses]:
    command = [sys.executable, "-P", "-m", "conceptserve", "serve", str(directory), *flags]
    # These variables configure the user's real server, whose decision log must not get these calls.
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("CONCEPTSERVE_", "OTEL_"))
    }
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stderr:
            process = subprocess.Popen([*command, *FREE_PORTS], stderr=stderr, env=environment)
        try:
            while not (addresses := parse_ready_message(log.read_text())):
                if process.poll() is not None:
                    raise ConceptServeError(f"the server didn't start:\n{log.read_text().strip()}")
                time.sleep(0.05)
            yield addresses
        finally:
            process.terminate()
            process.wait()


def parse_ready_message(log: str) -> Addresses | None:
    found = re.search(r"ready: gRPC at (\S+), metrics at (\S+)/metrics(?:, .*? at (\S+)/)?", log)
    return Addresses(*found.groups("")) if found else None
