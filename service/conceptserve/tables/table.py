"""Reading any supported table file as rows by column name. Anything ambiguous is an error."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import Field

from conceptserve.bundle.manifest import TableSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.files import JSON_LINES_SUFFIXES
from conceptserve.tables import headers
from conceptserve.tables.amounts import parse_amount
from conceptserve.tables.cells import canonical, matches
from conceptserve.tables.delimited import DelimitedFile
from conceptserve.tables.json_lines import JsonLinesFile
from conceptserve.tables.notations import (
    ColumnNotation,
    Notation,
    choose_notations,
    normalise_number,
)
from conceptserve.tables.records import Decimal, Record, RecordFile, Trimmed
from conceptserve.tables.typed_files import NoSuchSheetError, ParquetFile, Workbook

_SAMPLE = 100  # records in which to find the header
_CHUNK = 512
_TOTALS = frozenset({"total", "totals", "total:", "grand total", "sum"})


@dataclass(frozen=True)
class Hints:
    """What the user may have to supply because the file doesn't show it."""

    columns: tuple[str, ...] = ()  # if it has no header
    decimal: Decimal | None = None
    # Written only if it is set, since a checkpoint's hints can be part of a run's hash.
    sheet: Annotated[str | None, Field(exclude_if=lambda sheet: sheet is None)] = None
    # The column of texts, if it differs from the one that the model was trained on.
    text: Annotated[str | None, Field(exclude_if=lambda text: text is None)] = None


NO_HINTS = Hints()


class Table:
    """Reads the file once to detect its layout, and again for `rows`, in constant memory.

    With a model's `spec`, the header is the record that has its columns, and only its numeric
    columns are rewritten. A column with no name, such as a data frame's index, is left out.

    The cells of the column that `text` names are given exactly as they were written.
    """

    def __init__(
        self,
        path: Path,
        hints: Hints = NO_HINTS,
        spec: TableSpec | None = None,
        *,
        is_numeric: Mapping[str, bool] | None = None,  # by name or pattern, where the user said
        missing: Sequence[str] = (),  # further cells that a column of numbers may hold
        records: RecordFile | None = None,  # to read in place of the file, which `path` then names
        text: str | None = None,
    ) -> None:
        self.path, self._file = path, records or _open(path, hints.sheet, text)
        self._is_a_file, self._is_numeric = records is None, is_numeric or {}
        self._missing = set(map(canonical, missing))
        self.decimal = hints.decimal  # of its amounts, such as 1.200 €; None if nothing shows it
        self.notes = list(self._file.notes)
        self._names, self._start = self._find_names(hints, spec, text)
        places = {canonical(name): index for index, name in enumerate(self._names)}
        self._text = places.get(canonical(text)) if text else None
        self.text_column = None if self._text is None else self._names[self._text]  # its spelling
        self.columns = [name for name in self._names if name]
        self._totals: int | None = None  # the line of a final row of totals
        self._notations = self._scan_columns(hints, spec)

    def place(self, line: int) -> str:
        return f"{self.path}, {self._file.unit} {line}"

    def rows(self) -> Iterator[tuple[int, dict[str, str] | InvalidInputError]]:
        """Yields each line number with its row, or with that row's error."""
        for line, cells, problem in self._records():
            try:
                yield line, self._row(cells, problem)
            except InvalidInputError as error:
                yield line, error

    def good_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        for line, row in self.rows():
            if isinstance(row, InvalidInputError):
                raise InvalidInputError(f"{self.place(line)}: {row}")
            yield line, row

    def _row(self, cells: list[str], problem: str) -> dict[str, str]:
        if problem:
            raise InvalidInputError(problem)
        for index, notation in self._notations.items():
            try:
                cells[index] = normalise_number(cells[index], notation)
            except InvalidInputError as error:
                raise InvalidInputError(f"{self._names[index]!r} {error}") from None
        if self._text is not None and isinstance(cell := cells[self._text], Trimmed):
            cells[self._text] = cell.written
        row = dict(zip(self._names, cells, strict=False))
        row.pop("", None)
        return row

    def _records(self) -> Iterator[Record]:
        names, width = self._names, len(self._names)
        for record in islice(self._file.records(), self._start, None):
            cells = record.cells
            if record.line == self._totals:
                return
            if not record.problem and (len(cells) < width or any(cells[width:])):
                fix = "; put quotes around a cell that holds the delimiter" * (len(cells) > width)
                yield record._replace(
                    problem=f"got {len(cells)} values; expected {width}, for the columns "
                    f"{listed(self.columns)}{fix}"
                )
            elif cells[:width] != names or not self._is_a_file:  # joined files repeat their header
                yield record

    def _find_names(
        self, hints: Hints, spec: TableSpec | None, text: str | None
    ) -> tuple[list[str], int]:
        """The column names, and the number of records before the first data row."""
        sample = list(islice(self._file.records(), _SAMPLE))
        if not sample:
            raise InvalidInputError(f"{self.path} is empty; expected a header, and then rows")
        if sample[0].problem:
            raise InvalidInputError(f"{self.place(sample[0].line)}: {sample[0].problem}")
        if self._file.states_names:
            names, where, titles, start = sample[0].cells, str(self.path), 0, 1
        elif hints.columns:
            names, where = [name.strip() for name in hints.columns], "--columns"
            titles = start = headers.find_first_row(sample, names)
        else:
            expected = [column.name for column in spec.columns] if spec else []
            expected += [text] if text else []
            titles = headers.find_header(sample, expected)
            header, start = sample[titles], titles + 1
            names = [" ".join(cell.split()) for cell in header.cells]
            where, rows = self.place(header.line), sample[start:]
            if self._file.usual_decimal != "point" and headers.has_row_names(header, rows):
                # Not if comma-separated: the extra cell may come from a decimal comma.
                names.insert(0, "")
            is_known = set(map(canonical, expected)) & set(map(canonical, names))
            if not is_known and headers.looks_like_data(header, rows):
                raise InvalidInputError(
                    f"{where}: got {listed(names, limit=4)}, which looks like data; expected the "
                    f"columns' names. If it has none, give all {len(names)} with --columns A,B,…"
                )
        if titles:
            self.notes.append(f"skipping up to {self._file.unit} {sample[titles - 1].line}")
        _require_distinct(names, where)
        while names and not names[-1] and not hints.columns:
            names.pop()
        for index in (index for index, name in enumerate(names) if not name):
            if any(any(record.cells[index : index + 1]) for record in sample[start:]):
                self.notes.append(f"leaving out column {index + 1}, which has no name")
        return names, start

    def _scan_columns(self, hints: Hints, spec: TableSpec | None) -> dict[int, Notation]:
        """Finds any row of totals, and returns the notation of each column that needs rewriting."""
        columns = [ColumnNotation() for _ in self._names]
        recent: list[Record] = []
        amount_marks: set[Decimal] = set()
        records = (record for record in self._records() if not record.problem)
        while chunk := list(islice(records, _CHUNK)):
            if self._text is not None:  # a text is never a number, or a word for a total
                for record in chunk:
                    record.cells[self._text] = ""
            if not recent:
                amount_marks = _marks_of_amounts(chunk)
            recent = [*recent[-_SAMPLE:], *chunk]
            by_column = zip(*(record.cells for record in chunk), strict=False)
            for column, cells in zip(columns, by_column, strict=False):
                known = self._missing
                column.add([c for c in cells if canonical(c) not in known] if known else cells)
        totals = [r.line for r in recent if any(cell.lower() in _TOTALS for cell in r.cells)]
        is_last_row = len(recent) > 2 and totals == [recent[-1].line]
        if is_last_row and not _total_is_a_category(recent[-1], spec):
            self._totals = totals[0]
            self.notes.append(f"skipping the totals in {self._file.unit} {totals[0]}")

        certain = (c.decimal for c in columns if c.is_certain and c.is_numeric)
        marks = amount_marks or set(filter(None, certain))
        if not self.decimal and len(marks) < 2:
            usual = self._file.usual_decimal
            self.decimal = next(iter(marks), usual if usual == "point" else None)
        wanted = spec and {canonical(c.name) for c in spec.columns if not c.categories}
        notations = {}
        for index, notation in enumerate(choose_notations(columns, self._file.usual_decimal)):
            name, column = self._names[index], columns[index]
            notation = Notation(hints.decimal) if hints.decimal else notation
            is_numeric = column.is_numeric if wanted is None else canonical(name) in wanted
            for pattern, is_said_to_be in self._is_numeric.items():
                is_numeric = is_said_to_be if matches(name, pattern) else is_numeric
            if name and index != self._text and is_numeric and column.needs_rewriting(notation):
                notations[index] = notation
        if commas := [self._names[i] for i, one in notations.items() if one.decimal == "comma"]:
            self.notes.append(f"decimal commas in {listed(commas)}")
        return notations


def _require_distinct(names: Sequence[str], where: str) -> None:
    spellings = defaultdict(list)
    for name in filter(None, names):
        spellings[canonical(name)].append(name)
    if repeated := [own[0] for own in spellings.values() if len(set(own)) < len(own)]:
        raise InvalidInputError(
            f"{where}: got {listed(repeated)} more than once; expected a different name for "
            "each column. If the file has no header, give the names with --columns A,B,…"
        )
    if alike := [name for own in spellings.values() if len(own) > 1 for name in own]:
        raise InvalidInputError(
            f"{where}: got the columns {listed(alike)}; expected names that differ in more than "
            "case, since callers may write them in any case. Rename one of each pair"
        )


def _marks_of_amounts(records: Sequence[Record]) -> set[Decimal]:
    """The decimal marks that amounts show, as $1.50 does and $1.500 doesn't."""
    amounts = map(parse_amount, {cell for record in records for cell in record.cells})
    shown = (one.numbers for one in amounts if one and one.is_money_or_percent)
    return {mark for marks in shown if len(marks) == 1 for mark in marks}


def _total_is_a_category(record: Record, spec: TableSpec | None) -> bool:
    """Whether the record's word for "total" is really one of the model's categories."""
    known = (
        {canonical(name) for column in spec.columns for name in column.categories} if spec else ()
    )
    return any(cell.lower() in _TOTALS and cell.lower() in known for cell in record.cells)


def _open(path: Path, sheet: str | None, text: str | None) -> RecordFile:
    """Chooses the reader by the file's first bytes, and only for JSON lines by its suffix."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InvalidInputError(f"can't read {path}: {error.strerror}") from error
    if start == b"\xd0\xcf\x11\xe0":
        raise InvalidInputError(
            f"{path} is an old or encrypted Excel file; save it as plain .xlsx, or as CSV"
        )
    if start == b"PK\x03\x04":
        return Workbook(path, sheet)
    if sheet is not None:
        raise NoSuchSheetError(f"{path} is not a workbook, so it has no sheets; leave out --sheet")
    if start == b"PAR1":
        return ParquetFile(path)
    is_json = path.suffix.lower() in JSON_LINES_SUFFIXES
    return JsonLinesFile(path) if is_json else DelimitedFile(path, text)
