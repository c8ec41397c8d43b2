"""Turning a model's groundings into exemplars that stand on their own, without the data set."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import ExemplarSpec, InputSpec, PatchGrid, TableSpec
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.inputs.rows import RowEncoder
from conceptserve_training.data.encoding import Encoded, open_example

_LONGEST_SIDE = 320
_LOSSLESS_UP_TO = 64


@dataclass(frozen=True, kw_only=True)
class Grounding:
    """An input that shows a concept: a training example's index, or a synthetic raw input."""

    example: int | None = None
    synthetic: np.ndarray | None = None
    activation: float
    patch: int | None = None  # an index into h × w


class ExemplarStore:
    """Collects the image files for exemplars.zip, each training image once."""

    def __init__(
        self,
        spec: InputSpec,
        train: Encoded,
        classes: tuple[str, ...],
        grid: PatchGrid | None,
    ) -> None:
        self.images: dict[str, bytes] = {}
        self._spec, self._train, self._classes, self._grid = spec, train, classes, grid
        self._stored: dict[int, tuple[str, tuple[int, int]]] = {}

    def add(self, grounding: Grounding) -> ExemplarSpec:
        index, activation = grounding.example, round(grounding.activation, 6)
        if index is None:
            assert grounding.synthetic is not None
            name = f"synthetic-{len(self.images)}.png"
            self.images[name] = encode_image(image_from_pixels(grounding.synthetic))
            return ExemplarSpec(image=name, activation=activation, synthetic=True)

        exemplar = ExemplarSpec(
            label=self._classes[self._train.labels[index]],
            activation=activation,
            source_sha256=self._train.sha256(index),
        )
        if isinstance(self._spec, TableSpec):
            rows, cells = RowEncoder(self._spec), self._train.examples[index].cells
            assert cells is not None
            features, filled_in = rows.from_row(cells)
            row = {
                column.name: None if i in filled_in else rows.read_back(features, i)
                for i, column in enumerate(self._spec.columns)
            }
            return exemplar.model_copy(update={"row": row})
        if index not in self._stored:
            self._stored[index] = self._store(index, exemplar.source_sha256)
        name, size = self._stored[index]
        box = None
        if grounding.patch is not None and self._grid:
            box = self._grid.box(grounding.patch, size)
        return exemplar.model_copy(update={"image": name, "box": box})

    def _store(self, index: int, sha256: str) -> tuple[str, tuple[int, int]]:
        image, _ = open_example(self._train.examples[index], at_least=_LONGEST_SIDE)
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
        is_drawing = image.getcolors(maxcolors=16) is not None
        image_format = "PNG" if is_drawing or max(image.size) <= _LOSSLESS_UP_TO else "JPEG"
        name = f"{sha256[:16]}.{image_format.lower()}"
        self.images[name] = encode_image(image, image_format)
        return name, image.size
