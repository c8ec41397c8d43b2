"""95% confidence intervals for a mean or a rate, and for the widest gap among several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

from conceptserve_training.evaluation.rates import wilson

_RISK = 0.05
_MIN_EXAMPLES = 10  # of a group, for it to be compared with others


@dataclass(frozen=True)
class Estimate:
    examples: int
    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Gap:
    highest: str  # the group
    lowest: str
    difference: float
    low: float
    high: float
    ratio: float | None  # of the lowest rate to the highest


def estimate(values: np.ndarray) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), float(values[0]) if len(values) else None, None, None)
    return Estimate(len(values), *_interval(values, _RISK))


def clustered_estimate(
    values: np.ndarray, clusters: np.ndarray, least: float = -math.inf, most: float = math.inf
) -> Estimate:
    """For values that are independent only between clusters, so that these set the interval.

    It stays within `least` and `most`, the limits of any value.
    """
    mean, members = float(values.mean()), np.unique(clusters, return_inverse=True)[1]
    sums = np.bincount(members, values - mean)
    if (count := len(sums)) < 2:
        return Estimate(len(values), mean, None, None)
    variance = float(sums @ sums) * count / (count - 1) / len(values) ** 2
    if values.dtype == bool:  # Wilson's, for as many independent values as vary this much
        size = min(mean * (1 - mean) / variance, len(values)) if variance else count
        quantile = float(stats.t.isf(_RISK / 2, count - 1))
        return Estimate(len(values), mean, *wilson(mean, size, quantile))
    margin = float(stats.t.isf(_RISK / 2, count - 1)) * math.sqrt(variance)
    return Estimate(len(values), mean, max(mean - margin, least), min(mean + margin, most))


def widest_gap(groups: Mapping[str, np.ndarray], tests: int = 1) -> Gap | None:
    """Newcombe's interval, with Bonferroni's correction for having picked the extreme pair.

    The correction also covers this many `tests`, if several gaps are judged together.
    """
    large = {name: values for name, values in groups.items() if len(values) >= _MIN_EXAMPLES}
    if len(large) < 2:
        return None
    lowest, *_, highest = sorted(large, key=lambda name: large[name].mean())
    risk = _RISK / math.comb(len(large), 2) / tests
    (top, top_low, top_high), (bottom, bottom_low, bottom_high) = (
        _interval(large[name], risk) for name in (highest, lowest)
    )
    return Gap(
        highest=highest,
        lowest=lowest,
        difference=top - bottom,
        low=top - bottom - math.hypot(top - top_low, bottom_high - bottom),
        high=top - bottom + math.hypot(top_high - top, bottom - bottom_low),
        ratio=bottom / top if top and large[highest].dtype == bool else None,
    )


def _interval(values: np.ndarray, risk: float) -> tuple[float, float, float]:
    """The mean and its limits: Wilson's for a rate, which also suit 0% and 100%, else Student's."""
    count, mean = len(values), float(values.mean())
    if values.dtype == bool:
        found = stats.binomtest(int(values.sum()), count).proportion_ci(1 - risk, "wilson")
        return mean, float(found.low), float(found.high)
    margin = float(stats.t.isf(risk / 2, count - 1) * values.std(ddof=1) / count**0.5)
    return mean, mean - margin, mean + margin
