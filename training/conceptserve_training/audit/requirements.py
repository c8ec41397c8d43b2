"""Thresholds on a report's figures, which let an audit or a comparison act as a gate in CI."""

import dataclasses
import operator
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from conceptserve.errors import ConceptServeError, InvalidInputError, listed, quoted

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_FORM = re.compile(rf"(.+?)\s*({'|'.join(_OPERATORS)})\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)(%?)")


class Requirement(NamedTuple):
    text: str
    figure: str  # a path into the report, with dots
    relation: str
    threshold: float


@dataclasses.dataclass(frozen=True)
class Outcome:
    requirement: str
    met: bool
    message: str


def parse(text: str, report: type["DataclassInstance"], examples: str) -> Requirement:
    """Checks the syntax and the first key. The other keys are known only once there is a report."""
    if not (match := _FORM.fullmatch(text.strip())):
        raise InvalidInputError(
            f"--require: got {quoted(text)}; expected a figure, a comparison and a number, in "
            f"quotes, such as {examples}"
        )
    figure, relation, number, percent = match.groups()
    parts = [field.name for field in dataclasses.fields(report)]
    if figure.partition(".")[0] not in parts:
        raise InvalidInputError(
            f"--require: got the figure {quoted(figure)}; expected a path into the JSON report, "
            f"starting with one of {listed(parts, figure, limit=4)}, such as {examples}"
        )
    return Requirement(text.strip(), figure, relation, float(number) / (100 if percent else 1))


def check(requirements: Sequence[Requirement], report: "DataclassInstance") -> list[Outcome]:
    """A figure that wasn't measured fails, so that a gate never passes by accident."""
    figures, outcomes = dict(_figures("", dataclasses.asdict(report))), []
    for text, figure, relation, threshold in requirements:
        if figure not in figures:
            message = f"{figure} wasn't measured; this report has {listed(figures, figure, 3)}"
            outcomes.append(Outcome(text, False, message))
        else:
            met = bool(_OPERATORS[relation](figures[figure], threshold))
            message = f"{figure} is {figures[figure]:.4g}, {'which is' if met else 'not'}"
            outcomes.append(Outcome(text, met, f"{message} {relation} {threshold:g}"))
    return outcomes


def enforce(outcomes: Sequence[Outcome]) -> None:
    if failed := [outcome.message for outcome in outcomes if not outcome.met]:
        raise ConceptServeError(f"--require: {'; '.join(failed)}")


def _figures(path: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _figures(f"{path}.{key}" if path else str(key), inner)
    elif isinstance(value, int | float):
        yield path, value
