"""Recognising how a labelled data set is laid out. Needs no torch."""

from pathlib import Path

from conceptserve.errors import InvalidInputError, listed
from conceptserve.inputs import tables
from conceptserve_training.data.examples import Source, Split, split_named
from conceptserve_training.data.layouts.folders import read_folders, visible
from conceptserve_training.data.layouts.idx import read_idx
from conceptserve_training.data.layouts.table import read_csv

_LAYOUTS = "a CSV table, a CSV of image paths, class folders of images, or a folder of IDX files"


def read_source(path: Path, label_column: str | None = None) -> Source:
    if not path.exists():
        raise InvalidInputError(f"{path} doesn't exist; expected {_LAYOUTS}")
    if path.is_file():
        if path.suffix.lower() not in tables.SUFFIXES:
            raise InvalidInputError(f"got the file {path}; expected {_LAYOUTS}")
        return read_csv(path, label_column)

    # Lists of labels come first: the folders beside them may not be classes at all.
    files = [file for file in visible(path) if file.suffix.lower() == ".csv"]
    if path / "labels.csv" in files:
        return read_csv(path / "labels.csv", label_column)
    splits = {file: split for file in files if (split := split_named(file.stem))}
    if "train" in splits.values():
        return _read_split_files(splits, label_column)
    if examples := read_idx(path) or read_folders(path):
        return Source("image", examples)
    if len(files) == 1:
        return read_csv(files[0], label_column)
    hint = f"; name one of {listed(file.name for file in files)}" if files else ""
    raise InvalidInputError(f"found no labelled data in {path}; expected {_LAYOUTS}{hint}")


def _read_split_files(splits: dict[Path, Split], label_column: str | None) -> Source:
    """The training file decides which column is the label."""
    first, *others = sorted(splits, key=lambda file: splits[file] != "train")
    source = read_csv(first, label_column, "train")
    for file in others:
        more = read_csv(file, source.label_column, splits[file])
        if more.kind != source.kind:
            raise InvalidInputError(f"{file} holds {more.kind} data; expected the same as {first}")
        source.examples.extend(more.examples)
    return source
