"""The settings that choose a backbone and the size of its input."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from pydantic import Field, field_validator, model_validator

from conceptserve.bundle.manifest import ImageSpec, optional
from conceptserve.errors import InvalidInputError
from conceptserve_training.networks import dinov2, pretrained
from conceptserve_training.networks.backbone import Backbone
from conceptserve_training.networks.pretrained import SMALL_CNN
from conceptserve_training.networks.small_cnn import SmallCnn
from conceptserve_training.networks.timm_backbone import FeatureLayer, TimmBackbone, TunedBlocks
from conceptserve_training.recipe import SMALL_IMAGE, Recipe

_MAX_STRETCH = 1.6  # pictures that are longer than this, for their width, keep their proportions
# A sentence model is trained to tell subjects apart. Until it is tuned, it hardly sees opinions.
TEXT_TUNING = {"tuned_blocks": "all", "backbone_rate": 2e-4}


class BackboneRecipe(Recipe):
    backbone: str = "auto"
    tuned_blocks: TunedBlocks = 0
    backbone_rate: float = Field(default=3e-5, gt=0)
    mixed_precision: bool = True
    backbone_weights: str | None = optional(None, min_length=1)  # a file or a folder
    feature_layer: FeatureLayer | None = optional(None)
    tile_size: int | None = optional(None, ge=16)

    @field_validator("backbone_weights")
    @classmethod
    def _is_found_from_anywhere(cls, path: str | None) -> str | None:
        return path and str(Path(path).absolute())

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

    def new_backbone(
        self, spec: ImageSpec, seen: ImageSpec | None = None, middle: bool = False
    ) -> Backbone:
        """`seen` is the part of the input that the backbone gets, if that isn't all of it."""
        name = self.backbone_for(spec)
        if name != SMALL_CNN:
            return TimmBackbone(
                name,
                seen or spec,
                self.tuned_blocks,
                weights_path=self.backbone_weights,
                layer=self.feature_layer,
                tile_size=self.tile_size,
                middle=middle,
            )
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
        is_cropped = getattr(self, "crop", 1) < 1  # the crop's sides must suit the network too
        if is_cropped or (net.pretrained_cfg.get("fixed_input_size") and not is_transformer):
            return usual, usual
        side, ratio = self.side_for(typical, usual), typical.width / typical.height
        stretch = 1 if 1 / _MAX_STRETCH <= ratio <= _MAX_STRETCH else math.sqrt(ratio)
        if side == usual and stretch == 1:
            return usual, usual
        cell = net.patch_embed.patch_size[0] if is_transformer else 32
        width, height = (max(round(side * by / cell), 2) * cell for by in (stretch, 1 / stretch))
        return width, height
