"""A comparison as the text that the command prints."""

from collections.abc import Iterator

from conceptserve.display.passages import excerpt, printable
from conceptserve.display.score_text import SCORE_NAMES, score_text
from conceptserve.display.steps import amount, signed
from conceptserve.errors import listed
from conceptserve_training.comparing.report import (
    Compared,
    ConceptChange,
    Concepts,
    ConceptState,
    Figure,
    Flip,
    Flips,
    Report,
)

_MOST_CLASSES, _MOST_CONCEPTS = 10, 5  # the JSON has them all
_TITLES = {
    "meaning": "changed meaning",
    "weight": "changed weight",
    "lost": "lost",
    "gained": "gained",
    "renamed": "renamed",
}


def summary_lines(report: Report) -> Iterator[str]:
    """Names and cells come from users' data, so they must not be able to steer a terminal."""
    return map(printable, _lines(report))


def _lines(report: Report) -> Iterator[str]:
    yield f"OLD is {_version(report.old)}."
    yield f"NEW is {_version(report.new)}."
    grouped = f", in {report.groups:,} groups" * (report.groups < report.examples)
    yield f"Compared on {report.scope}{grouped}."
    for name, classes in (("OLD", report.classes_gained), ("NEW", report.classes_lost)):
        if classes and report.task == "multilabel":
            yield f"{name} lacks the labels {listed(classes)}, so they are left out."
        elif classes:
            yield f"{name} lacks the classes {listed(classes)}, so it is wrong for their examples."
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield from ("", "Metrics, with 95% intervals:")
    rows = [["", "OLD", "NEW", "NEW minus OLD", ""]]
    for key, one in report.metrics.items():
        figures = [_figure(key, one.old), _figure(key, one.new), _figure(key, one.difference, True)]
        rows.append([SCORE_NAMES[key][0], *figures, one.verdict * (one.verdict != "unclear")])
    yield from _aligned(rows)
    yield from ("", *_flip_lines(report.flips, report.task == "regression"))
    yield from ("", *_concept_lines(report.concepts))
    if report.requirements:
        yield ""
    for outcome in report.requirements:
        yield f"Requirement {'met' if outcome.met else 'not met'}: {outcome.message}."


def _version(one: Compared) -> str:
    text = f"{one.model} version {one.version} ({one.family})"
    if one.positive is None:
        return text
    return f"{text}, which predicts {one.positive!r} from a probability of {one.thresholds[0]:.3g}"


def _figure(key: str, figure: Figure, is_difference: bool = False) -> str:
    def shown(number: float) -> str:
        if not is_difference:
            return score_text(key, number, named=False)
        form = SCORE_NAMES[key][1]
        return amount(number, "+") if form.endswith("g") else format(number, f"+z{form}")

    if figure.low is None or figure.high is None:
        return shown(figure.value)
    low, high = (shown(one).removesuffix("%") for one in (figure.low, figure.high))
    return f"{shown(figure.value)} ({low} to {high})"


def _flip_lines(flips: Flips, are_numbers: bool) -> Iterator[str]:
    what, verb = "decisions", "flipped"
    if flips.tolerance is not None:
        what, verb = "predictions", f"moved by more than {amount(flips.tolerance)}"
    if not flips.total:
        yield f"No {what} {verb}."
        return
    yield (
        f"{what.capitalize()} that {verb}: {flips.total:,} ({flips.share:.1%}). {flips.fixed:,} "
        f"fixed, {flips.broken:,} broken, {flips.changed:,} changed but no better or worse."
    )
    touched = [(n, c) for n, c in flips.by_class.items() if c.fixed or c.broken or c.changed]
    touched.sort(key=lambda pair: (pair[1].fixed - pair[1].broken, -pair[1].broken))
    if touched:
        rows = [[name, *map(str, vars(counts).values())] for name, counts in touched]
        head = ["true class", "examples", "fixed", "broken", "changed"]
        yield from _aligned([head, *rows[:_MOST_CLASSES]])
    if len(touched) > _MOST_CLASSES:
        yield f"  and {len(touched) - _MOST_CLASSES} more classes, which fared no worse."
    if flips.examples:
        towards = "the prediction" if are_numbers else "the new answer over the old one"
        yield f"Examples, with what each term adds to {towards}, in OLD -> NEW:"
    for flip in flips.examples:
        yield from _example_lines(flip)


def _example_lines(flip: Flip) -> Iterator[str]:
    answers = ((flip.old, flip.old_probability), (flip.new, flip.new_probability))
    old, new = (text if odds is None else f"{text} ({odds:.0%})" for text, odds in answers)
    yield f"  {flip.kind}: {flip.source} is {flip.truth}: {old} -> {new}"
    if flip.input:
        yield f"    {excerpt(flip.input)}"
    for term in flip.terms:
        before, after = ("none" if one is None else signed(one) for one in (term.old, term.new))
        name = term.value if term.value.startswith(f"{term.concept}=") else term.concept
        value = f" {excerpt(term.value)}" * (term.value.casefold() not in ("", name.casefold()))
        yield f"    {before:>7} -> {after:>7}  {name}{value}"
    if not flip.terms:
        yield "    No term moved, so the bias or the threshold did."


def _concept_lines(concepts: Concepts) -> Iterator[str]:
    counts = [f"{n:,} {_TITLES.get(key, key)}" for key, n in concepts.counts.items() if n]
    yield f"Concepts, with their shares of the evidence: {', '.join(counts)}."
    for key, title in _TITLES.items():
        changes: list[ConceptChange] = getattr(concepts, key)
        for change in changes[:_MOST_CONCEPTS]:
            yield from _change_lines(title, change)
        if len(changes) > _MOST_CONCEPTS:
            yield f"  and {len(changes) - _MOST_CONCEPTS:,} more {title}; --json lists them."


def _change_lines(title: str, change: ConceptChange) -> Iterator[str]:
    states = [one for one in (change.old, change.new) if one]
    names = " -> ".join(dict.fromkeys(repr(one.name) for one in states))
    notes = [" -> ".join(_share(one.weight) for one in states), change.note]
    if change.correlation is not None:
        notes.append(f"its responses correlate {change.correlation:z.2f}")
    if change.resembles is not None:
        notes.append(f"it now responds as {change.resembles!r} did")
    yield f"  {title}: {names}, {'; '.join(filter(None, notes))}"
    if change.correlation is not None:
        yield from _strongest(" in OLD", states[0])
        yield from _strongest(" in NEW", states[1])
    elif title != "renamed":
        yield from _strongest("", states[-1])


def _strongest(where: str, state: ConceptState) -> Iterator[str]:
    for one in state.examples[:1]:
        value = f", {excerpt(one.value)}" * bool(one.value)
        yield f"    strongest{where}: {one.source} ({one.label or 'none'}){value}"


def _share(weight: float) -> str:
    return f"{weight:.1%}" if weight >= 0.005 else f"{weight:.2%}"


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return (f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)
