"""What a bundle costs on a GPU, beside ONNX Runtime alone on the same file.

python benchmarks/gpu.py exported/flowers
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import typer

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, MODEL_FILE
from conceptserve.bundle.reading import open_bundle
from conceptserve.explain.replies import DEFAULT_TOP_K, Question
from conceptserve.inputs.decoding import Decoded
from conceptserve.predictor import Predictor
from conceptserve.runtime import sessions


def seconds(call: Callable[[], object]) -> float:
    """Every call here ends with a copy to the host, so the host's clock sees all of it."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def typical(call: Callable[[], object], repeats: int) -> float:
    call()
    return statistics.median(seconds(call) for _ in range(repeats))


def main(path: Path, repeats: int = 30) -> None:
    bundle = open_bundle(path)
    spec = bundle.manifest.input
    start = time.perf_counter()
    ours = Predictor(bundle, "cuda")
    print(f"{bundle.name}: ready in {time.perf_counter() - start:.1f} s")
    stored = bundle.replay()[spec.tensor_name]
    inputs = stored[np.arange(ours.max_batch) % len(stored)]
    plain, _ = sessions._cuda_session(bundle.path / MODEL_FILE, sessions._options(threads=1))
    question = Question(DEFAULT_TOP_K, label=None, against=None, maps=False)

    def alone(size: int) -> None:
        plain.run([LOGITS, ACTIVATIONS], {spec.tensor_name: inputs[:size]})

    def computed(size: int) -> None:
        ours.compute(inputs[:size])

    def explained(size: int) -> None:
        outputs = ours.compute(inputs[:size])
        for row in range(size):
            ours.explainer.reply(outputs, row, Decoded(inputs[row], (1, 1)), question)

    ways = (alone, computed, explained)
    print("  batch, then ms for: ONNX Runtime alone, ours, ours with replies built")
    for size in sessions.padded_sizes(ours.max_batch):
        times = (typical(partial(way, size), repeats) for way in ways)
        print(f"  {size:5}", *(f"{1000 * t:8.2f}" for t in times))
    sizes = np.random.default_rng(0).integers(1, ours.max_batch + 1, 3 * repeats).tolist()
    for way in ways[:2]:
        times = [1000 * seconds(partial(way, size)) for size in sizes]
        print(
            f"  random sizes, {way.__name__}: median {statistics.median(times):.2f} ms, "
            f"slowest {max(times):.2f} ms"
        )


if __name__ == "__main__":
    typer.run(main)
