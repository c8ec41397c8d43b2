"""The cells of a patch grid that the training images' masks cover."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve_training import progress
from conceptserve_training.data.dataset import Example, Split
from conceptserve_training.data.masks import find_masks, read_mask
from conceptserve_training.inputs.images.kind import open_example


def describe_masks(folder: str, splits: Mapping[Split, Sequence[Example]]) -> None:
    """Raises if no picture of any split has a mask."""
    others = [example for name, own in splits.items() if name != "train" for example in own]
    files = find_masks(Path(folder), [*splits["train"], *others])[: len(splits["train"])]
    if count := len(list(filter(None, files))):
        progress.say(f"{count} of the {len(files)} training images have a mask.")
    else:
        progress.warn(
            "All the masks belong to validation or test images, so none guides the training. "
            "Add masks for more images."
        )


def marked_cells(folder: str | None, examples: Sequence[Example], grid: tuple[int, int]) -> Tensor:
    """Examples × cells: whether the mask touches the cell. With no mask, none is marked."""
    marked = torch.zeros(len(examples), grid[0] * grid[1], dtype=torch.bool)
    for index, file in enumerate(
        find_masks(Path(folder), examples, required=False) if folder else ()
    ):
        if file is not None:
            region = read_mask(file, open_example(examples[index], at_least=1)[1])
            cover = F.adaptive_avg_pool2d(torch.from_numpy(region).float()[None], grid)
            marked[index] = cover.flatten() > 0
    return marked
