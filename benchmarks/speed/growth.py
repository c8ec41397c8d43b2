"""How throughput grows with workers, and time and memory with the size of a call."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.contenders import Work
from benchmarks.speed.load import drive
from benchmarks.speed.rounds import Rounds
from benchmarks.speed.servers import BATCH, BATCH_CALLERS, CALLERS, STREAM_ROWS, rates
from conceptserve.runtime.cores import usable_cores
from conceptserve.server.spawning import spawn_server


def workers(work: Work, rounds: int, seconds: float) -> None:
    counts = [2**power for power in range(usable_cores().bit_length() + 1)]
    with ExitStack() as stack:
        measures = {}
        for count in counts:
            flags = "--device=cpu", f"--workers={count}"
            server = stack.enter_context(spawn_server(work.bundle.path, *flags))
            singles = {
                f"gRPC, {count} workers": work.ours(server.grpc),
                f"JSON, {count} workers": work.over_http(server.http),
            }
            long = {
                f"streams, {count} workers": work.on_streams(server.grpc, STREAM_ROWS),
                f"tables, {count} workers": work.by_column(server.grpc, BATCH),
            }
            measures |= rates(singles, CALLERS, seconds) | rates(long, BATCH_CALLERS, seconds)
        Rounds(dict(sorted(measures.items())), rounds, "rows/s")


def call_sizes(work: Work, rounds: int, seconds: float) -> None:
    """Each size has a new server, and one caller."""
    for rows in (BATCH, 10 * BATCH, 64 * BATCH):
        with spawn_server(work.bundle.path, "--device=cpu") as server:
            send, before = partial(drive, work.by_column(server.grpc, rows), 1, seconds), _peak_mb()
            Rounds({f"{rows} rows in a call": lambda send=send: send().median_ms}, rounds, "ms")
            print(f"    the server's peak memory: {_peak_mb()} MB, from {before} at the start")


def _peak_mb() -> int:
    """Of this thread's only child process."""
    (child,) = Path("/proc/thread-self/children").read_text().split()
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child}/status").read_text())[1]) // 1024
