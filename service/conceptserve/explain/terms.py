"""The sum behind a logit: logit = bias + Σ relevance × activation. Pure NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from conceptserve.errors import SumMismatchError

Size = TypeVar("Size", float, np.ndarray)

_UNIT_ROUNDOFF = 2.0**-24  # of float32
_UNDERFLOW = 1e-30  # products too small for float32 may be flushed to zero


@dataclass(frozen=True, slots=True)
class Decomposition:
    logit: float
    bias: float
    concept_ids: list[int]
    activations: list[float]
    relevances: list[float]
    contributions: list[float]
    remainder: float
    tolerance: float


def rounding_bound(size: Size, terms: int) -> Size:
    """The most that float32 can be off, in any order of addition, on a sum of products.

    `size` is the sum of the absolute values. Each product passes through at most `terms + 1`
    roundings; the rest of the factor covers second-order error and the float64 check itself.
    """
    bound: Size = 1.01 * (terms + 2) * _UNIT_ROUNDOFF * size + _UNDERFLOW
    return bound


def check_sum(total: float, logit: float, tolerance: float) -> None:
    if not abs(total - logit) <= tolerance < np.inf:  # written so that NaN fails
        raise SumMismatchError(
            f"the explanation adds up to {total:.9g}, but the logit is {logit:.9g} "
            f"(tolerance {tolerance:.2g})"
        )


def decompose(
    logits: np.ndarray,  # classes
    activations: np.ndarray,  # concepts
    relevances: np.ndarray,  # classes × concepts
    bias: np.ndarray,  # classes
    *,
    label: int,
    against: int | None,
    top_k: int,
    always: Sequence[int] = (),
    path: bool = False,
) -> Decomposition:
    """Splits a logit, or the margin between two, into its largest terms and the rest.

    The concepts in `always` are listed too. A `path` is instead every active concept, in order.
    Raises SumMismatchError unless they add up to the logit that the graph itself computed.
    """
    # In float64 the product of two float32 values is exact.
    values = activations.astype(np.float64)
    weights = relevances[label].astype(np.float64)
    logit, offset = float(logits[label]), float(bias[label])
    contributions = values * weights
    magnitudes = np.abs(contributions)
    size = abs(offset) + float(magnitudes.sum())
    if against is not None:
        # Each logit has its own rounding error, however much of the two sums cancels.
        size += abs(float(bias[against])) + float(np.abs(values * relevances[against]).sum())
        weights -= relevances[against]
        logit -= float(logits[against])
        offset -= float(bias[against])
        contributions = values * weights
        magnitudes = np.abs(contributions)

    if path:
        order, count = (values == 0).argsort(kind="stable"), int(np.count_nonzero(values))
    else:
        order = (-magnitudes).argsort(kind="stable")
        count = min(top_k, int(np.count_nonzero(magnitudes)))
    shown, rest = order[:count], order[count:]
    if always:
        wanted = np.isin(rest, always)
        shown, rest = np.concatenate([shown, rest[wanted]]), rest[~wanted]
    result = Decomposition(
        logit=logit,
        bias=offset,
        concept_ids=shown.tolist(),
        activations=values[shown].tolist(),
        relevances=weights[shown].tolist(),
        contributions=contributions[shown].tolist(),
        remainder=float(contributions[rest].sum()),
        tolerance=rounding_bound(size, len(values)),
    )
    check_sum(offset + sum(result.contributions) + result.remainder, logit, result.tolerance)
    return result


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits.astype(np.float64) - logits.max())
    probabilities: np.ndarray = exponentials / exponentials.sum()
    return probabilities
