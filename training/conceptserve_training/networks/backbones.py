"""Networks that turn an image into a grid of patch features."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import timm
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from conceptserve.bundle.manifest import ImageSpec, optional
from conceptserve.errors import InvalidInputError
from conceptserve_training.networks import dinov2, pretrained
from conceptserve_training.networks.pretrained import SMALL_CNN
from conceptserve_training.networks.scaling import PixelScaling
from conceptserve_training.networks.tiling import Tiling
from conceptserve_training.recipe import SMALL_IMAGE, Recipe

TunedBlocks = NonNegativeInt | Literal["all"]
# A block or stage, counted from 1. The middle is where texture and small detail are clearest.
FeatureLayer = int | Literal["middle"]

_MAX_STRETCH = 1.6  # pictures that are longer than this, for their width, keep their proportions
_FULL_CONTRAST = 0.25  # on the small CNN's scale of −1 to 1: 32 grey levels


class BackboneRecipe(Recipe):
    backbone: str = "auto"
    tuned_blocks: TunedBlocks = 0
    backbone_rate: float = Field(default=3e-5, gt=0)
    mixed_precision: bool = True
    backbone_weights: str | None = optional(None, min_length=1)  # a file or a folder
    feature_layer: FeatureLayer | None = optional(None)
    tile_size: int | None = optional(None, ge=16)

    @model_validator(mode="before")
    @classmethod
    def _names_a_folders_network(cls, settings: Any) -> Any:
        """So that a checkpoint can be rebuilt once the folder is gone."""
        name = settings.get("backbone") if isinstance(settings, Mapping) else None
        if not isinstance(name, str) or pretrained.is_known(name) or not Path(name).exists():
            return settings
        path = Path(name).resolve()
        return {
            **settings,
            "backbone": pretrained.architecture_in(path),
            "backbone_weights": str(path),
        }

    def backbone_for(self, images: ImageSpec) -> str:
        if self.backbone != "auto":
            return self.backbone
        is_small = max(self.given_size or (images.height, images.width)) <= SMALL_IMAGE
        return SMALL_CNN if is_small and not self.backbone_weights else dinov2.NAME

    def image_spec(self, typical: ImageSpec) -> ImageSpec:
        name = self.backbone_for(typical).partition("@")[0]
        if name == SMALL_CNN:
            return super().image_spec(typical)
        width, height = self.given_size or self._size_for(typical, name)
        return ImageSpec(height=height, width=width, channels=3)

    def side_for(self, typical: ImageSpec, usual: int) -> float:
        """The side of a square with as many pixels as the model should see."""
        return usual

    def new_backbone(self, spec: ImageSpec, seen: ImageSpec | None = None) -> "Backbone":
        """`seen` is the part of the input that the backbone gets, if that isn't all of it."""
        name = self.backbone_for(spec)
        if name != SMALL_CNN:
            return TimmBackbone(name, seen or spec, self)
        for setting in ("backbone_weights", "feature_layer", "tile_size"):
            if getattr(self, setting) is not None:
                raise InvalidInputError(
                    f"{setting}: expected a pretrained backbone, but got {SMALL_CNN}; leave it "
                    "out, or name one with --backbone"
                )
        return SmallCnn(seen or spec)

    def _size_for(self, typical: ImageSpec, name: str) -> tuple[int, int]:
        net = pretrained.create(name)
        usual = (
            dinov2.SIDE if name in dinov2.ARCHITECTURES else net.pretrained_cfg["input_size"][-1]
        )
        is_transformer = type(net) is timm.models.VisionTransformer
        if net.pretrained_cfg.get("fixed_input_size") and not is_transformer:
            return usual, usual
        side, ratio = self.side_for(typical, usual), typical.width / typical.height
        stretch = 1 if 1 / _MAX_STRETCH <= ratio <= _MAX_STRETCH else math.sqrt(ratio)
        if side == usual and stretch == 1:
            return usual, usual
        cell = net.patch_embed.patch_size[0] if is_transformer else 32
        width, height = (max(round(side * by / cell), 2) * cell for by in (stretch, 1 / stretch))
        return width, height


class Backbone(nn.Module, ABC):
    """A frozen part, whose results may be cached, and then a part that trains.

    `forward(frozen(image))` gives N × tokens × width: any tokens that stand for the whole image,
    then the patches row by row.
    """

    grid: tuple[int, int]
    width: int
    pretrained: bool
    frozen_is_costly: bool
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
        return torch.cat([summary, patches.mean(1)], dim=1)


class SmallCnn(Backbone):
    """Trained from scratch. A 28-pixel image gives a 7 × 7 grid, each cell seeing 18 pixels.

    Prototypes tend to settle on plain background, and respond to the nearby shape or the padding.
    To prevent that, the features fade to zero in cells that hold only background.
    """

    pretrained = frozen_is_costly = False
    width = 96
    background: Tensor

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__()
        self.scaling = PixelScaling((0.5,), (0.5,))
        # Outside the range of any pixel, until `find_background` sets it.
        self.register_buffer("background", torch.full((spec.channels, 1, 1), 9.0))
        layers = [*_convolution(spec.channels, 24), nn.MaxPool2d(2), *_convolution(24, 48)]
        rows, columns = spec.height // 2, spec.width // 2
        self._cell = 2  # pixels a side
        while True:
            layers += [nn.MaxPool2d(2), *_convolution(48, 48)]
            rows, columns, self._cell = rows // 2, columns // 2, 2 * self._cell
            if max(rows, columns) < 16:
                break
        if not rows or not columns:
            raise InvalidInputError(
                f"got {spec.width} × {spec.height} images, too small for {SMALL_CNN}; "
                "set image_size to 8 or more"
            )
        self.layers = nn.Sequential(*layers, *_convolution(48, self.width, size=1))
        self.layers.to(memory_format=torch.channels_last)
        self.grid = (rows, columns)
        self.trainable = ["layers"]

    def find_background(self, x: Tensor, labels: Tensor) -> bool:
        """Takes the most common colour as background if it is a quarter of each class's pixels."""
        colour = x.transpose(0, 1).flatten(1).mode().values[:, None, None]
        shares = (x == colour).all(1).float().mean((1, 2))
        found = all(shares[labels == label].mean() >= 0.25 for label in labels.unique())
        if found:
            self.background = colour
        return found

    def frozen(self, image: Tensor) -> Tensor:
        x: Tensor = self.scaling(image)
        return x

    def forward(self, x: Tensor) -> Tensor:
        contrast = F.max_pool2d((x - self.background).abs(), self._cell).amax(1, keepdim=True)
        features: Tensor = self.layers(x) * (contrast / _FULL_CONTRAST).clamp(max=1)
        return features.flatten(2).mT


def _convolution(inputs: int, outputs: int, size: int = 3) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


class TimmBackbone(Backbone):
    """Any timm model whose features form a grid, with its top `tuned_blocks` blocks trainable.

    A plain vision transformer is cut below those blocks, so the rest is still cached. Other
    architectures have no common place to cut, and run whole while they are tuned.
    """

    pretrained = True

    def __init__(self, name: str, spec: ImageSpec, recipe: BackboneRecipe) -> None:
        super().__init__()
        name, _, self._revision = name.partition("@")
        self._name, tuned_blocks = name, recipe.tuned_blocks
        self._weights = Path(recipe.backbone_weights) if recipe.backbone_weights else None
        self._options: dict[str, object] = {"num_classes": 0}
        self.net = pretrained.create(name, **self._options)
        is_plain_transformer = type(self.net) is timm.models.VisionTransformer
        self.tiling = self._tiling(spec, recipe.tile_size) if is_plain_transformer else None
        if self.net.pretrained_cfg.get("fixed_input_size"):
            size = self.tiling.size if self.tiling else (spec.height, spec.width)
            self._options["img_size"] = size
            self.net = pretrained.create(name, **self._options)
        self.net.eval()
        self.scaling = PixelScaling(self.net.pretrained_cfg["mean"], self.net.pretrained_cfg["std"])
        self.width = self.net.num_features
        self._stage: int | None = None  # whose output gives the features, if not the last
        if recipe.feature_layer is not None:
            self._end_at(recipe.feature_layer, is_plain_transformer)
        self._whole = tuned_blocks == "all"
        self._tuned = sys.maxsize if tuned_blocks == "all" else tuned_blocks
        self._cut = bool(tuned_blocks) and not self._whole and is_plain_transformer
        self.frozen_is_costly = self._cut or not tuned_blocks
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
        if self._stage is None:
            features = self.net.forward_features(x)
        else:
            (features,) = self.net.forward_intermediates(
                x, indices=[self._stage], stop_early=True, intermediates_only=True
            )
        return cast(Tensor, features)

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
        stages = getattr(self.net, "feature_info", ())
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
