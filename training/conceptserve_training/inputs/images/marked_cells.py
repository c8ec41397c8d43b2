"""The cells of a patch grid that the training images' masks cover."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve_training.data.dataset import Example
from conceptserve_training.data.masks import find_masks, read_mask
from conceptserve_training.inputs.images.kind import open_example


def marked_cells(folder: str | None, examples: Sequence[Example], grid: tuple[int, int]) -> Tensor:
    """Examples × cells: whether the mask touches the cell. With no mask, none is marked."""
    marked = torch.zeros(len(examples), grid[0] * grid[1], dtype=torch.bool)
    for index, file in enumerate(find_masks(Path(folder), examples) if folder else ()):
        if file is not None:
            region = read_mask(file, open_example(examples[index], at_least=1)[1])
            cover = F.adaptive_avg_pool2d(torch.from_numpy(region).float()[None], grid)
            marked[index] = cover.flatten() > 0
    return marked
