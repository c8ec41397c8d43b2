"""The types of labelled data: examples as they are listed, and after they are decoded."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from conceptserve.bundle.manifest import InputSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.tables.records import Decimal
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.data.ragged_array import RaggedArray

Split = Literal["train", "val", "test"]

LABEL_SEPARATOR = "\x1f"  # before each name in an example's label, if it comes from several columns
_ORDINARY_TOKENS = 512

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


@dataclass(frozen=True, slots=True)
class Example:
    content: Mapping[str, str] | Path | np.ndarray | str  # a row, an image or its pixels, a text
    label: str
    split: Split | None
    origin: str  # its file, or its file and line, for messages
    cells: Mapping[str, str] | None = None  # its row in a table, without the label, split and path
    decimal: Decimal | None = None  # of that table's amounts, such as 1.200 €, if it is known


@dataclass(frozen=True)
class Source:
    kind: str  # of input, as in `InputSpec.kind`
    examples: list[Example]
    label_column: str | None = None  # as --label names it
    label_columns: tuple[str, ...] = ()  # if there are several, each with yes or no
    # Why a new run refuses it. It is still read, so that an earlier run's files keep working.
    objection: str = ""

    def training_examples(self) -> list[Example]:
        """With any that will be drawn for the other splits."""
        return [example for example in self.examples if example.split in (None, "train")]

    def require_one_label(self) -> None:
        if self.label_columns:
            raise InvalidInputError(
                f"label: got the columns {listed(self.label_columns)}; expected one. For several "
                "labels at once, pass --task multilabel"
            )


@dataclass(frozen=True, kw_only=True)
class Grounding:
    """An input that illustrates a concept: a training example's index, or a synthetic image."""

    example: int | None = None
    synthetic: np.ndarray | None = None
    activation: float
    patch: int | None = None  # an index into h × w
    tokens: tuple[int, int] | None = None  # as in `Evidence.token_spans`


@dataclass(frozen=True)
class Encoded:
    examples: Sequence[Example]
    inputs: DiskArray  # as the ONNX graph takes them
    labels: np.ndarray  # as the target encodes them
    # Examples × named concepts: the index of each one's value, or MISSING. Labels that a model
    # made are floats from 0 for no to 1 for yes.
    concepts: np.ndarray
    weights: np.ndarray | None = None  # those of the training split average 1

    def __len__(self) -> int:
        return len(self.examples)

    def subset(self, rows: np.ndarray) -> "Encoded":
        return _gathered([(self, rows)])

    def sample(self, most: int, seed: int | np.random.Generator = 0) -> np.ndarray:
        """The sorted indices of all examples or, if there are too many, of a random sample."""
        return np.sort(np.random.default_rng(seed).permutation(len(self))[:most])

    def ordinary_rows(self) -> np.ndarray:
        """The indices of all examples but unusually long texts, which would slow down a check."""
        if not isinstance(self.inputs, RaggedArray):
            return np.arange(len(self))
        sizes = self.inputs.sizes
        return np.flatnonzero(sizes <= max(np.median(sizes), _ORDINARY_TOKENS))

    def sha256(self, index: int) -> str:
        content = self.examples[index].content
        if isinstance(content, str):
            return hashlib.sha256(content.encode()).hexdigest()
        data = content.read_bytes() if isinstance(content, Path) else self.inputs[index].tobytes()
        return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Dataset:
    spec: InputSpec
    classes: tuple[str, ...]
    splits: dict[Split, Encoded]  # lacks "test" if the data has none and `test_fraction` is 0

    def pooled(self, names: Sequence[Split]) -> Encoded:
        """These splits as one, in order."""
        return _gathered([(self.splits[name], np.arange(len(self.splits[name]))) for name in names])

    def sha256(self) -> str:
        """Hashes the tensors by split and in order, so the result doesn't depend on paths.

        Checkpoints store this hash. If it changed, they could no longer be exported.
        """
        digest = hashlib.sha256("\0".join(self.classes).encode())
        for name, split in self.splits.items():
            digest.update(name.encode())
            for block in split.inputs.blocks():
                digest.update(block.data)
            digest.update(split.labels.data)
            if split.concepts.dtype.kind != "f":  # a model's labels round differently by machine
                digest.update(split.concepts.tobytes())
            digest.update(b"" if split.weights is None else split.weights.data)
        return digest.hexdigest()


def _gathered(parts: Sequence[tuple[Encoded, np.ndarray]]) -> Encoded:
    """These rows of each split. The inputs are copied a block at a time, as they may be large."""
    first, end = parts[0][0], 0
    shape = (sum(len(rows) for _, rows in parts), *first.inputs.shape[1:])
    dtype = str(first.inputs[:0].dtype)
    shapes = [
        own.shapes[rows] for split, rows in parts if isinstance(own := split.inputs, RaggedArray)
    ]
    inputs = RaggedArray(np.concatenate(shapes), dtype) if shapes else DiskArray(shape, dtype)
    for split, rows in parts:
        for block in np.array_split(rows, len(rows) * math.prod(shape[1:]) // 2**22 + 1):
            inputs[end : (end := end + len(block))] = split.inputs[block]

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(split, field)[rows] for split, rows in parts])

    examples = [split.examples[row] for split, rows in parts for row in rows.tolist()]
    weights = None if first.weights is None else joined("weights")
    return Encoded(examples, inputs, joined("labels"), joined("concepts"), weights)


def split_named(name: str) -> Split | None:
    """The split that a file or folder is named after, as in "seg_train" or "Validation Set"."""
    words = re.split(r"[\W_]+", name.casefold())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
