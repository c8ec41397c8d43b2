"""The settings of a protopnet."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from conceptserve.bundle.manifest import ImageSpec, optional
from conceptserve_training.networks import dinov2
from conceptserve_training.networks.backbones import TEXT_TUNING, BackboneRecipe
from conceptserve_training.networks.pretrained import SMALL_CNN
from conceptserve_training.recipe import ByKind

_DEFECT_SIDE, _MAX_DEFECT_SIDE = 448, 896  # pixels; the second takes 6 MB of features an image


class ProtoPNetRecipe(BackboneRecipe):
    for_new_runs: ClassVar[Mapping[str, object]] = {"parts": True, "balance": 0.5}
    for_kinds: ClassVar[ByKind] = {"text": TEXT_TUNING}

    similarity: Literal["cosine", "paper"] = "cosine"
    prototypes_per_class: int = Field(default=10, ge=1)
    depth: int = Field(default=128, ge=2)
    cluster: float = Field(default=0.8, ge=0)
    separation: float = Field(default=0.08, ge=0)
    sparsity: float | None = Field(default=None, ge=0)
    prune: bool = True
    warm_epochs: int | None = Field(default=None, ge=0)
    joint_epochs: int | None = Field(default=None, ge=0)
    batch_size: int = Field(default=32, ge=1)
    learning_rate: float = Field(default=3e-3, gt=0)
    parts: bool = optional(False)
    balance: float = optional(0.0, ge=0, le=1)
    normal: str | None = optional(None, min_length=1)  # a class
    masks: str | None = optional(None, min_length=1)  # a folder

    @model_validator(mode="before")
    @classmethod
    def _defects_have_their_own_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping) or settings.get("normal") is None:
            return settings
        # An augmented view is a crop, which may leave the defect out.
        defaults = {"feature_layer": "middle", "tile_size": _DEFECT_SIDE, "cached_views": 0}
        return {**settings, **{k: v for k, v in defaults.items() if settings.get(k) is None}}

    @field_validator("normal")
    @classmethod
    def _defects_need_fixed_features(cls, normal: str | None, info: ValidationInfo) -> str | None:
        given = info.data
        is_trained = given.get("tuned_blocks") or given.get("backbone") == SMALL_CNN
        if normal is not None and (is_trained or given.get("similarity") == "paper"):
            raise PydanticCustomError(
                "normal",
                "expected a frozen, pretrained backbone and the cosine with it. Leave out "
                "small-cnn, tuned_blocks and similarity",
            )
        return normal

    def backbone_for(self, images: ImageSpec) -> str:
        is_for_defects = self.normal is not None and self.backbone == "auto"
        return dinov2.NAME if is_for_defects else super().backbone_for(images)

    def side_for(self, typical: ImageSpec, usual: int) -> float:
        """A defect may be a few pixels wide, so small images are enlarged up to twice."""
        if self.normal is None:
            return usual
        side = math.sqrt(typical.width * typical.height)
        return min(max(side, min(2 * side, _DEFECT_SIDE), usual), _MAX_DEFECT_SIDE)
