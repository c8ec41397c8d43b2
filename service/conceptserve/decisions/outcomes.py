"""A true outcome: checking it against the version that answered, and judging that answer."""

import math
from typing import NamedTuple, Self

from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import canonical_label

Answer = str | list[str] | float  # a class, labels or a number

# The field that holds the answer, in a decision's record and in a FeedbackRequest.
ANSWER_FIELDS = {"classification": "label", "multilabel": "labels", "regression": "value"}
_LARGEST_VALUE = 3.4e38  # as for a model's own float32


class Answerer(NamedTuple):
    """All that feedback needs of a version, which may be deleted before an outcome arrives."""

    model: str
    version: int
    sha256: str
    task: str
    classes: tuple[str, ...]
    positive: str
    rest: tuple[str, ...]  # the data's classes that aren't the positive one, if there are several

    def __hash__(self) -> int:
        """It is hashed for every decision, and may have thousands of classes."""
        return hash(self.sha256)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        target = bundle.manifest.target
        details = target.task, bundle.manifest.classes, target.positive or "", target.rest
        return cls(bundle.name, bundle.version, bundle.sha256, *details)

    def checked(self, field: str, outcome: Answer) -> Answer:
        """The outcome, with its classes spelled as the model spells them."""
        if field != (expected := ANSWER_FIELDS[self.task]):
            raise InvalidInputError(
                f"got {field!r}; expected {expected!r}, since {self.model!r} is a {self.task} model"
            )
        if isinstance(outcome, str):
            return self._class(field, outcome)
        if isinstance(outcome, list):
            return sorted({self._class(field, name) for name in set(outcome)})
        if not (math.isfinite(outcome) and abs(outcome) <= _LARGEST_VALUE):
            raise InvalidInputError(
                f"value: got {outcome}; expected a number within ±{_LARGEST_VALUE:g}"
            )
        return outcome

    def judge(self, answer: Answer, outcome: Answer) -> tuple[bool | None, float | None]:
        """Whether the answer was right or, for a number, by how much it was too high."""
        if isinstance(outcome, list):
            return set(outcome) == set(answer), None  # type: ignore[arg-type]
        if isinstance(outcome, str):
            if self.positive:
                return (answer == self.positive) == (outcome == self.positive), None
            return answer == outcome, None
        return None, float(answer) - outcome  # type: ignore[arg-type]

    def _class(self, field: str, name: str) -> str:
        if name in (known := (*self.classes, *self.rest)):
            return name
        wanted = canonical_label(name)
        for one in known:
            if canonical_label(one) == wanted:
                return one
        raise InvalidInputError(
            f"{field}: got {quoted(name)}; expected a class of {self.model!r} version "
            f"{self.version}, which answered: {listed(known, name)}"
        )
