"""Results as the HTML that Jupyter shows. Names come from users' data, so all are escaped."""

import base64
import io
from collections.abc import Sequence
from html import escape

from conceptserve.display.curves import figure_size, plot_shape
from conceptserve.display.extras import library
from conceptserve.display.highlights import Mark, marked_html
from conceptserve.display.overview import MOST_SHOWN, in_order, is_rule_list, what_it_predicts
from conceptserve.display.passages import excerpt, passage
from conceptserve.display.photos import Photo
from conceptserve.display.steps import (
    BLUE,
    NO_COUNTERFACTUAL,
    UNFAMILIAR,
    alternatives,
    amount,
    footnote,
    headline,
    reason_lines,
    signed,
    starred,
    uncorrected,
    waterfall,
)
from conceptserve.display.wording import class_name
from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.inputs.images import encode_image
from conceptserve.results import Concept, Exemplar, Explanation, ModelInfo, Prediction, Shape, Term
from conceptserve.tables.cells import as_text

_MAX_ROWS = 10
_LEFT = 'style="text-align:left;padding-right:1em"'


class Highlighted:
    """What `Prediction.highlight` returns, for a notebook to show."""

    def __init__(self, prediction: Prediction, text: str) -> None:
        self._prediction, self._text = prediction, text
        end = max((term.span.end for term in prediction.explanation.terms if term.span), default=0)
        if end > len(text):
            raise InvalidInputError(
                f"text: got {len(text):,} characters, but a passage ends at {end:,}; expected the "
                "text that was classified"
            )

    def __repr__(self) -> str:
        lines = [headline(self._prediction)]
        for term in self._prediction.explanation.terms:
            words = f": {excerpt(passage(self._text, term.span))}" if term.span else ""
            lines.append(f"{signed(term.contribution)} {starred(term)}{words}")
        return "\n".join([*lines, *footnote(self._prediction.explanation.terms)])

    def _repr_html_(self) -> str:
        return prediction_html(self._prediction, self._text)


def prediction_html(prediction: Prediction, text: str | None = None) -> str:
    lines = [f"<b>{escape(headline(prediction))}</b> &nbsp; {_muted(alternatives(prediction))}"]
    if prediction.unfamiliar:
        lines.append(f"<b>Unfamiliar input.</b> {UNFAMILIAR}")
    if original := prediction.original:
        lines.append(_muted(f"Uncorrected: {uncorrected(prediction, original)}"))
    lines += map(_muted, prediction.warnings)
    if text is not None:
        ranked = enumerate(prediction.explanation.terms, 1)
        marks = [Mark(term.span, term.contribution, str(i)) for i, term in ranked if term.span]
        style = "margin:0.6em 0;max-width:50em;max-height:24em;overflow-y:auto;line-height:1.7"
        lines.append(f'<div style="{style}">{marked_html(text, marks)}</div>')
    after = [f"Reason {line}" for line in reason_lines(prediction)]
    after += [
        f"Worth checking: {one.concept_name} ({one.value}?)" for one in prediction.suggestions
    ]
    if (counterfactual := prediction.counterfactual) and counterfactual.found:
        changes = (
            f"{c.intervention.concept} from {c.before} to {c.after}" for c in counterfactual.changes
        )
        after.append(f"It would be {class_name(counterfactual.label)} with {'; '.join(changes)}.")
    elif counterfactual:
        after.append(NO_COUNTERFACTUAL)
    table = explanation_html(prediction.explanation, bool(prediction.positive), text)
    return _block([*lines, table, *map(escape, after)])


def explanation_html(
    explanation: Explanation, is_log_odds: bool = False, text: str | None = None
) -> str:
    steps = waterfall(explanation, is_log_odds)
    ends = [0, *(step.start + step.amount for step in steps)]
    low, scale = min(ends), 240 / (max(ends) - min(ends) or 1)
    rows, passages = [], {}
    for rank, term in enumerate(explanation.terms, 1):
        if text is not None and term.span:
            words = escape(excerpt(passage(text, term.span)))
            passages[rank] = f"{_muted(str(rank))} <bdi>{words}</bdi>"
    for rank, step in enumerate(steps):
        left = (min(step.start, step.start + step.amount) - low) * scale
        bar = (
            f'<div style="width:241px"><div style="margin-left:{left:.1f}px;height:14px;'
            f'width:{max(abs(step.amount) * scale, 1):.1f}px;background:{step.colour}"></div></div>'
        )
        name = f"<b>{escape(step.name)}</b>" if step.kind == "total" else escape(step.name)
        cells = [name, _muted(step.value), bar, signed(step.amount)]
        rows.append(_row(*cells, *[passages.get(rank, "")] * bool(passages)))
    return _block([f"<table>{''.join(rows)}</table>", *map(_muted, footnote(explanation.terms))])


def predictions_html(outcomes: Sequence[Prediction | ConceptServeError]) -> str:
    rows = [_row("", "<b>label</b>", "<b>largest terms</b>")]
    shown: list[Term] = []
    for index, one in enumerate(outcomes[:_MAX_ROWS]):
        if isinstance(one, ConceptServeError):
            rows.append(_row(str(index), "failed", _muted(str(one))))
            continue
        shown += _largest(one.explanation)
        terms = (f"{starred(t)} {signed(t.contribution)}" for t in _largest(one.explanation))
        label = headline(one) + (" (unfamiliar)" if one.unfamiliar else "")
        rows.append(_row(str(index), escape(label), escape(", ".join(terms))))
    failed = sum(isinstance(one, ConceptServeError) for one in outcomes)
    notes = [f"{len(outcomes)} inputs, {failed} failed", *footnote(shown)]
    return _block([f"<table>{''.join(rows)}</table>", *map(_muted, notes)])


def _largest(explanation: Explanation) -> tuple[Term, ...]:
    """In a rule list, only the last term counts."""
    return explanation.terms[-1:] if explanation.is_rule_list else explanation.terms[:3]


def model_html(model: ModelInfo) -> str:
    facts = f"{model.family}, version {model.version}; {what_it_predicts(model)}"
    if model.text:
        facts += f"; texts of up to {model.text.max_tokens:,} tokens"
    lines, concepts = [f"<b>{escape(model.name)}</b> &nbsp; {_muted(facts)}"], in_order(model)
    if is_rule_list(model):
        rows = [_row("<b>id</b>", "<b>rule</b>", "<b>training rows</b>", "<b>among them</b>")]
        rows += [
            _row(str(one.id), escape(one.name), str(one.rule.support), escape(one.rule.outcome))
            for one in concepts
            if one.rule
        ]
        return _block([*lines, f"<table>{''.join(rows)}</table>"])
    if concepts:
        rows, largest = [_row("<b>id</b>", "<b>concept</b>", "<b>importance</b>", "")], concepts[0]
        for one in concepts[:MOST_SHOWN]:
            width = 240 * (one.importance or 0) / (largest.importance or 1)
            bar = f'<div style="height:14px;width:{width:.1f}px;background:{BLUE}"></div>'
            size = "" if one.importance is None else amount(one.importance)
            rows.append(_row(str(one.id), escape(starred(one)), size, bar))
        lines.append(f"<table>{''.join(rows)}</table>")
    if len(concepts) > MOST_SHOWN:
        lines.append(_muted(f"and {len(concepts) - MOST_SHOWN:,} more concepts"))
    return _block([*lines, *map(_muted, footnote(concepts[:MOST_SHOWN]))])


def concept_html(concept: Concept) -> str:
    facts = ["switched off"] * concept.disabled + ["model-labelled"] * concept.model_labelled
    if rule := concept.rule:
        facts.append(f"{rule.outcome} in {rule.support} training rows")
    elif concept.importance is not None:
        facts.append(f"importance {amount(concept.importance)}")
    title = f"<b>{escape(concept.name)}</b> {_muted('; '.join(facts))}"
    if concept.shape:
        return _block([title, _picture(concept.shape)])
    return _block([title, "".join(map(_exemplar, concept.exemplars))])


def _picture(shape: Shape) -> str:
    try:  # not with pyplot, or the notebook would show the figure a second time
        figure = library("matplotlib.figure").Figure(figure_size(shape), layout="constrained")
    except ConceptServeError as error:
        return _muted(f"The curve isn't shown: {error}")
    plot_shape(shape, figure.add_subplot())
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="Its contribution by value" src="data:image/png;base64,{data}">'


def _exemplar(exemplar: Exemplar) -> str:
    caption = "synthetic" if exemplar.synthetic else exemplar.label
    if exemplar.text is not None:
        text = marked_html(exemplar.text, [Mark(exemplar.span)] if exemplar.span else [])
        return f'<div style="margin:0.4em 0;max-width:50em">{_muted(caption)} &nbsp; {text}</div>'
    if not exemplar.image:
        cells = ", ".join(
            f"{name}: {as_text(cell)}" for name, cell in sorted((exemplar.row or {}).items())
        )
        return f"<div>{escape(caption)} &nbsp; {_muted(cells)}</div>"
    data = base64.b64encode(encode_image(Photo.open(exemplar.image, 160).whole(exemplar.box)))
    return (
        '<figure style="display:inline-block;margin:4px">'
        f'<img alt="" src="data:image/png;base64,{data.decode()}">'
        f"<figcaption>{_muted(caption)}</figcaption></figure>"
    )


def _block(lines: list[str]) -> str:
    # These CSS classes stop MathJax from treating text between two dollar signs as a formula.
    inner = "".join(f"<div>{line}</div>" for line in lines)
    return f'<div class="tex2jax_ignore mathjax_ignore">{inner}</div>'


def _row(*cells: str) -> str:
    return f"<tr>{''.join(f'<td {_LEFT}>{cell}</td>' for cell in cells)}</tr>"


def _muted(text: str) -> str:
    return f'<span style="opacity:0.7">{escape(text)}</span>'
