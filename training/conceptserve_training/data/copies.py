"""Held-out images that are also among the training images."""

import hashlib

import numpy as np
from PIL import Image

from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import image_from_pixels
from conceptserve_training import progress
from conceptserve_training.data.encoding import Encoded
from conceptserve_training.data.splits import Dataset
from conceptserve_training.recipe import SMALL_IMAGE

_TOLERATED = 0.1  # of a split. Well-known data sets have a few
_ALIKE = 0.999  # the correlation of two thumbnails, as of a photo and its rescaled copy
_SIDE = 16


def check_for_copies(dataset: Dataset) -> None:
    """Refuses a split that the data marks and that has many. Any other copy gets a warning."""
    train, is_photo = dataset.splits["train"], max(dataset.spec.shape) > SMALL_IMAGE
    known = {digest: index for index, digest in enumerate(_digests(train))}
    thumbnails = _thumbnails(train) if is_photo else None
    for name, split in dataset.splits.items():
        if split is train:
            continue
        same = {i: known[digest] for i, digest in enumerate(_digests(split)) if digest in known}
        alike = {} if thumbnails is None else _alike(_thumbnails(split), thumbnails)
        if not (copies := alike | same):
            continue
        pairs = "".join(
            f"\n  {split.examples[index].origin} and {train.examples[original].origin}"
            for index, original in list(copies.items())[:5]
        )
        message = (
            f"{len(copies)} of the {len(split)} {name} images "
            f"{'are' if len(same) == len(copies) else 'look the same as'} training images, so the "
            f"{name} accuracy would be too high. Keep one of each, such as:{pairs}"
        )
        if split.examples[0].split == name and len(same) > _TOLERATED * len(split):
            raise InvalidInputError(message)
        progress.warn(message)


def _digests(split: Encoded) -> list[bytes]:
    return [hashlib.sha256(x.data).digest()[:16] for block in split.inputs.blocks() for x in block]


def _thumbnails(split: Encoded) -> np.ndarray:
    small = np.empty((len(split), _SIDE * _SIDE), np.uint8)
    for index, pixels in enumerate(x for block in split.inputs.blocks() for x in block):
        grey = image_from_pixels(pixels).convert("L")
        small[index] = np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX)).ravel()
    return small


def _alike(held_out: np.ndarray, train: np.ndarray) -> dict[int, int]:
    def unit(rows: np.ndarray) -> np.ndarray:
        centred = rows - rows.mean(1, np.float32, keepdims=True)
        scaled: np.ndarray = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1)
        return scaled

    found, ours = {}, unit(held_out)
    for start in range(0, len(train), 512):
        correlations = ours @ unit(train[start : start + 512]).T
        for index in np.flatnonzero(correlations.max(1) > _ALIKE).tolist():
            found[index] = start + int(correlations[index].argmax())
    return found
