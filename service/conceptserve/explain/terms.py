"""The sum behind a logit: logit = bias + Σ relevance × activation. Pure NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from conceptserve.bundle.manifest import ACTIVATIONS, BIAS, LOGITS, RELEVANCES
from conceptserve.errors import SumMismatchError

Size = TypeVar("Size", float, np.ndarray)

_UNIT_ROUNDOFF = 2.0**-24  # of float32
_UNDERFLOW = 1e-30  # products too small for float32 may be flushed to zero


class Sums(NamedTuple):
    """One input's sum for every class."""

    logits: np.ndarray  # classes
    activations: np.ndarray  # concepts
    relevances: np.ndarray  # classes × concepts
    bias: np.ndarray  # classes

    @classmethod
    def of(cls, outputs: Mapping[str, np.ndarray], row: int) -> Self:
        relevances = outputs[RELEVANCES]
        own = relevances[row if len(relevances) > 1 else 0]
        return cls(outputs[LOGITS][row], outputs[ACTIVATIONS][row], own, outputs[BIAS])

    def overridden(self, activations: Mapping[int, float]) -> Self:
        """Moves the graph's own logits by what these terms change, in float64."""
        if not activations:
            return self
        ids, changed = list(activations), self.activations.astype(np.float64)
        changed[ids] = list(activations.values())
        moves = self.relevances[:, ids] @ (changed[ids] - self.activations[ids])
        return self._replace(logits=self.logits + moves, activations=changed)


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
    inherited: float = 0.0,
) -> Decomposition:
    """Splits a logit, or the margin between two, into its largest terms and the rest.

    The concepts in `always` are listed too. A `path` is instead every active concept, in order.
    Raises SumMismatchError unless they add up to the logit that the graph itself computed.
    `inherited` is the tolerance of the sum that an overridden one was made from.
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
    if always and not path:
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
        tolerance=rounding_bound(size, len(values)) + inherited,
    )
    check_sum(offset + sum(result.contributions) + result.remainder, logit, result.tolerance)
    return result


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    probabilities: np.ndarray = exponentials / exponentials.sum(-1, keepdims=True)
    return probabilities
