"""From figures to plain words. A problem means that the concepts can't be trusted."""

from collections.abc import Iterator
from dataclasses import replace

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import listed
from conceptserve_training.audit.named import ConceptFigures, NamedFigures
from conceptserve_training.audit.patches import PatchFigures
from conceptserve_training.audit.report import Finding, Report

_FEW_EXAMPLES = 50


def with_verdict(report: Report, manifest: Manifest) -> Report:
    findings = [*_of_predictions(report), *_of_relevances(report), *_of_gallery(report, manifest)]
    findings += _of_patches(report.patches) if report.patches else ()
    findings += _of_named(report.named, manifest) if report.named else ()
    findings.sort(key=lambda finding: finding.level != "problem")
    problems = sum(finding.level == "problem" for finding in findings)
    report = replace(
        report, findings=findings, problems=problems, cautions=len(findings) - problems
    )
    if problems:
        return replace(report, verdict="untrustworthy", headline="The concepts can't be trusted.")
    if findings:
        return replace(report, verdict="caution", headline="No check failed, but some need a look.")
    return replace(report, headline="The concepts passed every check that applies to them.")


def _finding(is_problem: bool, check: str, message: str) -> Finding:
    return Finding("problem" if is_problem else "caution", check, message)


def _of_predictions(report: Report) -> Iterator[Finding]:
    if report.examples < _FEW_EXAMPLES:
        yield _finding(
            False, "examples", f"{report.examples} examples are too few for most checks."
        )
    if report.accuracy <= report.guessing_accuracy < 1:
        yield _finding(
            False,
            "accuracy",
            f"Its accuracy of {report.accuracy:.1%} is no better than always answering the "
            f"commonest class, which gives {report.guessing_accuracy:.1%}.",
        )
    black_box, own = report.baseline_accuracy or 0, report.exported_accuracy
    if own is not None and black_box - own > 0.05:
        message = f"A black box gets {black_box:.1%} where this model gets {own:.1%}."
        yield _finding(False, "baseline", message)
    if report.calibration_error > 0.1:
        message = f"Its probabilities are off by {report.calibration_error:.0%} on average."
        yield _finding(False, "calibration", message)
    if (share := report.unfamiliar_share or 0) > 0.2:
        message = f"{share:.0%} of these examples are unlike its training data; about 5% is usual."
        yield _finding(False, "unfamiliar", message)
    terms = report.comparison.methods["terms"]
    faithfulness, error = terms.faithfulness, terms.faithfulness_error
    if faithfulness is not None and error is not None and faithfulness + 2 * error < 0.5:
        yield _finding(
            False,
            "faithfulness",
            "The terms say little of what removing a part of the input does: their correlation "
            f"with it is {faithfulness:.2f}.",
        )


def _of_relevances(report: Report) -> Iterator[Finding]:
    if (figures := report.relevances) and figures.share_of_work is None:
        message = "It is too near guessing to tell whether its concepts or its relevances decide."
        yield _finding(False, "relevances", message)
    if figures and (share := figures.share_of_work or 0) > 0.25:
        yield _finding(
            share > 0.5,
            "relevances",
            f"The relevances do {share:.0%} of the work that the concepts are credited with. "
            f"Accuracy is {figures.accuracy_with_mean_relevances:.1%} with them held at their "
            f"mean, and {figures.accuracy_with_shuffled_concepts:.1%} with another example's "
            "concepts. Raise `robustness`, or give it better concepts.",
        )
    if (share := report.unnamed_share or 0) > 0.25:
        message = f"{share:.0%} of the evidence comes from axes that have no name."
        yield _finding(share > 0.5, "unnamed", message)


def _of_gallery(report: Report, manifest: Manifest) -> Iterator[Finding]:
    gallery, entries = report.gallery, report.gallery.entries
    # Columns and labels may well go together. It is learned concepts that should differ.
    are_learned = not manifest.named_concepts and manifest.concepts[0].column is None
    for check, names, fault, most in (
        (
            "duplicates",
            [entry.name for entry in entries if entry.duplicate_of is not None],
            "repeat another, so one piece of evidence shows as several",
            1 / 3 if are_learned else 1,
        ),
        (
            "dead",
            [e.name for e in entries if e.dead],
            "never change, and act as a bias",
            1 / 2 if are_learned else 1,
        ),
        (
            "border",
            [entry.name for entry in entries if entry.border],
            "match at the image's edge, where tags, frames and padding are",
            1 / 2,
        ),
    ):
        if names:
            message = (
                f"{len(names)} of {gallery.in_use} concepts {fault}: {listed(names, limit=5)}."
            )
            yield _finding(len(names) > most * gallery.in_use, check, message)


def _of_patches(patches: PatchFigures) -> Iterator[Finding]:
    if patches.lost_inside < 2 * patches.lost_elsewhere:
        yield _finding(
            patches.lost_inside <= patches.lost_elsewhere,
            "masking",
            "The boxes hardly show what the prototypes respond to: masking one loses "
            f"{patches.lost_inside:.3f} of similarity, and masking elsewhere "
            f"{patches.lost_elsewhere:.3f}.",
        )
    if (lost := patches.jpeg["50"].similarity_lost) > 0.25 * patches.similarity_above_median > 0:
        message = f"Saving as a JPEG of quality 50 loses {lost:.3f} of the best match's similarity."
        yield _finding(False, "jpeg", message)
    if (inside := patches.on_object) and inside.patches < min(0.8, inside.centre):
        yield _finding(
            inside.patches <= inside.random,
            "object",
            f"The top patch is on the object in {inside.patches:.0%} of photos; a random one is in "
            f"{inside.random:.0%}.",
        )
    if (purity := patches.part_purity) and purity.patches < 0.5:
        message = f"Prototypes don't keep to one part: their purity is {purity.patches:.2f}."
        yield _finding(False, "purity", message)


def _of_named(named: NamedFigures, manifest: Manifest) -> Iterator[Finding]:
    if named.leakage is None and named.corrections is None:
        message = "The data has no concept labels, so their accuracy and leakage weren't measured."
        yield _finding(False, "labels", message)
    if (leak := named.leakage) and leak.excess > max(0.02, 3 * leak.excess_error):
        recipe = manifest.provenance.recipe
        # Such a head sees only what a network that never saw the class makes of the labels.
        is_sealed = recipe.get("hard") is True and recipe.get("mode") != "joint"
        cause = (
            "The concept labels may be noisy"
            if is_sealed
            else "Unless the concept labels are noisy, the concepts carry more than their names say"
        )
        yield _finding(
            not is_sealed,
            "leakage",
            f"{cause}: the model gets {leak.true_concepts_accuracy + leak.excess:.1%}, and the "
            f"labelled concepts allow only {leak.true_concepts_accuracy:.1%}."
            + (
                ""
                if is_sealed
                else " Train a cbm with `hard` and not jointly, or label more concepts."
            ),
        )
    elif named.soft_minus_hard_accuracy > 0.05:
        yield _finding(
            False,
            "leakage",
            f"Rounding each concept to its likeliest value costs "
            f"{100 * named.soft_minus_hard_accuracy:.1f} points, so they may leak.",
        )
    judged = {name: concept for name, concept in named.concepts.items() if concept.labelled}
    if poor := [name for name, concept in judged.items() if _is_poor(concept)]:
        yield _finding(
            len(poor) > len(judged) / 2,
            "concept accuracy",
            f"{len(poor)} of {len(judged)} named concepts are little better than a guess: "
            f"{listed(poor, limit=5)}.",
        )


def _is_poor(concept: ConceptFigures) -> bool:
    if concept.chance and (concept.balanced_accuracy or 0) < concept.chance + 0.1:
        return True
    return (concept.accuracy or 0) < (concept.guessing or 0) - 0.25
