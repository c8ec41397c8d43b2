"""The marks that a bundle keeps, so that later versions can go on ignoring them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import Manifest, MarkSpec
from conceptserve.bundle.reading import Bundle
from conceptserve.bundle.writing import Draft
from conceptserve_training.inputs.images.marks import Mark

PASTED = 160  # training pictures that get a copy with the mark


def read_marks(bundle: Bundle, shape: tuple[int, ...] | None = None) -> list[Mark]:
    """At the size of the bundle's input, or of another model's input `shape`."""
    if not bundle.manifest.marks:  # as in every model of tables, whose input has no size
        return []
    height, width, channels = shape or bundle.manifest.input.shape
    marks = []
    for spec in bundle.manifest.marks:
        if spec.image in bundle.manifest.files:
            with Image.open(bundle.path / spec.image) as file:
                image = file.convert("LA" if channels == 1 else "RGBA").resize((width, height))
            marks.append(Mark.from_image(image, spec.moves, spec.varies))
    return marks


def write_marks(draft: Draft, old: Manifest, marks: Sequence[Mark]) -> tuple[MarkSpec, ...]:
    """Returns the new manifest's `marks`. A bundle without exemplars keeps no pixels."""
    specs = list(old.marks)
    for mark in marks:
        name = f"mark-{len(specs) + 1}.png" if any(c.exemplars for c in old.concepts) else None
        if name:
            mark.to_image().save(draft.path / name)
        specs.append(MarkSpec(image=name, moves=mark.moves, varies=mark.varies))
    return tuple(specs)


def with_marks(pictures: np.ndarray, marks: Sequence[Mark]) -> np.ndarray:
    """Copies of the pictures, with the marks pasted on them in turn."""
    random = np.random.default_rng(0)
    return np.stack([marks[i % len(marks)].paste(x, random)[0] for i, x in enumerate(pictures)])
