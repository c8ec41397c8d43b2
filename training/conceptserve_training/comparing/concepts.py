"""The concepts whose meaning or weight changed, and those that were gained, lost or renamed."""

from dataclasses import replace

import numpy as np

from conceptserve_training.comparing.pairing import Pairing, correlations
from conceptserve_training.comparing.report import ConceptChange, Concepts, ConceptState, Sighting
from conceptserve_training.comparing.versions import Version
from conceptserve_training.revise.likeness import MIN_CORRELATION

_MIN_SHIFT = 0.25  # of a concept's terms, as a share of their size
_MIN_WEIGHT = 0.01  # a smaller shift counts only in a model whose mean concept weighs less
_EXAMPLES = 3


class _Evidence:
    """A version's terms for the classes that both have, scaled so that their sizes sum to 1.

    So a change of temperature, which scales every term alike, changes no weight. A term's size is
    its length as a vector over the classes, which needs no array of examples × classes × concepts.
    """

    def __init__(self, version: Version, classes: np.ndarray) -> None:
        self.version = version
        relevances = version.relevances(version.outputs, classes).astype(np.float64)
        self.relevances = version.target.centred(relevances, 1) if len(classes) > 1 else relevances
        sizes = np.abs(version.activations) * np.linalg.norm(self.relevances, axis=1)
        total = float(sizes.sum(1).mean()) or 1.0
        self.activations, self.sizes = version.activations / total, sizes / total
        self.weights = self.sizes.mean(0)

    def state(self, concept: int) -> ConceptState:
        version, spec = self.version, self.version.manifest.concepts[concept]
        # A column matters at both of its ends, and any other concept is known by its highest.
        strengths = (self.sizes if spec.columns else self.activations)[:, concept]
        places = (-strengths).argsort(kind="stable")[:_EXAMPLES]
        examples = [
            Sighting(
                version.source(row := int(version.sample[place])),
                version.evidence(concept, row, version.outputs, place),
                version.target.in_words(version.labels[row]),
            )
            for place in places[strengths[places] > strengths.min()].tolist()
        ]
        return ConceptState(concept, spec.name, float(self.weights[concept]), examples)


def compare_concepts(old: Version, new: Version, pairing: Pairing) -> Concepts:
    classes = np.flatnonzero((old.judge.places >= 0) & (new.judge.places >= 0))
    was, now = _Evidence(old, classes), _Evidence(new, classes)
    same, namesakes = (
        {j: i for j, i in pairs.items() if old.in_use[i] and new.in_use[j]} for pairs in pairing
    )
    meaning = _new_meanings(old, new, same, namesakes)
    # A name that matched nothing, but whose responses hardly changed, is still its own concept.
    taken = set(same.values())
    kept = {j: i for j, i in namesakes.items() if i not in taken} | same
    kept = {j: i for j, i in kept.items() if j not in meaning}

    def change(i: int, j: int, note: str = "") -> ConceptChange:
        return ConceptChange(was.state(i), now.state(j), note)

    found: dict[str, list[ConceptChange]] = {"meaning": []}
    for j, correlation in meaning.items():
        other = same.get(j) if same.get(j) != namesakes[j] else _most_like(old, new, j)
        resembles = None if other is None else old.manifest.concepts[other].name
        has_moved = correlation >= MIN_CORRELATION and resembles is None
        one = change(namesakes[j], j, "it matches in other places" * has_moved)
        found["meaning"].append(replace(one, correlation=correlation, resembles=resembles))
    shifted = _shifted(was, now, kept)
    found["weight"] = [change(kept[j], j, note) for j, note in shifted.items()]

    accounted = {*kept.values(), *same.values(), *(namesakes[j] for j in meaning)}
    off = {
        i: "disabled" if new.manifest.concepts[j].disabled else "it has no weight now"
        for j, i in (pairing.namesakes | pairing.same).items()
        if not new.in_use[j]
    }
    read = [
        {one.columns_of(int(index)) for index in np.flatnonzero(one.in_use)} - {frozenset()}
        for one in (old, new)
    ]
    lost_notes = dict.fromkeys(read[1], "NEW reads its column through another concept")
    gained_notes = dict.fromkeys(read[0], "OLD read its column through another concept")
    found["lost"] = [
        ConceptChange(was.state(i), None, off.get(i) or lost_notes.get(old.columns_of(i), ""))
        for i in np.flatnonzero(old.in_use).tolist()
        if i not in accounted
    ]
    found["gained"] = [
        ConceptChange(None, now.state(j), gained_notes.get(new.columns_of(j), ""))
        for j in np.flatnonzero(new.in_use).tolist()
        if j not in kept and j not in meaning
    ]
    names = [[one.name for one in version.manifest.concepts] for version in (old, new)]
    renamed = [j for j, i in kept.items() if names[0][i] != names[1][j]]
    found["renamed"] = [change(kept[j], j) for j in renamed]
    for name in ("meaning", "lost", "gained", "renamed"):
        found[name].sort(key=lambda one: -max(s.weight for s in (one.old, one.new) if s))
    counts = {name: len(own) for name, own in found.items()}
    counts["unchanged"] = len(kept.keys() - shifted.keys() - set(renamed))
    return Concepts(examples=len(new.sample), counts=counts, **found)


def _new_meanings(
    old: Version, new: Version, same: dict[int, int], namesakes: dict[int, int]
) -> dict[int, float]:
    """By new id, the correlation of each name that now responds to something else."""
    found = correlations(old, new, list(namesakes.values()), list(namesakes)).tolist()
    # A curve's activation is its effect, and each family scales a column in its own way.
    compares_columns = old.manifest.family == new.manifest.family and not new.has_curves
    changed = {}
    for (j, i), correlation in zip(namesakes.items(), found, strict=True):
        if new.manifest.concepts[j].columns and not compares_columns:
            continue
        # All prototypes of a class rise and fall together, so for them a correlation isn't enough.
        lies_elsewhere = bool(new.manifest.patch_grid) and same.get(j) != i
        if correlation < MIN_CORRELATION or lies_elsewhere:
            changed[j] = correlation
    return changed


def _most_like(old: Version, new: Version, concept: int) -> int | None:
    others = np.flatnonzero(old.in_use & (np.ptp(old.activations, axis=0) > 0)).tolist()
    found = correlations(old, new, others, [concept])
    is_like = bool(others) and found.max() >= MIN_CORRELATION and not new.manifest.patch_grid
    return others[found.argmax()] if is_like else None


def _shifted(was: _Evidence, now: _Evidence, pairs: dict[int, int]) -> dict[int, str]:
    """By new id and largest first: the concepts whose terms moved, and how."""
    before, after = list(pairs.values()), list(pairs)
    products = (was.relevances[:, :, before] * now.relevances[:, :, after]).sum(1)
    products = products * was.activations[:, before] * now.activations[:, after]
    squares = was.sizes[:, before] ** 2 + now.sizes[:, after] ** 2 - 2 * products
    shifts = np.sqrt(squares.clip(min=0)).mean(0)
    least = min(_MIN_WEIGHT, 1 / max(now.version.in_use.sum(), 1))
    found = {}
    for place in (-shifts).argsort(kind="stable").tolist():
        old, new = was.weights[before[place]], now.weights[after[place]]
        if shifts[place] < max(least, _MIN_SHIFT * max(old, new)):
            continue
        if products[:, place].sum() < 0:
            found[after[place]] = "it now argues the other way"
        else:
            is_resized = abs(new - old) >= shifts[place] / 2
            found[after[place]] = "" if is_resized else "its effect differs from example to example"
    return found
