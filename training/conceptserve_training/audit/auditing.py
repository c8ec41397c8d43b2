"""Running every check of an audit, and writing the model card as HTML and JSON."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conceptserve.bundle.manifest import LOGITS, NOVELTY
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.bundle.versions import card_path
from conceptserve.drafts import replacing
from conceptserve.errors import InvalidInputError
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve_training import progress
from conceptserve_training.audit.annotations import read_annotations
from conceptserve_training.audit.card import render_card
from conceptserve_training.audit.comparison import compare
from conceptserve_training.audit.deletion import measure_deletion
from conceptserve_training.audit.gallery import build_gallery
from conceptserve_training.audit.groups import Groups, find_columns, group_by
from conceptserve_training.audit.held_out import held_out_figures
from conceptserve_training.audit.left_out import reasons_left_out
from conceptserve_training.audit.mask_findings import location_checked
from conceptserve_training.audit.masks import Masks, match_masks, measure_masks
from conceptserve_training.audit.named import measure_named
from conceptserve_training.audit.patches import measure_patches
from conceptserve_training.audit.protected import measure_protected
from conceptserve_training.audit.report import Report
from conceptserve_training.audit.requirements import Requirement, check
from conceptserve_training.audit.rewrites import measure_rewrites, rewrites_column
from conceptserve_training.audit.rivals import exported_split
from conceptserve_training.audit.rule_list import measure_rules
from conceptserve_training.audit.shortcuts import find_shortcuts
from conceptserve_training.audit.subject import Subject
from conceptserve_training.audit.terms import measure_relevances, terms_needed, unnamed_share
from conceptserve_training.audit.verdict import with_verdict
from conceptserve_training.evaluation.curves import read_curves
from conceptserve_training.evaluation.evaluating import read_split
from conceptserve_training.exporting.publishing import require_writable
from conceptserve_training.targets.classification import (
    calibration_bins,
    score_classes,
)


class Card(NamedTuple):
    report: Report
    html: Path
    json: Path


def audit(
    bundle: Path,
    data: Path,
    split: str | None = None,
    out: Path | None = None,
    effort: float = 1,
    requirements: Sequence[Requirement] = (),
    hints: Hints = NO_HINTS,
    protected: Sequence[str] = (),
    masks: Path | None = None,
    thorough: bool = False,
    rewrites: str | None = None,
) -> Card:
    opened = open_bundle(bundle)
    split, examples = read_split(opened, data, split, hints)
    page = _card_path(opened, out)
    columns = find_columns(protected, examples)
    rewrites = rewrites_column(rewrites, examples, opened.manifest)
    marked = match_masks(masks, examples, opened.manifest) if masks else {}
    subject = Subject(opened, examples, effort, thorough)
    groups = [group_by(column, subject.data.examples) for column in columns]
    every_method = any(one.figure.startswith("comparison.") for one in requirements)
    report = _measure(subject, data, split, len(examples), groups, marked, every_method, rewrites)
    report = dataclasses.replace(report, left_out=reasons_left_out(report, subject, rewrites))
    report = with_verdict(report, subject)
    report = dataclasses.replace(report, requirements=check(requirements, report))
    card = Card(report, page, page.with_suffix(".json"))
    _write(card.json, json.dumps(dataclasses.asdict(report), allow_nan=False, default=dict) + "\n")
    with progress.bar("audit: model card"):
        _write(card.html, render_card(report, subject, marked))
    return card


def _measure(
    subject: Subject,
    data: Path,
    split: str,
    available: int,
    groups: Sequence[Groups],
    masks: Masks,
    every_method: bool,
    rewrites: str | None,
) -> Report:
    bundle, manifest = subject.bundle, subject.manifest
    patches = on_masks = unfamiliar = None
    if grid := manifest.patch_grid:
        on_masks = measure_masks(subject, grid, masks) if masks else None
        with progress.bar("audit: annotations", quiet_under=2):
            annotations = read_annotations(data, subject.data.examples)
        patches = measure_patches(subject, grid, annotations)
    if manifest.novelty_threshold:
        unfamiliar = float((subject.outputs[NOVELTY] > manifest.novelty_threshold).mean())
    with progress.bar("audit: groups", quiet_under=2):
        protected = {one.column: measure_protected(subject, one) for one in groups}
    predictions = _predictions(subject)
    return Report(
        model=bundle.name,
        version=bundle.version,
        family=manifest.family,
        sha256=bundle.sha256,
        split=split,
        examples=len(subject.labels),
        scope=_scope(split, len(subject.labels), available),
        thorough=subject.thorough,
        unfamiliar_share=unfamiliar,
        held_out=held_out_figures(subject, split, predictions),
        **predictions,
        **_at_export(subject),
        terms_needed=terms_needed(subject),
        comparison=compare(subject, every_method),
        relevances=measure_relevances(subject),
        unnamed_share=unnamed_share(subject),
        patches=patches,
        location=location_checked(manifest, on_masks, patches),
        masks=on_masks,
        shortcuts=find_shortcuts(subject, data),
        deletion=measure_deletion(subject) if manifest.has_spans else None,
        named=measure_named(subject) if manifest.named_concepts else None,
        rewrites=measure_rewrites(subject, rewrites) if rewrites else None,
        rules=measure_rules(subject),
        protected=protected,
        learning_curves=read_curves(bundle),
        gallery=build_gallery(subject),
    )


def _predictions(subject: Subject) -> dict[str, Any]:
    target, logits, labels = subject.target, subject.outputs[LOGITS], subject.labels
    spec, known = target.spec, {field.name for field in dataclasses.fields(Report)}
    fields = {key: score for key, score in target.scores(logits, labels).items() if key in known}
    fields |= {
        "task": spec.task,
        "positive": spec.positive,
        "thresholds": list(spec.thresholds),
        "intended_coverage": spec.interval.coverage if spec.interval else None,
        "guessing_accuracy": None,
        "classes": {},
        "calibration": [],
    }
    if target.has_probabilities:
        fields["calibration"] = calibration_bins(*target.forecasts(logits, labels))
    if target.has_classes:
        fields["classes"] = score_classes(target.reply(logits)[0], labels, target.classes)
    if target.score_key == "accuracy":
        fields["guessing_accuracy"] = float(np.bincount(labels).max() / len(labels))
    return fields


def _at_export(subject: Subject) -> dict[str, Any]:
    metrics, key = subject.manifest.metrics, subject.target.score_key
    split = exported_split(subject.manifest, key)
    fields: dict[str, Any] = {"score": key}
    for whose, prefix in (("exported", ""), ("baseline", "baseline_"), ("probe", "probe_")):
        fields[f"{whose}_score"] = metrics.get(f"{split}_{prefix}{key}")
        fields[f"{whose}_accuracy"] = metrics.get(f"{split}_{prefix}accuracy")
    return fields


def _scope(split: str, used: int, available: int) -> str:
    drawn = f"{used} drawn from " if used < available else ""
    if split == "all":
        return f"{drawn}all {available} examples, including any that it was trained on"
    return f"{drawn}the {available} examples of the {split} split"


def _card_path(bundle: Bundle, out: Path | None) -> Path:
    """Chooses a place outside the immutable bundle, and checks now that it is writable."""
    folder = bundle.path.resolve()
    own_name = f"{bundle.name}-card-{bundle.version}.html"
    if out is not None:
        page = out if out.suffix.lower() in (".html", ".htm") else out / own_name
        if out.suffix.lower() == ".json":
            page = out.with_suffix(".html")
    elif folder.name == str(bundle.version) and os.access(folder.parent, os.W_OK):
        page = Path(os.path.relpath(card_path(folder)))
    else:
        page = Path(own_name)
    if page.resolve().is_relative_to(folder):
        raise InvalidInputError(f"{page} is inside the bundle; choose another place with --out")
    require_writable(page.parent, "--out")
    return page


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", errors="replace")
