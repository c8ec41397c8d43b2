"""Auditing named concepts: their accuracy, the effect of corrections, leakage, and occlusion."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS
from conceptserve.explain.beliefs import Beliefs, nearest_value
from conceptserve.targets.registry import target_of
from conceptserve_training.audit.steps import counted
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.concepts import MISSING
from conceptserve_training.evaluation.named_concepts import (
    concept_labels,
    corrected,
    is_model_labelled,
)
from conceptserve_training.targets.target import Target

_MIN_EXAMPLES = 30  # fully labelled ones, to measure leakage
_RANDOM_ORDERS = 20


@dataclass(frozen=True)
class ConceptFigures:
    labelled: int
    accuracy: float | None
    guessing: float | None  # the share of its most common value
    balanced_accuracy: float | None  # the mean over its values; None unless two occur
    chance: float | None  # what guessing gives for that
    # How far its activations move when a cell is hidden: a few examples × rows × columns.
    occlusion: list[list[list[float]]]
    columns: dict[str, float]  # for a table: those that move it most, with their shares
    model_labelled: bool = False
    positives: int | None = None  # for a yes-or-no concept: the examples labelled yes
    auc: float | None = None  # for the same, if both values occur


@dataclass(frozen=True)
class Corrections:
    examples: int
    errors: int
    suggested: list[float]  # accuracy, by the number corrected from zero
    random: list[float]
    errors_removed_by_three_suggested: float | None
    errors_removed_by_three_random: float | None


@dataclass(frozen=True)
class Leakage:
    examples: int
    true_concepts_accuracy: float  # the best that was found from the labels alone
    excess: float  # the model's accuracy minus that
    excess_error: float  # its standard error


@dataclass(frozen=True)
class NamedFigures:
    concepts: dict[str, ConceptFigures]
    soft_minus_hard_accuracy: float
    corrections: Corrections | None  # these two need labels
    leakage: Leakage | None


def measure_named(subject: Subject) -> NamedFigures:
    manifest = subject.manifest
    labels, moves = concept_labels(manifest, subject.data), _occlusions(subject)
    guesses, concepts = np.zeros_like(labels), {}
    for index, named in enumerate(manifest.named_concepts):
        ids = list(named.concepts)
        guesses[:, index] = nearest_value(np.array(named.activations), subject.activations[:, ids])
        if all(manifest.concepts[term].disabled for term in ids):
            continue
        known = labels[:, index] != MISSING
        truth, guess = labels[known, index], guesses[known, index]
        recalls = [(guess[truth == value] == value).mean() for value in np.unique(truth)]
        occlusion, columns = subject.kind.summarise_occlusion(moves[..., ids].sum(-1))
        is_yes_or_no = len(ids) == 1 and not manifest.concepts[ids[0]].category
        has_auc, own = is_yes_or_no and len(recalls) > 1, subject.activations[known, ids[0]]
        concepts[named.name] = ConceptFigures(
            labelled=len(truth),
            accuracy=float((truth == guess).mean()) if len(truth) else None,
            guessing=float(np.bincount(truth).max() / len(truth)) if len(truth) else None,
            balanced_accuracy=float(np.mean(recalls)) if len(recalls) > 1 else None,
            chance=1 / len(recalls) if len(recalls) > 1 else None,
            occlusion=occlusion,
            columns=columns,
            model_labelled=is_model_labelled(manifest, named),
            positives=int(truth.sum()) if is_yes_or_no else None,
            auc=float(roc_auc_score(truth, own)) if has_auc else None,
        )
    in_use = [named.name in concepts for named in manifest.named_concepts]
    soft = subject.accuracy(subject.outputs[LOGITS])
    return NamedFigures(
        concepts=concepts,
        soft_minus_hard_accuracy=soft - subject.accuracy(_logits_given(subject, guesses)),
        corrections=measure_corrections(subject, labels),
        # A model with a term for unnamed evidence isn't a bottleneck, so nothing can leak.
        leakage=None if manifest.always_shown else _leakage(subject, labels, in_use),
    )


def _logits_given(subject: Subject, values: np.ndarray) -> np.ndarray:
    return subject.logits_with(corrected(subject.manifest, subject.activations, values))


def measure_corrections(subject: Subject, labels: np.ndarray) -> Corrections | None:
    """Corrects concepts in the order that a request suggests, and in random orders."""
    manifest, random = subject.manifest, np.random.default_rng(0)
    examples = np.flatnonzero((labels != MISSING).any(1))[: subject.count(2000, 2000)].tolist()
    if not examples:
        return None
    beliefs, count = (
        Beliefs(manifest, target_of(manifest.target, manifest.classes)),
        len(manifest.named_concepts),
    )
    places = {named.name: index for index, named in enumerate(manifest.named_concepts)}
    members = np.zeros((count, len(manifest.concepts)), np.float32)
    for index, named in enumerate(manifest.named_concepts):
        members[index, list(named.concepts)] = 1
    steps = corrected(manifest, subject.activations, labels) - subject.activations

    right = np.zeros((1 + _RANDOM_ORDERS, 1 + count))
    for example in counted("audit: corrections", examples):
        sums = subject.sums(example)
        effects = (members * steps[example]) @ sums.relevances.T  # named concepts × classes
        ranked = [places[one.concept_name] for one in beliefs.suggestions(sums, ())]
        suggested = list(dict.fromkeys([*ranked, *range(count)]))
        orders = [suggested, *(random.permutation(count).tolist() for _ in range(_RANDOM_ORDERS))]
        totals = np.pad(effects[orders].cumsum(1), ((0, 0), (1, 0), (0, 0)))
        logits = (sums.logits + totals).reshape(right.size, -1)
        truth = subject.labels[example, None].repeat(right.size, 0)
        right += subject.target.credits(logits, truth).reshape(right.shape)
    curves = right[0], right[1:].mean(0)
    lost = len(examples) - right[0, 0]
    errors = round(lost)
    removed = [float((c[min(3, count)] - c[0]) / lost) if errors else None for c in curves]
    by_suggestion, by_chance = ((curve / len(examples)).tolist() for curve in curves)
    return Corrections(len(examples), errors, by_suggestion, by_chance, *removed)


def _leakage(subject: Subject, labels: np.ndarray, in_use: list[bool]) -> Leakage | None:
    """If the model beats every classifier on the true concepts, its own carry more than those."""
    rows = np.flatnonzero((labels[:, in_use] != MISSING).all(1))[:5000]
    if len(rows) < _MIN_EXAMPLES or not any(in_use):
        return None
    truth, x = subject.labels[rows], OneHotEncoder().fit_transform(labels[rows][:, in_use])
    target, candidates = subject.target, [_logits_given(subject, labels)[rows]]
    for is_tree in (False, True):
        # A fold may hold one class alone, which the regression refuses.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            candidates.append(_cross_validated_logits(target, x, truth, is_tree))
    best = max((target.credits(logits, truth) for logits in candidates), key=np.sum)
    gains = target.credits(subject.outputs[LOGITS][rows], truth).astype(float) - best
    error = float(gains.std() / len(rows) ** 0.5)
    return Leakage(len(rows), float(best.mean()), float(gains.mean()), error)


def _cross_validated_logits(
    target: Target, x: Any, labels: np.ndarray, is_tree: bool
) -> np.ndarray:
    """Of a decision tree or a linear model, on the scale of those that are served."""
    problems, means = target.problems(labels), []
    for own in problems:
        if not target.has_probabilities:
            model = DecisionTreeRegressor(random_state=0) if is_tree else Ridge()
            means.append(cross_val_predict(model, x, own, cv=KFold(5))[:, None])
            continue
        model = (
            DecisionTreeClassifier(random_state=0) if is_tree else LogisticRegression(max_iter=200)
        )
        found = np.zeros((len(own), max(len(target.classes) // len(problems), 2)))
        found[:, np.unique(own)] = cross_val_predict(
            model, x, own, cv=KFold(5), method="predict_proba"
        )
        means.append(found[:, 0 if target.has_classes else 1 :].clip(1e-9, 1 - 1e-9))
    logits: np.ndarray = target.link(np.hstack(means)) * target.spec.scale + target.spec.mean
    return logits


def _occlusions(subject: Subject) -> np.ndarray:
    """Examples × regions × concepts: how far each activation moves when a region is removed."""
    if not (regions := subject.regions(side=8 if subject.kind.is_large else 7)):
        return np.zeros((0, 0, len(subject.manifest.concepts)))
    count = subject.kind.occluded_examples
    inputs = subject.data.inputs[: subject.count(count, count, quick=2)]
    each = counted("audit: occlusion", list(inputs))
    removed = np.stack([subject.run(regions.each_removed(x))[ACTIVATIONS] for x in each])
    moves: np.ndarray = np.abs(removed - subject.activations[: len(inputs), None])
    return moves
