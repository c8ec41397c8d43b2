"""A mark on pictures, such as a tag or a ruler: pasting it, and telling whether one has it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from conceptserve.bundle.manifest import PatchGrid

Box = tuple[int, int, int, int]  # x, y, width and height, in a model's input

SMALL_SIDE = 96  # pixels; in a smaller picture, any shape is a few thin strokes

_STROKE = 50  # grey levels
_PRESENT = 0.7  # the correlation between a mark's edges and a picture's


@dataclass(frozen=True, eq=False)
class Mark:
    pixels: np.ndarray  # height × width × channels, as a model's input
    mask: np.ndarray  # height × width: which of the pixels are the mark
    moves: bool  # whether it may lie anywhere, or keeps its place
    varies: bool = False  # whether it is text that reads differently in each picture

    @classmethod
    def cut(cls, picture: np.ndarray, box: Box) -> "Mark":
        return cls(picture, box_mask(box, picture.shape[:2]), moves=True)

    @classmethod
    def from_image(cls, image: Image.Image, moves: bool, varies: bool) -> "Mark":
        values = np.asarray(image)
        return cls(values[..., :-1], values[..., -1] > 127, moves, varies)

    def to_image(self) -> Image.Image:
        """Transparent around the mark, where nothing is kept of the picture that it came from."""
        mask = self.mask[..., None]
        return Image.fromarray(np.dstack([self.pixels * mask, mask * np.uint8(255)]))

    @cached_property
    def box(self) -> Box:
        rows, columns = ndimage.find_objects(self.mask.astype(int))[0]
        return columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start

    def paste(
        self, picture: np.ndarray, random: np.random.Generator, anywhere: bool | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a copy with the mark on it, and the mask of where it went."""
        x, y, width, height = self.box
        shift = (0, 0)
        if self.moves if anywhere is None else anywhere:
            top, left = random.integers(np.subtract(self.mask.shape, (height, width)) + 1)
            shift = (top - y, left - x)
        mask = np.roll(self.mask, shift, (0, 1))
        return np.where(mask[..., None], np.roll(self.pixels, shift, (0, 1)), picture), mask

    def locate(self, picture: np.ndarray) -> np.ndarray | None:
        """The mask of where the picture has this mark, if it has."""
        if self.varies:
            found, box = strokes(picture), box_mask(self.box, self.mask.shape)
            around = ndimage.maximum_filter(box, len(box) // 8) & ~box
            enough = max(self.mask[box].mean() / 2, 2 * found[around].mean())
            return box if found[box].mean() >= enough else None
        fits = correlations([Searched(picture)], *self._lines)[0]
        best = np.unravel_index(fits.argmax(), fits.shape) if self.moves else (0, 0)
        return np.roll(self.mask, best, (0, 1)) if fits[best] >= _PRESENT else None

    def is_part_of(self, other: "Mark") -> bool:
        found = self.locate(other.pixels)
        return found is not None and bool(box_mask(other.box, found.shape)[found].mean() > 0.5)

    @cached_property
    def _lines(self) -> tuple[np.ndarray, np.ndarray]:
        own = edges(self.pixels)
        return own, self.mask & (np.abs(own) >= 0.25 * np.abs(own[self.mask]).max())


class Searched:
    """A picture, prepared for finding other pictures' edges in it."""

    def __init__(self, picture: np.ndarray) -> None:
        self.edges = edges(picture)
        self.spectrum = fft.fft2(self.edges)
        self.energy = fft.rfft2(np.abs(self.edges) ** 2)


def correlations(pictures: Sequence[Searched], model: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Pictures × shifts down × shifts across, which wrap around: how well the masked edges fit."""
    own = float((np.abs(model[mask]) ** 2).sum()) + 1e-6
    wanted, window = fft.fft2(model * mask).conj(), fft.rfft2(mask.astype(np.float32)).conj()
    fits = []
    for picture in pictures:
        # The floor keeps a much fainter pattern of the same shape from fitting.
        energy = fft.irfft2(picture.energy * window, mask.shape).clip(min=own / 2)
        fits.append(fft.ifft2(picture.spectrum * wanted).real / np.sqrt(own * energy))
    return np.stack(fits)


def edges(picture: np.ndarray) -> np.ndarray:
    """The brightness gradient as x + iy, in grey levels a pixel."""
    grey = picture.mean(2, dtype=np.float32)
    # A little blur makes up for a mark that lies between pixels in one picture and not another.
    down, across = np.gradient(ndimage.gaussian_filter(grey, min(grey.shape) / 300))
    gradient: np.ndarray = across + 1j * down
    return gradient


def strokes(picture: np.ndarray) -> np.ndarray:
    """The pixels of thin lines that are clearly lighter or darker than the picture around them."""
    side = max(min(picture.shape[:2]) // 20, 3)
    values = picture.astype(np.float32)
    around = ndimage.uniform_filter(values, (side, side, 1))
    found: np.ndarray = np.abs(values - around).max(2) >= _STROKE
    return found


def box_mask(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    x, y, width, height = box
    mask = np.zeros(shape, bool)
    mask[y : y + height, x : x + width] = True
    return mask


def patch_box(grid: PatchGrid, cell: int, shape: tuple[int, ...]) -> Box:
    """A patch's box in an input of this height and width."""
    x, y, width, height = map(round, grid.box(cell, (shape[1], shape[0])))
    return x, y, width, height


def covered_cells(mask: np.ndarray, grid: PatchGrid) -> np.ndarray:
    """Rows × columns: the share of each cell that the mask covers."""
    image = Image.fromarray(mask.astype(np.float32))
    return np.asarray(image.resize((grid.columns, grid.rows), Image.Resampling.BOX))
