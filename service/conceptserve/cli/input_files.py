"""Reading the inputs named on the command line: images, rows, and folders of either."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from conceptserve.bundle.manifest import ColumnSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.files import (
    IMAGE_SUFFIXES,
    JSON_LINES_SUFFIXES,
    TABLE_SUFFIXES,
    files_under,
    is_dicom,
    is_image,
)
from conceptserve.inputs.raw import RawInput
from conceptserve.results import Column
from conceptserve.tables import table as tables
from conceptserve.tables.cells import canonical

ROW_SUFFIXES = TABLE_SUFFIXES | {".json", *JSON_LINES_SUFFIXES}


class Item(NamedTuple):
    source: str  # the file and line, for messages
    value: Path | Mapping[str, object] | RawInput | InvalidInputError
    is_text: bool = False  # a row whose names and cells are all text, and so needs no converting
    row: Mapping[str, object] | None = None  # that a text was taken from

    @property
    def text(self) -> str | None:
        return self.value.value if isinstance(self.value, RawInput) else None


def holds_rows(argument: str) -> bool:
    return argument.lstrip().startswith("{") or Path(argument).suffix.lower() in ROW_SUFFIXES


class InputReader:
    """Yields an error in place of a bad input, so that the other inputs are still read."""

    def __init__(
        self,
        hints: tables.Hints = tables.NO_HINTS,
        columns: Sequence[Column] | None = None,  # the model's columns if known; empty for images
        also: Sequence[str] = (),  # other columns that a table must have
        without: Path | None = None,  # a file to skip in a folder
    ) -> None:
        self._hints, self._without = hints, without and without.resolve()
        specs = tuple(ColumnSpec(name=c.name, categories=c.categories) for c in columns or ())
        self._spec = TableSpec(columns=specs) if specs else None
        self._needed = [*(column.name for column in specs), *also]
        self._suffixes = ROW_SUFFIXES - {".txt"} if columns else IMAGE_SUFFIXES
        self._holds = "tables" if specs else "images"
        if columns is None:
            self._suffixes = ROW_SUFFIXES | IMAGE_SUFFIXES

    def read(self, argument: str) -> Iterator[Item]:
        try:
            item = None
            for item in self._read(argument):
                yield item
            if item is None:
                raise InvalidInputError("it has no rows")
        except InvalidInputError as error:  # the item's source names the file already
            message = str(error).removeprefix(f"{Path(argument)} is ")
            yield Item(argument, InvalidInputError(message.removeprefix(f"{Path(argument)}, ")))
        except OSError as error:
            yield Item(argument, InvalidInputError(f"can't read it: {error.strerror}"))

    def _read(self, argument: str) -> Iterator[Item]:
        path = Path(argument)
        if argument.lstrip().startswith("{"):
            yield Item("row", _json_row(argument))
        elif path.is_dir():
            yield from self._folder(path)
        elif not path.is_file():
            raise InvalidInputError(
                "no such file; expected an image, a table, a JSON file or row, or a folder"
            )
        elif path.suffix.lower() == ".json":
            parsed = _parse_json(path.read_bytes())
            for number, row in enumerate(parsed if isinstance(parsed, list) else [parsed], 1):
                yield Item(f"{path}, row {number}", _as_row(row))
        elif path.suffix.lower() in JSON_LINES_SUFFIXES:
            with path.open("rb") as lines:
                for number, line in enumerate(lines, start=1):
                    if line.strip():
                        yield Item(f"{path}, line {number}", _json_row(line))
        elif holds_rows(argument) or (self._spec and not is_image(path)):
            yield from self._table(path)
        else:
            yield Item(argument, path)

    def _folder(self, folder: Path) -> Iterator[Item]:
        found = False
        for file in files_under(folder):
            if self._is_input(file) and file.resolve() != self._without:
                found = True
                yield from self.read(str(file))
        if not found:
            raise InvalidInputError(f"the folder holds no {self._holds}")

    def _is_input(self, file: Path) -> bool:
        return file.suffix.lower() in self._suffixes or (not self._spec and is_dicom(file))

    def _open_table(self, path: Path) -> tables.Table:
        return tables.Table(path, self._hints, self._spec)

    def _table(self, path: Path) -> Iterator[Item]:
        table = self._open_table(path)
        if table.notes:
            typer.echo(f"Reading {path}: {'; '.join(table.notes)}.", err=True)
        present = set(map(canonical, table.columns))
        if absent := [name for name in self._needed if canonical(name) not in present]:
            raise InvalidInputError(
                f"it has no column {listed(absent)}; got {listed(table.columns, absent[0])}"
            )
        line = None
        for line, row in table.rows():
            yield Item(table.place(line), row, is_text=True)
        if line is None:
            raise InvalidInputError("it has a header but no rows")


def _json_row(text: str | bytes) -> dict[str, object] | InvalidInputError:
    try:
        return _as_row(_parse_json(text))
    except InvalidInputError as error:
        return error


def _parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text, object_pairs_hook=_json_object)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"not valid JSON: {error}") from error


class _AmbiguousObject(dict[str, object]):
    """A JSON object that gives one name two values. It fails as a row, and the others are read."""

    repeated: str


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(last := dict(pairs)) < len(pairs):
        for name, value in pairs:
            if value is not last[name] and value != last[name]:
                ambiguous = _AmbiguousObject(last)
                ambiguous.repeated = name
                return ambiguous
    return last


def _as_row(parsed: object) -> dict[str, object] | InvalidInputError:
    if isinstance(parsed, _AmbiguousObject):
        return InvalidInputError(
            f"got {quoted(parsed.repeated)} twice, with different values; expected one value for "
            "each column. Leave one out"
        )
    if isinstance(parsed, dict):
        return parsed
    return InvalidInputError(f"got {quoted(parsed)}; expected an object by column name")
