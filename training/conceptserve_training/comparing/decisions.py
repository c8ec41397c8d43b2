"""What a version decided for each example, and which decisions differ between two versions."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from conceptserve.display.steps import amount
from conceptserve_training.comparing.report import FlipCounts
from conceptserve_training.comparing.versions import Version


class Answer(NamedTuple):
    text: str
    probability: float | None = None


class Decisions(ABC):
    """Where an array has a first axis of two, that is the old version and then the new one."""

    tolerance: float | None = None
    flipped: np.ndarray  # N
    errors: np.ndarray  # 2 × N: how wrong each answer is
    moves: np.ndarray  # N: how far the answer moved, to choose the clearest examples

    def __init__(self, old: Version, new: Version, tolerance: float | None) -> None:
        self._versions, self._target, self._labels = (old, new), new.target, new.labels
        self._decide(tolerance)
        change = self.errors[1] - self.errors[0]
        self.kinds = np.select([change < 0, change > 0], ["fixed", "broken"], "changed")

    @abstractmethod
    def _decide(self, tolerance: float | None) -> None: ...

    @abstractmethod
    def answer(self, version: int, row: int) -> Answer: ...

    @abstractmethod
    def directions(self, rows: np.ndarray) -> np.ndarray:
        """Rows × classes: the mix of logits that is higher for the new answer than for the old."""

    def truth(self, row: int) -> str:
        return self._target.in_words(self._labels[row])

    def by_class(self) -> dict[str, FlipCounts]:
        return {}


class _Classes(Decisions):
    def _decide(self, tolerance: float | None) -> None:
        self._given = np.array([one.target.reply(one.logits)[0] for one in self._versions])
        self._odds = [one.target.means(one.logits) for one in self._versions]
        self.flipped = self._given[0] != self._given[1]
        self.errors = (self._given != self._labels).astype(int)
        self.moves = np.abs(self._odds[1] - self._odds[0]).sum(1)

    def answer(self, version: int, row: int) -> Answer:
        given = self._given[version, row]
        return Answer(self._target.classes[given], float(self._odds[version][row, given]))

    def directions(self, rows: np.ndarray) -> np.ndarray:
        before, after = (self._target.outcomes(given[rows]) for given in self._given)
        directions: np.ndarray = after - before
        return directions

    def by_class(self) -> dict[str, FlipCounts]:
        count = len(self._target.classes)
        masks = (self.flipped & (self.kinds == kind) for kind in ("fixed", "broken", "changed"))
        counts = [np.bincount(self._labels[own], minlength=count) for own in (slice(None), *masks)]
        rows = np.array(counts).T.tolist()
        return {n: FlipCounts(*row) for n, row in zip(self._target.classes, rows, strict=True)}


class _Labels(Decisions):
    """An example is fixed if fewer of its labels are wrong."""

    def _decide(self, tolerance: float | None) -> None:
        odds = np.array([one.target.means(one.logits) for one in self._versions])
        thresholds = np.array([one.target.spec.thresholds for one in self._versions])
        self._given = odds >= thresholds[:, None]
        self._wrong = self._given != self._labels
        self._moves = np.where(self._given[0] != self._given[1], np.abs(odds[1] - odds[0]), -1)
        self.errors, self.moves = self._wrong.sum(2), self._moves.max(1)
        self.flipped = self.moves >= 0

    def answer(self, version: int, row: int) -> Answer:
        return Answer(self._target.in_words(self._given[version, row]) or "(none)")

    def truth(self, row: int) -> str:
        return super().truth(row) or "(none)"

    def directions(self, rows: np.ndarray) -> np.ndarray:
        """Of the flipped label that moved most."""
        is_chosen = np.arange(self._moves.shape[1]) == self._moves[rows].argmax(1)[:, None]
        directions: np.ndarray = is_chosen * np.where(self._given[1, rows], 1.0, -1.0)
        return directions

    def by_class(self) -> dict[str, FlipCounts]:
        before, after = self._wrong
        counts = np.array([self._labels, before & ~after, after & ~before]).sum(1).T.tolist()
        pairs = zip(self._target.classes, counts, strict=True)
        return {name: FlipCounts(have, fixed, broken, 0) for name, (have, fixed, broken) in pairs}


class _Numbers(Decisions):
    """A number flips if it moves by more than the tolerance, and is fixed if it ends up nearer."""

    def _decide(self, tolerance: float | None) -> None:
        self._given = np.array([one.logits[:, 0] for one in self._versions])
        truth = self._target.forecasts(self._versions[1].logits, self._labels)[1]
        self.errors, self.moves = np.abs(self._given - truth), np.ptp(self._given, axis=0)
        self.tolerance = float(self.errors[0].mean()) if tolerance is None else tolerance
        self.flipped = self.moves > self.tolerance

    def answer(self, version: int, row: int) -> Answer:
        return Answer(amount(self._given[version, row]))

    def directions(self, rows: np.ndarray) -> np.ndarray:
        return np.ones((len(rows), 1))  # so that the terms stay in the label's units


def decide(old: Version, new: Version, tolerance: float | None) -> Decisions:
    kinds: dict[str, type[Decisions]]
    kinds = {"classification": _Classes, "multilabel": _Labels, "regression": _Numbers}
    return kinds[new.target.spec.task](old, new, tolerance)
