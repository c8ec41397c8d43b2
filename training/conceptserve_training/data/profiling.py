"""What the training examples are like: their classes, their columns, or their images' size."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import numpy as np

from conceptserve.bundle.manifest import ColumnSpec, ImageSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.rows import canonical, is_missing, parse_number
from conceptserve_training import progress
from conceptserve_training.data.encoding import open_example
from conceptserve_training.data.examples import Example, Source

_MAX_CATEGORIES = 100
_GROUPED_NUMBER = re.compile(r"[-+]?\d+([,.' \u00a0\u202f]\d+)+")


def find_classes(source: Source) -> tuple[str, ...]:
    labels = [example.label for example in source.examples if example.split in (None, "train")]
    if not labels:
        raise InvalidInputError("the data has no training examples; expected a train split")
    classes = spellings(labels)
    column = source.label_column
    where = f"in the label column {column!r}" if column else "in the training data"
    hint = "; name the right column with --label" if column else ""
    if len(classes) < 2:
        raise InvalidInputError(
            f"got only the class {listed(classes)} {where}; expected two or more{hint}"
        )
    if column and len(classes) > max(20, len(labels) // 3):
        raise InvalidInputError(
            f"got {len(classes)} different values among {len(labels)} {where}; "
            f"expected classes, not ids or measurements{hint}"
        )
    counts = Counter(map(canonical, labels))
    if lone := [name for name in classes if counts[canonical(name)] == 1]:
        progress.say(f"Only one example has the class {listed(lone)}. Is it misspelt?")
    if all(name.isdecimal() for name in classes):
        return tuple(sorted(classes, key=int))
    return tuple(sorted(classes))


def profile_table(examples: Sequence[Example], without: Container[str] = ()) -> TableSpec:
    rows = [(e.origin, e.content) for e in examples if isinstance(e.content, dict)]
    columns = []
    for name in [name for name in rows[0][1] if name not in without]:
        cells = [(origin, row[name]) for origin, row in rows if not is_missing(row[name])]
        column = _profile_column(name, cells, gaps=len(cells) < len(rows))
        if isinstance(column, str):
            progress.say(f"Leaving out the column {name!r}: {column}.")
        else:
            columns.append(column)
    if not columns:
        raise InvalidInputError("the table has no usable column besides its label")
    return TableSpec(columns=tuple(columns))


def profile_images(examples: Sequence[Example]) -> ImageSpec:
    """The median size of a sample, and one channel if all of it is grey."""
    sizes, grey = [], True
    for example in examples[:: max(1, len(examples) // 64)]:
        with suppress(InvalidInputError):  # `encode` reports unreadable files, all together
            image, size = open_example(example, at_least=1)
            sizes.append(size)
            grey &= image.mode == "L"
    width, height = np.median(sizes or [(1, 1)], axis=0)
    return ImageSpec(height=int(height), width=int(width), channels=1 if grey else 3)


def _profile_column(name: str, cells: list[tuple[str, str]], gaps: bool) -> ColumnSpec | str:
    """The spec of a column with these filled cells, or the reason why it is of no use."""
    values = spellings(text for _, text in cells)
    parsed = [parse_number(text) for _, text in cells]
    numbers = [n for n in parsed if n is not None and math.isfinite(n)]
    if len(numbers) == len(cells) and len(set(numbers)) > 1:
        return ColumnSpec(name=name, mean=float(np.mean(numbers)), scale=float(np.std(numbers)))
    if len(numbers) == len(cells) or len(values) + gaps < 2:
        return "it has no two different values in the training rows"

    # Reading these as categories would hide a mistake, and lose the numbers' order. A few codes
    # beside a common word, as in 1, 2, "more", are categories.
    odd = [cell for cell, n in zip(cells, parsed, strict=True) if n is None or not math.isfinite(n)]
    grouped = all(_GROUPED_NUMBER.fullmatch(text) and text.count(".") < 2 for _, text in odd)
    stray = len(odd) <= max(1, len(cells) // 100) or len(set(numbers)) > 10
    if grouped or (stray and len(odd) < len(numbers)):
        origin, text = odd[0]
        raise InvalidInputError(
            f"{origin}: {name!r} is {quoted(text)} in a column of numbers; expected a finite "
            "number written like 1234.5, or an empty cell"
        )
    if len(values) > max(20, len(cells) // 2):
        return "most of its values occur once, as ids do"
    if len(values) > _MAX_CATEGORIES:
        progress.say(
            f"Keeping the {_MAX_CATEGORIES} commonest of {len(values)} values of {name!r}."
        )
    return ColumnSpec(name=name, categories=tuple(sorted(values[:_MAX_CATEGORIES])))


def spellings(texts: Iterable[str]) -> list[str]:
    """The different values, commonest first, each in its commonest spelling."""
    usual: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        usual.setdefault(canonical(text), text)
    return list(usual.values())
