"""What `disable` and `revise` share: the data as training split it, and a head fitted to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ConceptSpec, Manifest
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError, listed
from conceptserve.tables.table import Hints
from conceptserve_training import progress
from conceptserve_training.data.dataset import Encoded, Split
from conceptserve_training.evaluation.evaluating import read_source_for
from conceptserve_training.evaluation.own_splits import is_training_data, recipe_of
from conceptserve_training.inputs.encoding import encode_splits
from conceptserve_training.inputs.splits import split_examples
from conceptserve_training.revise.heads import Head, Sample, refit_gains, refit_weights
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import HeldOut, Target


class RefitData(NamedTuple):
    splits: dict[Split, Encoded]
    is_own: bool  # whether it is the model's training data

    def in_words(self, count: int) -> str:
        return f"{count} examples{'' if self.is_own else ' of other data'}"


def read_refit_data(old: Bundle, data: Path, hints: Hints) -> RefitData:
    manifest, recipe = old.manifest, recipe_of(old.manifest)
    splits = split_examples(read_source_for(old, data, hints), recipe)  # as training drew them
    target = target_for(manifest.target, manifest.classes)
    dataset = encode_splits(splits, manifest.input, target, weight_column=recipe.weights)
    if not (is_own := is_training_data(manifest, dataset)):
        progress.warn(
            f"{data} differs from the model's training data or its order, so the model may have "
            "learned from examples that are held out here. The new version will state no scores."
        )
    if absent := np.flatnonzero(~target.outcomes(dataset.splits["train"].labels).any(0)).tolist():
        raise InvalidInputError(
            f"{data} has no training example of {listed(manifest.classes[i] for i in absent)}; "
            "expected every class, as in the data that the model was trained on"
        )
    return RefitData(dataset.splits, is_own)


def refit(manifest: Manifest, train: Sample, val: Sample, off: np.ndarray) -> tuple[Head, Target]:
    """A calibrated head, and the target with the thresholds or the interval that suit it."""
    target = target_for(manifest.target, manifest.classes)
    if manifest.fixed_relevances:
        head = refit_weights(manifest, target, train, val, off)
    else:
        head = refit_gains(target, train, off)
        progress.say("Note: the relevances are still computed from the whole input.")
    held_out = HeldOut(head.logits(val), val.labels, val.weights)
    head = head.with_temperature(target.temperature(held_out))
    held_out = held_out._replace(logits=head.logits(val))
    target = target_for(target.decided(held_out, recipe_of(manifest)), target.classes)
    for message in target.decision_warnings(held_out):
        progress.warn(message)
    return head, target


def revised_concepts(
    concepts: Sequence[ConceptSpec], target: Target, head: Head, train: Sample, off: np.ndarray
) -> tuple[ConceptSpec, ...]:
    importances = (target.effects(head.relevances(train)) * np.abs(train.activations)).mean(0)
    return tuple(
        concept.model_copy(update={"disabled": is_off, "importance": float(f"{importance:.4g}")})
        for concept, is_off, importance in zip(concepts, off.tolist(), importances, strict=True)
    )


def revised_metrics(
    manifest: Manifest, data: RefitData, target: Target, head: Head, samples: Mapping[Split, Sample]
) -> dict[str, float]:
    rivals = [key for key in manifest.metrics if "_baseline_" in key or "_probe_" in key]
    metrics = {key: manifest.metrics[key] for key in rivals}
    for name, sample in samples.items():
        if data.is_own and name != "train":
            metrics |= target.metrics(name, head.logits(sample), sample.labels)
    return dict(sorted(metrics.items()))
