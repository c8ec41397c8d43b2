"""Whether a box shows what its prototype responds to."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, PEAK_PATCHES, ImageSpec, PatchGrid
from conceptserve.inputs.images import image_from_pixels
from conceptserve_training.audit.annotations import Annotations
from conceptserve_training.audit.locations import ScoreAndBaselines, on_object, part_purity
from conceptserve_training.audit.steps import counted
from conceptserve_training.audit.subject import Subject

_QUALITIES = (90, 50, 20)


@dataclass(frozen=True)
class JpegFigures:
    similarity_lost: float
    labels_changed: float


@dataclass(frozen=True)
class PatchFigures:
    """Purity covers every prototype in use. The rest cover top terms that found something."""

    examples: int  # that were masked
    compressed: int  # the first of those
    similarity_above_median: float  # above the prototype's own median; a scale for the losses
    lost_inside: float
    lost_elsewhere: float
    jpeg: dict[str, JpegFigures]  # by quality
    on_object: ScoreAndBaselines | None
    part_purity: ScoreAndBaselines | None
    part_purity_32px: ScoreAndBaselines | None


def measure_patches(
    subject: Subject, grid: PatchGrid, annotations: Annotations
) -> PatchFigures | None:
    spec, peaks = subject.manifest.input, subject.outputs[PEAK_PATCHES]
    assert isinstance(spec, ImageSpec)
    examples, top = subject.decisive_terms()
    if not len(examples):
        return None
    cells = peaks[examples, top]
    count = min(subject.count(20, 200, quick=20, fewest=10), len(examples))
    compressed = min(subject.count(20, 200, quick=10, fewest=3), count)
    regions = subject.regions(side=1)
    assert regions is not None
    blank, random = regions.blank, np.random.default_rng(0)
    similarity = subject.activations[examples[:count], top[:count]]
    lost, changed = np.zeros((2, count, 2 + len(_QUALITIES)))
    for row in counted("audit: patches", range(count)):
        example = int(examples[row])
        x = subject.data.inputs[example]
        box = np.round(grid.box(int(cells[row]), (spec.width, spec.height))).astype(int)
        copies = [_masked(x, blank, place) for place in (box, _elsewhere(box, spec, random))]
        copies += [_compressed(x, quality) for quality in _QUALITIES if row < compressed]
        outputs = subject.run(np.stack(copies))
        lost[row, : len(copies)] = similarity[row] - outputs[ACTIVATIONS][:, top[row]]
        changed[row, : len(copies)] = subject.target.prediction_changed(
            subject.outputs[LOGITS][example, None], outputs[LOGITS]
        )

    inside, elsewhere = lost[:, :2].mean(0).tolist()
    jpeg = map(JpegFigures, *(one[:compressed, 2:].mean(0).tolist() for one in (lost, changed)))
    usual = np.median(subject.activations, axis=0)[top[:count]]
    matches = np.where(subject.found, subject.activations, -np.inf)
    used = matches[:, subject.in_use], peaks[:, subject.in_use], annotations
    return PatchFigures(
        examples=count,
        compressed=compressed,
        similarity_above_median=float((similarity - usual).mean()),
        lost_inside=inside,
        lost_elsewhere=elsewhere,
        jpeg=dict(zip(map(str, _QUALITIES), jpeg, strict=True)),
        on_object=on_object(grid, cells, Annotations(annotations.boxes[examples], {})),
        part_purity=part_purity(grid, *used, published_size=False),
        part_purity_32px=part_purity(grid, *used, published_size=True),
    )


def _elsewhere(box: np.ndarray, spec: ImageSpec, random: np.random.Generator) -> np.ndarray:
    """A random box of the same size that overlaps this one as little as possible."""
    size = box[2:]
    corners = random.integers(np.array([spec.width, spec.height]) - size + 1, size=(50, 2))
    overlaps = (size - np.abs(corners - box[:2])).clip(min=0).prod(1)
    return np.append(corners[overlaps.argmin()], size)


def _masked(image: np.ndarray, blank: np.ndarray, box: np.ndarray) -> np.ndarray:
    x, y, width, height = box
    masked = image.copy()
    masked[y : y + height, x : x + width] = blank[0, 0]
    return masked


def _compressed(pixels: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    image_from_pixels(pixels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)).reshape(pixels.shape)
