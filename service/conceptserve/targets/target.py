"""The interface between a model's logits and what it predicts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import TargetSpec
from conceptserve.columns import Coded, Column, Repeated, Struct
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.results import ClassScore

# The fields of a Prediction that only some targets fill in.
UNSET: dict[str, Column] = {
    **{"positive": "", "threshold": None, "reasons": ()},
    **{"labels": (), "value": None, "interval": None},
}


class Choice(NamedTuple):
    """A decision as scores of which the highest wins: logits @ weights + offsets.

    The softmax of the scores without their offsets gives the probabilities.
    """

    names: Sequence[str]
    offsets: np.ndarray | float = 0
    weights: np.ndarray | None = None  # logits × names; None leaves the logits as they are
    wanted: int | None = None  # the one that a counterfactual must give, if not just any other

    def mixed(self, by_logit: np.ndarray) -> np.ndarray:
        """Anything whose last axis is the logits', for the scores instead."""
        return by_logit if self.weights is None else by_logit @ self.weights

    def scores(self, logits: np.ndarray) -> np.ndarray:
        scores: np.ndarray = self.mixed(logits) + self.offsets
        return scores


class Target(ABC):
    """Turns one model's logits into its predictions. Immutable, so any thread may use it."""

    positive: int | None = None  # the class whose prediction comes with reasons

    def __init__(self, spec: TargetSpec, classes: Sequence[str]) -> None:
        self.spec = spec
        self.names = np.array(classes, object)
        self._indices = {name: index for index, name in enumerate(classes)}

    def index_of(self, name: str, field: str) -> int:
        if name not in self._indices:
            expected = listed(self._indices, name)
            raise InvalidInputError(f"{field}: got {quoted(name)}; expected one of {expected}")
        return self._indices[name]

    def explained(self, label: int | None, against: int | None) -> tuple[int | None, int | None]:
        """What a request for these explains. A label of None is each row's predicted one."""
        return label, against

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Along the last axis."""

    @abstractmethod
    def decide(
        self, logits: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Column]]:
        """From N × classes: the index of each row's `label`, and the fields that state it."""

    @abstractmethod
    def choice(self, logits: np.ndarray, label: int | None, against: int | None) -> Choice | None:
        """The decision that a counterfactual for one input would change, if there is any."""

    def moved(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """How much the prediction differs between two sets of logits, from 0 to 1."""
        moved: np.ndarray = np.abs(self.probabilities(after) - self.probabilities(before)).max(-1)
        return moved

    def best(self, logits: np.ndarray) -> tuple[np.ndarray, Struct]:
        """Each row's predicted class, and that class's score."""
        predicted, fields = self.decide(logits, self.probabilities(logits))
        score = {"label": fields["label"], "probability": fields["probability"]}
        own = logits[np.arange(len(logits)), predicted]
        return predicted, Struct(ClassScore, score | {"logit": own})

    def _ranking(
        self, logits: np.ndarray, probabilities: np.ndarray, most: int | None
    ) -> tuple[np.ndarray, dict[str, Column]]:
        """The likeliest classes of each row, and the reply's fields if the first is predicted."""
        ranked = (-logits).argsort(1, kind="stable")[:, :most]
        rows, width = ranked.shape
        places = (ranked + np.arange(0, logits.size, logits.shape[1])[:, None]).ravel()
        labels, shown = Coded(self.names, ranked.ravel()), probabilities.take(places)
        scores = {"label": labels, "probability": shown, "logit": logits.take(places)}
        offsets = np.arange(0, rows * width + 1, width)
        return ranked, {
            "label": Coded(self.names, ranked[:, 0]),
            "probability": shown[::width],
            "classes": Repeated(Struct(ClassScore, scores), offsets),
            **UNSET,
        }
