"""Judging the model against the linear probe and the black box that were measured at export."""

import math
from collections.abc import Iterator

import numpy as np

from conceptserve.bundle.manifest import Manifest
from conceptserve_training.audit.report import Finding, Report
from conceptserve_training.audit.subject import Subject

_WELL_BEHIND = 0.05
_ERRORS = 1.645  # one side at 5%
# A bundle keeps only the scores. Models on the same features tend to fail on the same examples.
_CORRELATION = 0.5


def exported_split(manifest: Manifest, key: str) -> str:
    return "test" if f"test_{key}" in manifest.metrics else "val"


def check_rivals(report: Report, subject: Subject) -> Iterator[Finding]:
    """For a table it is only a caution, since a simpler model may be worth the loss."""
    manifest, words, own = subject.manifest, subject.target.score_in_words, report.exported_score
    if own is None:
        return
    has_backbone, split = not subject.kind.has_columns, exported_split(manifest, report.score)
    count = manifest.provenance.examples.get(split, 0)
    allowed = manifest.metrics.get(f"{split}_true_concepts_{report.score}")
    for check, name, theirs in (
        (
            "probe",
            "A linear probe on its own backbone",
            report.probe_score if has_backbone else None,
        ),
        ("baseline", "A black box", report.baseline_score),
    ):
        if theirs is None or theirs <= 0 or theirs - own <= _WELL_BEHIND:
            continue
        message = f"{name} gets {words(theirs)}, and this model {words(own)}"
        if not has_backbone:
            yield Finding("caution", check, f"{message}.")
        elif allowed is not None and allowed - own <= _WELL_BEHIND:
            reason = "Its true concept labels do no better, so it needs more concepts."
            yield Finding("caution", check, f"{message}. {reason}")
        elif theirs - own <= _ERRORS * _error_of_gap(subject, own, theirs, count):
            reason = f"On the {count} {split} examples at export, that could be chance."
            yield Finding("caution", check, f"{message}. {reason}")
        else:
            reason = f"on the {count} {split} examples at export. Its concepts miss evidence."
            yield Finding("problem", check, f"{message}, {reason}")


def _error_of_gap(subject: Subject, own: float, theirs: float, count: int) -> float:
    ours, rivals = (_error(subject, score, count) for score in (own, theirs))
    return math.sqrt(ours**2 + rivals**2 - 2 * _CORRELATION * ours * rivals)


def _error(subject: Subject, score: float, count: int) -> float:
    """The standard error of a score on this many examples."""
    key, size = subject.target.score_key, float(count)
    if key == "r2":
        return 2 * (1 - score) / math.sqrt(max(size, 1))
    if key == "auc":  # the rarer outcome limits it (Birnbaum and Klose's bound)
        rates = subject.target.outcomes(subject.labels).mean(0)
        size *= float(np.minimum(rates, 1 - rates).mean())
    return math.sqrt(score * (1 - score) / max(size, 1))
