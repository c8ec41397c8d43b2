"""Random changes to training images that leave their class as it was."""

from typing import Literal

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from conceptserve.bundle.manifest import ImageSpec

Augmentation = Literal["auto", "photo", "shift", "none"]


class Augmenter:
    def __init__(self, spec: ImageSpec, kind: Augmentation) -> None:
        if kind == "auto":  # small grey images are often symbols, which a mirror would change
            kind = "shift" if spec.channels == 1 and max(spec.shape) <= 64 else "photo"
        # torchvision draws one set of parameters a call, and a call costs more than a small image.
        self._together = 1 if max(spec.shape) > 64 else 16
        if kind == "photo":
            crop = v2.RandomResizedCrop((spec.height, spec.width), scale=(0.5, 1.0))
            self._transform = v2.Compose([crop, v2.RandomHorizontalFlip()])
        else:
            self._transform = v2.RandomAffine(
                8, (0.07, 0.07), (0.92, 1.08), interpolation=InterpolationMode.BILINEAR
            )

    def __call__(self, images: Tensor) -> Tensor:
        """uint8, N × height × width × channels, in and out."""
        groups = images.permute(0, 3, 1, 2).split(self._together)
        return torch.cat([self._transform(group) for group in groups]).permute(0, 2, 3, 1)
