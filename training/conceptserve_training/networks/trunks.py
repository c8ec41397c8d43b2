"""Networks that turn an input into one vector of features."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from conceptserve.bundle.manifest import ImageSpec, TableSpec, optional
from conceptserve_training.networks.backbones import BackboneRecipe
from conceptserve_training.networks.scaling import PixelScaling, TableScaling


class TrunkRecipe(BackboneRecipe):
    crop: float = Field(default=1.0, ge=0.25, le=1)
    middle_features: bool = optional(False)


class Trunk(nn.Module):
    """`forward(frozen(raw))` is N × width. Only `forward` trains, unless it `tunes_encoder`."""

    frozen_is_costly = pretrained = tunes_encoder = False

    def __init__(self, scaling: nn.Module, body: nn.Module, width: int, default_steps: int) -> None:
        super().__init__()
        self.scaling, self.body = scaling, body
        self.width = width
        self.default_steps = default_steps  # of training, unless the recipe says otherwise

    def load_pretrained(self) -> None:
        """Downloads any weights, unless they are in the Hugging Face cache."""

    def rates(self, rate: float) -> dict[str, float]:
        """Learning rates by parameter name, when new layers learn at `rate`."""
        return {"body": rate}

    def tuning_epochs(self, examples: int, batch_size: int) -> int:
        """How long to train by default, if it `tunes_encoder`."""
        return 1

    def frozen(self, raw: Tensor) -> Tensor:
        x: Tensor = self.scaling(raw)
        return x

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.body(x)
        return features


def perceptron(spec: TableSpec, widths: Sequence[int]) -> Trunk:
    scaling = TableScaling(spec)
    layers: list[nn.Module] = []
    for inputs, outputs in zip([len(scaling.features), *widths], widths, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return Trunk(scaling, nn.Sequential(*layers), widths[-1], default_steps=3000)


def convolutional(spec: ImageSpec, channels: Sequence[int], crop: float = 1) -> Trunk:
    """Adds blocks that halve the image until it is 4 cells a side. The last width may repeat."""
    centre = CentreCrop(spec, crop)
    layers: list[nn.Module] = []
    inputs: int = spec.channels
    rows, columns, waiting = centre.spec.height, centre.spec.width, list(channels)
    while waiting or max(rows, columns) > 4:
        outputs = waiting.pop(0) if waiting else inputs
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        if max(rows, columns) > 4:  # pooling first leaves the other layers a quarter of the work
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            rows, columns = math.ceil(rows / 2), math.ceil(columns / 2)
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
        inputs = outputs
    body = nn.Sequential(*layers, nn.Flatten())
    body.to(memory_format=torch.channels_last)
    return Trunk(nn.Sequential(centre, PixelScaling()), body, inputs * rows * columns, 4000)


class PooledBackbone(Trunk):
    """A backbone's summary of the image joined to its mean patch, with standardised features."""

    def __init__(self, spec: ImageSpec, recipe: BackboneRecipe, crop: float = 1) -> None:
        centre = CentreCrop(spec, crop)
        middle = isinstance(recipe, TrunkRecipe) and recipe.middle_features
        backbone = recipe.new_backbone(spec, centre.spec, middle)
        width = (2 + backbone.middle_tokens) * backbone.width
        steps = 1500 if not backbone.trainable else 250 if backbone.pretrained else 6000
        super().__init__(centre, Standardise(width), width, steps)
        self.backbone = backbone
        self.frozen_is_costly, self.pretrained = backbone.frozen_is_costly, backbone.pretrained
        self.pools_once = not backbone.trainable  # as a part of `frozen`
        self._rate = recipe.backbone_rate

    def load_pretrained(self) -> None:
        self.backbone.load_pretrained()

    def rates(self, rate: float) -> dict[str, float]:
        parts = [f"backbone.{part}" for part in self.backbone.trainable]
        return dict.fromkeys(parts, self._rate if self.pretrained else rate)

    def frozen(self, raw: Tensor) -> Tensor:
        x = self.backbone.frozen(self.scaling(raw))
        return self.backbone.pooled(x) if self.pools_once else x

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if self.pools_once else self.backbone.pooled(x))


class CentreCrop(nn.Module):
    """The middle `share` of each side of N × height × width × channels."""

    def __init__(self, spec: ImageSpec, share: float) -> None:
        super().__init__()
        height, width = round(spec.height * share), round(spec.width * share)
        self.spec = ImageSpec(height=height, width=width, channels=spec.channels)
        top, left = (spec.height - height) // 2, (spec.width - width) // 2
        self._rows, self._columns = slice(top, top + height), slice(left, left + width)

    def forward(self, image: Tensor) -> Tensor:
        return image[:, self._rows, self._columns]


class Standardise(nn.BatchNorm1d):
    """BatchNorm that uses the running statistics for a batch of one, which has no variance."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-3, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        own = self.training and len(x) > 1
        return F.batch_norm(x, self.running_mean, self.running_var, training=own, eps=self.eps)
