"""A text model served over gRPC, beside its tokenizer and ONNX Runtime alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from time import perf_counter

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

from benchmarks.speed.contenders import Work
from benchmarks.speed.rounds import Rounds
from benchmarks.speed.servers import rates, session
from conceptserve.bundle.manifest import LOGITS, MODEL_FILE, TOKENIZER_FILE
from conceptserve.runtime.cores import usable_cores
from conceptserve.server.spawning import spawn_server

_CALLERS, _BATCH, _SORTED_GROUP = 64, 32, 8


def served(work: Work, rounds: int, seconds: float) -> None:
    path, cores = work.bundle.path, usable_cores()
    tokenizer = Tokenizer.from_file(str(path / TOKENIZER_FILE))
    texts = [raw.value for raw in work.inputs]
    wide, narrow = session(path / MODEL_FILE, cores), session(path / MODEL_FILE, 1)
    run = partial(_alone, tokenizer, texts, seconds)
    alone = {
        "alone, a text at a time on each core": partial(run, narrow, cores, 1),
        "alone, sorted batches on each core": partial(run, narrow, cores, _BATCH),
        "alone, sorted batches on all cores": partial(run, wide, 1, _BATCH),
    }
    with spawn_server(path, "--device=cpu") as server:
        ours = rates({"ours": work.ours(server.grpc)}, _CALLERS, seconds)
        ours |= rates({"ours, in batches": work.ours(server.grpc, _BATCH)}, 2 * cores, 2 * seconds)
        print(f"Texts: single ones from {_CALLERS} callers, or {_BATCH} in a call")
        result = Rounds(ours | alone, rounds, "texts/s")
    for name in ours:
        result.ratio(name, result.best(list(alone)))


def _alone(
    tokenizer: Tokenizer,
    texts: list[str],
    seconds: float,
    runtime: ort.InferenceSession,
    lanes: int,
    batch: int,
) -> float:
    """Each batch is sorted by length and run in small groups, which pads least."""

    def lane(_: int) -> float:
        batches = cycle(texts[start : start + batch] for start in range(0, len(texts), batch))
        start, done = perf_counter(), 0
        while (took := perf_counter() - start) < seconds:
            ids = sorted((one.ids for one in tokenizer.encode_batch(next(batches))), key=len)
            for first in range(0, len(ids), _SORTED_GROUP):
                group = ids[first : first + _SORTED_GROUP]
                rows = [own + [-1] * (len(group[-1]) - len(own)) for own in group]
                done += len(runtime.run([LOGITS], {"tokens": np.int32(rows)[:, None] + 1})[0])
        return done / took

    with ThreadPoolExecutor(lanes) as pool:
        return sum(pool.map(lane, range(lanes)))
