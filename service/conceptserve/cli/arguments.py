"""The inputs that a command's arguments stand for."""

import json
from collections.abc import Iterator
from pathlib import Path

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.wire import Input


def holds_rows(argument: str) -> bool:
    from conceptserve.inputs import tables

    suffix = Path(argument).suffix.lower()
    return argument.lstrip().startswith("{") or suffix == ".json" or suffix in tables.SUFFIXES


def read_inputs(argument: str) -> Iterator[tuple[str, Input]]:
    """The inputs that an argument stands for, each with a name for the report."""
    from conceptserve.inputs import tables

    path = Path(argument)
    if argument.lstrip().startswith("{"):
        yield "row", _parse_json(argument)[0]
    elif not path.is_file():
        raise InvalidInputError(
            "no such file; expected an image, a CSV or JSON file, or a JSON row"
        )
    elif path.suffix.lower() == ".json":
        for number, row in enumerate(_parse_json(path.read_bytes()), start=1):
            yield f"{argument}, row {number}", row
    elif path.suffix.lower() in tables.SUFFIXES:
        for line, cells in tables.read_rows(path):
            yield f"{argument}, line {line}", cells
    else:
        yield argument, path


def _parse_json(text: str | bytes) -> list[dict[str, object]]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"not valid JSON: {error}") from error
    rows = parsed if isinstance(parsed, list) else [parsed]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InvalidInputError(
            f"got {quoted(parsed)}; expected an object by column name, or a list"
        )
    return rows
