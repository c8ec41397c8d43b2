"""Running a vision transformer on overlapping tiles of a large picture.

Attention costs the square of the number of patches, so tiles keep the cost in proportion to the
area. Each cell of the whole grid takes its features from the tile whose middle is nearest.
"""

import math

import torch
from torch import Tensor, nn

_OVERLAP = 4  # cells, at least, so that no cell is seen only at the edge of a tile


class Tiling(nn.Module):
    cells: Tensor  # of the whole grid: each one's place among all the tiles' cells

    def __init__(self, grid: tuple[int, int], side: int, patch: int) -> None:
        """`grid` and `side` are in cells, and a cell is `patch` pixels wide."""
        super().__init__()
        rows, columns = (min(side, length) for length in grid)
        self.size = (rows * patch, columns * patch)  # of a tile, in pixels
        tops, tile_row, row = _cover(grid[0], rows)
        lefts, tile_column, column = _cover(grid[1], columns)
        self._corners = [(top * patch, left * patch) for top in tops for left in lefts]
        self._each = rows * columns
        tiles = tile_row[:, None] * len(lefts) + tile_column
        cells = tiles * self._each + row[:, None] * columns + column
        self.register_buffer("cells", cells.flatten(), persistent=False)

    def cut(self, images: Tensor) -> Tensor:
        """N × channels × height × width to N × tiles × channels × a tile's height × width."""
        height, width = self.size
        return torch.stack(
            [images[..., y : y + height, x : x + width] for y, x in self._corners], 1
        )

    def join(self, tokens: Tensor) -> Tensor:
        """N × tiles × tokens × width to N × tokens × width. Leading tokens are averaged."""
        patches = tokens[:, :, -self._each :].flatten(1, 2).index_select(1, self.cells)
        if tokens.shape[2] == self._each:
            return patches
        return torch.cat([tokens[:, :, : -self._each].mean(1), patches], dim=1)


def _cover(length: int, side: int) -> tuple[list[int], Tensor, Tensor]:
    """Along one axis: where each tile starts, and each cell's tile and its place in that."""
    count = 1 + math.ceil((length - side) / max(side - _OVERLAP, math.ceil(side / 2)))
    starts = torch.linspace(0, length - side, count).round().long()
    places = torch.arange(length)[:, None] - starts
    tiles = (places - (side - 1) / 2).abs().argmin(1)
    return starts.tolist(), tiles, places[torch.arange(length), tiles]
