"""Checking that the ONNX file computes what PyTorch does, before it becomes a bundle."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BIAS,
    LOGITS,
    PATCH_SIMILARITIES,
    RELEVANCES,
    TOKEN_SPANS,
)
from conceptserve.errors import BundleError
from conceptserve.explain.terms import rounding_bound
from conceptserve.padding import stacked
from conceptserve.runtime.sessions import Outputs, Session
from conceptserve_training import progress
from conceptserve_training.exporting.graph import ServedGraph

BATCH_SIZES = (1, 2, 3, 7)
TOLERANCE = 5e-4  # of a tensor's largest value, or of 1 if that is smaller


def check_parity(graph: ServedGraph, session: Session, inputs: Sequence[np.ndarray]) -> float:
    """Compares every output on every input, in batches of several sizes.

    Returns the largest difference in a logit. Raises BundleError if the file must not be served.
    """
    if len(inputs) < sum(BATCH_SIZES):
        inputs = [inputs[index % len(inputs)] for index in range(sum(BATCH_SIZES))]
    worst, start, sizes = 0.0, 0, cycle(BATCH_SIZES)
    with progress.bar("check ONNX", len(inputs)) as bar:
        while len(batch := stacked(inputs[start : start + next(sizes)])):
            expected = graph.run(batch)
            actual = session.run(batch, list(expected))
            # Rounding may choose another of two passages that match equally well.
            compared = [name for name in expected if name != TOKEN_SPANS]
            gaps = {name: _compare(name, expected, actual, len(batch)) for name in compared}
            _check_sums(actual)
            if PATCH_SIMILARITIES in actual:  # a term's box must be where its activation peaks
                peaks = {ACTIVATIONS: actual[PATCH_SIMILARITIES].max((2, 3))}
                _compare(ACTIVATIONS, expected, peaks, len(batch))
            worst = max(worst, gaps[LOGITS])
            start += len(batch)
            bar.advance(len(batch))
        bar.last_note = f"{len(inputs)} inputs, logits within {worst:.0e} of PyTorch's"
    return worst


def _compare(name: str, expected: Outputs, actual: Outputs, batch_size: int) -> float:
    ours, theirs = expected[name], actual[name]
    if ours.shape != theirs.shape:
        raise _parity_error(
            f"{name} has the shape {theirs.shape} in ONNX and {ours.shape} in PyTorch"
        )
    gap = float(np.abs(ours - theirs).max())
    if not gap <= TOLERANCE * max(1.0, float(np.abs(ours).max())):
        raise _parity_error(
            f"ONNX and PyTorch differ by {gap:.3g} in {name}, in a batch of {batch_size}"
        )
    return gap


def _check_sums(outputs: Outputs) -> None:
    """Checks that the terms add up, as the server does, but for every class."""
    relevances = outputs[RELEVANCES].astype(np.float64)
    activations = outputs[ACTIVATIONS].astype(np.float64)[:, :, None]
    gaps = np.abs(outputs[BIAS] + (relevances @ activations)[..., 0] - outputs[LOGITS])
    sizes = np.abs(outputs[BIAS]) + (np.abs(relevances) @ np.abs(activations))[..., 0]
    if not (gaps <= rounding_bound(sizes, relevances.shape[2])).all():
        raise _parity_error(f"the terms miss the logit by {gaps.max():.3g}")


def _parity_error(reason: str) -> BundleError:
    return BundleError(f"no bundle was written: {reason}")
