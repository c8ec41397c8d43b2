"""From what a person points at, to the mark that they mean."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ImageSpec
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.images import decode_image
from conceptserve_training import progress
from conceptserve_training.data.dataset import Encoded
from conceptserve_training.inputs.images.marks import Box, Mark, box_mask
from conceptserve_training.inputs.images.shared_marks import FEWEST, find_shared_mark, likeliest

_FEWEST_EXAMPLES = 3
_OTHERS = 24
_SEARCHED = 300  # training pictures, for others that have what a region shows


class Region(NamedTuple):
    name: str
    picture: np.ndarray
    box: Box


def read_region(text: str, spec: ImageSpec) -> Region:
    """`text` is FILE:X,Y,WIDTH,HEIGHT, in pixels of the upright picture."""
    number = r"\s*(\d{1,9}(?:\.\d*)?)\s*"
    if not (parts := re.fullmatch(rf"(.+):{','.join([number] * 4)}", text)):
        raise InvalidInputError(
            f"got the region {quoted(text)}; expected FILE:X,Y,WIDTH,HEIGHT in pixels, such as "
            "photo.jpg:10,200,40,30"
        )
    file, (x, y, width, height) = Path(parts[1]), map(float, parts.groups()[1:])
    picture, size = _read(file, spec)
    if not (width and height and x + width <= size[0] + 0.5 and y + height <= size[1] + 0.5):
        raise InvalidInputError(
            f"got a region of {width:g} × {height:g} at {x:g}, {y:g}; expected one with an area, "
            f"inside the {size[0]} × {size[1]} pixels of {file}. Give its left, top, width "
            "and height"
        )
    scale = np.divide((spec.width, spec.height), size)
    left, top = np.minimum(scale * (x, y), (spec.width - 1, spec.height - 1)).astype(int).tolist()
    right, bottom = np.ceil(scale * (x + width, y + height)).astype(int).tolist()
    return Region(file.name, picture, (left, top, right - left, bottom - top))


def read_examples(paths: Sequence[Path], spec: ImageSpec) -> list[np.ndarray]:
    """A folder stands for the files in it."""
    listings = (sorted(path.glob("[!.]*.*")) if path.is_dir() else [path] for path in paths)
    files = [file for listing in listings for file in listing]
    if paths and len(files) < _FEWEST_EXAMPLES:
        raise InvalidInputError(
            f"got {len(files)} example pictures; expected {_FEWEST_EXAMPLES} or more that have the "
            "mark. With fewer, say where it is with --region FILE:X,Y,WIDTH,HEIGHT"
        )
    return [_read(file, spec)[0] for file in files[:_OTHERS]]


def mark_of_examples(pictures: Sequence[np.ndarray], train: Encoded) -> Mark:
    fewest = min(max(len(pictures) - 1, _FEWEST_EXAMPLES), FEWEST)
    for first in range(_FEWEST_EXAMPLES):
        if found := find_shared_mark(
            [*pictures[first:], *pictures[:first]], _others(train), fewest
        ):
            return found.mark
    raise InvalidInputError(
        f"found nothing that the {len(pictures)} example pictures have in common, pixel for pixel; "
        "expected different scenes with the same tag, border, ruler or text. Say where it is in "
        "one of them with --region FILE:X,Y,WIDTH,HEIGHT"
    )


def mark_of_region(region: Region, train: Encoded) -> Mark:
    """A box is seldom tight, so other pictures with the mark show which of its pixels are meant."""
    rows = train.sample(_SEARCHED)
    order = likeliest(region.picture, region.box, (train.inputs[row] for row in rows))
    return mark_in_box(region, train.inputs[rows[order]], train)


def mark_in_box(region: Region, alike: Iterable[np.ndarray], train: Encoded) -> Mark:
    """What the region shares with the pictures that are `alike`, or else all of it."""
    if found := find_shared_mark([region.picture, *alike], _others(train), FEWEST, region.box):
        return found.mark
    if box_mask(region.box, region.picture.shape[:2]).mean() > 0.5:
        raise InvalidInputError(
            f"{region.name}: the box covers most of the picture, and no other training picture "
            "shares its pixels; expected a tight box around the mark. Give one with --region"
        )
    progress.say(f"{region.name}: no other picture has the same pixels, so the whole box is used.")
    return Mark.cut(region.picture, region.box)


def distinct(marks: Sequence[Mark]) -> list[Mark]:
    """Several prototypes often lie on one mark. Its largest cut stands for it."""
    kept: list[Mark] = []
    for mark in sorted(marks, key=lambda one: -one.mask.sum()):
        if not any(mark.is_part_of(other) for other in kept):
            kept.append(mark)
    return kept


def _others(train: Encoded) -> np.ndarray:
    return train.inputs[train.sample(_OTHERS)]


def _read(file: Path, spec: ImageSpec) -> tuple[np.ndarray, tuple[int, int]]:
    try:
        return decode_image(file.read_bytes(), spec)
    except OSError as error:
        raise InvalidInputError(f"can't read {file}: {error.strerror}") from error
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from error
