"""The interface of a network that turns an image into a grid of patch features."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class Backbone(nn.Module, ABC):
    """A frozen part, whose results may be cached, and then a part that trains.

    `forward(frozen(image))` gives N × tokens × width: any tokens that stand for the whole image,
    then the patches row by row.
    """

    grid: tuple[int, int]
    width: int
    pretrained: bool
    frozen_is_costly: bool
    middle_tokens = 0  # just before the patches: each is a mean over a middle layer's patches
    trainable: list[str]  # names of parameters, or of modules that contain them

    @abstractmethod
    def frozen(self, image: Tensor) -> Tensor: ...

    def load_pretrained(self) -> None:
        """Downloads the weights, unless they are in the Hugging Face cache."""

    def patches(self, x: Tensor) -> Tensor:
        tokens: Tensor = self(x)
        return tokens[:, -self.grid[0] * self.grid[1] :]

    def patches_and_summary(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The summary is the class token or, without one, each channel's largest value."""
        tokens: Tensor = self(x)
        patches = tokens[:, -self.grid[0] * self.grid[1] :]
        return patches, tokens[:, 0] if tokens.shape != patches.shape else patches.amax(1)

    def pooled(self, x: Tensor) -> Tensor:
        patches, summary = self.patches_and_summary(x)
        parts = [summary, patches.mean(1)]
        if self.middle_tokens:  # the backbone is then frozen, so `x` is its tokens
            parts.append(x[:, : -patches.shape[1]][:, -self.middle_tokens :].flatten(1))
        return torch.cat(parts, dim=1)
