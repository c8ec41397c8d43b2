"""Inputs and their true outcomes, as a file that `train` reads."""

import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from conceptserve.bundle.manifest import Manifest, TableSpec, TextSpec
from conceptserve.cli.input_files import Item
from conceptserve.decisions.outcomes import Answer
from conceptserve.drafts import replacing
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.files import JSON_LINES_SUFFIXES
from conceptserve.tables.cells import as_text, canonical, parse_number

# A sign where a spreadsheet would start a cell, also one that splits at semicolons or tabs.
_FORMULA_START = re.compile(r'(?:^|[;\t\r\n])[^\S\t\r\n]*+"*+[=+\-@＝＋－＠]')
_NAME_OR_CALL = re.compile(r"[^\W\d]|\(")  # without either, it is only a dash or an amount
_ROLES = ("group", "time", "weights")  # the settings that name a column which isn't an input

Row = dict[str, str]


class OutcomeTable:
    """Has the model's inputs, any kept columns, and the label under the name it had in training.

    It also has the other columns that training used, such as its groups, if every input has them.
    """

    def __init__(self, manifests: Sequence[Manifest], kept: Sequence[str], path: Path) -> None:
        """The first manifest is the newest version's."""
        if path.suffix.lower() not in {".csv", *JSON_LINES_SUFFIXES}:
            raise InvalidInputError(f"--out: got {path}; expected a name ending in .csv or .jsonl")
        manifest, spec = manifests[0], manifests[0].input
        self._path, self._kept = path, kept
        self._columns = [one.name for one in spec.columns] if isinstance(spec, TableSpec) else []
        self._text = (spec.column or "text") if isinstance(spec, TextSpec) else ""
        self._label = manifest.label_column or "label"  # as --label takes it
        self._label_columns: list[str] = []  # of 0 and 1, if each label had its own in training
        if manifest.target.task == "multilabel" and re.search(r"[,*?]", self._label):
            self._label_columns = list(dict.fromkeys(c for one in manifests for c in one.classes))
        recipe = manifest.provenance.recipe
        self._roles = {key: str(recipe[key]) for key in _ROLES if recipe.get(key)}
        self._without = _names(recipe.get("without"))
        self._used = [*self._roles.values(), *_names(recipe.get("concepts"))]

    def flags(self, rows: Sequence[Row]) -> list[str]:
        """What `train --from` needs to be told about the table."""
        flags = ["--label", self._label, *(["--text", self._text] if self._text else [])]
        names = _shared_columns(rows)
        unset = [key for key, column in self._roles.items() if column not in names]
        if self._without and not set(self._without) & set(names):
            unset.append("without")
        return [*flags, *(word for key in unset for word in ("--set", f"{key}="))]

    def row(self, item: Item, outcome: Answer) -> Row:
        cells = item.row or (item.value if isinstance(item.value, Mapping) else {})
        by_name = {canonical(name): cell for name, cell in cells.items()}
        for name in self._kept:
            if canonical(name) not in by_name:
                raise InvalidInputError(f"--keep: {item.source} has no column {quoted(name)}")
        row = {}
        if self._text:
            row[self._text] = item.text or ""
        elif isinstance(item.value, Path):  # an image list's paths are relative to it
            row["image"] = os.path.relpath(item.value.resolve(), self._path.parent.resolve())
        used = (name for name in self._used if canonical(name) in by_name)
        for name in (*self._columns, *self._kept, *used):
            cell = by_name.get(canonical(name))
            row[name] = "" if cell is None else as_text(cell)
        if not isinstance(outcome, list):
            return row | {self._label: as_text(outcome)}
        if self._label_columns:
            return row | {name: str(int(name in outcome)) for name in self._label_columns}
        return row | {self._label: ";".join(outcome)}

    def write(self, rows: Sequence[Row]) -> None:
        """The file appears only when it is complete."""
        names = _shared_columns(rows)
        rows = [{name: row[name] for name in names} for row in rows]
        if is_csv := self._path.suffix.lower() == ".csv":
            _refuse_formulas(rows)
        try:
            with (
                replacing(self._path) as draft,
                draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                if is_csv:
                    csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
                else:
                    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        except OSError as error:
            message = f"--out: can't write to {self._path.parent}: {error.strerror}"
            raise InvalidInputError(message) from error


def _names(setting: object) -> list[str]:
    return list(map(str, setting)) if isinstance(setting, list) else []


def _shared_columns(rows: Sequence[Row]) -> list[str]:
    return [name for name in rows[0] if all(name in row for row in rows)]


def _refuse_formulas(rows: Sequence[Row]) -> None:
    """The usual apostrophe in front would become part of what the next model learns."""
    for cell in (cell for cells in (rows[0], *(row.values() for row in rows)) for cell in cells):
        start = _FORMULA_START.search(cell)
        if start and _NAME_OR_CALL.search(cell, start.end()) and parse_number(cell) is None:
            raise InvalidInputError(
                f"--out: a spreadsheet would run {quoted(cell)} as a formula; expected a name "
                "ending in .jsonl, which `train` reads too"
            )
