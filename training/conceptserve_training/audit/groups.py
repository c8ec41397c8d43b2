"""Dividing examples into groups by one column of their table."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import (
    as_text,
    canonical,
    is_missing,
    is_missing_number,
    parse_number,
)
from conceptserve_training.data.concepts import match_columns
from conceptserve_training.data.dataset import Example

_MAX_GROUPS = 8  # besides that of the missing values
_RANGES = 4  # for a column with more numbers than that
_MISSING, _OTHERS = "(missing)", "(others)"


class Groups(NamedTuple):
    column: str
    names: list[str]
    members: np.ndarray  # for each example, an index into `names`


def find_columns(wanted: Sequence[str], examples: Sequence[Example]) -> list[str]:
    if wanted and examples[0].cells is None:
        raise InvalidInputError(
            f"--protected: got {quoted(wanted[0])}, but the data has no columns; expected a table. "
            "List the examples in a CSV file, with their paths or texts, labels and that column"
        )
    return match_columns(wanted, list(examples[0].cells or ()), "--protected")


def group_by(column: str, examples: Sequence[Example]) -> Groups:
    cells = [(example.cells or {}).get(column, "") for example in examples]
    texts = Counter(cells)
    found = _ranges(texts) or _categories(column, texts)
    names = [*dict.fromkeys(found.values()), *[_MISSING] * (len(found) < len(texts))]
    if len(names) < 2:
        raise InvalidInputError(
            f"--protected: {column!r} has only the group {listed(names)} in these examples; "
            "expected two or more. Name another column, or another --split"
        )
    return Groups(column, names, np.array([names.index(found.get(c, _MISSING)) for c in cells]))


def _ranges(texts: Counter[str]) -> dict[str, str]:
    """Each number's group, in ascending order. Empty if the column isn't one of numbers."""
    parsed = {text: parse_number(text) for text in texts if not is_missing_number(text)}
    numbers = {text: number for text, number in parsed.items() if number is not None}
    if not numbers or len(numbers) < len(parsed):
        return {}
    values = np.repeat(list(numbers.values()), [texts[text] for text in numbers])
    distinct = tops = np.unique(values)
    if len(distinct) > _MAX_GROUPS:
        tops = np.unique(np.quantile(values, np.arange(1, _RANGES + 1) / _RANGES, method="lower"))
        if len(tops) == 1:  # most examples have the highest value
            tops = distinct[-2:]
    bottoms = distinct[np.append(0, distinct.searchsorted(tops[:-1], "right"))]
    ends = zip(bottoms.tolist(), tops.tolist(), strict=True)
    names = [" to ".join(dict.fromkeys(map(as_text, pair))) for pair in ends]
    ascending = sorted(numbers, key=numbers.__getitem__)
    return {text: names[tops.searchsorted(numbers[text])] for text in ascending}


def _categories(column: str, texts: Counter[str]) -> dict[str, str]:
    """Each value's group, most common first. A group has its most common spelling as its name."""
    keys = {text: canonical(text) for text, _ in texts.most_common() if not is_missing(text)}
    sizes, spellings = Counter[str](), dict[str, str]()
    for text, key in keys.items():
        sizes[key] += texts[text]
        spellings.setdefault(key, text.strip())
    if len(sizes) > max(20, texts.total() // 2):
        raise InvalidInputError(
            f"--protected: {column!r} has {len(sizes)} different values in {texts.total()} "
            "examples; expected a few groups, or numbers. Name another column"
        )
    kept = sizes.most_common(_MAX_GROUPS - (len(sizes) > _MAX_GROUPS))
    ranks = {key: rank for rank, (key, _) in enumerate(kept)}
    ordered = sorted(keys, key=lambda text: ranks.get(keys[text], len(ranks)))
    return {text: spellings[keys[text]] if keys[text] in ranks else _OTHERS for text in ordered}
