"""Joining arrays that may differ in length, by padding the shorter ones with zeros."""

from collections.abc import Sequence

import numpy as np


def joined(batches: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of all of them. Each row gets the largest size that any has along each axis."""
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) == 1:
        return np.concatenate(batches)
    shape = (sum(map(len, batches)), *map(max, *shapes))
    rows, start = np.zeros(shape, batches[0].dtype), 0
    for batch in batches:
        rows[start : (start := start + len(batch)), *map(slice, batch.shape[1:])] = batch
    return rows


def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each array."""
    if len(arrays) == 1:
        return arrays[0][None]
    if len({array.shape for array in arrays}) <= 1:
        return np.array(arrays)
    return joined([array[None] for array in arrays])


def unpadded_shapes(batch: np.ndarray) -> np.ndarray:
    """Rows × 2: the shape of each of a batch's matrices without its padding, and at least 1 × 1."""
    is_filled = batch != 0
    # Padding only follows values, so the first column and the first row are the longest.
    sizes = [is_filled[:, :, 0].sum(1), is_filled[:, 0].sum(1)]
    shapes: np.ndarray = np.stack(sizes, 1).clip(min=1)
    return shapes
