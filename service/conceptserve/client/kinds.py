"""Which models read texts. To them a str is the input, and to the others an image's path."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.inputs.raw import is_pandas_data
from conceptserve.v1 import prediction_pb2 as pb

ModelVersion = tuple[str, int]

# Parts of the errors that an input meets when it is read for the wrong kind of model.
_SIGNS_OF_ANOTHER_KIND = ("; this model expects '", "input: can't read ", "; expected a text")


class TextColumns:
    """For each model that was looked up: its text column, or None if it doesn't read texts.

    A model may be replaced by one of another kind, so an error that suggests this drops its entry.
    Any number of threads may share it.
    """

    def __init__(self) -> None:
        self._known: dict[ModelVersion, tuple[str | None]] = {}

    def recall(self, model: ModelVersion) -> tuple[str | None] | None:
        try:
            return self._known.get(model)
        except TypeError:  # not a name and a number, which the request then reports
            return None

    def learn(self, model: ModelVersion, reply: pb.GetModelResponse) -> tuple[str | None]:
        described = reply.model
        self._known[model] = found = (
            described.text.column if described.HasField("text") else None,
        )
        return found

    def doubts(self, model: ModelVersion, outcome: object) -> bool:
        """Forgets the model if this is an error that a change of its kind would explain."""
        if not isinstance(outcome, InvalidInputError):
            return False
        if is_suspect := any(sign in str(outcome) for sign in _SIGNS_OF_ANOTHER_KIND):
            self._known.pop(model, None)
        return is_suspect

    def doubts_all(self, model: ModelVersion, outcomes: Sequence[object]) -> bool:
        return bool(outcomes) and all(self.doubts(model, one) for one in outcomes)


def depends_on_kind(value: object) -> bool:
    """Whether a text model would read this input differently."""
    return type(value) is not dict and (
        isinstance(value, str | os.PathLike) or is_pandas_data(value)
    )


def any_depends_on_kind(inputs: Any) -> bool:
    """Inputs that can be read only once are assumed to."""
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "fiub":
        return False
    if isinstance(inputs, list | tuple):
        return any(map(depends_on_kind, inputs))
    return not isinstance(inputs, str | bytes | os.PathLike | dict)  # these are refused anyway


def can_be_read_again(inputs: object) -> bool:
    return not isinstance(inputs, Iterator)
