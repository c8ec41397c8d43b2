"""Both versions' scores and their difference, with 95% intervals from one paired bootstrap."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from conceptserve.display.score_text import SCORE_NAMES
from conceptserve_training import progress
from conceptserve_training.comparing.report import Figure, Metric
from conceptserve_training.evaluation.rates import wilson
from conceptserve_training.targets.target import Target

_Z = 1.959964
_FEWEST_DRAWS, _MOST_DRAWS, _AFFORDABLE_LOGITS = 400, 1000, 10**7
_MOST_DRAWN = 20_000  # examples in a draw; with more, the spread of smaller draws is scaled down
_LOWER_IS_BETTER = {"log_loss", "calibration_error", "rmse", "mae"}
_NEITHER_IS_BETTER = {"coverage", "interval_width"}
_RANGES = dict.fromkeys(["log_loss", "rmse", "mae", "interval_width"], (0.0, math.inf))
_RANGES["r2"] = (-math.inf, 1.0)  # every other score is from 0 to 1


class Answers(NamedTuple):
    target: Target
    logits: np.ndarray
    labels: np.ndarray


def compare_metrics(old: Answers, new: Answers, groups: np.ndarray) -> dict[str, Metric]:
    """`groups` numbers each example's group from 0. A draw takes whole groups."""
    scores = [one.target.scores(one.logits, one.labels) for one in (old, new)]
    keys = [k for k in scores[1] if k in SCORE_NAMES and all(s[k] is not None for s in scores)]
    count = int(groups.max()) + 1
    drawn = min(count, max(_MOST_DRAWN * count // len(groups), 100))
    times = int(np.clip(_AFFORDABLE_LOGITS // new.logits.size, _FEWEST_DRAWS, _MOST_DRAWS))
    draws = []
    with progress.bar("compare: intervals", times, quiet_under=2) as bar:
        for rows in _draws(groups, drawn, times if count > 1 else 0):
            own = (one.target.scores(one.logits[rows], one.labels[rows]) for one in (old, new))
            draws.append([[one[key] for key in keys] for one in own])
            bar.advance()
    table = np.array(draws, float).reshape(-1, 2, len(keys))  # a missing score is NaN
    scale = math.sqrt(drawn / count) * _widening(count)
    hits, metrics = [_hits(one) for one in (old, new)], {}
    for index, key in enumerate(keys):
        (was, now), (before, after) = (one[key] for one in scores), table[:, :, index].T
        limits = _RANGES.get(key, (0.0, 1.0))
        is_biased = key == "calibration_error"  # repeating examples raises it
        figures = [
            _figure(was, before, scale, is_biased, limits),
            _figure(now, after, scale, is_biased, limits),
        ]
        difference = _figure(now - was, after - before, scale, is_biased, (-math.inf, math.inf))
        if key in hits[0]:
            (first, among), (second, others) = (one[key] for one in hits)
            figures = [
                _as_rate(figure, groups[counted.nonzero()[0]])
                for figure, counted in zip(figures, (among, others), strict=True)
            ]
            if (among == others).all():
                steps = second[among].astype(int) - first[among]
                difference = _as_paired_rates(difference, steps, groups[among.nonzero()[0]])
        metrics[key] = Metric(figures[0], figures[1], difference, _verdict(key, difference))
    return metrics


def _draws(groups: np.ndarray, drawn: int, times: int) -> Iterator[np.ndarray]:
    """Seeded, so that a gate gives the same answer every time."""
    random, order, sizes = np.random.default_rng(0), groups.argsort(), np.bincount(groups)
    ends = sizes.cumsum()
    for _ in range(times):
        chosen = random.integers(len(sizes), size=drawn)
        shifts = np.repeat(ends[chosen] - sizes[chosen].cumsum(), sizes[chosen])
        yield order[shifts + np.arange(len(shifts))]


def _widening(groups: int) -> float:
    """Few groups understate the spread. This is Student's correction, by Fisher's series."""
    free = max(groups - 1, 1)
    ratio = 1 + (_Z**2 + 1) / (4 * free) + (5 * _Z**4 + 16 * _Z**2 + 3) / (96 * free**2)
    return ratio * math.sqrt(groups / free)


def _figure(
    value: float, draws: np.ndarray, scale: float, is_biased: bool, limits: tuple[float, float]
) -> Figure:
    known = draws[~np.isnan(draws)]
    if 2 * len(known) <= len(draws):
        return Figure(value, None, None)
    spread = np.quantile(known, [0.025, 0.975]) - (np.median(known) if is_biased else value)
    low, high = np.clip(value + scale * spread, *limits).tolist()
    return Figure(value, min(low, value), max(high, value))


def _hits(answers: Answers) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each score that is a rate: whether each example is a hit, and whether it counts."""
    target, logits, labels = answers
    everyone = np.ones(len(labels), bool)
    if target.spec.task == "multilabel":
        given, truth = target.means(logits) >= np.array(target.spec.thresholds), labels == 1
        right = given == truth
        return {
            "exact_match": (right.all(1), everyone),
            # These have a column for each label. A mean over labels is no surer than their pool.
            "accuracy": (right, np.ones_like(right)),
            "recall": (right, truth),
            "precision": (right, given),
        }
    measures, found = target.measures(logits, labels), {}
    for key, name, is_miss in (
        ("accuracy", "error_rate", True),
        ("balanced_accuracy", "error_rate", True),  # which is no more certain than the accuracy
        ("recall", "false_negative_rate", True),
        ("precision", "precision", False),
        ("coverage", "coverage", False),
    ):
        if one := measures.get(name):
            found[key] = (one.values != is_miss, everyone if one.among is None else one.among)
    return found


def _as_rate(figure: Figure, groups: np.ndarray) -> Figure:
    """No draw can have a mistake if the examples have none, so Wilson's interval is the least."""
    size = len(np.unique(groups)) if figure.value in (0, 1) else len(groups)
    return _at_least(figure, *wilson(figure.value, size, _Z))


def _as_paired_rates(figure: Figure, steps: np.ndarray, groups: np.ndarray) -> Figure:
    """Likewise for few flips, with Bonett and Price's interval, which adds one flip each way."""
    size = (len(steps) if steps.any() else len(np.unique(groups))) + 2
    up, down = ((int((steps == sign).sum()) + 1) / size for sign in (1, -1))
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / size)
    middle = figure.value * (size - 2) / size
    return _at_least(figure, max(middle - margin, -1), min(middle + margin, 1))


def _at_least(figure: Figure, low: float, high: float) -> Figure:
    if figure.low is None or figure.high is None:
        return figure
    return Figure(figure.value, min(figure.low, low), max(figure.high, high))


def _verdict(
    key: str, difference: Figure
) -> Literal["better", "worse", "unclear", "higher", "lower"]:
    if difference.low is None or difference.high is None:
        return "unclear"
    if difference.low <= 1e-6 and difference.high >= -1e-6:  # less is rounding
        return "unclear"
    if key in _NEITHER_IS_BETTER:
        return "higher" if difference.value > 0 else "lower"
    return "better" if (difference.value < 0) == (key in _LOWER_IS_BETTER) else "worse"
