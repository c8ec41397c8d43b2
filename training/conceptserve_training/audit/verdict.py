"""Turning a report's figures into findings. A problem means that the concepts can't be trusted."""

import math
from collections.abc import Iterator
from dataclasses import replace

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import listed
from conceptserve_training.audit.deletion import DeletionFigures
from conceptserve_training.audit.mask_findings import check_masks
from conceptserve_training.audit.named import ConceptFigures, NamedFigures
from conceptserve_training.audit.patches import PatchFigures
from conceptserve_training.audit.protected import ProtectedFigures
from conceptserve_training.audit.report import Finding, Report
from conceptserve_training.audit.rivals import check_rivals
from conceptserve_training.audit.shortcut_findings import check_shortcuts
from conceptserve_training.audit.subject import Subject
from conceptserve_training.targets.target import Target

_MIN_EXAMPLES = 50
_MIN_EVENTS = 5  # of a class, before it means anything that the model never predicts it
_MIN_PHRASE_AUC = 0.7


def with_verdict(report: Report, subject: Subject) -> Report:
    manifest, target = subject.manifest, subject.target
    findings = [
        *check_shortcuts(report.shortcuts or ()),
        *_check_scores(report, target),
        *check_rivals(report, subject),
        *_check_reliability(report),
    ]
    findings += _check_relevances(report, target)
    findings += _check_gallery(report, manifest)
    findings += _check_patches(report.patches) if report.patches else ()
    findings += _check_deletion(report.deletion) if report.deletion else ()
    findings += check_masks(report.masks) if report.masks else ()
    findings += _check_named(report.named, manifest, target) if report.named else ()
    findings += _check_model_labelled(report.named, manifest)
    for column, figures in report.protected.items():
        findings += _check_groups(column, figures, target)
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


def _finding(check: str, message: str, is_problem: bool = False) -> Finding:
    return Finding("problem" if is_problem else "caution", check, message)


def _check_scores(report: Report, target: Target) -> Iterator[Finding]:
    if report.examples < _MIN_EXAMPLES:
        yield _finding("examples", f"{report.examples} examples are too few for most checks.")
    if (guessing := report.guessing_accuracy) and (report.accuracy or 0) <= guessing < 1:
        yield _finding(
            "accuracy",
            f"The accuracy of {report.accuracy:.1%} is no better than always answering the most "
            f"common class, which gets {guessing:.1%}.",
        )
    for key, score, at_chance in (("auc", report.auc, 0.55), ("r2", report.r2, 0)):
        if key == report.score and score is not None and score <= at_chance:
            yield _finding(
                key, f"With {target.score_in_words(score)}, it does little more than guess."
            )
    never = [
        n for n, c in report.classes.items() if c.examples >= _MIN_EVENTS and c.precision is None
    ]
    never += [
        n for n, s in (report.labels or {}).items() if (s["recall"], s["precision"]) == (0, None)
    ]
    if never:
        yield _finding("never predicted", f"The model never predicts {listed(never, limit=5)}.")


def _check_reliability(report: Report) -> Iterator[Finding]:
    if (gap := report.calibration_error or 0) > 0.1:
        yield _finding("calibration", f"The probabilities are off by {gap:.0%} on average.")
    if (meant := report.intended_coverage) and (held := report.coverage) is not None:
        noise = 2 * math.sqrt(meant * (1 - meant) / report.examples)
        if meant - held > max(0.03, noise):
            message = f"The {meant:.0%} intervals hold only {held:.1%} of the true values."
            yield _finding("coverage", message)
    if (share := report.unfamiliar_share or 0) > 0.2:
        message = f"{share:.0%} of these examples are unlike the training data; about 5% is usual."
        yield _finding("unfamiliar", message)
    if not report.comparison:
        return
    terms = report.comparison.methods["terms"]
    faithfulness, error = terms.faithfulness, terms.faithfulness_error
    if faithfulness is not None and error is not None and faithfulness + 2 * error < 0.5:
        yield _finding(
            "faithfulness",
            "The terms are a poor guide to what happens when a part of the input is removed: "
            f"the correlation is {faithfulness:.2f}.",
        )


def _check_relevances(report: Report, target: Target) -> Iterator[Finding]:
    name, shown = target.credit_name, target.credit_in_words
    if (figures := report.relevances) and figures.share_of_work is None:
        message = "The model is too weak to tell whether the concepts or the relevances decide."
        yield _finding("relevances", message)
    if figures and (share := figures.share_of_work or 0) > 0.25:
        message = (
            f"The relevances, not the concepts, account for {share:.0%} of the gain over guessing. "
            f"The {name} is {shown(figures.accuracy_with_mean_relevances)} with the relevances "
            f"held at their mean, and {shown(figures.accuracy_with_shuffled_concepts)} with "
            "another example's concepts. Retrain with a higher --set robustness=N, or give the "
            "model better concepts."
        )
        yield _finding("relevances", message, is_problem=share > 0.5)
    if (share := report.unnamed_share or 0) > 0.25:
        message = f"{share:.0%} of the evidence comes from axes that have no name."
        yield _finding("unnamed", message, is_problem=share > 0.5)


def _check_gallery(report: Report, manifest: Manifest) -> Iterator[Finding]:
    entries, in_use = report.gallery.entries, report.gallery.in_use

    def judge(check: str, names: list[str], limit: float, fault: str) -> Iterator[Finding]:
        if names:
            message = f"{len(names)} of {in_use} concepts {fault}: {listed(names, limit=5)}."
            yield _finding(check, message, is_problem=len(names) > limit * in_use)

    # Columns and labelled concepts may be correlated in the data, so that is never a problem.
    are_learned = not (manifest.named_concepts or any(one.columns for one in manifest.concepts))
    names = [entry.name for entry in entries if entry.duplicate_of is not None]
    fault = "repeat another, so one piece of evidence is shown several times"
    yield from judge("duplicates", names, 1 / 3 if are_learned else 1, fault)
    names = [entry.name for entry in entries if entry.dead]
    yield from judge("dead", names, 1 / 2 if are_learned else 1, "never change, and act as a bias")
    names = [entry.name for entry in entries if entry.border]
    fault = "match at the image's edge, where tags, frames and padding tend to be"
    yield from judge("border", names, 1 / 2, fault)


def _check_patches(patches: PatchFigures) -> Iterator[Finding]:
    inside, elsewhere = patches.lost_inside, patches.lost_elsewhere
    if inside < 2 * elsewhere:
        message = (
            "The boxes hardly show what the prototypes respond to: masking a box lowers the "
            f"similarity by {inside:.3f}, and masking another area lowers it by {elsewhere:.3f}."
        )
        yield _finding("masking", message, is_problem=inside <= elsewhere)
    if (lost := patches.jpeg["50"].similarity_lost) > 0.25 * patches.similarity_above_median > 0:
        yield _finding("jpeg", f"JPEG quality 50 lowers the best match's similarity by {lost:.3f}.")
    if (hits := patches.on_object) and hits.patches < min(0.8, hits.centre):
        message = (
            f"The top patch is on the object in {hits.patches:.0%} of photos, and a random patch "
            f"is in {hits.random:.0%}."
        )
        yield _finding("object", message, is_problem=hits.patches <= hits.random)
    if (purity := patches.part_purity) and purity.patches < 0.5:
        message = f"Each prototype matches several parts: their purity is {purity.patches:.2f}."
        yield _finding("purity", message)


def _check_deletion(deletion: DeletionFigures) -> Iterator[Finding]:
    """It is a problem only if the passages don't even show what their own terms respond to."""
    for name, drops in (
        ("its term's activation", deletion.activation),
        ("the answer", deletion.answer),
    ):
        if (drops.difference.low or 0) <= 0:
            message = (
                "The highlighted passages aren't clearly better than random ones: in "
                f"{deletion.examples} texts, deleting one lowers {name} by "
                f"{drops.highlighted.value:z.3g}, and deleting as many words elsewhere lowers it "
                f"by {drops.random.value:z.3g}."
            )
            is_no_better = (deletion.activation.difference.low or 0) <= 0
            yield _finding("deletion", message, is_no_better and deletion.examples >= _MIN_EXAMPLES)
            return


def _check_named(named: NamedFigures, manifest: Manifest, target: Target) -> Iterator[Finding]:
    are_phrases = any(concept.model_labelled for concept in named.concepts.values())
    if named.leakage is None and named.corrections is None and not are_phrases:
        message = "The data has no concept labels, so their accuracy and leakage weren't measured."
        yield _finding("labels", message)
    if (leak := named.leakage) and leak.excess > max(0.02, 3 * leak.excess_error):
        recipe, allowed = manifest.provenance.recipe, leak.true_concepts_accuracy
        gap = (
            f"the model's {target.credit_name} is {target.credit_in_words(allowed + leak.excess)}, "
            f"and the labelled concepts allow only {target.credit_in_words(allowed)}."
        )
        # Hard concepts that were trained without the class can't carry anything else about it.
        if are_phrases:
            message = f"The model-labelled concepts carry more than their names say: {gap}"
            yield _finding("leakage", message, is_problem=True)
        elif recipe.get("hard") is True and recipe.get("mode") != "joint":
            yield _finding("leakage", f"The concept labels may be noisy: {gap}")
        else:
            message = (
                "Unless the concept labels are noisy, the concepts carry more than their names "
                f"say: {gap} Train a cbm with --set hard=true and not jointly, or label more "
                "concepts."
            )
            yield _finding("leakage", message, is_problem=True)
    elif (cost := named.soft_minus_hard_accuracy) > 0.05:
        yield _finding(
            "leakage",
            f"Rounding each concept to its most likely value costs {100 * cost:.1f} points of "
            f"{target.credit_name}, so the concepts may carry more than their names say.",
        )
    judged = {name: concept for name, concept in named.concepts.items() if concept.labelled}
    poor = [name for name, concept in judged.items() if _is_poor(concept)]
    if poor and not are_phrases:  # a phrase has no threshold for yes, so its AUC judges it
        message = (
            f"{len(poor)} of {len(judged)} named concepts are little better than a guess: "
            f"{listed(poor, limit=5)}."
        )
        yield _finding("concept accuracy", message, is_problem=len(poor) > len(judged) / 2)


def _check_model_labelled(named: NamedFigures | None, manifest: Manifest) -> Iterator[Finding]:
    """Only true labels can confirm such a name, as unrelated phrases classify nearly as well."""
    names = [one.name for one in manifest.concepts if one.model_labelled and not one.disabled]
    # A concept's figures are under the name by which it is corrected, which `rename` keeps equal.
    figures = named.concepts if named else {}
    areas = {n: one.auc for n in names if (one := figures.get(n)) and one.auc is not None}
    if poor := sorted((n for n in areas if areas[n] < _MIN_PHRASE_AUC), key=areas.__getitem__):
        worst = ", ".join(f"{name!r} ({areas[name]:.2f})" for name in poor[:5])
        more = f" and {len(poor) - 5} more" if len(poor) > 5 else ""
        message = (
            f"{len(poor)} of the {len(areas)} model-labelled concepts that have true labels agree "
            f"poorly with them, with an AUC under {_MIN_PHRASE_AUC}: {worst}{more}. Reword or "
            "disable them."
        )
        yield _finding("agreement", message, is_problem=len(poor) > len(areas) / 2)
    if unchecked := [name for name in names if name not in areas]:
        message = (
            f"{len(unchecked)} of {len(names)} model-labelled concepts couldn't be checked against "
            f"true labels, so their names may be wrong: {listed(unchecked, limit=5)}."
        )
        yield _finding("model-labelled", message)


def _is_poor(concept: ConceptFigures) -> bool:
    if concept.chance and (concept.balanced_accuracy or 0) < concept.chance + 0.1:
        return True
    return (concept.accuracy or 0) < (concept.guessing or 0) - 0.25


def _check_groups(column: str, figures: ProtectedFigures, target: Target) -> Iterator[Finding]:
    """Never a problem, since which differences are fair is not for a program to decide."""
    if figures.is_input:
        yield _finding("protected input", f"The model reads the protected column {column!r}.")
    gaps = [
        f"{one.name} is {one.shown(one.groups[gap.highest].value)} for {gap.highest!r} and "
        f"{one.shown(one.groups[gap.lowest].value)} for {gap.lowest!r}"
        for one in figures.measures.values()
        if one.errors_differ and (gap := one.gap)
        if gap.difference > 0.05 * (target.spec.scale if one.is_amount else 1)
    ]
    if gaps:
        more = f"; and {len(gaps) - 3} more" if len(gaps) > 3 else ""
        message = f"The errors differ by {column!r} beyond chance: {'; '.join(gaps[:3])}{more}."
        yield _finding("groups", message)
    if proxies := figures.proxies:
        strong = [name for name, one in proxies.strongest.items() if one.association >= 0.3]
        if strong:
            yield _finding("proxies", f"{listed(strong)} can stand in for {column!r}.")
        elif (proxies.auc or 0) >= 0.8:
            message = f"Together, other inputs predict {column!r} with an AUC of {proxies.auc:.2f}."
            yield _finding("proxies", message)
