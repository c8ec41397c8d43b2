"""How long `conceptserve serve` takes to become ready, and its memory then. Linux only.

python benchmarks/startup.py exported

The results are the median of seven starts and the highest resident peak, on a 2.6 GHz Xeon.
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import typer

from conceptserve.server.spawning import FREE_PORTS


def start_once(directory: Path) -> tuple[float, float]:
    """Seconds from starting the process to ready, and its peak resident megabytes."""
    program = Path(sys.executable).with_name("conceptserve")
    command = [program, "serve", directory, *FREE_PORTS]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("ready: gRPC" in line for line in server.stderr):
                sys.exit("the server exited before it was ready")
            seconds = time.perf_counter() - start
            status = Path(f"/proc/{server.pid}/status").read_text()
            return seconds, int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024 / 1e6
        finally:
            server.terminate()


def main(directory: Path, runs: int = 7) -> None:
    seconds, megabytes = zip(*(start_once(directory) for _ in range(runs)), strict=True)
    print(f"ready in {statistics.median(seconds):.2f} s (slowest of {runs}: {max(seconds):.2f} s)")
    print(f"at most {max(megabytes):.0f} MB resident")


if __name__ == "__main__":
    typer.run(main)
