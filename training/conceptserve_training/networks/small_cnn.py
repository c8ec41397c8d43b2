"""The backbone for small images, which needs no download."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conceptserve.bundle.manifest import ImageSpec
from conceptserve.errors import InvalidInputError
from conceptserve_training.networks.backbone import Backbone
from conceptserve_training.networks.pretrained import SMALL_CNN
from conceptserve_training.networks.scaling import PixelScaling

_FULL_CONTRAST = 0.25  # on the small CNN's scale of −1 to 1: 32 grey levels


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
