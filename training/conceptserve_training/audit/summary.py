"""A report as the text that the command prints."""

from collections.abc import Iterator

from conceptserve.bundle.manifest import TargetSpec
from conceptserve.display.score_text import SCORE_NAMES, headline_scores, score_text, table_lines
from conceptserve_training.audit.deletion import DeletionFigures
from conceptserve_training.audit.intervals import Estimate
from conceptserve_training.audit.masks import Hits
from conceptserve_training.audit.protected import ProtectedFigures
from conceptserve_training.audit.report import Report
from conceptserve_training.audit.rewrites import RewriteFigures

_MAX_MEASURES = 16  # the card has them all


def main_scores(report: Report) -> dict[str, float]:
    """Those that the model's kind of target is judged by."""
    known = {
        k: score for k, score in vars(report).items() if k in SCORE_NAMES and score is not None
    }
    target = TargetSpec(task=report.task, positive=report.positive)
    return {key: known[key] for key in headline_scores(target, known)}


def summary_lines(report: Report) -> Iterator[str]:
    scores = ", ".join(score_text(*pair) for pair in main_scores(report).items())
    yield f"{report.model} version {report.version}, on {report.scope}: {scores}."
    if report.held_out and report.held_out.measured == "export":
        yield f"{report.held_out.sentence} {report.held_out.detail}"
    if report.positive:
        yield from (f"  {line}" for line in table_lines({"confusion": report.confusion}))
    for column, figures in report.protected.items():
        yield f"By {column!r}, with 95% intervals:"
        yield from (f"  {line}" for line in _group_lines(figures))
    if report.masks and report.masks.overall:
        yield "On the marked region, among right answers, with 95% intervals:"
        groups = [("all", report.masks.overall), *report.masks.classes.items()]
        yield from (f"  {line}" for line in _mask_lines(groups))
    if deletion := report.deletion:
        yield f"The drop on deleting a passage, in {deletion.examples} texts, with 95% intervals:"
        yield from (f"  {line}" for line in _deletion_lines(deletion, report.task == "regression"))
    if rewrites := report.rewrites:
        yield f"Corrections against the real rewrites that {rewrites.column!r} links:"
        yield from (f"  {line}" for line in _rewrite_lines(rewrites))
    yield report.headline
    yield from (f"  {finding.level}: {finding.message}" for finding in report.findings)
    if report.location and not report.location.checked:
        yield report.location.note
    yield from (
        report.left_out[part] for part in ("deletion", "rewrites") if part in report.left_out
    )


def _deletion_lines(deletion: DeletionFigures, is_number: bool) -> Iterator[str]:
    def shown(one: Estimate, form: str) -> str:
        interval = "" if one.low is None else f" ({one.low:{form}} to {one.high:{form}})"
        return f"{one.value:{form}}{interval}"

    rows = [["", "highlighted", "random", "highlighted matters more"]]
    answer = "prediction" if is_number else "probability"
    for name, drops in (("activation", deletion.activation), (answer, deletion.answer)):
        means = (shown(one, "z.3f") for one in (drops.highlighted, drops.random))
        rows.append([name, *means, shown(drops.matters_more, ".0%")])
    return _aligned(rows)


def _rewrite_lines(rewrites: RewriteFigures) -> Iterator[str]:
    rows = [["", "pairs", "error", "if no change", "cosine", "moves as the label does"]]
    named = [(repr(name), effects) for name, effects in rewrites.concepts.items()]
    for name, one in [("all", rewrites.overall), *named[:_MAX_MEASURES]]:
        means = (f"{own.value:z.3f}" for own in (one.error, one.error_of_no_change, one.cosine))
        direction = f"{one.label_direction.value:.0%}" if one.label_direction else "–"
        rows.append([name, str(one.pairs), *means, direction])
    yield from _aligned(rows if rewrites.overall.label_direction else [row[:-1] for row in rows])
    if len(named) > _MAX_MEASURES:
        yield "The card has every concept."


def _mask_lines(groups: list[tuple[str, Hits]]) -> Iterator[str]:
    def shown(one: Estimate, form: str = ".0%") -> str:
        interval = "" if one.low is None else f" ({one.low:{form}}–{one.high:{form}})"
        return f"{one.value:{form}}{interval}"

    rows = [["", "pictures", "top box", "chance", "box size", "map's peak", "map's heat", "chance"]]
    for name, hits in groups[:_MAX_MEASURES]:
        box = [shown(hits.box), f"{hits.box_chance:.0%}", f"{hits.box_share:.1%}"]
        heat = [shown(hits.peak), shown(hits.map, ".1%"), f"{hits.region_share:.1%}"]
        rows.append([name, str(hits.examples), *box, *heat])
    yield from _aligned(rows)
    if len(groups) > _MAX_MEASURES:
        yield "The card has every class."


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _group_lines(figures: ProtectedFigures) -> Iterator[str]:
    """A table for two groups. With more, each measure's lowest and highest, to fit a terminal."""
    yield f"Examples: {', '.join(f'{name} {count}' for name, count in figures.examples.items())}."
    measures = list(figures.measures.values())
    rows = []
    for one in measures[:_MAX_MEASURES]:
        names = [one.gap.lowest, one.gap.highest] if one.gap else []
        shown = (
            (name, one.groups[name]) for name in (one.groups if len(one.groups) == 2 else names)
        )
        cells = [f"{name}: {one.with_interval(e.value, e.low, e.high)}" for name, e in shown]
        rows.append([one.name, *(cells or ["too few examples", ""])])
    yield from _aligned(rows)
    if len(figures.examples) > 2 or len(measures) > _MAX_MEASURES:
        yield "These are the lowest and highest groups. The card has every group and figure."
    if proxies := figures.proxies:
        found = (f"{name} {one.association:.2f}" for name, one in proxies.strongest.items())
        together = "" if proxies.auc is None else f" All together give an AUC of {proxies.auc:.2f}."
        yield f"Proxies, by Cramér's V: {', '.join(found) or 'none'}.{together}"
