"""Suggesting names for learned concepts, by scoring their exemplars against phrases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from conceptserve.bundle.manifest import EXEMPLARS_FILE, ExemplarSpec, Manifest
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import open_upright
from conceptserve.tables.cells import canonical
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.phrases import read_phrases
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.revise.renaming import rename
from conceptserve_training.revise.revisions import find_concepts

_SHOWN = 3  # phrases for each concept
_CONTEXT = 1.5  # the side of a crop, as a multiple of its patch's
_MIN_SHARE = 0.25  # of the picture's shorter side, since a smaller crop is hard to recognise


@dataclass(frozen=True)
class NameSuggestion:
    id: int
    name: str
    phrases: dict[str, float]  # the best first, with their mean similarities to its exemplars


@dataclass(frozen=True)
class NameSuggestions:
    labeller: str
    suggestions: list[NameSuggestion]
    bundle: Path | None  # the new version, if the names were applied


def suggest_names(
    bundle: Path,
    file: Path,
    wanted: Sequence[str] = (),
    labeller: str | None = None,
    apply: bool = False,
    out: Path | None = None,
) -> NameSuggestions:
    """For the `wanted` concepts, or all. To `apply` gives each its best phrase, model-labelled."""
    old = open_bundle(bundle)
    manifest, kind = old.manifest, input_kind(old.manifest.input)
    ids, phrases = _nameable(old, wanted), [phrase.text for phrase in read_phrases(file)]
    labeller = labeller or kind.default_labeller
    shown = [(i, one) for i in ids for one in manifest.concepts[i].exemplars if one.image]
    with ZipFile(old.path / EXEMPLARS_FILE) as files:
        crops = [_crop(files.read(one.image or ""), one) for _, one in shown]
    scores = kind.phrase_scores(crops, phrases, labeller, "cpu")
    owners, suggestions = np.array([index for index, _ in shown]), []
    for index in ids:
        own = scores[owners == index].mean(0)
        best = {phrases[i]: round(float(own[i]), 4) for i in np.argsort(-own)[:_SHOWN]}
        suggestions.append(NameSuggestion(index, manifest.concepts[index].name, best))
    path = rename(old.path, _new_names(manifest, suggestions), out, labeller) if apply else None
    return NameSuggestions(labeller, suggestions, path)


def _nameable(bundle: Bundle, wanted: Sequence[str]) -> list[int]:
    """A concept that was trained on labels already has the name that it stands for."""
    manifest = bundle.manifest
    ids = sorted({index for name in wanted for index in find_concepts(manifest, name)})
    named = {index for one in manifest.named_concepts for index in one.concepts}
    able = [
        index
        for index, concept in enumerate(manifest.concepts)
        if index not in named and any(one.image for one in concept.exemplars)
    ]
    ids = ids or [index for index in able if not manifest.concepts[index].disabled]
    if not ids or (unable := set(ids) - set(able)):
        which = f"{manifest.concepts[min(unable)].name!r} is not" if ids else "no concept is"
        raise InvalidInputError(
            f"--suggest: in {bundle.name!r}, {which} a learned concept with pictures; expected "
            "one such as a protopnet's prototype, in a bundle that was exported with exemplars"
        )
    return ids


def _crop(data: bytes, exemplar: ExemplarSpec) -> Example:
    image, size = open_upright(data, at_least=10_000)  # at its full size, which the box refers to
    if exemplar.box:
        x, y, width, height = exemplar.box
        side = min(max(_CONTEXT * max(width, height), _MIN_SHARE * min(size)), *size)
        left = min(max(x + (width - side) / 2, 0), size[0] - side)
        top = min(max(y + (height - side) / 2, 0), size[1] - side)
        image = image.crop((left, top, left + side, top + side))
    return Example(np.asarray(image.convert("RGB")), exemplar.label, None, exemplar.image or "")


def _new_names(manifest: Manifest, suggestions: Sequence[NameSuggestion]) -> list[tuple[str, str]]:
    """Names must be unique, so a phrase that several concepts share gets each one's id."""
    best = {one.id: next(iter(one.phrases)) for one in suggestions}
    counts = Counter(canonical(best.get(i, one.name)) for i, one in enumerate(manifest.concepts))
    return [
        (manifest.concepts[i].name, f"{name[:190]} #{i}" if counts[canonical(name)] > 1 else name)
        for i, name in best.items()
    ]
