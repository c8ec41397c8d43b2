"""IDX files, the format of MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.files import visible
from conceptserve.inputs.image_size import MAX_PIXELS
from conceptserve_training.data.dataset import Example, split_named


def read_idx(root: Path) -> list[Example]:
    """An optional classes.txt names the labels, one a line."""
    names_file = root / "classes.txt"
    examples, seen = [], set()
    for file in visible(root):
        match = re.fullmatch(r"(.*)images([-.])idx3-ubyte(\.gz)?", file.name)
        if not match or not file.is_file() or match[1] in seen:  # it may also exist gzipped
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
            if len(names) <= (highest := max(map(int, labels), default=-1)):
                raise InvalidInputError(
                    f"{names_file} has {len(names)} lines; expected {highest + 1}"
                )
            labels = [names[int(label)].strip() for label in labels]
        split = split_named(match[1])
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
    if not all(shape[1:]) or math.prod(shape[1:]) > MAX_PIXELS:
        raise InvalidInputError(
            f"{path} has pictures of {shape[1]} × {shape[2]} pixels; expected from one pixel to "
            f"{MAX_PIXELS // 10**6} megapixels"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
