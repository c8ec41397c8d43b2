"""Recognising how a labelled data set is laid out, and listing its examples. Needs no torch."""

import gzip
import math
import re
import unicodedata
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs import images, tables
from conceptserve.inputs.rows import canonical, is_missing

Split = Literal["train", "val", "test"]

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
_LABEL_COLUMNS = ("label", "class", "target")
_LAYOUTS = "a CSV table, a CSV of image paths, class folders of images, or a folder of IDX files"


@dataclass(frozen=True, slots=True)
class Example:
    content: dict[str, str] | Path | np.ndarray  # a row, an image file, or an image's pixels
    label: str
    split: Split | None
    origin: str  # where a person would look for it


@dataclass(frozen=True)
class Source:
    kind: Literal["image", "table"]
    examples: list[Example]
    label_column: str | None = None


def read_source(path: Path, label_column: str | None = None) -> Source:
    if not path.exists():
        raise InvalidInputError(f"{path} doesn't exist; expected {_LAYOUTS}")
    if path.is_file():
        if path.suffix.lower() not in tables.SUFFIXES:
            raise InvalidInputError(f"got the file {path}; expected {_LAYOUTS}")
        return _read_csv(path, label_column)
    # A list of labels beside the images knows more than the folders do, such as the split.
    if (path / "labels.csv").is_file():
        return _read_csv(path / "labels.csv", label_column)
    if examples := _read_idx(path) or _read_folders(path):
        return Source("image", examples)
    files = [file for file in _visible(path) if file.suffix.lower() == ".csv"]
    if len(files) == 1:
        return _read_csv(files[0], label_column)
    if files and all(canonical(file.stem) in _SPLITS for file in files):
        first = _read_csv(files[0], label_column, _SPLITS[canonical(files[0].stem)])
        for file in files[1:]:
            more = _read_csv(file, first.label_column, _SPLITS[canonical(file.stem)])
            first.examples.extend(more.examples)
        return first
    hint = f"; name one of {listed(file.name for file in files)}" if files else ""
    raise InvalidInputError(f"found no labelled data in {path}; expected {_LAYOUTS}{hint}")


def _read_csv(path: Path, label_column: str | None, split: Split | None = None) -> Source:
    rows = list(tables.read_rows(path))
    if not rows:
        raise InvalidInputError(
            f"{path} has no rows; expected a header and then one example a line"
        )
    columns = {canonical(name): name for name in rows[0][1]}
    split_column = columns.pop("split", None)
    path_column = next((c for c in columns.values() if _names_images(rows, c)), None)
    if label_column is None:
        others = [name for name in columns.values() if name != path_column]
        if not others:
            raise InvalidInputError(f"{path} has no label column; expected one named 'label'")
        label_column = next((columns[n] for n in _LABEL_COLUMNS if n in columns), others[-1])
    elif canonical(label_column) in columns:
        label_column = columns[canonical(label_column)]
    else:
        raise InvalidInputError(
            f"{path} has no label column {quoted(label_column)}; "
            f"expected one of {listed(columns.values(), label_column)}"
        )

    examples = []
    for line, row in rows:
        origin, label = f"{path}, line {line}", row.pop(label_column)
        if is_missing(label) and label != "NA":  # as a label, NA may well mean North America
            raise InvalidInputError(
                f"{origin}: the label {label_column!r} is {quoted(label)}; expected a class. "
                "Fill it in or remove the row"
            )
        if split_column:
            named = row.pop(split_column)
            if canonical(named) not in _SPLITS:
                raise InvalidInputError(
                    f"{origin}: {split_column!r} is {quoted(named)}; expected train, val or test"
                )
            split = _SPLITS[canonical(named)]
        content = path.parent / row[path_column].replace("\\", "/") if path_column else row
        examples.append(Example(content, label, split, origin))
    return Source("image" if path_column else "table", examples, label_column)


def _names_images(rows: list[tuple[int, dict[str, str]]], column: str) -> bool:
    sample = [Path(row[column]).suffix.lower() in images.SUFFIXES for _, row in rows[:100]]
    return 2 * sum(sample) > len(sample)


def _read_folders(root: Path) -> list[Example]:
    folders = [folder for folder in _visible(root) if folder.is_dir()]
    splits: dict[Path, Split | None] = {
        folder: _SPLITS[canonical(folder.name)]
        for folder in folders
        # A class may be called "train" too; a split has folders inside it.
        if canonical(folder.name) in _SPLITS and any(p.is_dir() for p in _visible(folder))
    }
    return [
        # macOS stores accents apart from their letters.
        Example(file, unicodedata.normalize("NFC", folder.name), split, str(file))
        for parent, split in (splits or {root: None}).items()
        for folder in _visible(parent)
        for file in _image_files(folder)
    ]


def _image_files(folder: Path) -> list[Path]:
    files = []
    for path in _visible(folder) if folder.is_dir() else ():
        files += [path] if path.suffix.lower() in images.SUFFIXES else _image_files(path)
    return files


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _read_idx(root: Path) -> list[Example]:
    """MNIST's layout. An optional classes.txt names the labels, one a line."""
    names_file = root / "classes.txt"
    examples, seen = [], set()
    for file in _visible(root):
        match = re.fullmatch(r"(.*)images([-.])idx3-ubyte(\.gz)?", file.name)
        if not match or not file.is_file() or match[1] in seen:  # often both packed and unpacked
            continue
        seen.add(match[1])
        pixels = _idx_array(file, dimensions=3)
        labels_file = root / f"{match[1]}labels{match[2]}idx1-ubyte{match[3] or ''}"
        labels = [str(label) for label in _idx_array(labels_file, dimensions=1)]
        if len(labels) != len(pixels):
            raise InvalidInputError(
                f"{labels_file} has {len(labels)} labels; expected {len(pixels)}, as in {file.name}"
            )
        if names_file.is_file():
            names = names_file.read_text(encoding="utf-8-sig").strip().splitlines()
            if len(names) <= (highest := max(map(int, labels))):
                raise InvalidInputError(
                    f"{names_file} has {len(names)} lines; expected {highest + 1}"
                )
            labels = [names[int(label)].strip() for label in labels]
        split = _SPLITS.get(match[1].strip("-_").rpartition("-")[2])
        examples += [
            Example(image, label, split, f"{file}, image {index}")
            for index, (image, label) in enumerate(zip(pixels, labels, strict=True))
        ]
    return examples


def _idx_array(path: Path, dimensions: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(f"can't read {path} ({error}); download it again") from error
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(data[offset : offset + 4]) for offset in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, dimensions]) or len(data) != start + math.prod(shape):
        raise InvalidInputError(
            f"{path} is not a whole IDX file; expected unsigned bytes in {dimensions} dimension(s)"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
