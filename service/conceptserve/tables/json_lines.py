"""JSON lines files, which have an object on each line, as records of text."""

import json
from collections.abc import Iterator
from pathlib import Path

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.tables.records import Decimal, Record
from conceptserve.tables.typed_files import cell_text


class JsonLinesFile:
    """Record 0 has every name that any line uses. A line that lacks one has an empty cell."""

    unit = "line"
    usual_decimal: Decimal | None = "point"
    states_names = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        rows = (row for _, row in self._rows() if isinstance(row, dict))
        self._names = list(dict.fromkeys(name for row in rows for name in row))

    def records(self) -> Iterator[Record]:
        if self._names:
            yield Record(0, [name.strip() for name in self._names])
        for number, row in self._rows():
            if isinstance(row, str):
                yield Record(number, [], row)
            elif any(cells := [_cell(row.get(name)) for name in self._names]):
                yield Record(number, cells)

    def _rows(self) -> Iterator[tuple[int, dict[str, object] | str]]:
        """Each line's object, or its problem."""
        try:
            with self._path.open(encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, start=1):
                    if line.strip():
                        yield number, _parsed(line)
        except UnicodeError as error:
            raise InvalidInputError(f"{self._path} is not UTF-8 text; save it as UTF-8") from error


def _parsed(line: str) -> dict[str, object] | str:
    try:
        row = json.loads(line, object_pairs_hook=_object)
        if "\\ud" in line.lower():
            json.dumps(row, ensure_ascii=False).encode()
    except InvalidInputError as error:
        return str(error)
    except UnicodeEncodeError:
        return "got half of a surrogate pair; expected valid Unicode. Remove it"
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        return f"not valid JSON ({reason}); expected one whole object on each line"
    return row if isinstance(row, dict) else f"got {quoted(row)}; expected an object by column name"


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    last = dict(pairs)
    for name, value in pairs:
        if value is not last[name] and value != last[name]:
            raise InvalidInputError(
                f"got {quoted(name)} twice, with different values; expected one value for each "
                "column. Leave one out"
            )
    return last


def _cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value != value else cell_text(value)  # Python writes a missing number as NaN
