"""Random changes to training images that don't change their class."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from conceptserve.bundle.manifest import ImageSpec
from conceptserve_training.recipe import Augmentation


class Augmenter:
    def __init__(self, spec: ImageSpec, kind: Augmentation, sample: np.ndarray) -> None:
        """Areas that a shift or rotation uncovers take the `sample`'s median edge colour."""
        if kind == "auto":  # small grey images are often symbols, so they are not flipped
            kind = "shift" if spec.channels == 1 and max(spec.shape) <= 64 else "photo"
        # Small images share random parameters in groups, since torchvision's overhead for each
        # call would otherwise dominate.
        self._group_size = 1 if max(spec.shape) > 64 else 16
        if kind == "photo":
            shape = spec.width / spec.height if max(spec.shape) > 64 else 1
            crop = v2.RandomResizedCrop(spec.shape[:2], (0.5, 1), (shape * 3 / 4, shape * 4 / 3))
            self._transform = v2.Compose([crop, v2.RandomHorizontalFlip()])
            return
        edges = np.concatenate([sample[:, 0], sample[:, -1], sample[:, :, 0], sample[:, :, -1]], 1)
        move = partial(
            v2.RandomAffine,
            interpolation=InterpolationMode.BILINEAR,
            fill=np.median(edges, axis=(0, 1)).tolist(),
        )
        if kind == "spin":
            rotate = move(180, (0.03, 0.03), (0.96, 1.04))
            self._transform = v2.Compose([rotate, v2.RandomHorizontalFlip()])
        else:
            self._transform = move(8, (0.07, 0.07), (0.92, 1.08))

    def __call__(self, images: Tensor) -> Tensor:
        """Takes and returns uint8, N × height × width × channels."""
        groups = images.permute(0, 3, 1, 2).split(self._group_size)
        return torch.cat([self._transform(group) for group in groups]).permute(0, 2, 3, 1)
