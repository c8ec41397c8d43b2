"""Everything that a comparison finds. Its fields are the JSON, and what --require names."""

from dataclasses import dataclass, field
from typing import Literal

from conceptserve.bundle.manifest import TaskName
from conceptserve_training.audit.requirements import Outcome

FORMAT_VERSION = 1

FlipKind = Literal["fixed", "broken", "changed"]


@dataclass(frozen=True)
class Compared:
    model: str
    version: int
    family: str
    sha256: str
    positive: str | None
    thresholds: list[float]
    trained_on: int | None  # how many of the compared examples; None if that can't be told


@dataclass(frozen=True)
class Figure:
    value: float
    low: float | None  # of the 95% interval
    high: float | None


@dataclass(frozen=True)
class Metric:
    old: Figure
    new: Figure
    difference: Figure  # new minus old, on the same examples
    verdict: Literal["better", "worse", "unclear", "higher", "lower"]


@dataclass(frozen=True)
class MovedTerm:
    """What a concept adds for the new answer and against the old one, in each version."""

    concept: str
    value: str  # its cells, its passage or its place, if it has any
    old: float | None  # None if that version lacks the concept
    new: float | None


@dataclass(frozen=True)
class Flip:
    source: str
    input: str  # a text or a row; empty for a picture
    kind: FlipKind
    truth: str
    old: str
    new: str
    old_probability: float | None
    new_probability: float | None
    terms: list[MovedTerm]  # those that moved most


@dataclass(frozen=True)
class FlipCounts:
    examples: int
    fixed: int
    broken: int
    changed: int  # to another answer that is as wrong


@dataclass(frozen=True)
class Flips:
    total: int
    share: float
    fixed: int
    broken: int
    changed: int
    tolerance: float | None  # for a number: the least move that counts
    by_class: dict[str, FlipCounts]  # by the true class, or by label
    examples: list[Flip]


@dataclass(frozen=True)
class Sighting:
    source: str
    value: str  # as in MovedTerm
    label: str


@dataclass(frozen=True)
class ConceptState:
    id: int
    name: str
    weight: float  # its share of the version's evidence on these examples
    examples: list[Sighting]  # in which it is strongest


@dataclass(frozen=True)
class ConceptChange:
    old: ConceptState | None
    new: ConceptState | None
    note: str = ""
    correlation: float | None = None  # of its activations in the two versions
    resembles: str | None = None  # the old concept that it now responds like, if that is another


@dataclass(frozen=True)
class Concepts:
    examples: int  # that they were measured on
    counts: dict[str, int]  # of each list below, and of the concepts that are "unchanged"
    meaning: list[ConceptChange]
    weight: list[ConceptChange]
    lost: list[ConceptChange]
    gained: list[ConceptChange]
    renamed: list[ConceptChange]


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = FORMAT_VERSION
    old: Compared
    new: Compared
    task: TaskName
    examples: int
    groups: int  # of examples that are independent of each other
    scope: str  # which examples, in words
    warnings: list[str]
    classes_gained: list[str]
    classes_lost: list[str]
    metrics: dict[str, Metric]  # under the keys that `evaluate --json` gives them
    flips: Flips
    concepts: Concepts
    requirements: list[Outcome] = field(default_factory=list)
