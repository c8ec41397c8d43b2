"""Making a prototype model ignore a mark, such as a tag, as its next version.

It needs only the bundle and the data. The mark is pasted on pictures of every class, and from those
the graph gets a filter for it, other prototypes for those that lay on it, and a new head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    LOGITS,
    MODEL_FILE,
    PROFILE_FILE,
    REPLAY_FILE,
    ImageSpec,
    TargetSpec,
)
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError
from conceptserve.explain.drift import Profile
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve_training import progress
from conceptserve_training.data.dataset import Split
from conceptserve_training.exporting.publishing import require_writable
from conceptserve_training.exporting.stored_marks import write_marks
from conceptserve_training.exporting.top_terms import add_top_terms
from conceptserve_training.inputs.images.marks import Mark
from conceptserve_training.revise import marking
from conceptserve_training.revise.heads import Sample
from conceptserve_training.revise.mark_effects import Effects, require_less_leaning, warnings_about
from conceptserve_training.revise.mark_removal import Removal
from conceptserve_training.revise.new_prototypes import regrounded
from conceptserve_training.revise.refitting import (
    read_refit_data,
    refit,
    revised_concepts,
    revised_metrics,
)
from conceptserve_training.revise.revisions import (
    draft_copy,
    find_concepts,
    model_folder,
    publish_revision,
)


@dataclass(frozen=True)
class Revision:
    bundle: Path
    marks: list[Path | None]  # a picture of each new mark, unless the bundle has no exemplars
    found_in: dict[str, tuple[int, int]]  # by class: training pictures with the mark, and in all
    disabled: list[str]
    added: list[str]
    effects: dict[Split, Effects]
    warnings: list[str]
    target: TargetSpec  # with the new threshold


def revise(
    bundle: Path,
    data: Path,
    prototypes: Sequence[str] = (),
    regions: Sequence[str] = (),
    examples: Sequence[Path] = (),
    out: Path | None = None,
    hints: Hints = NO_HINTS,
    marks: Sequence[Mark] = (),
) -> Revision:
    """`marks` are known ones, such as an earlier version's from `read_marks`."""
    old = open_bundle(bundle)
    spec, folder = _image_spec(old), model_folder(old, out)
    if not (prototypes or regions or examples or marks):
        raise InvalidInputError(
            "got nothing to ignore; expected --prototype NAME, --region FILE:X,Y,WIDTH,HEIGHT, or "
            "--example FILE for three or more pictures. `conceptserve audit` may suggest one"
        )
    named = sorted({index for name in prototypes for index in find_concepts(old.manifest, name)})
    boxes = [marking.read_region(text, spec) for text in regions]
    shown = marking.read_examples(examples, spec)
    require_writable(folder, "--out")
    given = read_refit_data(old, data, hints)
    train = given.splits["train"]
    found = [*marks, *(marking.mark_of_region(region, train) for region in boxes)]
    found += [marking.mark_of_examples(shown, train)] if shown else []

    removal = Removal(old, given.splits)
    found = marking.distinct([*found, *map(removal.mark_under, named)])
    removal.paste(found)
    with progress.bar("remove the mark"):
        removal.filter()
        changes = removal.change_prototypes(named)
        samples, fitted_to = removal.samples(changes)
        off = np.array([concept.disabled for concept in changes.concepts])
        manifest = old.manifest.model_copy(update={"concepts": changes.concepts})
        head, target = refit(manifest, fitted_to, samples["val"], off)
        effects = removal.effects(head, target)
    require_less_leaning(effects["val"])

    concepts, files = regrounded(
        old, changes.concepts, removal.train, changes.matches, changes.sources
    )
    fields = {
        "concepts": revised_concepts(concepts, target, head, samples["train"], off),
        "metrics": revised_metrics(manifest, given, target, head, samples),
        "target": target.spec,
    }
    disabled = [concepts[index].name for index in changes.retired]
    added = [concept.name for concept in concepts[len(old.manifest.concepts) :]]
    change = (
        f"ignored {'a mark' if len(found) == 1 else f'{len(found)} marks'} in version {old.version}"
        + f", switched off {', '.join(map(repr, disabled))}" * bool(disabled)
        + f", added {', '.join(map(repr, added))}" * bool(added)
        + f", and fitted the head again on {given.in_words(len(removal.train))}"
    )
    replay = old.replay()
    activations = removal.activations(replay[spec.tensor_name])
    logits = head.logits(Sample(activations, fitted_to.relevances, np.empty(0)))
    with draft_copy(old, folder) as draft:
        onnx.save(head.append_to(removal.graph.model), draft.path / MODEL_FILE)
        top_terms = add_top_terms(draft.path / MODEL_FILE, manifest)
        draft.write_arrays(REPLAY_FILE, replay | {ACTIVATIONS: activations, LOGITS: logits})
        draft.write_arrays(PROFILE_FILE, Profile.of(samples["train"].activations)._asdict())
        if files:
            draft.write_exemplars(files)
        stored = write_marks(draft, old.manifest, found)
        path = publish_revision(draft, old, change, top_terms=top_terms, marks=stored, **fields)
    pictures = [path / one.image if one.image else None for one in stored[-len(found) :]]
    found_in, warnings = removal.found_in(), list(warnings_about(effects.values()))
    return Revision(path, pictures, found_in, disabled, added, effects, warnings, target.spec)


def _image_spec(old: Bundle) -> ImageSpec:
    manifest, spec = old.manifest, old.manifest.input
    if not isinstance(spec, ImageSpec):
        raise InvalidInputError(
            f"{old.name!r} reads {spec.kind} data; expected a model of pictures. To take a concept "
            "out, use `conceptserve disable`. For a table's column, train again with --without"
        )
    if not manifest.patch_grid:
        raise InvalidInputError(
            f"{old.name!r} is a {manifest.family}, whose concepts read the whole picture, so no "
            "part can be hidden from them; expected a protopnet. Crop the mark off the pictures, "
            "or put it on those of every class, and train again"
        )
    return spec
