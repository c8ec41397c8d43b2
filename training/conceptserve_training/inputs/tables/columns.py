"""Deciding from the training rows whether each column holds numbers, dates or categories."""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import islice

from conceptserve.bundle.manifest import ColumnSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.amounts import parse_amount
from conceptserve.tables.cells import parse_number
from conceptserve.tables.dates import fitting_orders, parse_date
from conceptserve.tables.notations import interpretations, is_number
from conceptserve.tables.records import Decimal
from conceptserve_training import progress
from conceptserve_training.data.column import Column
from conceptserve_training.data.dataset import Example
from conceptserve_training.inputs.tables.categories import categorical_column
from conceptserve_training.inputs.tables.free_text import free_text_advice
from conceptserve_training.inputs.tables.numbers import CONSTANT, numeric_column
from conceptserve_training.recipe import Recipe

_DATE_SAMPLE = 20  # values, most of which must be dates before the rest are tried
_PADDED = re.compile(r"0\d+")


def profile_table(
    examples: Sequence[Example], without: Container[str] = (), recipe: Recipe | None = None
) -> TableSpec:
    columns = []
    for name in [name for name in examples[0].cells or () if name not in without]:
        column = _profile(Column(name, examples, recipe or Recipe()))
        if isinstance(column, str):
            progress.warn(f"Leaving out the column {name!r}: {column}.")
        else:
            columns.append(column)
    if shares := [f"{c.name!r} {c.blanks / len(examples):.1%}" for c in columns if c.blanks]:
        progress.say(f"Missing in training: {', '.join(shares[:30])}.")
    advice = free_text_advice(examples, without)
    if not columns:
        raise InvalidInputError(
            "the table has no usable column besides its label" + f". {advice}" * bool(advice)
        )
    if advice:
        progress.warn(f"{advice}. The other columns are then not inputs.")
    return TableSpec(columns=tuple(columns))


def _profile(column: Column) -> ColumnSpec | str:
    """Returns the column's spec, or the reason to leave it out."""
    if column.declared == "category":
        return categorical_column(column)
    numbers, words = dict[str, float](), list[str]()
    for text in column.counts:
        if column.markers.among_numbers(text):
            continue
        if (number := parse_number(text)) is not None and math.isfinite(number):
            numbers[text] = number
        else:
            words.append(text)
    real = [text for text, number in numbers.items() if number not in column.markers.numbers]
    if column.is_declared_a_date:
        return _as_dates(column, [*real, *words])
    if not column.declared and not real and _are_mostly_dates(words):
        try:
            return _as_dates(column, words)
        except InvalidInputError as error:
            progress.warn(
                f"{column.name!r} isn't read as dates, so no new date will match. {error}."
            )

    unit, decimal, amounts = _amounts(column, words, real)
    numbers, words = numbers | amounts, [text for text in words if text not in amounts]
    if words:
        _require_no_stray_words(column, numbers, words)
        return categorical_column(column)
    if len(distinct := set(numbers.values())) == 1 and distinct - column.markers.numbers:
        # One number among blanks is a tick in a box.
        return CONSTANT if len(numbers) == len(column.counts) else categorical_column(column)
    if not column.declared and (padded := next(filter(_PADDED.fullmatch, numbers), None)):
        progress.warn(
            f"{column.name!r} is read as numbers, but {quoted(padded)} looks like a code. If it "
            f"is one, pass {column.fix('category')}."
        )
    return numeric_column(column, numbers, ColumnSpec(name=column.name, unit=unit, decimal=decimal))


def _are_mostly_dates(words: Sequence[str]) -> bool:
    sample = list(islice(words, _DATE_SAMPLE))
    return 2 * sum(bool(fitting_orders([text])) for text in sample) > len(sample)


def _as_dates(column: Column, texts: Sequence[str]) -> ColumnSpec | str:
    order = column.date_order(texts)
    days = {text: day for text in texts if (day := parse_date(text, order)) is not None}
    return numeric_column(column, days, ColumnSpec(name=column.name, dates=order))


def _amounts(
    column: Column, words: Sequence[str], plain: Sequence[str]
) -> tuple[str | None, Decimal, dict[str, float]]:
    """The column's unit and its decimal mark, and the number in each word that has that unit."""
    found = {text: amount for text in words if (amount := parse_amount(text))}
    units: Counter[str] = Counter()
    for text, amount in found.items():
        if amount.is_money_or_percent or (amount.unit and column.declared):
            units[amount.unit] += column.counts[text]
    # Negative numbers such as (7) and 7- have no unit.
    is_signed = bool(plain) and any(
        not one.unit and text[-1] in ")-" for text, one in found.items()
    )
    if not units and not is_signed:
        return None, "point", {}
    unit, count = units.most_common(1)[0] if units else ("", 0)
    found = {text: amount for text, amount in found.items() if amount.unit in (unit, "")}
    is_money = unit != "%" and any(amount.is_money_or_percent for amount in found.values())
    # A rare 5% may mean 0.05 like the numbers around it, and a rare 1O is a typo.
    if unit and not is_money and count < sum(column.counts[text] for text in plain):
        return None, "point", {}

    shown = {
        mark: text for text, one in found.items() if len(one.numbers) == 1 for mark in one.numbers
    }
    if len(shown) > 1:
        raise column.error(
            shown["comma"], f" among amounts such as {quoted(shown['point'])}; use one decimal mark"
        )
    decimal = next(iter(shown), column.examples[0].decimal)
    numbers = {}
    for text, amount in found.items():
        if (number := amount.number(decimal)) is None:
            raise column.error(
                text, ", and no amount shows the decimal mark; pass --decimal point or comma"
            )
        numbers[text] = number
    for text in plain if decimal == "comma" and not column.declared else ():
        if len(set(interpretations(text).values())) > 1:
            raise column.error(
                text, f" among amounts with a decimal comma; pass {column.fix('number')}"
            )
    return unit, decimal or "point", numbers


def _require_no_stray_words(column: Column, numbers: dict[str, float], words: list[str]) -> None:
    """A few words among many numbers are probably typos.

    Reading the column as categories would hide them, and lose the numbers' order. But codes such as
    1, 2, "more" are categories.
    """
    in_words, in_numbers = (sum(column.counts[text] for text in own) for own in (words, numbers))
    distinct = len(set(numbers.values()))
    are_typos = in_words <= max(1, (in_words + in_numbers) // 100) or distinct > 10
    infinite = [text for text in words if parse_number(text) is not None]
    if column.declared or (numbers and infinite) or (are_typos and in_words < in_numbers):
        raise column.error(
            infinite[0] if infinite else min(words, key=is_number),
            " in a column of numbers; expected a finite number, or an empty cell. Correct it, or "
            f"name it with --missing. If the column holds codes, pass {column.fix('category')}, "
            f"or leave it out with --without {column.name!r}",
        )
    with_units = [text for text in words if parse_amount(text)]
    if len(words) > 5 and 2 * len(with_units) > len(words):
        progress.warn(
            f"{column.name!r} has values such as {quoted(with_units[0])}, which aren't read as "
            f"numbers. If they are numbers with one unit, pass {column.fix('number')}."
        )
    elif distinct > 3:
        progress.warn(
            f"{column.name!r} is read as categories, since it has {listed(words, limit=3)} among "
            "its numbers. If that means missing, name it with --missing."
        )
