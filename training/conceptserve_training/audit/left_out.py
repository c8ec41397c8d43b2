"""Why a check that a reader might expect is missing from a report."""

from conceptserve_training.audit.report import Report
from conceptserve_training.audit.subject import Subject


def reasons_left_out(report: Report, subject: Subject, rewrites: str | None) -> dict[str, str]:
    """By the report's field. `rewrites` is the column that links them, if there is one."""
    text, reasons = subject.kind.card_text, {}
    for field in ("comparison", "shortcuts", "deletion"):
        if getattr(report, field) is None and f"no_{field}" in text:
            reasons[field] = text[f"no_{field}"]
    if subject.manifest.has_spans and not report.deletion:
        reasons["deletion"] = (
            "The passages weren't checked by deletion, since no text has both a highlighted "
            "passage for its answer and room for another of that length."
        )
    if rewrites and not report.rewrites:
        reasons["rewrites"] = (
            f"Corrections weren't compared with rewrites, since no two examples with the same "
            f"{rewrites!r} have labels that differ in exactly one concept."
        )
    if subject.concepts_are_words:
        reasons["gallery"] = (
            "Words aren't checked for being dead or duplicates, since most are too rare to judge."
        )
    return reasons
