"""Delimited text files: detecting the encoding and the delimiter, and reading the records."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from conceptserve.errors import InvalidInputError
from conceptserve.tables.cells import canonical
from conceptserve.tables.records import Decimal, Record, trimmed

# A tie goes to the earlier one, since a file with semicolons may have a decimal comma in every
# line.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
_USUAL_DECIMAL: dict[str, Decimal] = {",": "point", ";": "comma"}
_BYTE_ORDER_MARKS = (
    *((mark, "UTF-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "UTF-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)
_SAMPLE = 200  # lines
# The lines of a real cell, such as an address, may by chance each have a row's count of delimiters.
# In a table of at least this many columns, they don't for this many delimiters.
_WIDTH_BEYOND_CHANCE, _DELIMITERS_BEYOND_CHANCE = 4, 10
_UNDECODED = re.compile("[\udc80-\udcff]")
# Text that is really UTF-8. Windows-1252 can be valid UTF-8 by chance, as in "É\xa0", but then it
# decodes to a single unusual character.
_DECODED = re.compile("[\xa0-\u017f\u2000-\u20cf]|[^\x00-\x7f\udc80-\udcff]{2}")
# Text in some other encoding: bytes that Windows-1252 lacks, or more accented letters in a row than
# any Western European word has.
_OTHER_SCRIPT = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udc80-\udcff]{5}")
_RESAVE = "save it as 'CSV UTF-8'"


class DelimitedFile:
    unit = "line"
    states_names = False

    def __init__(self, path: Path, text: str | None = None) -> None:
        """`text` names a column of texts, whose punctuation says nothing about the layout."""
        self._path, self._encoding, self._has_texts = path, _find_encoding(path), bool(text)
        sample = list(islice(self._lines(), _SAMPLE))
        widths = {mark: _usual_width(sample, mark) for mark in _DELIMITERS}
        widths |= _header_widths(sample, text) if text else {}
        self._delimiter = max(_DELIMITERS, key=lambda mark: widths[mark].records)
        if not widths[self._delimiter].records:
            self._delimiter = ","
        self._width = widths[self._delimiter].cells
        self.usual_decimal = _USUAL_DECIMAL.get(self._delimiter)
        self.notes = [self._encoding] if self._encoding != "utf-8-sig" else []
        self.notes += [_DELIMITERS[self._delimiter]] if self._delimiter != "," else []

    def records(self) -> Iterator[Record]:
        """A line with a stray quotation mark fails alone, and the lines after it are read again."""
        number, rest, lines = 1, self._lines(), list[str]()
        while True:
            # The last line that a stray mark took in may itself open a cell of several lines.
            parsed = self._parsed(chain(lines[-1:], rest))
            for lines, cells in parsed:
                if len(lines) > 1 and (cells is None or self._has_stray_quote(lines, cells)):
                    break
                if record := self._record(number, lines, cells):
                    yield record
                number += len(lines)
            else:
                return
            yield Record(number, [], _unclosed_quote(f"to line {number + len(lines) - 1}"))
            yield from self._each_alone(lines[1:-1], number + 1)
            number += len(lines) - 1

    def _each_alone(self, lines: list[str], first: int) -> Iterator[Record]:
        """Reading on from each of these lines could take quadratic time."""
        for number, line in enumerate(lines, start=first):
            taken, cells = next(self._parsed([line, "\n"]))
            if len(taken) > 1:
                yield Record(number, [], _unclosed_quote("past the end of the line"))
            elif record := self._record(number, taken, cells):
                yield record

    def _record(self, number: int, lines: list[str], cells: list[str] | None) -> Record | None:
        """None if all its cells are empty."""
        if "\0" in (whole := "".join(lines)):
            return Record(number, [], "got a NUL character; expected text. Remove it")
        if cells is None:
            most = csv.field_size_limit()
            return Record(number, [], f"got a cell of over {most:,} characters; shorten it")
        own = list(map(str.strip, cells))
        if self._has_texts:
            written = _as_written(whole, self._delimiter)
            own = list(map(trimmed, written if len(written) == len(cells) else cells, own))
        return Record(number, own) if any(own) else None

    def _parsed(self, source: Iterable[str]) -> Iterator[tuple[list[str], list[str] | None]]:
        """Each record's lines and its cells, or None if a cell is too long for the csv module."""
        lines: list[str] = []

        def recorded_lines() -> Iterator[str]:
            for line in source:
                lines.append(line)
                yield line

        reader = csv.reader(recorded_lines(), delimiter=self._delimiter, skipinitialspace=True)
        while True:
            lines = []
            try:
                cells: list[str] | None = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = None
            yield lines, cells

    def _has_stray_quote(self, lines: list[str], cells: list[str]) -> bool:
        """Whether a multi-line record is really several rows, joined by a stray quotation mark."""
        try:
            next(csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return True
        if self._are_whole_rows(lines, cells):
            return True
        if self._has_texts and len(cells) == self._width:
            return False  # a text may well start and end with a line break
        # Two cells that each hold only a quotation mark (a ditto mark) parse as one quoted cell.
        ends = (self._delimiter, "\n", "\r")
        return any(c.startswith(ends) and c.endswith(ends) and self._delimiter in c for c in cells)

    def _are_whole_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Two stray marks can pair up as valid CSV, as in "Dream and a later 5'11"."""
        per_row = self._width - 1
        if not per_row or any(ln.count(self._delimiter) != per_row for ln in lines if ln.strip()):
            return False
        enclosed = sum(cell.count(self._delimiter) for cell in cells)
        is_certain = self._width >= _WIDTH_BEYOND_CHANCE and enclosed >= _DELIMITERS_BEYOND_CHANCE
        return is_certain or len(cells) != self._width

    def _lines(self) -> Iterator[str]:
        try:
            with self._path.open(encoding=self._encoding, newline="") as file:
                # Concatenated files have a byte order mark in the middle. Old ones end in Ctrl-Z.
                yield from (line.strip("\ufeff\x1a") for line in file)
        except UnicodeError as error:
            raise InvalidInputError(
                f"{self._path} starts as {self._encoding} but is damaged or cut short; {_RESAVE}"
            ) from error


def _as_written(record: str, delimiter: str) -> list[str]:
    """The csv module drops the spaces before a cell, and the marks of a quotation that opens it."""
    cell = rf'(?: *"((?:[^"]++|"")*+)" *|([^{delimiter}]*)){delimiter}'
    found = re.findall(cell, record.rstrip("\r\n") + delimiter)
    return [plain or enclosed.replace('""', '"') for enclosed, plain in found]


def _unclosed_quote(reach: str) -> str:
    return f'a quotation mark opens a cell that runs {reach}; close it, or write it as ""'


class _Width(NamedTuple):
    cells: int = 1
    records: int = 0  # that have this many cells


def _usual_width(sample: list[str], delimiter: str) -> _Width:
    """The most common number of cells in a record, ignoring records with only one."""
    widths, start, first = Counter[int](), 0, 0
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # the records before a cell that is too long still count
        for cells in reader:
            lines, start = sample[start : reader.line_num], reader.line_num
            # Rows that a stray quotation mark joins count too, or a decimal comma could win.
            own = [line.count(delimiter) + 1 for line in lines if line.strip()]
            first = first or len(cells)
            are_rows = len(own) > 2 and set(own) == {first}
            widths.update(n for n in (own if are_rows else [len(cells)]) if n > 1)
    return _Width(*widths.most_common(1)[0]) if widths else _Width()


def _header_widths(sample: list[str], name: str) -> dict[str, _Width]:
    """Only a delimiter that gives a header with this name counts. Empty if none does."""
    for line in (line for line in sample if len(line) < csv.field_size_limit()):
        widths = {}
        for mark in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            has_name = canonical(name) in map(canonical, cells)
            widths[mark] = _Width(len(cells), len(cells) - 1) if has_name else _Width(0)
        if any(width.cells for width in widths.values()):
            return widths
    return {}


def _find_encoding(path: Path) -> str:
    """Reads the whole file, since its only accent may be in the last line."""
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8 + 4 * min(even, odd):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"

    good = bad = foreign = nul = 0  # the first line number of each kind
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        for number, line in enumerate(text, start=1):
            nul = nul or number * ("\0" in line)
            if not line.isascii():
                good = good or number * bool(_DECODED.search(line))
                bad = bad or number * bool(_UNDECODED.search(line))
                foreign = foreign or number * bool(_OTHER_SCRIPT.search(line))
            if nul == 1 or (nul and bad):  # otherwise only the row with the NUL fails
                raise InvalidInputError(
                    f"{path} is not text, since line {nul} has a NUL character; expected a CSV, "
                    ".xlsx or Parquet file, unpacked"
                )
    if foreign:
        raise InvalidInputError(
            f"{path}, line {foreign}: the text is not UTF-8, UTF-16 or Windows-1252; {_RESAVE}"
        )
    if good and bad:
        raise InvalidInputError(
            f"{path}, line {bad}: the text is not UTF-8, though line {good} is; retype its "
            f"accents and {_RESAVE}"
        )
    return "Windows-1252" if bad else "utf-8-sig"
