"""A picture's fine pattern, which stays the same when the light or the exposure changes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import open_upright
from conceptserve.runtime.cores import usable_cores
from conceptserve_training import progress

# Every fingerprint has this length, in whole numbers. Their dot products are then exact in
# float32, so they don't depend on the order in which a machine adds.
LENGTH = 1024

_SIDE = 96
_KEPT = slice(4, -4, 2)  # of each axis; the edge shows the frame more than the object
_VALUES = len(range(_SIDE)[_KEPT]) ** 2
_BLOCK = 1024  # rows, so that no copy in floats is large

Stamp = tuple[Path, int, int]  # a file, its size and the time of its last change


def stamp_of(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return file, 0, 0
    return file, status.st_size, status.st_mtime_ns


def fingerprints(files: Sequence[Stamp]) -> np.ndarray:
    """Files × values, without what all the pictures share. Zero for a blank or unreadable one."""
    found = np.empty((len(files), _VALUES), np.int8)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for rows in progress.batches("read for near copies", len(files), 64, quiet_under=5):
            found[rows] = list(pool.map(_fingerprint, files[rows]))
    shared = found.sum(0, np.int64) / max(int(found.any(1).sum()), 1)
    for start in range(0, len(found), _BLOCK):
        block = found[start : start + _BLOCK]
        block[:] = _rounded(block - shared) * block.any(1, keepdims=True)
    return found


@lru_cache(maxsize=2**17)  # 2 kB each; a run asks for the same files several times
def _fingerprint(file: Stamp) -> np.ndarray:
    try:
        image, _ = open_upright(file[0].read_bytes(), 2 * _SIDE)
    except (OSError, InvalidInputError):  # it is reported later, with the other unreadable files
        return np.zeros(_VALUES, np.int8)
    grey = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX)
    light = np.log(np.asarray(grey, np.float64) + 8)  # so that exposure is an offset
    detail = _blurred(light, 1.5) - _blurred(light, 4)
    even = (detail / np.sqrt(_blurred(detail**2, 6) + 1e-5))[_KEPT, _KEPT].ravel()
    return _rounded(even - even.mean())


def _rounded(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-3)  # rounding is no pattern
    whole: np.ndarray = np.rint(rows * (LENGTH / norms)).clip(-127, 127).astype(np.int8)
    return whole


def _blurred(pixels: np.ndarray, sigma: float) -> np.ndarray:
    blurred: np.ndarray = _gaussian(sigma) @ pixels @ _gaussian(sigma).T
    return blurred


@cache
def _gaussian(sigma: float) -> np.ndarray:
    """The matrix that blurs one axis, with the picture mirrored at its edges."""
    places = np.arange(_SIDE)
    sources = (places, -1 - places, 2 * _SIDE - 1 - places)
    weights = np.sum([np.exp(-0.5 * ((places[:, None] - s) / sigma) ** 2) for s in sources], 0)
    weights[weights < 1e-12] = 0  # tinier numbers are slow to multiply
    matrix: np.ndarray = weights / weights.sum(1, keepdims=True)
    return matrix
