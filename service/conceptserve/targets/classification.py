"""One class out of several, under a softmax: the likeliest, or a positive one from a threshold."""

import math
from collections.abc import Sequence

import numpy as np

from conceptserve.bundle.manifest import TargetSpec
from conceptserve.columns import Coded, Column
from conceptserve.targets.target import Choice, Target

_TOP_CLASSES = 5


class Classification(Target):
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def decide(
        self, logits: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Column]]:
        ranked, fields = self._ranking(logits, probabilities, _TOP_CLASSES)
        return ranked[:, 0], fields

    def choice(self, logits: np.ndarray, label: int | None, against: int | None) -> Choice:
        others = (index for index in (label, against) if index not in (None, logits.argmax()))
        return Choice(self.names.tolist(), wanted=next(others, None))

    def moved(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The total variation between the probabilities."""
        moved: np.ndarray = np.abs(softmax(after) - softmax(before)).sum(-1) / 2
        return moved


class PositiveClass(Classification):
    """Two classes, of which the positive one is predicted if it reaches a threshold."""

    positive: int

    def __init__(self, spec: TargetSpec, classes: Sequence[str]) -> None:
        super().__init__(spec, classes)
        self.positive = self.index_of(spec.positive or "", "positive")
        (self._threshold,) = spec.thresholds

    def explained(self, label: int | None, against: int | None) -> tuple[int, int]:
        """The margin over the other class is the log-odds."""
        if label is None:
            label = self.positive if against is None else 1 - against
        return label, 1 - label

    def decide(
        self, logits: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Column]]:
        reaches = probabilities[:, self.positive] >= self._threshold
        predicted = np.where(reaches, self.positive, 1 - self.positive)
        return predicted, self._ranking(logits, probabilities, None)[1] | {
            "label": Coded(self.names, predicted),
            "probability": probabilities[np.arange(len(logits)), predicted],
            "positive": self.spec.positive,
            "threshold": self._threshold,
        }

    def choice(self, logits: np.ndarray, label: int | None, against: int | None) -> Choice:
        return Choice(self.names.tolist(), -log_odds(self._threshold) * np.eye(2)[self.positive])


def log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(np.subtract(logits, logits.max(-1, keepdims=True), dtype=np.float64))
    probabilities: np.ndarray = exponentials / exponentials.sum(-1, keepdims=True)
    return probabilities


def lead(logits: np.ndarray, target: int) -> np.ndarray:
    """How far the target's logit is above the best of the others, along the last axis."""
    margin: np.ndarray = logits[..., target] - np.delete(logits, target, -1).max(-1)
    return margin


def runners_up(logits: np.ndarray) -> list[int]:
    """The likeliest classes of one input, after the predicted one."""
    found: list[int] = (-logits).argsort(kind="stable")[1:_TOP_CLASSES].tolist()
    return found
