"""Reading the few examples of a class that is to be enrolled."""

import os
from collections.abc import Sequence
from pathlib import Path

from conceptserve.bundle.manifest import Manifest, TextSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.files import files_under, is_image
from conceptserve.inputs.text_arguments import looks_like_a_file
from conceptserve.tables.cells import canonical, canonical_label
from conceptserve.tables.table import NO_HINTS
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.layouts.table import TableReader
from conceptserve_training.data.layouts.text_files import is_text_file, read_text_file
from conceptserve_training.recipe import Recipe


def new_examples(
    manifest: Manifest, label: str, given: Sequence[str | Path], column: str | None
) -> list[Example]:
    """`column` is where a table holds the texts, if that differs from the training data's."""
    if isinstance(manifest.input, TextSpec):
        reader = TableReader(NO_HINTS, manifest.input, Recipe(text=column or None))
        found = (_texts(str(one), label, reader, manifest) for one in dict.fromkeys(given))
        return [example for own in found for example in own]
    if column:
        raise InvalidInputError("--text: expected a text model with it; leave it out")
    files = (file for path in given for file in _image_files(Path(path)))
    return [Example(file, label, None, str(file)) for file in dict.fromkeys(files)]


def _image_files(path: Path) -> list[Path]:
    if not (found := list(filter(is_image, files_under(path))) if path.is_dir() else [path]):
        raise InvalidInputError(f"found no images in {path}; expected JPEG, PNG or the like")
    return found


def _texts(given: str, label: str, reader: TableReader, manifest: Manifest) -> list[Example]:
    path = Path(given)
    # Unlike Path.exists, this takes a sentence that is too long to be a name.
    if not os.path.exists(given):  # noqa: PTH110
        if looks_like_a_file(given) or reader.recipe.text:  # --text says that it is a table
            raise InvalidInputError(
                f"{quoted(given)} doesn't exist; expected a sentence, a table, a .txt file or a "
                "folder of .txt files. If it is the sentence, put it in a .txt file"
            )
        return [Example(given, label, None, f"the text {quoted(given)}")]
    if path.is_dir():
        if not (files := list(filter(is_text_file, files_under(path)))):
            raise InvalidInputError(f"found no .txt files in {path}; expected one for each text")
        return [Example(read_text_file(file), label, None, str(file)) for file in files]
    if is_image(path):
        raise InvalidInputError(f"got the picture {path}; this model expects texts")
    if not is_text_file(path):
        return _rows(path, label, reader, manifest.label_column)
    if len((text := read_text_file(path)).strip().splitlines()) > 1:
        progress.say(f"Reading {path} as one text. For several, give a table or a file for each.")
    return [Example(text, label, None, str(path))]


def _rows(path: Path, label: str, reader: TableReader, label_column: str | None) -> list[Example]:
    """If the table has the model's label column, only the rows of the new class."""
    table = reader.open(path)
    rows = list(table.good_rows())
    column = next((c for c in table.columns if canonical(c) == canonical(label_column or "")), None)
    if not rows:
        raise InvalidInputError(f"{path} has no rows; expected a header, and then the examples")
    if column:
        labels = sorted({row[column] for _, row in rows})
        rows = [one for one in rows if canonical_label(one[1][column]) == canonical_label(label)]
        if not rows:
            raise InvalidInputError(
                f"{path} has no row whose {column!r} is {quoted(label)}; got "
                f"{listed(labels, label)}. To enroll all its rows, remove that column"
            )
    assert table.text_column
    return [Example(row[table.text_column], label, None, table.place(line)) for line, row in rows]
