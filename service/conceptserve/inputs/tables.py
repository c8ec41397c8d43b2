"""Reading a delimited text file as rows by column name."""

import csv
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from conceptserve.errors import InvalidInputError, listed
from conceptserve.inputs.rows import canonical

SUFFIXES = frozenset({".csv", ".tsv", ".txt"})


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with its line number. The first line that isn't blank names the columns.

    A column with no name, such as a data frame's index, is left out.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            first = next((line for line in file if line.strip(" ,;\t\r\n")), "")
            delimiter = max(",;\t", key=lambda d: len(next(csv.reader([first], delimiter=d))))
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            header: list[str] = []
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if not any(cells):
                    continue
                if not header:
                    header = _checked_header(cells, path)
                elif len(cells) < len(header) or any(cells[len(header) :]):
                    raise InvalidInputError(
                        f"{path}, line {reader.line_num}: got {len(cells)} values; expected "
                        f"{len(header)}, for the columns {listed(header)} that the first line names"
                    )
                else:
                    yield reader.line_num, {k: v for k, v in zip(header, cells, strict=False) if k}
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except csv.Error as error:
        raise InvalidInputError(f"{path} is not a valid CSV file: {error}") from error


def _checked_header(cells: list[str], path: Path) -> list[str]:
    counts = Counter(canonical(cell) for cell in cells if cell)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InvalidInputError(
            f"{path}: the first line has {listed(repeated)} more than once; "
            "expected a header with a different name for each column"
        )
    while not cells[-1]:
        cells.pop()
    return cells
