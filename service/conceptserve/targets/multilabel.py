"""Any number of labels at once, each with its own sum, sigmoid and threshold."""

import numpy as np

from conceptserve.columns import Coded, Column, Repeated
from conceptserve.targets.classification import log_odds
from conceptserve.targets.target import Choice, Target


class Multilabel(Target):
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def decide(
        self, logits: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Column]]:
        ranked, fields = self._ranking(logits, probabilities, None)
        thresholds = np.array(self.spec.thresholds)
        reaches = np.take_along_axis(probabilities >= thresholds, ranked, 1)
        offsets = np.append(0, reaches.sum(1).cumsum())
        return ranked[:, 0], fields | {
            "threshold": thresholds[ranked[:, 0]],
            "labels": Repeated(Coded(self.names, ranked[reaches]), offsets),
        }

    def choice(self, logits: np.ndarray, label: int | None, against: int | None) -> Choice:
        """Between having the explained label and not having it."""
        own = int(logits.argmax()) if label is None else label
        (weights := np.zeros((len(logits), 2)))[own, 1] = 1
        offsets = np.array([0, -log_odds(self.spec.thresholds[own])])
        return Choice([f"not {self.names[own]}", self.names[own]], offsets, weights)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    probabilities: np.ndarray = np.exp(-np.logaddexp(0, np.negative(logits, dtype=np.float64)))
    return probabilities
