"""Putting two versions' classes in one order, or saying why they can't be compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import Manifest, TargetSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.tables.cells import canonical_label
from conceptserve_training.data.dataset import Example
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Target

_NEVER = -1e4  # the logit of a class that a version lacks


class Judge(NamedTuple):
    """Scores one version by the classes that are compared."""

    target: Target
    reader: Target  # takes every label of either version
    places: np.ndarray  # for each of the target's classes: the version's own logit, or −1

    def labels(self, examples: Sequence[Example]) -> np.ndarray:
        labels = self.reader.encode(examples)
        return labels[:, : len(self.places)] if labels.ndim > 1 else labels

    def logits(self, own: np.ndarray) -> np.ndarray:
        return np.where(self.places < 0, _NEVER, own[:, self.places].astype(np.float64))


class Alignment(NamedTuple):
    old: Judge
    new: Judge
    gained: list[str]
    lost: list[str]


def align(old: Manifest, new: Manifest) -> Alignment:
    """A version is wrong for every example of a class that it lacks, so losing one shows.

    Several labels are separate decisions, so only those that both versions have are compared.
    """
    for what, was, now in (
        ("takes {} data", old.input.kind, new.input.kind),
        ("is for {}", old.target.task, new.target.task),
    ):
        if was != now:
            raise _refusal(f"OLD {what.format(was)} and NEW {what.format(now)}", "the same")
    if new.target.task == "regression":
        targets = (target_for(one.target, one.classes) for one in (old, new))
        before, after = (Judge(target, target, np.zeros(1, int)) for target in targets)
        return Alignment(before, after, [], [])
    gained, lost = _missing_from(old.classes, new.classes), _missing_from(new.classes, old.classes)
    shared = [name for name in new.classes if name not in gained]
    positives = {canonical_label(p): p for one in (old, new) if (p := one.target.positive)}
    if len(positives) > 1:
        found = f"OLD decides about {old.target.positive!r} and NEW about {new.target.positive!r}"
        raise _refusal(found, "the same --positive")
    if not shared or (positives and (gained or lost)):
        found = f"OLD has the classes {listed(old.classes)} and NEW has {listed(new.classes)}"
        raise _refusal(found, "the same two" if shared else "some in common")
    every = [*shared, *gained, *lost]
    positive = next((name for name in shared if canonical_label(name) in positives), None)

    def judge(manifest: Manifest) -> Judge:
        spec, own = manifest.target, {canonical_label(n): i for i, n in enumerate(manifest.classes)}
        classes = shared if spec.task == "multilabel" else every
        places = np.array([own.get(canonical_label(name), -1) for name in classes])
        if spec.task == "multilabel":
            spec = TargetSpec(task=spec.task, thresholds=tuple(spec.thresholds[i] for i in places))
        elif positive is not None:  # without a threshold, the likelier of two classes wins
            spec = TargetSpec(
                positive=positive, rest=spec.rest, thresholds=spec.thresholds or (0.5,)
            )
        return Judge(target_for(spec, classes), target_for(spec, every), places)

    return Alignment(judge(old), judge(new), gained, lost)


def _missing_from(known: Sequence[str], names: Sequence[str]) -> list[str]:
    keys = set(map(canonical_label, known))
    return [name for name in names if canonical_label(name) not in keys]


def _refusal(found: str, expected: str) -> InvalidInputError:
    return InvalidInputError(
        f"{found}; expected {expected}, so that their answers can be compared. Name two versions "
        "of one model, or `evaluate` each"
    )
