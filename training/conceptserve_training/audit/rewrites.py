"""Whether correcting a concept predicts what a real change of that concept in the input does.

The error is the ICaCE error of Abraham et al. (2022), with the L2 distance.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conceptserve.bundle.manifest import LOGITS, RELEVANCES, Manifest
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import canonical, is_missing, parse_number
from conceptserve_training.audit.intervals import Estimate, clustered_estimate
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.concepts import MISSING, match_columns
from conceptserve_training.data.dataset import Example
from conceptserve_training.evaluation.named_concepts import concept_labels
from conceptserve_training.targets.target import Target

_MAX_GROUP = 30  # examples that are paired, since the pairs grow with the square of their number


@dataclass(frozen=True)
class Effects:
    """A change is one in the probabilities of all the classes, or in the predicted number."""

    pairs: int  # each counts in both directions
    error: Estimate  # the distance between the correction's change and the rewrite's
    error_of_no_change: Estimate
    error_removed: Estimate  # the second minus the first, pair by pair
    cosine: Estimate  # between the two changes; for a number, 1 or −1 by whether the signs agree
    # If labels are numbers, among the pairs whose labels differ: the share in which the expected
    # label moves the same way after the correction, and when the model reads the rewrite.
    label_direction: Estimate | None
    label_direction_of_rewrite: Estimate | None


@dataclass(frozen=True)
class RewriteFigures:
    column: str
    overall: Effects
    concepts: dict[str, Effects]


def rewrites_column(
    wanted: str | None, examples: Sequence[Example], manifest: Manifest
) -> str | None:
    """The column that was asked for, or else the one that training grouped by."""
    columns = list(examples[0].cells or ())
    if wanted is None:
        group = manifest.provenance.recipe.get("group")
        if not (manifest.named_concepts and isinstance(group, str)):
            return None
        return next((name for name in columns if canonical(name) == canonical(group)), None)
    if not manifest.named_concepts:
        raise InvalidInputError(
            f"--rewrites: got a {manifest.family} with no named concepts to correct; expected a "
            "model that was trained with --concepts. Leave --rewrites out"
        )
    column, *more = match_columns([wanted], columns, "--rewrites")
    if more:
        raise InvalidInputError(
            f"--rewrites: got {quoted(wanted)}, which matches {listed([column, *more])}; expected "
            "one column. Give its whole name"
        )
    return column


def measure_rewrites(subject: Subject, column: str) -> RewriteFigures | None:
    """None if no two examples of a group differ in exactly one concept that is in use."""
    manifest, target, logits = subject.manifest, subject.target, subject.outputs[LOGITS]
    labels = concept_labels(manifest, subject.data)
    pairs = _pairs(subject.data.examples, column, labels)
    is_used = [
        not all(manifest.concepts[term].disabled for term in named.concepts)
        for named in manifest.named_concepts
    ]
    first, second, changed, groups = pairs[np.array(is_used)[pairs[:, 2]]].T
    if not len(first):
        return None

    corrected, relevances = logits[first].astype(np.float64), subject.outputs[RELEVANCES]
    for index, named in enumerate(manifest.named_concepts):
        own, ids = changed == index, list(named.concepts)
        settings = np.array(named.activations)[labels[second[own], index]]
        steps = settings - subject.activations[:, ids][first[own]]
        weights = relevances[..., ids][first[own] if len(relevances) > 1 else [0]]
        corrected[own] += (weights @ steps[..., None])[..., 0]
    means, outcomes = target.means(logits.astype(np.float64)), target.outcomes(subject.labels)
    predicted, real = target.means(corrected) - means[first], means[second] - means[first]
    labelled = outcomes[second].astype(np.float64) - outcomes[first]

    def effects(own: np.ndarray) -> Effects:
        return _effects(predicted[own], real[own], labelled[own], groups[own], _numbers(target))

    return RewriteFigures(
        column=column,
        overall=effects(np.ones(len(first), bool)),
        concepts={
            named.name: effects(changed == index)
            for index, named in enumerate(manifest.named_concepts)
            if index in changed
        },
    )


def _pairs(examples: Sequence[Example], column: str, labels: np.ndarray) -> np.ndarray:
    """Pairs × (first example, second example, the concept that differs, their group).

    Any other concept must be blank in both or in neither, since one blank may hide a change.
    """
    members = defaultdict[str, list[int]](list)
    for index, example in enumerate(examples):
        if not is_missing(cell := (example.cells or {}).get(column, "")):
            members[cell.strip()].append(index)
    found = [np.empty((0, 4), np.int64)]
    for group, indices in enumerate(members.values()):
        rows = np.array(indices[:_MAX_GROUP])
        own = labels[rows]
        differs, known = own[:, None] != own, own != MISSING
        is_known = (differs & known[:, None] & known).any(2)
        first, second = np.nonzero((differs.sum(2) == 1) & is_known)
        changed = differs[first, second].argmax(1)
        found.append(np.stack([rows[first], rows[second], changed, np.full_like(first, group)], 1))
    return np.concatenate(found)


def _numbers(target: Target) -> np.ndarray | None:
    """What turns outcomes into an expected label, if labels are numbers."""
    if not target.has_probabilities:
        return np.ones(1)
    numbers = np.array(list(map(parse_number, target.classes)), np.float64)
    return numbers if target.has_classes and np.isfinite(numbers).all() else None


def _effects(
    predicted: np.ndarray,
    real: np.ndarray,
    labelled: np.ndarray,
    groups: np.ndarray,
    numbers: np.ndarray | None,
) -> Effects:
    """The three changes are pairs × classes."""
    errors, sizes, claimed = np.linalg.norm([predicted - real, real, predicted], axis=2)
    cosines = (predicted * real).sum(1) / (sizes * claimed).clip(min=1e-300)

    def agreement(changes: np.ndarray) -> Estimate | None:
        if numbers is None or not (moved := labelled @ numbers != 0).any():
            return None
        agrees = (changes @ numbers) * (labelled @ numbers) > 0
        return clustered_estimate(agrees[moved], groups[moved])

    return Effects(
        pairs=len(groups),
        error=clustered_estimate(errors, groups, least=0),
        error_of_no_change=clustered_estimate(sizes, groups, least=0),
        error_removed=clustered_estimate(sizes - errors, groups),
        cosine=clustered_estimate(cosines, groups, least=-1, most=1),
        label_direction=agreement(predicted),
        label_direction_of_rewrite=agreement(real),
    )
