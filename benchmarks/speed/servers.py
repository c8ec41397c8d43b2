"""Our server beside the peers, on the same ONNX files."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime as ort

from benchmarks.speed.contenders import PEERS, Work, peer
from benchmarks.speed.load import Endpoint, drive
from benchmarks.speed.rounds import Rounds
from conceptserve.inputs.images import decode_image
from conceptserve.runtime.cores import usable_cores
from conceptserve.server.spawning import spawn_server

CALLERS = 32
BATCH, BATCH_CALLERS, STREAM_ROWS = 1024, 8, 1024


def tables(work: Work, environments: Path, rounds: int, seconds: float) -> None:
    with ExitStack() as stack:
        one = stack.enter_context(spawn_server(work.bundle.path, "--device=cpu"))
        ports = {n: stack.enter_context(peer(n, environments, work)) for n in ("bare", *PEERS)}
        singles = {
            "ours": work.ours(one.grpc),
            "ours, by column name": work.ours(one.grpc, named=True),
            "ours, as JSON": work.over_http(one.http),
            "an empty grpcio handler": work.empty_handler(ports["bare"]),
        } | {name: work.theirs(name, port) for name, port in ports.items()}
        if find_spec("pyvoy"):
            port = stack.enter_context(peer("pyvoy", environments, work))
            singles["ours, behind pyvoy"] = work.theirs("pyvoy", port)
        batches = {
            "our tables": work.by_column(one.grpc, BATCH),
            "our batches": work.ours(one.grpc, BATCH),
            "our batches, by column name": work.ours(one.grpc, BATCH, named=True),
            "triton's batches": work.theirs("triton", ports["triton"], BATCH),
        }
        print(f"Tables: one row from {CALLERS} callers, or {BATCH} from {BATCH_CALLERS}")
        measures = rates(singles, CALLERS, seconds) | rates(batches, BATCH_CALLERS, seconds)
        stream, runtime = work.on_streams(one.grpc, STREAM_ROWS), work.bundle.path / "model.onnx"
        for count in (1, BATCH_CALLERS):
            measures |= rates({f"ours, on {count} streams": stream}, count, seconds)
        for lanes in (1, usable_cores()):
            alone = partial(run_alone, session(runtime, 1), work.inputs, BATCH, lanes, seconds)
            measures[f"runtime alone, on {lanes} cores"] = alone
        result = Rounds(measures, rounds, "rows/s")
    for name in (*ports, "an empty grpcio handler"):
        result.ratio("ours", name)
    if "ours, behind pyvoy" in singles:
        result.ratio("ours, behind pyvoy", "ours")
    for name in ("triton's batches", *(one for one in measures if one.startswith("runtime"))):
        result.ratio("our tables", name)


def images(work: Work, int8: Work, environments: Path, rounds: int, seconds: float) -> None:
    spec = work.bundle.manifest.input
    pixels = np.array([decode_image(file, spec)[0] for file in work.inputs])
    with ExitStack() as stack:
        endpoints, servers = {}, {}
        for suffix, one in (("", work), (", int8", int8)):
            servers[one] = stack.enter_context(spawn_server(one.bundle.path, "--device=cpu"))
            endpoints[f"ours{suffix}"] = one.ours(servers[one].grpc)
            flags = "--device=cpu", "--max-batch=4"
            batching = stack.enter_context(spawn_server(one.bundle.path, *flags))
            endpoints[f"ours in fours{suffix}"] = one.ours(batching.grpc)
            for name in ("bare", *PEERS):
                port = stack.enter_context(peer(name, environments, one))
                endpoints[name + suffix] = one.theirs(name, port)
        cores, model = usable_cores(), work.bundle.path / "model.onnx"
        wide, narrow = session(model, cores), session(model, 1)
        alone = {
            "runtime alone, a run a core": partial(run_alone, narrow, pixels, 1, cores, seconds),
            "runtime alone, batches of 8": partial(run_alone, wide, pixels, 8, 1, seconds),
        }
        print(f"Images: JPEG files from {CALLERS} callers. The runtime alone gets decoded pixels")
        result = Rounds(rates(endpoints, CALLERS, seconds) | alone, rounds, "images/s")
        best = result.best(list(PEERS))
        for ours in ("ours", "ours in fours"):
            result.ratio(ours, result.best(list(alone)))
            result.ratio(ours, best)
            result.ratio(f"{ours}, int8", best)
            result.ratio(f"{ours}, int8", result.best([f"{name}, int8" for name in PEERS]))

        def decode_and_compute() -> float:
            times = []
            for file in work.inputs:
                start = perf_counter()
                wide.run(["logits"], {"image": decode_image(file, spec)[0][None]})
                times.append(perf_counter() - start)
            return 1000 * median(times)

        print("A lone request")
        lone = {
            "ours": lambda: drive(endpoints["ours"], 1, 0.7).median_ms,
            "decode + compute": decode_and_compute,
        }
        Rounds(lone, 2 * rounds, "ms").ratio(*lone)


def session(model: Path | bytes, threads: int, provider: str = "CPU") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next
    return ort.InferenceSession(model, options, [f"{provider}ExecutionProvider"])


def run_alone(
    runtime: ort.InferenceSession, inputs: np.ndarray, batch: int, lanes: int, seconds: float
) -> float:
    name = runtime.get_inputs()[0].name

    def lane(_: int) -> float:
        batches = cycle([np.roll(inputs, -i, 0)[np.arange(batch) % len(inputs)] for i in range(4)])
        runtime.run(["logits"], {name: next(batches)})
        start, done = perf_counter(), 0
        while (took := perf_counter() - start) < seconds:
            done += len(runtime.run(["logits"], {name: next(batches)})[0])
        return done / took

    with ThreadPoolExecutor(lanes) as pool:
        return sum(pool.map(lane, range(lanes)))


def rates(endpoints: dict[str, Endpoint], callers: int, seconds: float) -> dict:
    def rate(endpoint: Endpoint) -> float:
        return drive(endpoint, callers, seconds).per_second

    return {name: partial(rate, endpoint) for name, endpoint in endpoints.items()}
