"""A prediction as bars in a terminal."""

from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conceptserve.display.passages import excerpt, printable
from conceptserve.display.steps import (
    NO_COUNTERFACTUAL,
    alternatives,
    footnote,
    headline,
    is_path,
    percent,
    reason_lines,
    signed,
    starred,
    subject,
    uncorrected,
    value_of,
)
from conceptserve.display.wording import class_name
from conceptserve.results import Prediction, Term

_NARROWEST_BAR, _WIDEST_BAR = 8, 24
_MARGINS = 18  # the amounts, the axis and the gaps between columns


def show_prediction(
    console: Console,
    source: str,
    prediction: Prediction,
    text: str | None = None,
    passages: Callable[[Term], Sequence[str]] = lambda term: (),
) -> None:
    """Names come from users' data, so everything is printed as Text, never as markup.

    `text` is shown below the headline, and a term's `passages` below its value.
    """
    explanation = prediction.explanation

    console.print(
        Text.assemble(
            f"{printable(source)}: ",
            (printable(headline(prediction)), "bold"),
            (f"  ({printable(alternatives(prediction))})", "dim"),
        )
    )
    if text is not None:
        console.print(Text(f"  {excerpt(text)}"))
    if original := prediction.original:
        console.print(Text(f"  uncorrected: {uncorrected(prediction, original)}"))
    if prediction.unfamiliar:
        flag = f"unlike the training data (novelty {prediction.novelty:.1f}), so don't rely on this"
        console.print(
            Text(f"  unfamiliar: {flag}; 5% of ordinary inputs get it too", "bold yellow")
        )
    for warning in prediction.warnings:
        console.print(Text(f"  warning: {warning}", "yellow"))

    rows = [
        (
            printable(starred(term)),
            "\n".join([printable(_detail(term)), *passages(term)]),
            term.contribution,
        )
        for term in explanation.terms
    ]
    if is_path(explanation):
        rows = [(f"{'and' if i else 'if '} {row[0]}", *row[1:]) for i, row in enumerate(rows)]
    if not explanation.is_rule:
        rows.append(("other terms", "", explanation.remainder))
    rows.append(("bias", "", explanation.bias))
    below = max(0, *(-amount for *_, amount in rows))
    above = max(0, *(amount for *_, amount in rows))
    details = [line for row in rows for line in row[1].split("\n")]
    words = max(cell_len(row[0]) for row in rows) + max(map(cell_len, details))
    cells = min(max(console.width - words - _MARGINS, _NARROWEST_BAR), _WIDEST_BAR)
    cells_per_unit = cells / (below + above or 1)
    axis = round(below * cells_per_unit)
    blocks = not console.options.ascii_only

    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for name, detail, amount in rows:
        bar = _bar(round(amount * cells_per_unit), axis, blocks)
        value, *below_value = detail.partition("\n")
        table.add_row(Text(name), Text.assemble((value, "dim"), *below_value), signed(amount), bar)
    total = "= margin" if explanation.against else "= logit"
    total = (
        "= log-odds" if prediction.positive else total if prediction.value is None else "= value"
    )
    table.add_row(total, "", signed(explanation.logit), style="bold")
    console.print(table, soft_wrap=False)
    check = f"  The {subject(explanation)} adds up within {explanation.tolerance:.0e}."
    console.print(Text(printable(check), "dim"))
    for line in _advice(prediction):
        console.print(Text(f"  {printable(line)}"))
    console.print()


def _advice(prediction: Prediction) -> Iterator[str]:
    yield from footnote([*prediction.explanation.terms, *prediction.reasons])
    if prediction.reasons:
        yield f"Reasons for {class_name(prediction.label)}:"
        yield from (f"  {line}" for line in reason_lines(prediction))
    if prediction.suggestions:
        yield "Worth checking:"
    for suggestion in prediction.suggestions:
        accuracy = suggestion.accuracy
        right = "" if accuracy is None else f"; right {accuracy:.0%} of the time"
        yield (
            f"  {suggestion.concept_name}: {suggestion.value}?  "
            f"(expected change {percent(suggestion.expected_change)}{right})"
        )
    if (counterfactual := prediction.counterfactual) and counterfactual.found:
        label = class_name(counterfactual.label)
        yield f"It would be {label} ({percent(counterfactual.probability)}) with:"
        for change in counterfactual.changes:
            yield f"  {change.intervention.concept}: from {change.before} to {change.after}"
    elif counterfactual:
        yield NO_COUNTERFACTUAL


def _detail(term: Term) -> str:
    if box := term.box:
        return f"{term.value} at {box.x + box.width / 2:.0f},{box.y + box.height / 2:.0f}"
    if term.nearest_exemplar is not None:
        return f"{term.value}, nearest to exemplar {term.nearest_exemplar}"
    return value_of(term)


def _bar(cells: int, axis: int, blocks: bool) -> Text:
    """Evidence for the class goes right of the axis, and evidence against it goes left."""
    fill, line = ("█", "│") if blocks else ("#", "|")
    left, right = fill * max(0, -cells), fill * max(0, cells)
    return Text.assemble((left.rjust(axis), "dark_orange"), (line, "dim"), (right, "dodger_blue2"))
