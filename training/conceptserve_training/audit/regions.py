"""An input's features, as the audit removes them: a table's columns, or the cells of a grid."""

import numpy as np

from conceptserve.bundle.manifest import TableSpec
from conceptserve.inputs.rows import NO_CATEGORY
from conceptserve_training.audit.subject import Subject

_COLUMN_NOISE = 0.05  # of a column's standard deviation
_PIXEL_NOISE = 0.02  # of the range from black to white


class Regions:
    """A column is removed as a missing value is, and a cell takes the data's median colour."""

    def __init__(self, subject: Subject, side: int) -> None:
        """`side` is the grid's, for images."""
        spec = self._spec = subject.manifest.input
        if isinstance(spec, TableSpec):
            self.index = np.arange(len(spec.columns))  # of the input's shape: each value's region
            fill = [NO_CATEGORY if column.categories else column.mean for column in spec.columns]
            self.blank = np.array(fill, np.float32)
            self.continuous = np.array([not column.categories for column in spec.columns])
            self._units = np.array([column.scale for column in spec.columns])
        else:
            self.side = min(side, spec.height, spec.width)
            rows, columns = (np.arange(n) * self.side // n for n in (spec.height, spec.width))
            self.index = (rows[:, None] * self.side + columns)[..., None].repeat(spec.channels, 2)
            colour = np.median(subject.data.inputs[:32], axis=(0, 1, 2)).astype(np.uint8)
            self.blank = np.broadcast_to(colour, spec.shape)
            self.continuous, self._units = np.ones(self.side**2, bool), np.array(255.0)
        self.count = len(self.continuous)

    def keeping(self, x: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """One input for each row of N × regions."""
        return np.where(kept[:, self.index], x, self.blank)

    def each_removed(self, x: np.ndarray) -> np.ndarray:
        return self.keeping(x, ~np.eye(self.count, dtype=bool))

    def neighbour(self, x: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, float]:
        """A slightly different input, and its distance in standard deviations or full ranges."""
        noise = random.normal(size=x.shape) * self._units * self.continuous[self.index]
        if isinstance(self._spec, TableSpec):
            near = (x + _COLUMN_NOISE * noise).astype(x.dtype)
        else:
            near = (x + _PIXEL_NOISE * noise).round().clip(0, 255).astype(x.dtype)
        return near, float(np.linalg.norm((near.astype(float) - x) / self._units))
