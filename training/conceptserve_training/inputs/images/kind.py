"""How training reads, checks, augments and shows images."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import FULL_RANGE, ImageSpec
from conceptserve.errors import InvalidInputError
from conceptserve.files import is_dicom
from conceptserve.inputs.images import (
    decode_image,
    encode_image,
    fit_image,
    open_upright,
    require_dicom_reader,
)
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Encoded, Example
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.images.copies import are_blank, check_for_copies
from conceptserve_training.inputs.images.white_level import find_white_level
from conceptserve_training.inputs.kind import InputKind, OcclusionMaps, Patch, Place
from conceptserve_training.inputs.regions import Regions
from conceptserve_training.recipe import SMALL_IMAGE, Recipe

if TYPE_CHECKING:
    from torch import Tensor, nn

    from conceptserve_training.networks.trunks import Trunk

_SAMPLE = 64  # images, from which the typical size and edge colour are estimated
_EXEMPLAR_SIDE = 320  # pixels, at most
_LABELLER_SIDE = 512  # pixels, at least, if the file has them; the labeller resizes from there


class ImageKind(InputKind[ImageSpec]):
    has_columns = False
    occluded_examples = 3
    default_labeller = "google/siglip-base-patch16-224"
    card_text: ClassVar[Mapping[str, str]] = {
        "regions": "regions",
        "gradients": "",
        "gallery": "Each has its exemplars from training on the left, and its strongest matches "
        "among the audited examples on the right.",
        "occlusion": "The bright part of each picture is where hiding a square changes the "
        "concept most.",
    }

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__(spec)
        self.is_large = max(spec.shape) > SMALL_IMAGE
        self._exemplars: dict[str, tuple[str, tuple[int, int]]] = {}  # file and size, by SHA-256

    @staticmethod
    def infer_spec(train: Sequence[Example], recipe: Recipe, concepts: Sequence[str]) -> ImageSpec:
        """Starts from a sample's median size, with one channel if the whole sample is grey."""
        if _has_dicom(train):
            require_dicom_reader()  # once, and not for each file
        sizes, grey = [], True
        for example in train[:: max(1, len(train) // _SAMPLE)]:
            with suppress(InvalidInputError):  # unreadable files are reported together later
                image, size = open_example(example, at_least=1)
                sizes.append(size)
                grey &= image.mode == "L"
        width, height = map(int, np.median(sizes or [(1, 1)], axis=0))
        spec = recipe.image_spec(ImageSpec(height=height, width=width, channels=1 if grey else 3))
        return spec.model_copy(update={"white_level": find_white_level(train)})

    def encode(self, example: Example) -> np.ndarray:
        if isinstance(example.content, Path):
            return decode_image(_read(example.content), self.spec)[0]
        return fit_image(open_example(example, at_least=1)[0], self.spec)

    def describe(self, dataset: Dataset) -> None:
        colours = "Grey" if self.spec.channels == 1 else "Colour"
        progress.say(f"{colours} images, seen at {self.spec.width} × {self.spec.height}.")
        if (white := self.spec.white_level) != FULL_RANGE:
            progress.say(
                f"The 16-bit images use {white.bit_length()} bits, so {white:,} is taken as white, "
                "here and at prediction."
            )
        if _has_dicom(dataset.splits["train"].examples):
            progress.say(
                "No DICOM header is kept, but any text in the pixels will show in the exemplars."
            )
        if all(block.max() < 32 for block in dataset.splits["train"].inputs.blocks()):
            progress.warn("The images are nearly black: no pixel reaches 32 of 255. Rescale them.")
        _warn_of_blanks(dataset.splits["train"])
        check_for_copies(dataset, find_rescaled=self.is_large)

    @staticmethod
    def toy_cells(
        width: int, height: int, random: np.random.Generator, stem: Path
    ) -> dict[str, object]:
        pixels = random.integers(30, size=(16, 16), dtype=np.uint8)
        y, x = random.integers(6, 10, size=2)
        pixels[y - 1 : y + 1, x - width : x + width] = 255
        pixels[y - height : y + height, x - 1 : x + 1] = 255
        Image.fromarray(pixels).save(file := stem.with_suffix(".png"))
        return {"path": file.name}

    def scaling(self) -> "nn.Module":
        from conceptserve_training.networks.scaling import PixelScaling

        return PixelScaling()

    def trunk(self, recipe: Recipe) -> "Trunk":
        from conceptserve_training.networks.backbones import BackboneRecipe
        from conceptserve_training.networks.pretrained import SMALL_CNN
        from conceptserve_training.networks.trunks import PooledBackbone, TrunkRecipe, convolutional

        crop = recipe.crop if isinstance(recipe, TrunkRecipe) else 1
        if isinstance(recipe, BackboneRecipe) and recipe.backbone_for(self.spec) != SMALL_CNN:
            return PooledBackbone(self.spec, recipe, crop)
        return convolutional(self.spec, (32, 64, 128), crop)

    def augmenter(self, recipe: Recipe, train: DiskArray) -> Callable[["Tensor"], "Tensor"] | None:
        from conceptserve_training.inputs.images.augmentation import Augmenter

        if recipe.augmentation == "none":
            return None
        return Augmenter(self.spec, recipe.augmentation, train[:: max(1, len(train) // _SAMPLE)])

    def phrase_scores(
        self, examples: Sequence[Example], phrases: Sequence[str], labeller: str, device: str
    ) -> np.ndarray:
        from conceptserve_training.inputs.images.siglip import ImageTextModel

        pictures = (self.picture(example, _LABELLER_SIDE)[0] for example in examples)
        return ImageTextModel(labeller, device).similarities(pictures, len(examples), phrases)

    def synthetic_inputs(self, count: int, random: np.random.Generator) -> np.ndarray:
        return random.integers(256, size=(count, *self.spec.shape), dtype=np.uint8)

    def exemplar_fields(self, example: Example, sha256: str, place: Place) -> dict[str, object]:
        if sha256 not in self._exemplars:  # many concepts may show the same image
            image, _ = open_example(example, _EXEMPLAR_SIDE, self.spec.white_level)
            image.thumbnail((_EXEMPLAR_SIDE, _EXEMPLAR_SIDE), Image.Resampling.LANCZOS)
            is_drawing = image.getcolors(maxcolors=16) is not None
            image_format = "PNG" if is_drawing or max(image.size) <= SMALL_IMAGE else "JPEG"
            name = f"{sha256[:16]}.{image_format.lower()}"
            self.exemplar_files[name] = encode_image(image, image_format)
            self._exemplars[sha256] = name, image.size
        name, size = self._exemplars[sha256]
        box = place.grid.box(place.cell, size) if isinstance(place, Patch) else None
        return {"image": name, "box": box}

    def regions(self, inputs: DiskArray, side: int) -> Regions:
        """A removed cell of the grid takes the data's median colour."""
        spec = self.spec
        side = min(side, spec.height, spec.width)
        rows, columns = (np.arange(n) * side // n for n in (spec.height, spec.width))
        colour = np.median(inputs[:32], axis=(0, 1, 2)).astype(np.uint8)
        return Regions(
            index=(rows[:, None] * side + columns)[..., None].repeat(spec.channels, 2),
            blank=np.broadcast_to(colour, spec.shape),
            continuous=np.ones(side**2, bool),
            units=np.array(255.0),
            noise=0.02,
            side=side,
        )

    def summarise_occlusion(self, changes: np.ndarray) -> tuple[OcclusionMaps, dict[str, float]]:
        side = round(changes.shape[1] ** 0.5)
        return changes.reshape(-1, side, side).astype(float).round(6).tolist(), {}

    def picture(self, example: Example, side: int) -> tuple[Image.Image, tuple[int, int]]:
        return open_example(example, side, self.spec.white_level)


def open_example(
    example: Example, at_least: int, white_level: int = FULL_RANGE
) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the image, upright and in its own proportions, and its full width and height."""
    if isinstance(example.content, Path):
        return open_upright(_read(example.content), at_least, white_level)
    assert isinstance(example.content, np.ndarray)
    image = Image.fromarray(example.content)
    return image, image.size


def _has_dicom(examples: Sequence[Example]) -> bool:
    return any(isinstance(one.content, Path) and is_dicom(one.content) for one in examples)


def _warn_of_blanks(train: Encoded) -> None:
    if len(blank := np.flatnonzero(are_blank(train))):
        progress.warn(
            f"{len(blank)} of the {len(train)} training images are blank, such as "
            f"{train.examples[blank[0]].origin}. Transparency is put over white, which hides a "
            "white drawing. Save such images on a dark background."
        )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"can't read {path}: {error.strerror}") from error
