"""Finding near copies among pictures, such as several exposures of one object.

Stored runs are split again by these groups. If they changed, such a run could no longer be
exported. It needs only NumPy and Pillow, since `conceptserve evaluate` splits on a plain install.

On the 345 training photos of the magnetic tiles (Huang et al., 2018), it finds 70 groups for 64
tiles. Over five seeds, 12% of the validation photos still have their tile in training, against 98%
without it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import open_upright
from conceptserve_training import progress
from conceptserve_training.inputs.images.fingerprints import LENGTH, Stamp, fingerprints, stamp_of
from conceptserve_training.recipe import SMALL_IMAGE

# The correlations from which two pictures may count as near copies. The first is the usual one.
_LEVELS = (0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98, 0.995)
_SURE = 0.7
# A group with more than this share of its class, and this many pictures, shows a fixed view.
_MAX_SHARE, _MAX_SIZE = 0.25, 20
_REACH = 20_000  # each picture is compared with this many before it in its class, at most
_BLOCK = 1024
_SAMPLE = 15  # files, from which the typical size is estimated


def are_large(files: Sequence[Path]) -> bool:
    """Tiny pictures of different things look alike, as handwritten digits do."""
    sides = []
    for file in files[:: max(1, len(files) // _SAMPLE)]:
        with suppress(OSError, InvalidInputError):
            sides.append(max(open_upright(file.read_bytes(), at_least=1)[1]))
    return bool(sides) and float(np.median(sides)) > SMALL_IMAGE


def similar_groups(files: Sequence[Path], classes: np.ndarray, sure: bool = False) -> np.ndarray:
    """For each file, the index of the first of its near copies in its class, or else its own.

    Grouping two objects that only look alike does no harm. A warning about them would, so `sure`
    asks for a closer likeness.
    """
    return _groups(tuple(map(stamp_of, files)), tuple(classes.tolist()))[sure].copy()


def joined(groups: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Merges the groups of these pairs. A group's id is the index of its first member."""
    groups = groups.copy()
    while (differ := groups[left] != groups[right]).any():
        left, right = left[differ], right[differ]
        ends = groups[left], groups[right]
        np.minimum.at(groups, np.maximum(*ends), np.minimum(*ends))
        while ((shorter := groups[groups]) != groups).any():
            groups = shorter
    return groups


@lru_cache(maxsize=4)
def _groups(files: tuple[Stamp, ...], classes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    prints, order = fingerprints(files), np.argsort(classes, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(np.array(classes)[order])) + 1)
    with progress.bar("find near copies", len(files), quiet_under=5) as bar:
        found = [_by_level(prints, rows, bar) for rows in members]
    lowest = [min(levels, default=1.0) for levels in found]
    # A small class can't show that the view is fixed, so it follows most of the data.
    usual = np.sort(np.repeat(lowest, [len(rows) for rows in members]))[len(files) // 2]
    likely, sure = np.arange(len(files)), np.arange(len(files))
    for rows, levels, own in zip(members, found, lowest, strict=True):
        if (level := max(own, usual)) > _LEVELS[0]:
            level = (level + 1) / 2  # just above it, different objects still form small groups
        for groups, wanted in ((likely, level), (sure, max(level, _SURE))):
            if enough := [one for one in levels if one >= wanted]:
                groups[rows] = rows[levels[min(enough)]]
    return likely, sure


def _by_level(prints: np.ndarray, rows: np.ndarray, bar: progress.Bar) -> dict[float, np.ndarray]:
    """One class's groups at each level that makes none of them too large."""
    levels = dict.fromkeys(_LEVELS, np.arange(len(rows)))
    largest = max(_MAX_SIZE, _MAX_SHARE * len(rows))
    for start in range(0, len(rows), _BLOCK):
        block = prints[rows[start : start + _BLOCK]].astype(np.float32)
        for other in range(start, max(start - _REACH, 0) - 1, -_BLOCK):
            if not levels:
                break
            products = block @ prints[rows[other : other + _BLOCK]].astype(np.float32).T
            left, right = np.nonzero(products > round(min(levels) * LENGTH**2))
            for level in list(levels) if len(left) else ():
                is_near = products[left, right] > round(level * LENGTH**2)
                left, right = left[is_near], right[is_near]
                levels[level] = joined(levels[level], left + start, right + other)
                if np.bincount(levels[level]).max() > largest:
                    del levels[level]
        bar.advance(len(block))
    return levels
