"""A number, fitted by least squares, with a conformal interval."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from conceptserve.bundle.manifest import IntervalSpec, TargetSpec
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.tables.amounts import parse_amount
from conceptserve.tables.cells import parse_number
from conceptserve.tables.markers import Markers
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Example, Source
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.measures import Measure
from conceptserve_training.targets.target import (
    ADVICE_AT_CHANCE,
    MIN_LOG_LIKELIHOOD_GAIN,
    HeldOut,
    Scores,
    Target,
)

if TYPE_CHECKING:
    from torch import Tensor

_MAX_VALUE = 1e30  # so that the terms fit in float32
_STRATUM_ROWS, _MAX_STRATA = 40, 10
_BAND_ROWS, _MAX_BANDS = 250, 8  # each band of predicted values gets an interval of its own


class Regression(Target):
    settings = ("coverage",)
    score_key, score_name = "r2", "R²"
    credit_name = score_name

    @classmethod
    def infer(cls, source: Source, recipe: Recipe) -> Self:
        source.require_one_label()
        _check_labels(source.examples, Markers(recipe.missing))
        values = _numbers(source.training_examples())
        if values.min() == values.max():
            raise InvalidInputError(
                f"got only the label {values[0]:g}; expected a number that varies. Name the right "
                "column with --label"
            )
        spec = TargetSpec(task="regression", mean=float(values.mean()), scale=float(values.std()))
        return cls(spec, [source.label_column or "value"])

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        count = min(max(len(examples) // _STRATUM_ROWS, 1), _MAX_STRATA)
        ranks = _numbers(examples).argsort(kind="stable").argsort()
        return list((ranks * count // len(ranks)).tolist())

    def encode(self, examples: Sequence[Example]) -> np.ndarray:
        labels: np.ndarray = (_numbers(examples) - self.spec.mean) / self.spec.scale
        return labels

    def describe(self, dataset: Dataset, label_column: str | None) -> None:
        values = self._in_units(dataset.splits["train"].labels)
        low, median, high = map(readable, np.quantile(values, [0, 0.5, 1]))
        progress.say(
            f"Predicting {self.classes[0]!r}, from {low} to {high}; its median is {median}."
        )

    def in_words(self, label: Any) -> str:
        return readable(self._in_units(label), digits=7)

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return (logits[:, 0] - labels.to(logits.dtype)).square()

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None]

    def link(self, means: np.ndarray) -> np.ndarray:
        return means

    def means(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def likeliest(self, means: np.ndarray) -> np.ndarray:
        return means[:, 0]

    def summary(self, means: np.ndarray) -> str:
        return f"a mean of {readable(self._in_units(means[0]))}"

    def direction(self, setting: str) -> int:
        return 1

    def validate(self, logits: "Tensor", labels: "Tensor") -> tuple[float, float]:
        loss = float(self.loss(logits, labels))
        return 1 - loss / (float(labels.var(correction=0)) or 1), loss

    def chance_warning(self, held_out: HeldOut, train_labels: np.ndarray) -> str | None:
        logits, labels, _ = held_out
        own, guessing = (
            np.mean((one - labels) ** 2) for one in (logits[:, 0], train_labels.mean())
        )
        if own < guessing * math.exp(-2 * MIN_LOG_LIKELIHOOD_GAIN / len(labels)):
            return None
        own, guessing = (readable(self.spec.scale * one**0.5) for one in (own, guessing))
        return (
            f"The model is stuck at chance: its RMSE is {own} on validation data, and always "
            f"answering the mean gets {guessing}. {ADVICE_AT_CHANCE}"
        )

    def decided(self, held_out: HeldOut, recipe: Recipe) -> TargetSpec:
        """Split conformal prediction, within each band of predicted values (Vovk et al., 2005)."""
        values = held_out.logits[:, 0].astype(np.float64)
        errors = np.abs(values - self._in_units(held_out.labels))
        ordered, count = np.sort(values), min(max(len(values) // _BAND_ROWS, 1), _MAX_BANDS)
        cuts: list[float] = []
        for place in np.arange(1, count) * len(values) // count:
            # A tree predicts few values. Cutting between two keeps rounding from moving either.
            above = ordered[ordered > ordered[place] + 1e-4 * self.spec.scale]
            below = len(values) - len(above) - (ordered.searchsorted(cuts[-1]) if cuts else 0)
            if min(len(above), below) >= _BAND_ROWS // 2:
                cuts.append(float(ordered[place] + above[0]) / 2)
        bands, margins = np.searchsorted(cuts, values), []
        for band in range(len(cuts) + 1):
            own = np.sort(errors[bands == band])
            if (rank := math.ceil((len(own) + 1) * recipe.coverage)) > len(own):
                progress.warn(
                    f"{len(own)} validation examples are too few for {recipe.coverage:.0%} "
                    "intervals, so they will hold less often. Cross-validate with --folds 5."
                )
            margins.append(float(own[min(rank, len(own)) - 1]))
        interval = IntervalSpec(coverage=recipe.coverage, cuts=tuple(cuts), margins=tuple(margins))
        return self.spec.model_copy(update={"interval": interval})

    def scores(self, logits: np.ndarray, labels: np.ndarray) -> Scores:
        values, interval = self._in_units(labels), self.reply(logits)[1]["interval"].fields
        errors = logits[:, 0] - values
        return {
            "rmse": float(np.mean(errors**2) ** 0.5),
            "mae": float(np.abs(errors).mean()),
            "r2": float(1 - np.mean(errors**2) / values.var()) if np.ptp(values) else None,
            "coverage": float(np.mean((interval["low"] <= values) & (values <= interval["high"]))),
            "interval_width": float(np.mean(interval["high"] - interval["low"])),
        }

    def credits(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        stated, observed = self.forecasts(logits, labels)
        credits: np.ndarray = 1 - np.square((stated - observed) / self.spec.scale)
        return credits

    def gain(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return max(float(self.scores(logits, labels)[self.score_key] or 0), 0)

    def favoured(self, relevances: np.ndarray) -> str:
        return f"{'lower' if relevances[0] < 0 else 'higher'} {self.classes[0]}"

    def prediction_changed(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        interval = self.reply(before)[1]["interval"].fields
        changed: np.ndarray = (after[:, 0] < interval["low"]) | (after[:, 0] > interval["high"])
        return changed

    def measures(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Measure]:
        stated, observed = self.forecasts(logits, labels)
        interval, errors = self.reply(logits)[1]["interval"].fields, stated - observed
        is_covered = (interval["low"] <= observed) & (observed <= interval["high"])
        return {
            "predicted_mean": Measure("mean prediction", stated, is_amount=True),
            "observed_mean": Measure("mean true value", observed, is_amount=True),
            "mae": Measure("mean absolute error", np.abs(errors), is_error=True, is_amount=True),
            "calibration_gap": Measure("mean error", errors, is_error=True, is_amount=True),
            "coverage": Measure("interval coverage", is_covered, is_error=True),
        }

    def _in_units(self, labels: Any) -> Any:
        return labels * self.spec.scale + self.spec.mean


def readable(number: float, digits: int = 4) -> str:
    """With about this many significant digits, but all of the whole part."""
    return f"{number:.0f}" if 10**digits <= abs(number) < 1e15 else f"{number:z.{digits}g}"


def _numbers(examples: Sequence[Example]) -> np.ndarray:
    numbers = np.array(list(map(_number, examples)), np.float64)
    if len(bad := np.flatnonzero(~(np.abs(numbers) < _MAX_VALUE))):
        raise _no_number(examples[bad[0]])
    return numbers


def _number(example: Example) -> float | None:
    if (number := parse_number(example.label)) is not None:
        return number
    if not (amount := parse_amount(example.label)) or not amount.is_money_or_percent:
        return None
    if (number := amount.number(example.decimal)) is None:
        raise InvalidInputError(
            f"{example.origin}: the label is {quoted(example.label)}, and no amount shows the "
            "decimal mark; pass --decimal point or --decimal comma"
        )
    return number


def _check_labels(examples: Sequence[Example], markers: Markers) -> None:
    """Refuses a mix of units, and a label that the user said means missing."""
    units: dict[str, str] = {}
    for example in examples:
        if markers.numbers and _number(example) in markers.numbers:
            raise _no_number(example)
        if parse_number(example.label) is None and (amount := parse_amount(example.label)):
            units.setdefault(amount.unit, example.label)
            if len(units) > 1 and amount.is_money_or_percent:
                raise InvalidInputError(
                    f"{example.origin}: the label is {quoted(example.label)}, and an earlier one "
                    f"is {quoted(next(iter(units.values())))}; expected one unit. Convert them"
                )


def _no_number(example: Example) -> InvalidInputError:
    return InvalidInputError(
        f"{example.origin}: the label is {quoted(example.label)}; expected a finite number that "
        "doesn't mean missing. Fill it in, remove the row, or train on another column with --label"
    )
