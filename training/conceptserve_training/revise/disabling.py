"""Disabling concepts and fitting the head again, as a model's next version.

Only the graph's last steps are replaced. Every concept keeps its id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    CENTROIDS_FILE,
    LOGITS,
    MODEL_FILE,
    PATCH_SIMILARITIES,
    PROFILE_FILE,
    RELEVANCES,
    REPLAY_FILE,
    TargetSpec,
)
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError, listed
from conceptserve.explain.drift import Profile
from conceptserve.predictor import Predictor
from conceptserve.runtime.sessions import Outputs
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve_training import progress
from conceptserve_training.data.dataset import Encoded, Split
from conceptserve_training.evaluation.named_concepts import concept_labels, corrected
from conceptserve_training.evaluation.outputs import Inputs, all_outputs, max_examples_in_memory
from conceptserve_training.exporting.stored_marks import PASTED, read_marks, with_marks
from conceptserve_training.exporting.top_terms import add_top_terms
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.revise.heads import Sample
from conceptserve_training.revise.hidden_patches import visible_activations, with_hidden_patches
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
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Scores


@dataclass(frozen=True)
class Disabling:
    bundle: Path
    concepts: list[str]
    accuracy_before: dict[Split, float]  # these two are empty for regression
    accuracy: dict[Split, float]
    scores_before: dict[Split, Scores]
    scores: dict[Split, Scores]
    target: TargetSpec  # with the new thresholds or interval


def disable(
    bundle: Path, data: Path, names: Sequence[str], out: Path | None, hints: Hints = NO_HINTS
) -> Disabling:
    old = open_bundle(bundle)
    manifest, folder = old.manifest, model_folder(old, out)
    chosen, off = _chosen(old, names)
    given = read_refit_data(old, data, hints)
    encoded, target = given.splits, target_for(manifest.target, manifest.classes)
    predictor = Predictor(old, "cpu")
    samples, before = {}, {}
    for name, split in encoded.items():
        samples[name], logits = _sample(predictor, split, name, off)
        before[name] = target.scores(logits, samples[name].labels)

    del before["train"]

    train = _with_marks(predictor, encoded["train"], samples["train"], off)
    head, target = refit(manifest, train, samples["val"], off)
    scores = {
        name: target.scores(head.logits(samples[name]), samples[name].labels) for name in before
    }
    metrics = revised_metrics(manifest, given, target, head, samples)

    replay = old.replay()
    outputs = _outputs(predictor, replay[manifest.input.tensor_name], off)
    if manifest.patch_grid:
        replay[ACTIVATIONS] = outputs[ACTIVATIONS]
    replayed = Sample(replay[ACTIVATIONS], outputs[RELEVANCES], np.empty(0))
    concepts = revised_concepts(manifest.concepts, target, head, samples["train"], off)
    change = (
        f"switched off {', '.join(map(repr, chosen))} in version {old.version}, and fitted the "
        f"head again on {given.in_words(len(samples['train'].labels))}"
    )
    with draft_copy(old, folder) as draft:
        model = onnx.load(old.path / MODEL_FILE)
        if manifest.patch_grid:
            model = with_hidden_patches(model, off)
            profile = Profile.of(samples["train"].activations)
            draft.write_arrays(PROFILE_FILE, profile._asdict())
        onnx.save(head.append_to(model), draft.path / MODEL_FILE)
        top_terms = add_top_terms(draft.path / MODEL_FILE, manifest)  # for the new head
        draft.write_arrays(REPLAY_FILE, replay | {LOGITS: head.logits(replayed)})
        fields = {"concepts": concepts, "metrics": metrics}
        path = publish_revision(
            draft, old, change, top_terms=top_terms, target=target.spec, **fields
        )
    if manifest.patch_grid:
        progress.say(
            "Other prototypes may take over what these matched, and the scores wouldn't show it. "
            "If that is a tag or another shortcut, use `conceptserve revise` with --prototype."
        )
    was, now = _accuracies(before), _accuracies(scores)
    return Disabling(path, chosen, was, now, before, scores, target.spec)


def _accuracies(scores: dict[Split, Scores]) -> dict[Split, float]:
    return {name: own["accuracy"] for name, own in scores.items() if "accuracy" in own}


def _chosen(old: Bundle, names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Returns the names to disable now, and a mask of all concepts that will then be disabled."""
    manifest = old.manifest
    if CENTROIDS_FILE in manifest.files:
        raise InvalidInputError(
            f"{old.name!r} is a {manifest.family}, which has no head to fit again, since its "
            "concepts are its classes; train it again without that class"
        )
    if not names:
        raise InvalidInputError("got no concept to disable; expected a name or an id")
    if not manifest.takes_activations:
        columns = input_kind(manifest.input).column_names
        found = (manifest.concepts[i] for name in names for i in find_concepts(manifest, name))
        read = dict.fromkeys(columns[index] for concept in found for index in concept.columns)
        raise InvalidInputError(
            f"{old.name!r} is a {manifest.family}, which has no head to fit again, since its terms "
            "were fitted together to the columns. Train it again, and name the column to leave "
            f"out with --without: {listed(read or columns)}"
        )
    off = np.array([concept.disabled for concept in manifest.concepts])
    ids = sorted({i for name in names for i in find_concepts(manifest, name) if not off[i]})
    if not ids:
        raise InvalidInputError(f"{listed(names)}: already disabled in version {old.version}")
    off[ids] = True
    if off.all():
        raise InvalidInputError(f"that is every concept of {old.name!r}; expected one to remain")
    return [manifest.concepts[index].name for index in ids], off


def _sample(
    predictor: Predictor, data: Encoded, name: Split, off: np.ndarray
) -> tuple[Sample, np.ndarray]:
    """Returns the head's inputs for a sample of the split, and the old head's logits."""
    manifest = predictor.bundle.manifest
    rows = data.sample(max_examples_in_memory(manifest))
    inputs = data.inputs if len(rows) == len(data) else data.subset(rows).inputs
    outputs = _outputs(predictor, inputs, off, f"concepts: {name}")
    activations = outputs[ACTIVATIONS]
    if name == "train" and manifest.provenance.recipe.get("mode") == "independent":
        # Such a head was fitted to the true concepts, so that it means what the labels mean.
        activations = corrected(manifest, activations, concept_labels(manifest, data)[rows])
    weights = None if data.weights is None else data.weights[rows]
    return Sample(activations, outputs[RELEVANCES], data.labels[rows], weights), outputs[LOGITS]


def _with_marks(predictor: Predictor, data: Encoded, sample: Sample, off: np.ndarray) -> Sample:
    """As in `revise`, or the new head could pick up whatever trace of a mark is left."""
    if not (marks := read_marks(predictor.bundle)):
        return sample
    rows = data.sample(PASTED)
    outputs = _outputs(predictor, with_marks(data.inputs[rows], marks), off, "concepts: pasted")
    activations = np.concatenate([sample.activations, outputs[ACTIVATIONS]])
    return Sample(activations, sample.relevances, np.append(sample.labels, data.labels[rows]))


def _outputs(predictor: Predictor, inputs: Inputs, off: np.ndarray, title: str = "") -> Outputs:
    """The old model's outputs, but with the activations that the new model will have."""

    def compute(batch: np.ndarray) -> Outputs:
        outputs = predictor.compute(batch, maps=True)
        outputs[ACTIVATIONS] = visible_activations(outputs.pop(PATCH_SIMILARITIES), off)
        return outputs

    has_patches = predictor.bundle.manifest.patch_grid
    return all_outputs(predictor, inputs, title, compute if has_patches else None)
