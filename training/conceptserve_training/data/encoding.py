"""Labelled examples to a model's input tensors, by the server's own decoders. Needs no torch."""

import hashlib
import math
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import ImageSpec, InputSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.images import decode_image, fit_image, open_upright
from conceptserve.inputs.rows import RowEncoder, canonical
from conceptserve.runtime.devices import usable_cores
from conceptserve_training.data.examples import Example

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Encoded:
    examples: Sequence[Example]
    inputs: np.ndarray  # as the ONNX graph takes them
    labels: np.ndarray  # class indices
    concepts: np.ndarray  # examples × named concepts: the index of each one's value, or MISSING

    def __len__(self) -> int:
        return len(self.examples)

    def sha256(self, index: int) -> str:
        content = self.examples[index].content
        data = content.read_bytes() if isinstance(content, Path) else self.inputs[index].tobytes()
        return hashlib.sha256(data).hexdigest()


def encode(examples: Sequence[Example], spec: InputSpec, classes: Sequence[str]) -> Encoded:
    """Reads every example, and reports all that can't be read in one error."""
    class_ids = {canonical(name): index for index, name in enumerate(classes)}
    for example in examples:
        if canonical(example.label) not in class_ids:
            raise InvalidInputError(
                f"{example.origin}: the class is {quoted(example.label)}; expected one that the "
                f"model is trained on: {listed(classes, example.label)}"
            )
    labels = np.array([class_ids[canonical(example.label)] for example in examples], np.int64)
    inputs = disk_array((len(examples), *spec.shape), spec.dtype)
    rows = RowEncoder(spec) if isinstance(spec, TableSpec) else None

    def store(index: int) -> str | None:
        content = examples[index].content
        try:
            if isinstance(content, dict):
                assert rows is not None
                inputs[index] = rows.from_row(content)[0]
            else:
                assert isinstance(spec, ImageSpec)
                inputs[index] = (
                    decode_image(_read(content), spec)[0]
                    if isinstance(content, Path)
                    else fit_image(Image.fromarray(content), spec)
                )
        except InvalidInputError as error:
            return f"{examples[index].origin}: {error}"
        return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        # Only decoding files is slow enough, and free enough of the GIL, to gain from threads.
        each = pool.map if examples and isinstance(examples[0].content, Path) else map
        problems = [problem for problem in each(store, range(len(examples))) if problem]
    if len(problems) > 1:
        shown = "\n  ".join(problems[:_PROBLEMS_SHOWN])
        raise InvalidInputError(f"{len(problems)} examples can't be read, among them:\n  {shown}")
    if problems:
        raise InvalidInputError(problems[0])
    return Encoded(examples, inputs, labels, np.empty((len(examples), 0), np.int64))


def open_example(example: Example, at_least: int) -> tuple[Image.Image, tuple[int, int]]:
    """An image example, upright and in its own proportions, and its full width and height."""
    if isinstance(example.content, Path):
        return open_upright(_read(example.content), at_least)
    assert isinstance(example.content, np.ndarray)
    image = Image.fromarray(example.content)
    return image, image.size


def disk_array(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array in a temporary file that goes when it does, so that data may exceed memory."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"can't read {path}: {error.strerror}") from error
