"""From a backbone's cells to patches that are worth comparing with a prototype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PART_AXES = 48
_FOREGROUND_GAIN = (
    10.0  # a cell whose cosine with the whole image is 0.1 higher counts e times more
)


def window_mean(cells: Tensor, grid: tuple[int, int], window: int) -> Tensor:
    """Each of N × cells × channels averaged with its neighbours."""
    planes = cells.mT.unflatten(2, grid)
    return F.avg_pool2d(planes, window, 1, window // 2, count_include_pad=False).flatten(2).mT


def foreground_mean(
    values: Tensor, cells: Tensor, summary: Tensor, grid: tuple[int, int], window: int
) -> Tensor:
    """A `window_mean` of `values` that favours the `cells` most like the image's `summary`."""
    likeness = F.normalize(cells, dim=2) @ F.normalize(summary, dim=1)[:, :, None]
    weights = (_FOREGROUND_GAIN * likeness).exp()
    return window_mean(weights * values, grid, window) / window_mean(weights, grid, window)


class PartFeatures(nn.Module):
    """Which part of an object a cell shows, whatever the object's class.

    They are the principal axes along which the cells of one object differ from each other.
    """

    centre: Tensor  # width
    axes: Tensor  # width × depth

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depth = min(_PART_AXES, width)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.eye(width, self.depth))

    def fit(self, cells: Tensor) -> None:
        """`cells` lie on the objects: images × cells × width."""
        within = (cells - cells.mean(1, keepdim=True)).flatten(0, 1)
        self.centre = cells.mean((0, 1))
        self.axes = torch.linalg.eigh((within.T @ within).double())[1][:, -self.depth :].float()

    def forward(self, cells: Tensor) -> Tensor:
        return F.normalize((cells - self.centre) @ self.axes, dim=2)


def sharpness(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    """For N × prototypes × cells: how far each peak is above all but the cells around it."""
    best, peaks = maps.max(2)
    cells = torch.arange(maps.shape[2], device=maps.device)
    down, across = cells // grid[1] - (peaks // grid[1])[..., None], cells % grid[1]
    across = across - (peaks % grid[1])[..., None]
    is_near = down.abs().maximum(across.abs()) <= max(min(grid) // 12, 1)
    return best - maps.masked_fill(is_near, -1).amax(2)
