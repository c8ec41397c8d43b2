"""Measuring a bundle's accuracy on labelled data, for `conceptserve evaluate`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import LOGITS, TargetSpec
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError, listed
from conceptserve.predictor import Predictor
from conceptserve.runtime.devices import DeviceChoice, on_device
from conceptserve.tables.cells import canonical, canonical_label
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve.tables.typed_files import NoSuchSheetError
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example, Source
from conceptserve_training.data.sources import read_source
from conceptserve_training.data.spellings import distinct_values
from conceptserve_training.evaluation.few_shot import (
    FewShotScores,
    episode_accuracies,
    usable_classes,
)
from conceptserve_training.evaluation.outputs import all_outputs, embed, require_centroids
from conceptserve_training.evaluation.own_splits import own_splits, recipe_of, was_trained_on
from conceptserve_training.inputs.encoding import encode
from conceptserve_training.targets.classification import Classification
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Scores

_FEWEST_AUDITED = 30


@dataclass(frozen=True)
class Evaluation:
    model: str
    version: int
    split: str
    scores: Scores | FewShotScores
    trained_on: bool = False


class ChosenSplit(NamedTuple):
    name: str
    examples: list[Example]
    trained_on: bool  # whether the model is known to have been trained on any of them


def evaluate(
    bundle: Path, data: Path, split: str | None, device: DeviceChoice, hints: Hints = NO_HINTS
) -> Evaluation:
    opened = open_bundle(bundle)
    split, examples, trained_on = choose_split(opened, data, split, hints)
    target = target_for(opened.manifest.target, opened.manifest.classes)
    encoded = encode(examples, opened.manifest.input, target)
    predictor = on_device(device, opened, lambda chosen: Predictor(opened, chosen))

    def logits_only(batch: np.ndarray) -> dict[str, np.ndarray]:  # the rest may not fit in memory
        return {LOGITS: predictor.compute(batch)[LOGITS]}

    logits = all_outputs(predictor, encoded.inputs, f"evaluate: {split}", logits_only)[LOGITS]
    scores = {"examples": len(encoded)} | target.scores(logits, encoded.labels)
    return Evaluation(opened.name, opened.version, split, scores, trained_on)


def evaluate_few_shot(
    bundle: Path,
    data: Path,
    split: str | None,
    device: DeviceChoice,
    ways: int,
    shots: int,
    hints: Hints = NO_HINTS,
) -> Evaluation:
    """Measures random episodes among the data's own classes, as if each had been enrolled."""
    opened = open_bundle(bundle)
    require_centroids(opened, "--ways")
    # A drawn split is used only if it is asked for, since it may have too few examples of a class.
    split, examples, trained_on = choose_split(opened, data, split, hints, fewest=math.inf)
    names = distinct_values((example.label for example in examples), canonical_label)
    encoded = encode(examples, opened.manifest.input, Classification(TargetSpec(), sorted(names)))
    classes = usable_classes(encoded.labels, ways, shots, opened.manifest.input.kind)
    embeddings = on_device(device, opened, lambda chosen: embed(opened, encoded.inputs, chosen))
    accuracies = episode_accuracies(embeddings, classes, ways, shots)
    known = set(map(canonical, opened.manifest.classes))
    scores = FewShotScores(
        ways=ways,
        shots=shots,
        episodes=len(accuracies),
        classes=len(classes),
        known_classes=sum(canonical(examples[members[0]].label) in known for members in classes),
        accuracy=float(accuracies.mean()),
        interval=float(1.96 * accuracies.std() / len(accuracies) ** 0.5),
    )
    return Evaluation(opened.name, opened.version, split, scores, trained_on)


def read_source_for(opened: Bundle, data: Path, hints: Hints) -> Source:
    """Reads the data as training did. A workbook's default sheet is the one that it was given."""
    manifest, recipe = opened.manifest, recipe_of(opened.manifest)
    read = partial(read_source, data, manifest.label_column, spec=manifest.input, recipe=recipe)
    try:
        source = read(replace(hints, sheet=hints.sheet or recipe.sheet))
    except NoSuchSheetError:
        source = read(hints)
    if source.kind != manifest.input.kind:
        raise InvalidInputError(
            f"{data} holds {source.kind} data; {opened.name!r} expects {manifest.input.kind} data"
        )
    return source


def read_split(
    opened: Bundle, data: Path, split: str | None, hints: Hints = NO_HINTS
) -> tuple[str, list[Example]]:
    """For the audit, whose checks need more examples than a small table's drawn split has."""
    return choose_split(opened, data, split, hints, _FEWEST_AUDITED)[:2]


def choose_split(
    opened: Bundle, data: Path, split: str | None, hints: Hints, fewest: float = 1
) -> ChosenSplit:
    """A split that the data marks or, for the model's own training data, one that `train` drew.

    The default is the test split. Without one it is the validation split that `train` drew, unless
    the model was trained on that, and otherwise all examples. A drawn split with fewer than
    `fewest` examples is passed over.
    """
    manifest, source = opened.manifest, read_source_for(opened, data, hints)
    marked: dict[str, list[Example]] = {}
    for example in source.examples:
        if example.split:
            marked.setdefault(example.split, []).append(example)
    if "test" in marked and split in (None, "test"):  # no need to decode the training examples
        return ChosenSplit("test", marked["test"], False)
    own = own_splits(manifest, source)
    splits = {str(name): examples for name, examples in (own or marked).items()}
    if split is None:
        large = [name for name in ("test", "val") if own and len(splits.get(name, ())) >= fewest]
        split = next((name for name in large if not was_trained_on(manifest, name)), "all")
    if split != "all" and split not in splits:
        whose = "`train` drew" if own else f"{data} marks"
        other = "" if own else ". It isn't the training data, so the drawn splits don't apply"
        raise InvalidInputError(
            f"--split: got {split!r}; expected one that {whose}: "
            f"{listed([*sorted(splits), 'all'])}{other}"
        )
    trained_on = own is not None and was_trained_on(manifest, split)
    if trained_on:
        which = "most of these examples" if split == "all" else f"the {split} split"
        progress.warn(f"The model was trained on {which}, so new data will score worse.")
    elif own and split not in marked:
        progress.say(f"This is the model's training data. Using the {split} split that was drawn.")
    return ChosenSplit(split, splits.get(split, source.examples), trained_on)
