"""Copying the examples that illustrate concepts into a bundle, so it doesn't need the data set."""

from zipfile import ZipFile

from conceptserve.bundle.manifest import EXEMPLARS_FILE, ExemplarSpec, InputSpec, PatchGrid
from conceptserve.bundle.reading import Bundle
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve_training.data.dataset import Encoded, Grounding
from conceptserve_training.inputs.kind import Patch, Place, TokenSpan
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.targets.target import Target


class ExemplarStore:
    def __init__(
        self, spec: InputSpec, train: Encoded, target: Target, grid: PatchGrid | None
    ) -> None:
        self._kind, self._train, self._target, self._grid = input_kind(spec), train, target, grid
        self.files = self._kind.exemplar_files

    def add(self, grounding: Grounding) -> ExemplarSpec:
        index, activation = grounding.example, round(grounding.activation, 6)
        if index is None:
            assert grounding.synthetic is not None
            name = f"synthetic-{len(self.files)}.png"
            self.files[name] = encode_image(image_from_pixels(grounding.synthetic))
            return ExemplarSpec(image=name, activation=activation, synthetic=True)

        label, sha256 = self._target.in_words(self._train.labels[index]), self._train.sha256(index)
        place: Place = TokenSpan(*grounding.tokens) if grounding.tokens else None
        if grounding.patch is not None and self._grid:
            place = Patch(self._grid, grounding.patch)
        fields = self._kind.exemplar_fields(self._train.examples[index], sha256, place)
        exemplar = ExemplarSpec(label=label, activation=activation, source_sha256=sha256)
        return exemplar.model_copy(update=fields)


def read_exemplar_files(bundle: Bundle) -> dict[str, bytes]:
    if EXEMPLARS_FILE not in bundle.manifest.files:
        return {}
    with ZipFile(bundle.path / EXEMPLARS_FILE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
