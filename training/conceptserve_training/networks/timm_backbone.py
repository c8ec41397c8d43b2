"""A pretrained network as a backbone."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import timm
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from conceptserve.bundle.manifest import ImageSpec
from conceptserve.errors import InvalidInputError
from conceptserve_training.networks import pretrained
from conceptserve_training.networks.backbone import Backbone
from conceptserve_training.networks.scaling import PixelScaling
from conceptserve_training.networks.tiling import Tiling

TunedBlocks = NonNegativeInt | Literal["all"]
# A block or stage, counted from 1. The middle is where texture and small detail are clearest.
FeatureLayer = int | Literal["middle"]

_CENTRE_SPREAD = 0.2  # of the image's side


class TimmBackbone(Backbone):
    """Any timm model whose features form a grid, with its top `tuned_blocks` blocks trainable.

    A plain vision transformer is cut below those blocks, so the rest is still cached. Other
    architectures have no common place to cut, and run whole while they are tuned.
    """

    pretrained = True
    centre_weights: Tensor  # 1 × patches

    def __init__(
        self,
        name: str,
        spec: ImageSpec,
        tuned_blocks: TunedBlocks,
        *,
        weights_path: str | None,
        layer: FeatureLayer | None,
        tile_size: int | None,
        middle: bool,
    ) -> None:
        """With `middle`, a frozen transformer that sees the whole image adds `middle_tokens`."""
        super().__init__()
        name, _, self._revision = name.partition("@")
        self._name = name
        self._weights = Path(weights_path) if weights_path else None
        self._options: dict[str, object] = {"num_classes": 0}
        self.net = pretrained.create(name, **self._options)
        is_plain_transformer = type(self.net) is timm.models.VisionTransformer
        self.tiling = self._tiling(spec, tile_size) if is_plain_transformer else None
        if self.net.pretrained_cfg.get("fixed_input_size"):
            size = self.tiling.size if self.tiling else (spec.height, spec.width)
            self._options["img_size"] = size
            self.net = pretrained.create(name, **self._options)
        self.net.eval()
        self.scaling = PixelScaling(self.net.pretrained_cfg["mean"], self.net.pretrained_cfg["std"])
        self.width = self.net.num_features
        self._stage: int | None = None  # whose output gives the features, if not the last
        if layer is not None:
            self._end_at(layer, is_plain_transformer)
        self._whole = tuned_blocks == "all"
        self._tuned = sys.maxsize if tuned_blocks == "all" else tuned_blocks
        self._cut = bool(tuned_blocks) and not self._whole and is_plain_transformer
        self.frozen_is_costly = self._cut or not tuned_blocks
        is_suitable = is_plain_transformer and not (tuned_blocks or self.tiling)
        if middle and is_suitable and self.net.num_prefix_tokens and len(self.net.blocks) > 2:
            self.middle_tokens = 2
            weights = _centre_weights(self.net.patch_embed.grid_size)
            self.register_buffer("centre_weights", weights, persistent=False)
        self._channels_first, self.grid = self._layout(spec)
        self.trainable = [f"net.{part}" for part in self._top(self._tuned, spec)]
        if not self._cut and self._channels_first:
            self.net.to(memory_format=torch.channels_last)

    def load_pretrained(self) -> None:
        name, net = self._name, self.net
        if self._weights:
            weights = pretrained.own_weights(self._weights, name, net)
            pixels = net.pretrained_cfg | pretrained.own_scaling(self._weights)
            self.scaling.load_state_dict(PixelScaling(pixels["mean"], pixels["std"]).state_dict())
        else:
            weights = pretrained.downloaded_weights(name, self._revision, net, **self._options)
        net.load_state_dict({key: weights[key] for key in net.state_dict()})

    def train(self, mode: bool = True) -> "TimmBackbone":
        """Stays in evaluation mode while any layer is frozen, to keep the pretrained statistics."""
        return super().train(mode and self._whole)

    def frozen(self, image: Tensor) -> Tensor:
        x: Tensor = self.scaling(image)
        x = self.tiling.cut(x) if self.tiling else x
        if self._cut:
            return self._on_tiles(self._lower_blocks, x)
        return x if self._tuned else self._joined(self._tokens, x)

    def forward(self, x: Tensor) -> Tensor:
        if self._cut:
            return self._joined(self._upper_blocks, x)
        return self._joined(self._tokens, x) if self._tuned else x

    def _on_tiles(self, layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """With tiling, the second axis of `x` and of the result is the tiles."""
        return layers(x.flatten(0, 1)).unflatten(0, (-1, x.shape[1])) if self.tiling else layers(x)

    def _joined(self, layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        tokens = self._on_tiles(layers, x)
        return self.tiling.join(tokens) if self.tiling else tokens

    def _lower_blocks(self, x: Tensor) -> Tensor:
        net = self.net
        tokens: Tensor = net.blocks[: -self._tuned](
            net.norm_pre(net._pos_embed(net.patch_embed(x)))
        )
        return tokens

    def _upper_blocks(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.net.norm(self.net.blocks[-self._tuned :](x))
        return tokens

    def _features(self, x: Tensor) -> Tensor:
        features: Tensor
        if self.middle_tokens:
            blocks, leading = len(self.net.blocks), self.net.num_prefix_tokens
            last, middle = self.net.forward_intermediates(
                x, indices=[blocks // 3 - 1, 2 * blocks // 3 - 1], norm=True, output_fmt="NLC"
            )
            means = [self.centre_weights @ patches for patches in middle]
            features = torch.cat([last[:, :leading], *means, last[:, leading:]], dim=1)
        elif self._stage is None:
            features = self.net.forward_features(x)
        else:
            (features,) = self.net.forward_intermediates(
                x, indices=[self._stage], stop_early=True, intermediates_only=True
            )
        return features

    def _tokens(self, x: Tensor) -> Tensor:
        features = self._features(x)
        if features.ndim == 3:
            return features
        return features.flatten(2).mT if self._channels_first else features.flatten(1, 2)

    def _tiling(self, spec: ImageSpec, tile_size: int | None) -> Tiling | None:
        """A picture of up to one and a half tiles costs less whole."""
        if tile_size is None or spec.height * spec.width <= 1.5 * tile_size**2:
            return None
        patch = self.net.patch_embed.patch_size[0]
        return Tiling(self._grid_of(spec, patch), max(tile_size // patch, 2), patch)

    def _end_at(self, layer: FeatureLayer, is_plain_transformer: bool) -> None:
        stages = list(getattr(self.net, "feature_info", ()))
        if not (is_plain_transformer or (stages and hasattr(self.net, "forward_intermediates"))):
            raise InvalidInputError(
                f"feature_layer: {self._name} gives only its last features; use another backbone"
            )
        count = len(stages)
        is_one_scale = stages[0]["reduction"] == stages[-1]["reduction"]
        middle = round(2 * count / 3) if is_one_scale else count - 1
        number = middle if layer == "middle" else layer
        if not 1 <= number <= count:
            raise InvalidInputError(f"feature_layer: got {layer}; {self._name} has 1 to {count}")
        if is_plain_transformer:
            self.net.blocks = self.net.blocks[:number]
        else:
            self._stage, self.width = number - 1, stages[number - 1]["num_chs"]

    def _top(self, blocks: int, spec: ImageSpec) -> list[str]:
        if not blocks:
            return []
        if self._cut:
            count = len(self.net.blocks)
            return [*(f"blocks.{index}" for index in range(count)[-blocks:]), "norm"]
        groups = timm.models.group_parameters(self.net, self.net.group_matcher())
        # A classifier's own layers rank highest, but play no part in the patch features.
        self._features(self._blank(spec)).sum().backward()
        used = {name for name, value in self.net.named_parameters() if value.grad is not None}
        self.net.zero_grad()
        ranked = [[name for name in groups[key] if name in used] for key in sorted(groups)]
        return [name for group in [g for g in ranked if g][-blocks:] for name in group]

    @torch.no_grad()
    def _layout(self, spec: ImageSpec) -> tuple[bool, tuple[int, int]]:
        """Whether the features come channels first, and their grid."""
        try:
            shape = list(self._features(self._blank(spec)).shape)
        except (AssertionError, RuntimeError) as error:
            raise InvalidInputError(
                f"image_size: {self._name} can't take {spec.width} × {spec.height} pixels ({error})"
            ) from error
        if len(shape) == 4:
            first = shape[1] == self.width
            return first, (shape[2], shape[3]) if first else (shape[1], shape[2])
        patch = getattr(getattr(self.net, "patch_embed", None), "patch_size", (1,))[0]
        rows, columns = self._grid_of(spec, patch)
        if self.tiling or 0 <= shape[1] - rows * columns < 16:  # a few other tokens lead
            return False, (rows, columns)
        if spec.height != spec.width:
            raise InvalidInputError(f"image_size: {self._name} expects a square; give one side")
        side = int(shape[1] ** 0.5)
        return False, (side, side)

    def _grid_of(self, spec: ImageSpec, patch: int) -> tuple[int, int]:
        for side in (spec.height, spec.width):
            if side % patch:  # the grid would stop short of the edge, and boxes would be off
                raise InvalidInputError(
                    f"image_size: got {side}; {self._name} expects a multiple of {patch}"
                )
        return spec.height // patch, spec.width // patch

    def _blank(self, spec: ImageSpec) -> Tensor:
        return torch.zeros(1, 3, *(self.tiling.size if self.tiling else spec.shape[:2]))


def _centre_weights(grid: tuple[int, int]) -> Tensor:
    """A Gaussian around the middle of the image, where its subject usually is."""
    down, across = (((torch.arange(n) + 0.5) / n - 0.5) / _CENTRE_SPREAD for n in grid)
    return (-(down[:, None].square() + across.square()) / 2).flatten().softmax(0)[None]
