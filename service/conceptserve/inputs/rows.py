"""Table rows to raw feature vectors. Scaling and one-hot encoding happen inside the graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from conceptserve.bundle.manifest import TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.cell_readers import (
    NO_CATEGORY,
    UNSEEN_CATEGORY,
    CategoryReader,
    NumberReader,
    cell_value,
    reader_for,
)
from conceptserve.inputs.raw import Cells, LazyRow
from conceptserve.tables.cells import as_text, canonical, parse_numbers

__all__ = ["NO_CATEGORY", "UNSEEN_CATEGORY", "RowEncoder", "cell_value"]

_NO_NUMBERS = (math.inf, 0)


class RowEncoder:
    """Encodes rows for one model. Immutable, so any thread may use it."""

    def __init__(self, spec: TableSpec, has_neutral_blanks: bool = False) -> None:
        """A neutral blank adds nothing to a model's sum, while any other counts as the mean."""
        self._has_neutral_blanks = has_neutral_blanks
        self._columns = columns = spec.columns
        self.names = [column.name for column in columns]
        self._readers = list(map(reader_for, columns))
        self._low, self._high = np.array([reader.limits for reader in self._readers], float).T
        self._categorical = np.array([bool(column.categories) for column in columns])
        self._has_categories = bool(self._categorical.any())
        self._blanks = np.array([reader.blank for reader in self._readers], float)
        self._takes_nan = np.array([column.has_missing_level for column in columns])
        self._has_missing_levels = bool(self._takes_nan.any())
        # The columns in which a packed number is not always its own feature.
        self._converted = [
            (index, reader)
            for index, reader in enumerate(self._readers)
            if isinstance(reader, NumberReader) and (reader.column.origin or reader.blank_numbers)
        ]
        # The limits within which a number in a row is its own feature.
        self._plain = [
            _NO_NUMBERS if column.categories or column.dates else reader.limits
            for column, reader in zip(columns, self._readers, strict=True)
        ]
        for index, _ in self._converted:
            self._plain[index] = _NO_NUMBERS

    def from_row(self, row: Mapping[str, object]) -> tuple[np.ndarray, dict[int, str]]:
        """Returns the features, and a warning by column index for each value filled in."""
        try:
            values = [row[name] for name in self.names]
        except KeyError:
            values = self._match_loosely(row)
        else:
            if len(row) > len(values) and self.has_other_spelling(row):
                values = self._match_loosely(row)
        features: list[float] = []
        warnings = {}
        for value, (low, high) in zip(values, self._plain, strict=True):
            if type(value) is float and low <= value <= high:
                features.append(value)
                continue
            index = len(features)
            column, reader = self._columns[index], self._readers[index]
            if reader.is_missing(value):
                features.append(reader.blank)
                used = _used_for_blank(reader, self._has_neutral_blanks)
                warnings[index] = f"{column.name!r} is missing; used {used}"
                continue
            features.append(reader.feature(value))
            if column.categories and features[-1] == NO_CATEGORY:
                features[-1] = UNSEEN_CATEGORY if column.has_missing_level else NO_CATEGORY
                warnings[index] = (
                    f"{column.name!r} is {quoted(value)}, which is not one of "
                    f"{listed(column.categories)}; used no category"
                )
        return np.array(features, np.float32), warnings

    def from_features(self, values: Sequence[float]) -> np.ndarray:
        if len(values) != len(self._columns):
            raise InvalidInputError(
                f"got {len(values)} values; expected {len(self._columns)}, for the columns "
                f"{listed(self.names)}"
            )
        features = self._as_sent(self._unpacked(np.asarray(values, np.float64)))
        if np.count_nonzero(valid := self._are_valid(features)) < len(features):
            index = int(valid.argmin())
            column = self._columns[index]
            expected = "days since 1970" if column.dates else self._readers[index].expected
            raise InvalidInputError(
                f"value {index} ({column.name!r}) is {values[index]:g}; expected {expected}"
            )
        return features.astype(np.float32)

    def from_array(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """N × columns as a float32 copy, and which of its rows are valid."""
        return self._checked(self._unpacked(table))

    def from_rows(self, rows: Sequence[Mapping[str, object]]) -> tuple[np.ndarray, np.ndarray]:
        """As `from_array`, a column at a time. A row that needs a warning counts as invalid."""
        names, width = self.names, len(self.names)
        rows = [{} if len(r) > width and self.has_other_spelling(r) else r for r in rows]
        by_row = [r.cells(names) if isinstance(r, LazyRow) else [*map(r.get, names)] for r in rows]
        return self._from_cells(zip(*by_row, strict=True), len(rows))

    def from_columns(
        self, columns: Mapping[str, Cells], count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """As `from_rows`. None if a column is absent or given twice, which `from_row` reports."""
        names = self.names
        if self.has_other_spelling(columns):
            wanted = self._spellings[1]
            given = [(key, name) for name in columns if (key := canonical(name)) in wanted]
            if not len(given) == len(spelled := dict(given)) == len(names):
                return None
            names = [spelled[canonical(name)] for name in names]
        if not all(map(columns.__contains__, names)):
            return None
        return self._from_cells(map(columns.__getitem__, names), count)

    def read_back(self, features: np.ndarray, index: int) -> float | str | None:
        return cell_value(self._columns[index], features[index])

    def _from_cells(
        self, columns: Iterable[Sequence[object] | np.ndarray], count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        table = np.empty((len(self.names), count))
        for index, cells in enumerate(columns):
            is_plain = self._plain[index] is not _NO_NUMBERS
            if is_plain and isinstance(cells, np.ndarray):
                table[index] = cells
            elif is_plain and self._columns[index].unit is None:
                table[index] = parse_numbers(cast(Sequence[object], cells))
            else:
                table[index] = _features_or_nan(self._readers[index], cells)
        return self._checked(table.T)

    def _unpacked(self, numbers: np.ndarray) -> np.ndarray:
        """The features for … × columns of packed numbers, which are in the user's units."""
        if self._converted:
            numbers = numbers.astype(np.float64)
            for index, reader in self._converted:
                own = numbers[..., index]
                is_blank = np.isin(own, list(reader.blank_numbers))
                numbers[..., index] = np.where(is_blank, reader.blank, own - reader.column.origin)
        if self._has_missing_levels and (is_nan := np.isnan(numbers)).any():
            return np.where(is_nan & self._takes_nan, self._blanks, numbers)
        return numbers

    def _checked(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (valid := self._are_valid(table := self._as_sent(table))).all():
            table = np.where(valid, table, 0)
        return table.astype(np.float32, order="C"), np.asarray(valid.all(1))

    def _as_sent(self, features: np.ndarray) -> np.ndarray:
        """A category's index must be whole only after rounding to float32, as it is on the wire."""
        if not self._has_categories:
            return features
        with np.errstate(over="ignore"):
            return features.astype(np.float32)

    def _are_valid(self, features: np.ndarray) -> np.ndarray:
        """For each of … × columns."""
        valid: np.ndarray = (features >= self._low) & (features <= self._high)  # false for NaN
        if self._has_categories:
            valid &= ~self._categorical | (features == np.floor(features))
        return valid

    def has_other_spelling(self, names: Iterable[str]) -> bool:
        """Whether any name is a column's in another spelling. Only `from_row` checks such rows."""
        exact, loose = self._spellings
        return any(canonical(name) in loose for name in names if name not in exact)

    @cached_property
    def _spellings(self) -> tuple[frozenset[str], frozenset[str]]:
        return frozenset(self.names), frozenset(map(canonical, self.names))

    def _match_loosely(self, row: Mapping[str, object]) -> list[object]:
        """Two spellings of one column must have the same value, since either could be meant."""
        wanted, found = self._spellings[1], dict[str, str]()
        for name in row:
            if (key := canonical(name)) in wanted and found.setdefault(key, name) != name:
                _require_same_value(row, *sorted([found[key], name]))
        keys = list(map(canonical, self.names))
        if absent := [name for name, key in zip(self.names, keys, strict=True) if key not in found]:
            raise InvalidInputError(
                f"no value for {listed(absent)}; expected every column (null if unknown), "
                f"got {listed(row, near=absent[0]) or 'none'}"
            )
        return [row[found[key]] for key in keys]


def _require_same_value(row: Mapping[str, object], one: str, other: str) -> None:
    if as_text(row[one]) != as_text(row[other]):
        raise InvalidInputError(
            f"got {quoted(one)} as {quoted(row[one])} and {quoted(other)} as {quoted(row[other])}; "
            "expected one value for each column, whatever the case of its name. Leave one out"
        )


def _features_or_nan(
    reader: CategoryReader | NumberReader, cells: Sequence[object] | np.ndarray
) -> list[float] | np.ndarray:
    """Reads each distinct text or number once."""
    if isinstance(cells, np.ndarray):
        distinct, places = np.unique(cells, return_inverse=True)
        return np.array([_feature_or_nan(reader, cell) for cell in distinct.tolist()])[places]
    known = {text: _feature_or_nan(reader, text) for text in {c for c in cells if type(c) is str}}
    return [known[cell] if type(cell) is str else _feature_or_nan(reader, cell) for cell in cells]


def _feature_or_nan(reader: CategoryReader | NumberReader, value: object) -> float:
    """NaN for a value that needs a warning or an error."""
    try:
        feature = math.nan if reader.is_missing(value) else reader.feature(value)
    except InvalidInputError:
        return math.nan
    return math.nan if reader.column.categories and feature == NO_CATEGORY else feature


def _used_for_blank(reader: CategoryReader | NumberReader, is_neutral: bool) -> str:
    column = reader.column
    if column.has_missing_level:
        return "what the model learned about missing values"
    if column.categories:
        return "no category"
    if is_neutral:
        return "the average of its effects"
    if column.dates or column.origin:
        return f"the mean, {as_text(cell_value(column, np.float32(round(column.mean))))}"
    return f"the mean, {column.mean:.4g}"
