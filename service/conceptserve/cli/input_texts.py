"""Reading a text model's inputs from the command line: texts, .txt files, tables and folders."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from conceptserve.cli.input_files import ROW_SUFFIXES, InputReader, Item
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.raw import RawInput, name_of_texts, raw_input
from conceptserve.inputs.text_arguments import looks_like_a_file
from conceptserve.results import ModelInfo
from conceptserve.tables import table as tables

# Perhaps a mistyped one. "{name} lost a card" is a text.
_JSON_ROW = re.compile(r"""\s*\{(\s*["'].*|.*\}\s*)""", re.DOTALL)


class TextInputReader(InputReader):
    """An argument is a text unless it is, or looks like, the name of a file or a folder."""

    def __init__(
        self,
        column: str,  # the model's
        chosen: str | None = None,  # by the user, in place of it
        hints: tables.Hints = tables.NO_HINTS,
        also: Sequence[str] = (),
        without: Path | None = None,
    ) -> None:
        super().__init__(hints, (), also, without)
        self._holds = ".txt files or tables"
        self._column, self._expects_tables = chosen or column, bool(chosen or hints.columns)

    def _read(self, argument: str) -> Iterator[Item]:
        suffix, mode = Path(argument).suffix.lower(), _file_mode(argument)
        if S_ISDIR(mode):
            yield from self._folder(Path(argument))
        elif suffix == ".txt" and S_ISREG(mode) and not self._expects_tables:
            yield Item(argument, _file_text(Path(argument)))
        elif _JSON_ROW.fullmatch(argument) or (suffix in ROW_SUFFIXES and S_ISREG(mode)):
            yield from map(self._with_text, super()._read(argument))
        elif S_ISREG(mode):
            raise self._ambiguous(argument, "it is a file, but not a .txt file or a table")
        elif looks_like_a_file(argument) or self._expects_tables or self._needed:
            raise self._ambiguous(argument, "no such file or folder")
        else:
            yield Item(argument, RawInput("text", argument))

    def _is_input(self, file: Path) -> bool:
        suffix = file.suffix.lower()
        return not self._expects_tables if suffix == ".txt" else suffix in ROW_SUFFIXES

    def _open_table(self, path: Path) -> tables.Table:
        table = tables.Table(path, self._hints, text=self._column or "text")
        name = self._name_among(table.columns)
        return table if table.text_column else tables.Table(path, self._hints, text=name)

    def _with_text(self, item: Item) -> Item:
        if not isinstance(row := item.value, Mapping):
            return item
        try:
            name = self._name_among(list(row))
            if not isinstance(text := row[name], str):
                raise InvalidInputError(f"got {quoted(text)} in {quoted(name)}; expected a text")
        except InvalidInputError as error:
            return Item(item.source, error, row=row)
        return Item(item.source, RawInput("text", str(text)), row=row)

    def _name_among(self, names: list[str]) -> str:
        if (name := name_of_texts(names, self._column)) is None:
            raise InvalidInputError(
                f"it has no column {quoted(self._column or 'text')}; got "
                f"{listed(names, self._column) or 'none'}. Name the column of texts with --text"
            )
        return name

    def _ambiguous(self, argument: str, problem: str) -> InvalidInputError:
        row = json.dumps(
            {self._column or "text": argument if len(argument) < 40 else "…"}, ensure_ascii=False
        )
        return InvalidInputError(f"{problem}. If it is the text to classify, give it as '{row}'")


def reader_for(
    model: ModelInfo,
    text_column: str | None,
    hints: tables.Hints = tables.NO_HINTS,
    also: Sequence[str] = (),
    without: Path | None = None,
) -> InputReader:
    if model.text:
        return TextInputReader(model.text.column, text_column, hints, also, without)
    if text_column:
        raise InvalidInputError(f"--text: {quoted(model.name)} doesn't read texts; leave it out")
    return InputReader(hints, model.columns, also, without)


def _file_mode(argument: str) -> int:
    """0 if it names nothing. A text may be empty, or too long for a file's name."""
    try:
        return Path(argument).stat().st_mode if argument else 0
    except (OSError, ValueError):
        return 0


def _file_text(path: Path) -> RawInput:
    try:
        return raw_input(path, text_column="")
    except InvalidInputError as error:  # the item's source names the file already
        raise InvalidInputError(str(error).removeprefix(f"input: can't read {path}: ")) from None
