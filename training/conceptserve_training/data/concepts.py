"""Concept labels, given for each example or for each class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import Record, optional
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import NO_OR_YES, canonical, is_missing, matches, parse_number
from conceptserve.tables.table import Table
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Example
from conceptserve_training.data.spellings import distinct_values

MISSING = -1

_MAX_VALUES = 30


class NamedConcept(Record):
    name: str
    values: tuple[str, ...] = ()  # empty if it is simply absent (0) or present (1)
    # For a phrase: the column of its true labels, and the values there that mean yes.
    column: str = optional("")
    yes_values: tuple[str, ...] = optional(())

    def index(self, cells: Sequence[str]) -> list[int]:
        known = {canonical(value): i for i, value in enumerate(self.values)} or NO_OR_YES
        if yes := set(map(comparable, self.yes_values)):
            values = (comparable(cell) for cell in set(cells) if not is_missing(cell))
            known = {value: int(value in yes) for value in values}
        found = {cell: known.get(comparable(cell), MISSING) for cell in set(cells)}
        return [found[cell] for cell in cells]

    def tied_labels(self, examples: Sequence[Example]) -> list[int]:
        """A phrase's true labels. They are all MISSING if the data lacks its column."""
        rows = [example.cells or {} for example in examples]
        column = column_like(self.column, dict.fromkeys(name for row in rows for name in row))
        return self.index([row.get(column, "") if column else "" for row in rows])


class Vocabulary(Record):
    concepts: tuple[NamedConcept, ...]
    by_class: tuple[tuple[int, ...], ...] = ()  # classes × concepts; empty if given by example
    model_labelled: bool = optional(False)  # if so, true labels only ever check the concepts

    def encode(self, examples: Sequence[Example], labels: np.ndarray) -> np.ndarray:
        """Examples × concepts. An empty cell, or a value not seen in training, is MISSING."""
        if self.model_labelled:
            own = np.array([concept.tied_labels(examples) for concept in self.concepts]).T
            if not self.by_class:
                return own
            return np.where(np.any(np.array(self.by_class) != MISSING, 0), self._of(labels), own)
        if self.by_class:
            return self._of(labels)
        columns = []
        for concept in self.concepts:
            cells = [(example.cells or {}).get(concept.name, "") for example in examples]
            columns.append(concept.index(cells))
            pairs = zip(cells, columns[-1], strict=True)
            if unseen := {cell for cell, i in pairs if i == MISSING and not is_missing(cell)}:
                progress.say(
                    f"Counting {listed(sorted(unseen))} as a missing {concept.name!r}: "
                    "no training example has it."
                )
        return np.array(columns, np.int64).T.copy()

    def add_labels(self, dataset: Dataset) -> Dataset:
        if self.model_labelled:
            return dataset
        splits = {
            name: replace(split, concepts=self.encode(split.examples, split.labels))
            for name, split in dataset.splits.items()
        }
        return replace(dataset, splits=splits)

    def _of(self, classes: np.ndarray) -> np.ndarray:
        return np.take(np.array(self.by_class, np.int64), classes, axis=0)


def concepts_by_example(examples: Sequence[Example], wanted: Sequence[str]) -> Vocabulary:
    """Takes the concepts from the `wanted` columns of the training examples."""
    rows = [example.cells for example in examples if example.cells is not None]
    if not rows:
        raise InvalidInputError(
            f"concepts: got {listed(wanted)}, but the data has no columns; list the images and "
            "their concepts in a CSV file, or give concepts by class with --class-concepts"
        )
    return Vocabulary(concepts=_profile(rows, match_columns(wanted, list(rows[0]))))


def concepts_by_class(path: Path, classes: Sequence[str], wanted: Sequence[str]) -> Vocabulary:
    """Reads a table with classes in its first column. By default every other one is a concept."""
    rows = class_rows(path, classes)
    concepts = _profile(rows, match_columns(wanted or ["*"], list(rows[0])))
    columns = [concept.index([row[concept.name] for row in rows]) for concept in concepts]
    labels = tuple(zip(*columns, strict=True))
    counts = Counter(labels)
    if ambiguous := [name for name, own in zip(classes, labels, strict=True) if counts[own] > 1]:
        progress.say(f"Each of {listed(ambiguous)} has the same concepts as another class.")
    return Vocabulary(concepts=concepts, by_class=labels)


def class_rows(path: Path, classes: Sequence[str]) -> list[dict[str, str]]:
    """Each class's row, without the first column."""
    if not path.is_file():
        raise InvalidInputError(f"{path} doesn't exist; expected a CSV file with one row per class")
    by_class: dict[str, dict[str, str]] = {}
    for line, row in Table(path).good_rows():
        label = row.pop(next(iter(row)))
        if by_class.setdefault(canonical(_tidy(label)), row) != row:
            raise InvalidInputError(
                f"{path}, line {line}: got the class {quoted(label)} again; expected one row each"
            )
    if absent := [name for name in classes if canonical(name) not in by_class]:
        raise InvalidInputError(
            f"{path} has no row for {listed(absent)}; expected every class in its first column, "
            f"which holds {listed(by_class, absent[0]) or 'nothing'}"
        )
    return [by_class[canonical(name)] for name in classes]


def column_like(wanted: str, columns: Iterable[str]) -> str:
    """The column of this name, where a space does for an underscore, or else an empty string."""
    columns = list(columns)
    loose = {canonical(name.replace("_", " ")): name for name in columns}
    return wanted if wanted in columns else loose.get(canonical(wanted.replace("_", " ")), "")


def comparable(cell: str) -> str:
    return canonical(_tidy(cell))


def match_columns(
    wanted: Sequence[str], columns: list[str], setting: str = "concepts"
) -> list[str]:
    """Each of `wanted` is a column's name, or a pattern such as has_*."""
    matched = []
    for pattern in wanted:
        found = [name for name in columns if canonical(name) == canonical(pattern)]
        found = found or [name for name in columns if matches(name, pattern)]
        if not found:
            raise InvalidInputError(
                f"{setting}: got {quoted(pattern)}; expected a column besides the label: "
                f"{listed(columns, pattern) or 'there are none'}"
            )
        matched += found
    return list(dict.fromkeys(matched))


def _profile(rows: Sequence[Mapping[str, str]], names: list[str]) -> tuple[NamedConcept, ...]:
    concepts = []
    for name in names:
        cells = [_tidy(row[name]) for row in rows if not is_missing(row.get(name))]
        values = distinct_values(cells)
        fractions = [v for v in values if (number := parse_number(v)) and not number.is_integer()]
        if fractions or len(values) > _MAX_VALUES:
            raise InvalidInputError(
                f"concepts: {name!r} has values such as {listed((fractions or values)[:3])}; "
                f"expected yes and no, or up to {_MAX_VALUES} categories. Put numbers into bins"
            )
        is_yes_or_no = all(canonical(value) in NO_OR_YES for value in values)
        concept = NamedConcept(
            name=name, values=() if is_yes_or_no else tuple(sorted(values, key=canonical))
        )
        counts = Counter(concept.index(cells))
        if len(counts) < 2:
            gaps = " A blank means unknown, not no." if len(cells) < len(rows) else ""
            progress.say(f"Leaving out the concept {name!r}: it never varies in training.{gaps}")
            continue
        if lone := [v for i, v in enumerate(concept.values) if counts[i] == 1 and len(cells) > 200]:
            progress.say(f"Only one example has {listed(lone)} as its {name!r}. Is it misspelt?")
        concepts.append(concept)
    if not concepts:
        raise InvalidInputError(
            f"concepts: none of {listed(names)} has two different values in the training data"
        )
    return tuple(concepts)


def _tidy(cell: str) -> str:
    """Turns 1.0 back into 1, which a data frame saves that way if its column has missing values."""
    whole = cell.removesuffix(".0")
    return whole if whole.lstrip("-").isdecimal() else cell
