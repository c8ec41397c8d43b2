"""Reading Excel and Parquet files, whose cells have types, as records of text."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conceptserve.errors import ConceptServeError, InvalidInputError, listed, quoted
from conceptserve.tables.cells import canonical
from conceptserve.tables.records import Decimal, Exact, Record, trimmed


class NoSuchSheetError(InvalidInputError):
    """The file lacks the sheet that was asked for."""


class Workbook:
    """One sheet, with each formula's saved result. By default, the first visible one with data."""

    unit = "row"
    usual_decimal: Decimal | None = "point"
    states_names = False

    def __init__(self, path: Path, wanted: str | None = None) -> None:
        """`wanted` is a sheet's name, or else its position from 1."""
        self._path = path
        with self._opened() as book:
            titles = [sheet.title for sheet in book.worksheets]
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet.title for sheet in sheets if any(_sheet_records(sheet))]
        self._sheet, self.notes = filled[0] if filled else None, []
        if wanted is not None:
            known = {str(place): sheet.title for place, sheet in enumerate(sheets, start=1)}
            known |= {canonical(title): title for title in titles}
            if canonical(wanted) not in known:
                raise NoSuchSheetError(
                    f"{path} has no sheet {quoted(wanted)}; "
                    f"expected one of {listed(titles, wanted)}"
                )
            self._sheet = known[canonical(wanted)]
        elif len(filled) > 1:
            self.notes.append(f"only the sheet {self._sheet!r} (choose another with --sheet)")

    def records(self) -> Iterator[Record]:
        if self._sheet is None:
            return
        with self._opened() as book:
            yield from _sheet_records(book[self._sheet])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with _reading(self._path, "an .xlsx workbook"), self._path.open("rb") as file:
            import openpyxl

            with warnings.catch_warnings(action="ignore"):  # it warns about unknown styles
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield book


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state a wrong size
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        if any(cells := [_sheet_cell(value) for value in values]):
            width = max(width, len(cells))  # empty cells at a row's end aren't stored
            yield Record(number, cells + [""] * (width - len(cells)))


def _sheet_cell(value: object) -> str:
    """Excel stores a carriage return as an escape. A category may have been trained with it."""
    if isinstance(value, str):
        return trimmed(value.replace("_x000D_", "\r"), value.strip())
    return cell_text(value)


class ParquetFile:
    """The column names are record 0."""

    unit = "row"
    usual_decimal: Decimal | None = "point"
    states_names = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []

    def records(self) -> Iterator[Record]:
        with _reading(self._path, "a Parquet file"), self._path.open("rb") as source:
            import pyarrow.parquet

            file, number = pyarrow.parquet.ParquetFile(source, buffer_size=2**16), 0
            names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
            yield Record(0, [name.strip() for name in names])
            for batch in file.iter_batches(4096, columns=names, use_threads=False):
                for cells in zip(*map(_column_text, batch.columns), strict=True):
                    number += 1
                    if any(cells):
                        yield Record(number, list(cells))


def _column_text(column: Any) -> list[str]:
    import pyarrow

    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pyarrow.types.is_floating(column.type) or pyarrow.types.is_decimal(column.type):
        # Arrow writes a float32 as 39.1, where Python would write 39.099998474121094.
        return [Exact(text or "") for text in column.cast(pyarrow.string()).to_pylist()]
    return [cell_text(value) for value in column.to_pylist()]


def cell_text(value: object) -> str:
    """A typed cell as the text that a CSV file would hold."""
    if isinstance(value, float):
        return Exact(repr(value).removesuffix(".0"))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return "" if value is None else trimmed(str(value))


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConceptServeError(
            f"reading {kind} needs {error.name}; in the checkout, run `pip install '.[tables]'`"
        ) from error
    except Exception as error:  # the libraries raise many types on damaged files
        raise InvalidInputError(
            f"{path} can't be read as {kind} ({str(error)[:100]}); save it again, or as CSV"
        ) from error
