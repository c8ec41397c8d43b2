"""Finding the header among a table's first records."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import PurePath

from conceptserve.files import IMAGE_SUFFIXES
from conceptserve.tables.cells import canonical, is_missing_number
from conceptserve.tables.notations import interpretations, is_number
from conceptserve.tables.records import Record

_MIN_SCALE = 5  # columns, and rows; fewer numbers may be in order by chance
_MAX_DIGITS = 100  # of an integer that names a column; int() raises on several thousand


def find_header(sample: Sequence[Record], expected: Collection[str]) -> int:
    """The index of the record with the `expected` names, or else of the first after any title."""
    wanted = set(map(canonical, expected))
    for index, record in enumerate(sample):
        if wanted and wanted <= set(map(canonical, record.cells)):
            return index
    sizes = Counter(size for size in map(_filled, sample) if size > 1)
    usual = max(sizes, key=lambda size: (sizes[size], size), default=1)
    index = next(i for i, record in enumerate(sample) if not _is_title(record, usual))
    # A title may contain the delimiter. It then has fewer cells than the header below it.
    width = Counter(len(record.cells) for record in sample[index:]).most_common(1)[0][0]
    full = next(i for i in range(index, len(sample)) if len(sample[i].cells) >= width)
    if _filled(sample[full]) > _filled(sample[index]) and _is_words(sample[full]):
        index = full
    # Skip a padded title or a row of group names: either has a fuller row of words below it.
    while (
        index + 2 < len(sample)
        and _filled(sample[index]) < _filled(sample[index + 1]) >= usual
        and _numeric_columns(sample[index + 2 :])
        and _is_words(sample[index + 1])
    ):
        index += 1
    return index


def find_first_row(sample: Sequence[Record], names: Sequence[str]) -> int:
    """The index of the first data row, in a file whose columns the user has named."""
    for index, record in enumerate(sample):
        filled = [cell for cell in record.cells if cell]
        is_title = len(filled) == 1 < len(names) and not is_number(filled[0])
        if not is_title and list(map(canonical, filled)) != list(map(canonical, names)):
            return index
    return len(sample)


def looks_like_data(header: Record, rows: Sequence[Record]) -> bool:
    """Whether the header is really a data row.

    Evenly increasing integers count as names, since columns may be named 0, 1, 2 or after years.
    So do ordered numbers unlike those below them, such as the wavelengths above a spectrum.
    """
    cells, rows = header.cells, [row for row in rows if len(row.cells) == len(header.cells)]
    if any(PurePath(cell).suffix.lower() in IMAGE_SUFFIXES for cell in cells):
        return True
    if numeric := _numeric_columns(rows):
        numbers = [cells[index] for index in numeric if not is_missing_number(cells[index])]
        numbers_above = [cell for cell in numbers if is_number(cell)]
        are_integers = all(cell.isdecimal() and len(cell) <= _MAX_DIGITS for cell in numbers_above)
        if len(numbers_above) > 1 and are_integers:
            steps = {int(b) - int(a) for a, b in pairwise(numbers_above)}
            if len(steps) == 1 and min(steps) > 0 and (len(numbers_above) > 2 or steps == {1}):
                return False
        if len(numbers_above) == len(numbers):
            return any(cells[i] for i in numeric) and not _is_a_scale(cells, rows, numeric)
        return False
    others = [row for row in rows if row.cells != cells]
    recurring = [c for i, c in enumerate(cells) if c and any(row.cells[i] == c for row in others)]
    return 2 * len(recurring) > len(cells)


def has_row_names(header: Record, rows: Sequence[Record]) -> bool:
    """Whether each row starts with a name that has no header cell, as R writes them."""
    is_longer = all(len(row.cells) == len(header.cells) + 1 for row in rows)
    return (
        is_longer
        and any(r.cells[-1] for r in rows)
        and len({r.cells[0] for r in rows}) == len(rows)
    )


def _is_a_scale(cells: Sequence[str], rows: Sequence[Record], numeric: Sequence[int]) -> bool:
    """Whether the cells above the numeric columns are in order, and no cell is like its column."""

    def value(cell: str) -> float:
        return float(next(iter(interpretations(cell).values()), "nan"))

    if len(numeric) < _MIN_SCALE or len(rows) < _MIN_SCALE:
        return False
    is_numeric = set(numeric).__contains__
    for index, cell in enumerate(cells):
        below = [row.cells[index] for row in rows]
        numbers = [value(one) for one in below if is_number(one)] if is_numeric(index) else []
        if cell in below or (numbers and min(numbers) <= value(cell) <= max(numbers)):
            return False
    steps = [value(cells[b]) - value(cells[a]) for a, b in pairwise(numeric)]
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _is_words(record: Record) -> bool:
    return not any(is_number(cell) or is_missing_number(cell) for cell in record.cells if cell)


def _filled(record: Record) -> int:
    return sum(map(bool, record.cells))


def _is_title(record: Record, usual: int) -> bool:
    has_an_index = len(record.cells) == 2 and not record.cells[0]
    return _filled(record) <= usual // 2 and not has_an_index


def _numeric_columns(rows: Sequence[Record]) -> list[int]:
    columns = zip(*(row.cells for row in rows), strict=False)
    known = ([cell for cell in column if not is_missing_number(cell)] for column in columns)
    return [i for i, cells in enumerate(known) if 2 * sum(map(is_number, cells)) > len(cells)]
