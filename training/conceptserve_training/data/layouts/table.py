"""A table of rows, of texts, or of image paths."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import InputSpec, TableSpec, TextSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.files import DICOM_SUFFIXES, IMAGE_SUFFIXES, is_dicom
from conceptserve.tables.cells import NO_OR_YES, canonical, matches
from conceptserve.tables.records import RecordFile
from conceptserve.tables.table import Hints, Table
from conceptserve_training import progress
from conceptserve_training.data.dataset import LABEL_SEPARATOR, SPLIT_NAMES, Example, Source, Split
from conceptserve_training.recipe import Recipe

LABEL_COLUMNS = ("label", "class", "target")
TEXT_COLUMN = "text"  # for a model that was trained on files, and so names none

_BLOCK = 4096  # rows
_WHOLE = re.compile(r"(-?\d+)\.0+")  # a data frame may save 1 as 1.0

_Rows = Sequence[tuple[int, Mapping[str, str]]]  # each with its line


class TableReader(NamedTuple):
    hints: Hints
    spec: InputSpec | None  # of the model that the data is for, if that exists
    recipe: Recipe

    def read(
        self,
        path: Path,
        label_column: str | None,
        split: Split | None = None,
        records: RecordFile | None = None,
    ) -> Source:
        table = self.open(path, records)
        return _read_table(table, label_column, split, self.recipe, self._table_spec)

    def open(self, path: Path, records: RecordFile | None = None) -> Table:
        recipe, text = self.recipe, self.hints.text or self.recipe.text
        is_numeric = {pattern: kind == "number" for pattern, kind in recipe.types.items()}
        is_numeric |= {recipe.group: False} if recipe.group else {}
        if isinstance(self.spec, TextSpec):
            text = text or self.spec.column or TEXT_COLUMN
        table = Table(
            path,
            self.hints,
            self._table_spec,
            is_numeric=is_numeric,
            missing=recipe.missing or (),
            records=records,
            text=text,
        )
        if text and not table.text_column:
            raise InvalidInputError(
                f"{path} has no text column {quoted(text)}; expected one of "
                f"{listed(table.columns, text)}. Rename the column, or name it with --text. If the "
                "file has no header, give the columns' names with --columns"
            )
        return table

    @property
    def _table_spec(self) -> TableSpec | None:
        return self.spec if isinstance(self.spec, TableSpec) else None


def _read_table(
    table: Table,
    label_column: str | None,
    split: Split | None,
    recipe: Recipe,
    spec: TableSpec | None,
) -> Source:
    path, rows = table.path, table.good_rows()
    if not (block := list(islice(rows, _BLOCK))):
        raise InvalidInputError(f"{path} has no rows; expected a header, and then the examples")
    if table.notes:
        progress.say(f"Reading {path.name}: {'; '.join(table.notes)}.")
    # A column that a setting names is an ordinary one, whatever it is called or holds.
    unused = set(map(canonical, [*recipe.without, *recipe.roles.values()]))
    if (text_column := table.text_column) and canonical(text_column) in {
        *unused,
        canonical(label_column or ""),
    }:
        raise InvalidInputError(
            f"text: got {text_column!r}, which another option names too; expected a column that is "
            "only the input"
        )
    named = unused | set(map(canonical, [*recipe.types, text_column or ""]))
    free = [name for name in table.columns if canonical(name) not in named]
    split_column = next((name for name in free if canonical(name) == "split"), None)
    names = [name for name in table.columns if name not in (split_column, text_column)]
    present = set(map(canonical, names))
    has_inputs = spec is not None and all(canonical(c.name) in present for c in spec.columns)
    free = [name for name in free if not any(matches(name, one) for one in recipe.without)]
    path_column = None if has_inputs or text_column else _path_column(path.parent, block, free)
    if path_column:
        progress.say(
            f"Reading the images named in {path_column!r}; no other column is an input. To learn "
            f"from the other columns, pass --without {path_column!r}."
        )
        names.remove(path_column)
    candidates = names if label_column else [n for n in names if canonical(n) not in unused]
    labels = _find_labels(path, candidates, label_column)
    names = [name for name in names if name not in labels]

    examples, positions = [], {name: index for index, name in enumerate(names)}
    while block:
        texts = np.array([[row[n] for n in names] for _, row in block], np.dtypes.StringDType())
        for index, (line, row) in enumerate(block):
            origin = table.place(line)
            label = sys.intern(_label_of(row, labels, origin))
            if split_column and not (split := SPLIT_NAMES.get(canonical(row[split_column]))):
                raise InvalidInputError(
                    f"{origin}: {split_column!r} is {quoted(row[split_column])}; "
                    "expected train, val or test. To draw the splits at random, pass "
                    f"--without {split_column!r}"
                )
            cells = _Cells(positions, texts, index)
            content: Mapping[str, str] | Path | str = (
                str(row[text_column]) if text_column else cells
            )
            content = _file_at(path.parent, row[path_column]) if path_column else content
            examples.append(Example(content, label, split, origin, cells, table.decimal))
        block = list(islice(rows, _BLOCK))
    kind = "text" if text_column else "image" if path_column else "table"
    return Source(kind, examples, ",".join(labels), tuple(labels) if labels[1:] else ())


def _label_of(row: Mapping[str, str], columns: Sequence[str], origin: str) -> str:
    cells = [whole[1] if (whole := _WHOLE.fullmatch(row[c])) else str(row[c]) for c in columns]
    if len(columns) == 1:
        return cells[0]
    names = [""]
    for column, cell in zip(columns, cells, strict=True):
        if (has := NO_OR_YES.get(canonical(cell))) is None:
            raise InvalidInputError(
                f"{origin}: the label {column!r} is {quoted(cell)}; expected 0 or 1, or yes or no"
            )
        names += [column] * has
    return LABEL_SEPARATOR.join([*names, ""])


def _find_labels(path: Path, names: list[str], wanted: str | None) -> list[str]:
    """One column, or several if `wanted` lists them as A,B or matches them as has_*."""
    columns = {canonical(name): name for name in names}
    if wanted is None:
        if not names:
            raise InvalidInputError(f"{path} has no label column; expected one named 'label'")
        return [next((columns[name] for name in LABEL_COLUMNS if name in columns), names[-1])]
    if canonical(wanted) in columns:
        return [columns[canonical(wanted)]]
    found = {part: [name for name in names if matches(name, part)] for part in wanted.split(",")}
    for part in (part for part, own in found.items() if not own):
        raise InvalidInputError(
            f"{path} has no label column {quoted(part)}; expected one of {listed(names, part)}"
        )
    return list(dict.fromkeys(name for own in found.values() for name in own))


def _path_column(folder: Path, rows: _Rows, columns: Sequence[str]) -> str | None:
    """DICOM comes last, since a table may name the scan that a picture or a row came from."""
    for column in columns:
        if _names_files(rows, column, IMAGE_SUFFIXES - DICOM_SUFFIXES):
            return column
    for column in columns:
        files = (_file_at(folder, row[column]) for _, row in rows[:3])
        # Unlike Path.is_file, this takes a cell that is too long to be a name.
        if any(is_dicom(file) and os.path.isfile(file) for file in files):  # noqa: PTH113
            return column
    if len(columns) > 2:
        return None
    # With nothing else to learn from, the files are meant, and will be reported as missing.
    return next((column for column in columns if _names_files(rows, column, DICOM_SUFFIXES)), None)


def _file_at(folder: Path, cell: str) -> Path:
    return folder / cell.replace("\\", "/")


def _names_files(rows: _Rows, column: str, suffixes: frozenset[str]) -> bool:
    """A web address doesn't count, since nothing is downloaded."""
    cells = [row[column] for _, row in rows[:100]]
    sample = [Path(cell).suffix.lower() in suffixes and "://" not in cell for cell in cells]
    return 2 * sum(sample) > len(sample)


class _Cells(Mapping[str, str]):
    """One row of a shared array. It takes far less memory than a dict would."""

    __slots__ = ("_block", "_columns", "_row")

    def __init__(self, columns: dict[str, int], block: np.ndarray, row: int) -> None:
        self._columns, self._block, self._row = columns, block, row

    def __getitem__(self, name: str) -> str:
        cell: str = self._block[self._row, self._columns[name]]
        return cell

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
