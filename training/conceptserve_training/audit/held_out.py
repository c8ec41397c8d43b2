"""The card's headline: how well the model does on examples that it wasn't trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from conceptserve.bundle.manifest import Manifest
from conceptserve.display.score_text import SCORE_NAMES, score_text
from conceptserve_training.audit.subject import Subject

_WHICH = {
    "test": "test examples that it never saw in training",
    "cv": "examples, each answered by a copy that was trained without it",
    "val": "validation examples, which helped to tune it but weren't trained on",
}


@dataclass(frozen=True)
class HeldOutFigures:
    measured: Literal["audit", "export"]
    split: str
    examples: int
    scores: dict[str, float]
    sentence: str
    detail: str  # what else a reader needs in order to judge the sentence


def held_out_figures(
    subject: Subject, split: str, scores: Mapping[str, object]
) -> HeldOutFigures | None:
    """The audit's own `scores` count only for a test split, since any other may hold training rows.

    Otherwise the figures are those that were measured at export.
    """
    manifest = subject.manifest
    if split == "test":
        own = {k: one for k, one in scores.items() if k in SCORE_NAMES and isinstance(one, float)}
        return _figures(manifest, "audit", split, len(subject.labels), own)
    counts = manifest.provenance.examples
    counts = counts | {"cv": counts.get("train", 0) + counts.get("val", 0)}
    for name in _WHICH:
        stored = {key: manifest.metrics.get(f"{name}_{key}") for key in SCORE_NAMES}
        own = {key: one for key, one in stored.items() if one is not None}
        if found := _figures(manifest, "export", name, counts.get(name, 0), own):
            return found
    return None


def _figures(
    manifest: Manifest,
    measured: Literal["audit", "export"],
    split: str,
    count: int,
    scores: dict[str, float],
) -> HeldOutFigures | None:
    target, which, details = manifest.target, f"{count:,} {_WHICH[split]}", []
    if target.task == "regression" and "mae" in scores:
        error = score_text("mae", scores["mae"], named=False)
        sentence = f"Its {manifest.classes[0]} is off by {error} on average, on {which}."
    elif target.task == "multilabel" and "exact_match" in scores:
        sentence = f"It gets every label right for {scores['exact_match']:.1%} of {which}."
        if "accuracy" in scores:
            details.append(f"Taken one at a time, {scores['accuracy']:.1%} of labels are right.")
    elif "accuracy" in scores:
        sentence = f"It is right for {scores['accuracy']:.1%} of {which}."
    else:
        return None
    # Accuracy alone flatters a model that seldom finds a rare class.
    if target.positive is not None and "recall" in scores:
        details.append(f"It finds {scores['recall']:.1%} of those that are “{target.positive}”.")
        if "precision" in scores:
            details.append(f"When it gives that answer, {scores['precision']:.1%} really are.")
    elif (balanced := scores.get("balanced_accuracy", 1)) < scores.get("accuracy", 0) - 0.05:
        details.append(f"If every class counts equally, it is right for {balanced:.1%}.")
    if measured == "export":
        details.append("This was measured when the model was made.")
    return HeldOutFigures(measured, split, count, scores, sentence, " ".join(details))
