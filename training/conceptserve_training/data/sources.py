"""Recognising how a labelled data set is laid out."""

import os
from pathlib import Path

from conceptserve.bundle.manifest import InputSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.files import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, is_image, visible
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve.tables.typed_files import NoSuchSheetError
from conceptserve_training import progress
from conceptserve_training.data.dataset import Source, Split, split_named
from conceptserve_training.data.layouts.folders import read_folders
from conceptserve_training.data.layouts.frame import DataFrame, read_frame
from conceptserve_training.data.layouts.idx import read_idx
from conceptserve_training.data.layouts.table import TableReader
from conceptserve_training.data.layouts.text_files import has_text_folders, read_text_folders
from conceptserve_training.recipe import Recipe

_LAYOUTS = (
    "a table, a table of image paths, class folders of images or .txt files, or a folder of IDX "
    "files"
)
_ARCHIVES = frozenset({".zip", ".tar", ".gz", ".tgz", ".7z", ".json"})


def read_source(
    data: str | os.PathLike[str] | DataFrame,
    label_column: str | None = None,
    hints: Hints = NO_HINTS,
    spec: InputSpec | None = None,  # of the model that the data is for, if that exists
    recipe: Recipe | None = None,  # for the settings that name columns, and for `missing`
) -> Source:
    if not isinstance(data, str | os.PathLike):
        return read_frame(data, label_column, hints, spec, recipe)
    path, tables = Path(data), TableReader(hints, spec, recipe or Recipe())
    if not path.exists():
        raise InvalidInputError(f"{path} doesn't exist; expected {_LAYOUTS}")
    if not path.is_dir():
        if is_image(path) or path.suffix.lower() in _ARCHIVES or not path.is_file():
            raise InvalidInputError(f"got the file {path}; expected {_LAYOUTS}")
        return tables.read(path, label_column)

    # A table of labels takes priority, since the folders beside it may not be classes.
    files = _files_in(path, TABLE_SUFFIXES - {".txt"})
    if named := _read_named_files(files, label_column, tables):
        marked = {example.split for example in named.examples} | {None}
        lines = _files_in(path, JSON_LINES_SUFFIXES)
        if ignored := [file.name for file in lines if split_named(file.name) not in marked]:
            progress.warn(f"Ignoring {listed(ignored)}. Save every split as JSON lines, or none.")
        return named
    source = Source("image", examples) if (examples := read_idx(path)) else read_folders(path)
    if not source.examples:
        # JSON lines and .txt files come last, since they often lie beside other data as notes.
        if len(files) != 1:
            files += (lines := _files_in(path, JSON_LINES_SUFFIXES))
            if named := _read_named_files(lines, label_column, tables):
                return named
        if len(files) == 1:
            if has_text_folders(path):
                progress.warn(
                    f"Reading the table {files[0].name}, and not the folders of .txt files beside "
                    "it. To learn from those, move the table away."
                )
            return tables.read(files[0], label_column)
        source = read_text_folders(path)
    if not source.examples:
        hint = f"; name one of {listed(file.name for file in files)}" if files else ""
        raise InvalidInputError(f"found no labelled data in {path}; expected {_LAYOUTS}{hint}")
    if hints.sheet is not None:
        raise NoSuchSheetError(f"{path} holds {source.kind}s, and no workbook; leave out --sheet")
    return source


def _files_in(folder: Path, suffixes: frozenset[str]) -> list[Path]:
    return [file for file in visible(folder) if file.suffix.lower() in suffixes and file.is_file()]


def _read_named_files(
    files: list[Path], label_column: str | None, tables: TableReader
) -> Source | None:
    """A file that is named "labels", or files that are named after splits."""
    if listing := [file for file in files if file.stem.lower() == "labels"]:
        return tables.read(listing[0], label_column)
    splits = {file: split for file in files if (split := _split_of(file, files))}
    return _read_split_files(splits, label_column, tables) if "train" in splits.values() else None


def _split_of(file: Path, files: list[Path]) -> Split | None:
    is_uci = file.suffix == ".data" and file.with_suffix(".test") in files
    return "train" if is_uci else split_named(file.name)


def _read_split_files(
    splits: dict[Path, Split], label_column: str | None, tables: TableReader
) -> Source:
    """The training file decides which column is the label."""
    if twice := [file.name for file in splits if [*splits.values()].count(splits[file]) > 1]:
        raise InvalidInputError(
            f"got {listed(twice)}, named after the same split; expected one file for each. "
            "Join them, or move the others away"
        )
    progress.say(
        f"Splits: {', '.join(f'{name} from {file.name}' for file, name in splits.items())}."
    )
    first, *others = sorted(splits, key=lambda file: splits[file] != "train")
    source = tables.read(first, label_column, "train")
    for file in others:
        more = tables.read(file, source.label_column, splits[file])
        if more.kind != source.kind:
            raise InvalidInputError(f"{file} holds {more.kind} data; expected the same as {first}")
        source.examples.extend(more.examples)
    return source
