"""Publishing a retrained model with the names, ids and disabled concepts of an earlier version.

The steps work on private copies, so that no server ever sees a version that lacks one of them.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import cast

from conceptserve.bundle.manifest import CENTROIDS_FILE, ConceptSpec, Manifest
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import listed
from conceptserve.tables.table import Hints
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset
from conceptserve_training.data.layouts.frame import DataFrame
from conceptserve_training.exporting.publishing import publish
from conceptserve_training.exporting.stored_marks import read_marks
from conceptserve_training.revise.disabling import disable
from conceptserve_training.revise.kept_names import Names, kept_names
from conceptserve_training.revise.matching import Matches, match_concepts
from conceptserve_training.revise.rearranging import rearrange
from conceptserve_training.revise.revisions import draft_copy
from conceptserve_training.revise.unlearning import revise
from conceptserve_training.targets.registry import target_for

_PHRASE_FIT = "val_phrase_fit/"


def carry_over(
    old: Bundle,
    export: Callable[[Path], Path],
    dataset: Dataset,
    data: str | os.PathLike[str] | DataFrame,
    hints: Hints,
    folder: Path,
) -> Path:
    """`export` writes the new model, as trained, under a model's folder. It learned from `data`."""
    with tempfile.TemporaryDirectory(prefix="conceptserve-") as private:
        new = open_bundle(export(staging := Path(private, folder.name)))
        source = cast(Path, data)  # it is only passed to `read_source`, which takes any of these
        new = _ignoring_marks(old, new, source, hints)
        target = target_for(new.manifest.target, new.manifest.classes)
        matches = match_concepts(old, new, dataset.splits["train"], target)
        places = _places(old.manifest, new.manifest, matches)
        names = kept_names(old.manifest, new.manifest, matches.old_ids, places)
        manifest = _revised(old, new.manifest, names, places)
        with draft_copy(new, staging) as draft:
            if places != list(range(len(manifest.concepts))):
                top_terms = rearrange(draft, new, manifest, places)
                manifest = manifest.model_copy(update={"top_terms": top_terms})
            new = open_bundle(publish(draft, manifest))
        changes = manifest.provenance.changes
        unwanted = [names.concepts[index] for index in sorted(matches.off)]
        if off := [concept.name for concept in unwanted if not concept.disabled]:
            new = open_bundle(disable(new.path, source, off, None, hints).bundle)
            changes += (f"switched off {', '.join(map(repr, off))} and fitted the head again",)
        provenance = new.manifest.provenance.model_copy(update={"changes": changes})
        with draft_copy(new, folder) as draft:
            path = publish(draft, new.manifest.model_copy(update={"provenance": provenance}))
    _report(old, names.concepts, matches, places)
    return path


def _ignoring_marks(old: Bundle, new: Bundle, data: Path, hints: Hints) -> Bundle:
    """Before the concepts are matched, since this changes some of them."""
    marks = read_marks(old, new.manifest.input.shape)
    if lost := len(old.manifest.marks) - len(marks):
        progress.warn(
            f"Version {old.version} ignores {lost} of its marks without keeping a picture of them, "
            "so the new version may use them. Mark them again with `conceptserve revise`."
        )
    if not marks:
        return new
    progress.say(f"Taking out the marks that version {old.version} ignores.")
    return open_bundle(revise(new.path, data, hints=hints, marks=marks).bundle)


def _can_move(manifest: Manifest) -> bool:
    """Otherwise an id is a condition's place in a tree or a list, or the index of a class."""
    return manifest.term_order == "contribution" and CENTROIDS_FILE not in manifest.files


def _places(old: Manifest, new: Manifest, matches: Matches) -> list[int]:
    """The id that each new concept gets.

    An id whose concept is gone stays empty in this version, so that a caller who still uses it
    doesn't get another concept. It is free again in the next, or the model would grow forever.
    """
    if not _can_move(new):
        return list(range(len(new.concepts)))
    free = (i for i in count() if i >= len(old.concepts) or old.concepts[i].gone)
    ids = matches.old_ids
    return [ids[index] if index in ids else next(free) for index in range(len(new.concepts))]


def _revised(old: Bundle, new: Manifest, names: Names, places: Sequence[int]) -> Manifest:
    by_id = dict(zip(places, names.concepts, strict=True))
    earlier = old.manifest.concepts if _can_move(new) else ()
    last = max([*places, *(i for i, concept in enumerate(earlier) if not concept.gone)])
    taken = {concept.name for concept in (*names.concepts, *earlier)}
    concepts = [by_id.get(i) or _empty_place(earlier[i], taken) for i in range(last + 1)]
    named = [
        one.model_copy(update={"concepts": tuple(places[index] for index in one.concepts)})
        for one in names.named_concepts
    ]
    source = f"{old.name!r} version {old.version}"
    changes = [f"took over the concepts that survived from {source}"]
    if new.marks:
        changes.append(f"ignored the marks of version {old.version}, and fitted the head again")
    if names.renamed:  # in the words of `rename`, from which the next retraining reads them
        pairs = ", ".join(f"{before!r} to {after!r}" for before, after in names.renamed.items())
        changes.append(f"renamed {pairs} as in version {old.version}")
    keys = {_PHRASE_FIT + before: _PHRASE_FIT + after for before, after in names.renamed.items()}
    fields = {
        "concepts": tuple(concepts),
        "named_concepts": tuple(named),
        "metrics": {keys.get(key, key): value for key, value in new.metrics.items()},
        "provenance": new.provenance.model_copy(update={"changes": tuple(changes)}),
    }
    return new.model_copy(update=fields)


def _empty_place(concept: ConceptSpec, taken: set[str]) -> ConceptSpec:
    """It has another name, so that a request that names the old concept is refused."""
    if concept.gone:
        return concept
    name = f"{concept.name} (gone)"
    while name in taken:
        name += " (gone)"
    taken.add(name)
    return ConceptSpec(name=name, disabled=True, gone=True, importance=0)


def _report(
    old: Bundle, concepts: Sequence[ConceptSpec], matches: Matches, places: Sequence[int]
) -> None:
    kept = set(matches.old_ids.values())
    gone = [one for i, one in enumerate(old.manifest.concepts) if not (i in kept or one.gone)]
    lines = {
        "survived": [one.name for i, one in enumerate(concepts) if i in matches.old_ids],
        "new": [one.name for i, one in enumerate(concepts) if i not in matches.old_ids],
        "gone": [one.name for one in gone],
        "disabled": [
            one.name for i, one in enumerate(concepts) if i in matches.off or one.disabled
        ],
    }
    progress.say(f"The concepts, compared with {old.name} version {old.version}:")
    for title, names in lines.items():
        if names or title == "survived":
            progress.say(f"  {title} ({len(names)}): {listed(names) or 'none'}")
    if moved := sum(places[new] != before for new, before in matches.old_ids.items()):
        progress.warn(
            f"{moved} of the concepts that survived have another id, since a "
            f"{old.manifest.family}'s ids follow its own order. Refer to them by name."
        )
    able = {one.group for i, one in enumerate(concepts) if not (i in matches.off or one.disabled)}
    if old.manifest.patch_grid and (bare := sorted({one.group for one in concepts} - able)):
        progress.warn(
            f"Every prototype of {listed(bare)} is disabled, so nothing speaks for that class. If "
            "only a mark was meant, leave out --from and take it out with `conceptserve revise`."
        )
    # One that `revise` took out responds to nothing, and its mark stands for it.
    if lost := [one.name for one in gone if one.disabled and len(set(one.seen or (0, 1))) > 1]:
        progress.warn(
            f"No new concept matches {listed(lost)}, which had been disabled. If the new data "
            "still has what they responded to, run `conceptserve audit` to see whether it is used."
        )
