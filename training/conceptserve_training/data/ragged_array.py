"""Rows of different lengths, stored without their padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conceptserve.padding import stacked
from conceptserve_training.data.disk_array import DiskArray


class RaggedArray(DiskArray):
    """Each row is a matrix of its own shape. Several rows come padded with zeros to the largest."""

    def __init__(self, shapes: np.ndarray, dtype: str) -> None:
        """`shapes` is rows × 2."""
        self.shapes, self.sizes = shapes, shapes.prod(1)
        self._starts, self._numbers = self.sizes.cumsum() - self.sizes, np.arange(len(shapes))
        super().__init__((int(self.sizes.sum()),), dtype)
        self.shape = (len(shapes), *shapes.max(0, initial=0).tolist())

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], dtype: str) -> "RaggedArray":
        array = cls(np.array([row.shape for row in rows], np.int64).reshape(-1, 2), dtype)
        for index, row in enumerate(rows):
            array._row(index)[:] = row
        return array

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self._numbers[index]
        if not rows.size:
            return np.zeros((0, *self.shape[1:]), self._array.dtype)
        values = np.array(stacked(list(map(self._row, rows))) if rows.ndim else self._row(rows))
        self._release()
        return values

    def __setitem__(self, index: Any, values: np.ndarray) -> None:
        for row, padded in zip(self._numbers[index], values, strict=True):
            own = self._row(row)
            own[:] = padded[: own.shape[0], : own.shape[1]]
        self._release()

    def blocks(self) -> Iterator[np.ndarray]:
        """One row at a time, so that nothing depends on padding."""
        return (np.array(self._row(row))[None] for row in range(len(self)))

    def _row(self, row: Any) -> np.ndarray:
        start = self._starts[row]
        return self._array[start : start + self.sizes[row]].reshape(self.shapes[row])
