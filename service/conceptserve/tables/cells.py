"""Interpreting a cell's text as a number, a missing value, or a name to compare."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_json

NO_OR_YES = {
    **dict.fromkeys(["0", "no", "n", "false", "absent"], 0),
    **dict.fromkeys(["1", "yes", "y", "true", "present"], 1),
}
TRUTH_WORDS = {"false": 0, "true": 1}
MISSING_WORDS = frozenset(
    {"", "?", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n"}
)
# These mean "missing" only in a numeric column. As categories they may be real values, such as the
# garage type "None".
_NO_NUMBER = MISSING_WORDS | {"none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", ".."}
# Normalising takes quadratic time on a run of combining marks, and can make text 18 times longer.
_MAX_NORMALISED = 1000  # characters


def canonical(text: str) -> str:
    """The form in which column names, categories and labels are compared."""
    if len(text) > _MAX_NORMALISED and len(text := text.strip()) > _MAX_NORMALISED:
        return text
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def canonical_label(text: str) -> str:
    """Also drops a final full stop, since some files end every line with one."""
    return canonical(text).removesuffix(".")


def matches(column: str, pattern: str) -> bool:
    """Whether `pattern` is the column's name, or matches it as has_* does."""
    column, pattern = canonical(column), canonical(pattern)
    return column == pattern or fnmatchcase(column, pattern)


def as_text(value: object) -> str:
    """Drops a float's ".0", since JSON turns the category "3" into the number 3.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def as_texts(numbers: list[float]) -> list[str]:
    """The `repr` of each, several times faster."""
    joined = to_json(numbers, inf_nan_mode="null").decode()[1:-1]
    texts = joined.split(",") if numbers else []
    if "e" in joined or "n" in joined or "0.0000" in joined:  # JSON spells these differently
        pairs = zip(texts, numbers, strict=True)
        return [text if 1e-4 <= abs(number) < 1e15 else repr(number) for text, number in pairs]
    return texts


def is_missing(value: object) -> bool:
    if isinstance(value, str):
        return canonical(value) in MISSING_WORDS
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing_number(value: object) -> bool:
    return canonical(value) in _NO_NUMBER if isinstance(value, str) else is_missing(value)


def parse_number(value: object) -> float | None:
    """The value as a number, or None if it isn't one."""
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, str) and "_" not in value:  # float() would read "1_2" as 12
        try:
            return float(value)
        except ValueError:
            return None
    return None


def parse_numbers(values: Sequence[Any]) -> Sequence[float | None]:
    """`parse_number` for each value, but several times faster if they are all numbers."""
    with suppress(TypeError, ValueError):
        types = set(map(type, values))
        if types == {float} or (types == {str} and "_" not in "".join(values)):
            return list(map(float, values))
    return list(map(parse_number, values))
