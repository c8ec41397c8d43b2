"""Results as rows and columns, for DataFrames and CSV files."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from conceptserve.display.extras import library
from conceptserve.display.passages import passage
from conceptserve.display.steps import waterfall
from conceptserve.results import Counterfactual, Explanation, Outcome, Prediction, Span, Suggestion
from conceptserve.views import field_reader

_TERM_COLUMNS = ("concept_id", "concept_name", "group", "value", "activation", "relevance")
_OPTIONAL_COLUMNS = ("original", "suggestions", "counterfactual")
_BOX_COLUMNS = ("x", "y", "width", "height")
_SPAN_COLUMNS = ("start", "end")
_TERM_PARTS = {"concept": "concept_name", "value": "value", "contribution": "contribution"}


class Layout(NamedTuple):
    """Which columns a table of predictions has."""

    terms: int
    optional: Sequence[str]
    task: str
    positive: str
    labels: Sequence[str]  # of a multilabel model
    explained: str = ""  # a class that was asked for


def terms_frame(explanation: Explanation) -> Any:
    rows, terms = [], iter(explanation.terms)
    marks = ["model_labelled"] * any(term.model_labelled for term in explanation.terms)
    for step in waterfall(explanation)[:-1]:
        row: dict[str, object] = {"kind": step.kind, "concept_name": step.name}
        if step.kind == "term":
            term = next(terms)
            row |= {name: getattr(term, name) for name in (*_TERM_COLUMNS, *marks)}
            row |= {f"box_{name}": getattr(term.box, name) for name in _BOX_COLUMNS if term.box}
            row |= {f"span_{name}": getattr(term.span, name) for name in _SPAN_COLUMNS if term.span}
        rows.append(row | {"contribution": step.amount})
    boxes = [f"box_{name}" for name in _BOX_COLUMNS if any(term.box for term in explanation.terms)]
    spans = [f"span_{name}" for name in _SPAN_COLUMNS if any(t.span for t in explanation.terms)]
    frame = library("pandas").DataFrame(
        rows, columns=["kind", *_TERM_COLUMNS, "contribution", *boxes, *spans, *marks]
    )
    return frame.astype(dict.fromkeys(["concept_id", *spans], "Int64"))


def outcomes_frame(outcomes: Sequence[Outcome], index: Any) -> Any:
    predictions = [one for one in outcomes if isinstance(one, Prediction)]
    read = field_reader(predictions)
    terms = max(map(len, read("explanation.terms.concept_id")), default=0)
    asked = [name for name in _OPTIONAL_COLUMNS if any(read(name))]
    asked += ["rule"] * any(read("explanation.is_rule_list"))
    asked += ["model_labelled"] * any(map(any, read("explanation.terms.model_labelled")))
    asked += ["spans"] * any(map(any, read("explanation.terms.span")))
    first = predictions[0] if predictions else None
    layout = Layout(terms, asked, *_target_of(first))
    columns = flat_columns(outcomes, layout, missing=math.nan)
    columns["error"] = [str(one) if isinstance(one, Exception) else math.nan for one in outcomes]
    frame = library("pandas").DataFrame(columns, index, dtype=None if outcomes else object)
    spans = [name for name in columns if name.startswith("span_")]
    return frame.astype(dict.fromkeys(spans, "Int64")) if spans else frame


def flat_columns(
    outcomes: Sequence[Outcome], layout: Layout, missing: object, texts: Sequence[str] | None = None
) -> dict[str, list[Any]]:
    """A cell for each outcome in each column, except that `error` is left for the caller to fill.

    Any further terms join the remainder, so that each row still adds up. With `texts`, which has
    each outcome's, the passages stand beside their spans.
    """
    found = [one for one in outcomes if isinstance(one, Prediction)]
    read, terms, optional = field_reader(found), layout.terms, layout.optional
    columns = _answers(read, layout) | {"unfamiliar": read("unfamiliar")}
    columns |= {"error": [missing] * len(found), "warnings": [*map(" | ".join, read("warnings"))]}
    if "original" in optional:
        columns["original"] = [
            one and (one.label if one.probability else one.logit) for one in read("original")
        ]
    if "suggestions" in optional:
        columns["suggestions"] = [_names(some) for some in read("suggestions")]
    if "counterfactual" in optional:
        columns["counterfactual"] = [_in_words(one) or missing for one in read("counterfactual")]
    if "rule" in optional:
        columns["rule"] = [names[-1] for names in read("explanation.terms.concept_name")]
    if "model_labelled" in optional:  # whether any of the row's terms is
        columns["model_labelled"] = list(map(any, read("explanation.terms.model_labelled")))
    if layout.positive:
        ranked = zip_longest(*read("reasons.concept_name"), fillvalue=missing)
        for rank in range(1, terms + 1):
            columns[f"reason_{rank}"] = list(next(ranked, [missing] * len(found)))
    explained = zip(read("explanation.label"), read("explanation.against"), strict=True)
    columns["explains"] = [f"{one} over {other}" if other else one for one, other in explained]
    columns |= {name: read(f"explanation.{name}") for name in ("logit", "bias")}
    by_row = {part: read(f"explanation.terms.{field}") for part, field in _TERM_PARTS.items()}
    if "spans" in optional:
        by_row |= _spans(read("explanation.terms.span"), outcomes, texts, missing)
    by_rank = {part: zip_longest(*rows, fillvalue=missing) for part, rows in by_row.items()}
    for rank in range(1, terms + 1):
        for part, ranks in by_rank.items():
            columns[f"{part}_{rank}"] = list(next(ranks, [missing] * len(found)))
    rests = zip(read("explanation.remainder"), by_row["contribution"], strict=True)
    columns["remainder"] = [remainder + sum(listed[terms:]) for remainder, listed in rests]
    for name, values in columns.items() if len(found) < len(outcomes) else ():
        cells = iter(values)
        columns[name] = [
            next(cells) if isinstance(one, Prediction) else missing for one in outcomes
        ]
    return columns


def _spans(
    rows: Sequence[Sequence[Span | None]],
    outcomes: Sequence[Outcome],
    texts: Sequence[str] | None,
    missing: object,
) -> dict[str, list[Any]]:
    """For each prediction, a cell for each of its terms."""
    parts: dict[str, list[Any]] = {}
    if texts is not None:
        own = (
            text for text, one in zip(texts, outcomes, strict=True) if isinstance(one, Prediction)
        )
        parts["passage"] = [
            [passage(text, span) if span else missing for span in row]
            for text, row in zip(own, rows, strict=True)
        ]
    for name in _SPAN_COLUMNS:
        parts[f"span_{name}"] = [
            [getattr(span, name) if span else missing for span in row] for row in rows
        ]
    return parts


def _answers(read: Callable[[str], list[Any]], layout: Layout) -> dict[str, list[Any]]:
    if layout.task == "regression":
        return {"value": read("value"), **{end: read(f"interval.{end}") for end in ("low", "high")}}
    if layout.task == "multilabel":
        columns = {"labels": list(map("; ".join, read("labels")))}
    else:
        columns = {name: read(name) for name in ("label", "probability")}
    names = layout.labels or [layout.positive] * bool(layout.positive)
    scores = zip(read("classes.label"), read("classes.probability"), strict=True) if names else ()
    rows = [dict(zip(*pair, strict=True)) for pair in scores]
    columns |= {f"probability_{name}": [row[name] for row in rows] for name in names}
    if layout.explained and layout.explained not in names:
        columns[f"probability_{layout.explained}"] = read("explanation.probability")
    return columns


def _target_of(one: Prediction | None) -> tuple[str, str, Sequence[str]]:
    """The task, the positive class and a multilabel model's labels, as one reply shows them."""
    if one is None or one.threshold is None or one.positive:
        is_number = one is not None and one.value is not None
        return "regression" if is_number else "classification", one.positive if one else "", ()
    return "multilabel", "", sorted(score.label for score in one.classes)


def _names(suggestions: Sequence[Suggestion]) -> str:
    return " | ".join(one.concept_name for one in suggestions)


def _in_words(other: Counterfactual | None) -> str:
    if not (other and other.found):
        return ""
    changes = (f"{one.intervention.concept} is {one.after}" for one in other.changes)
    return f"{other.label} if {' and '.join(changes)}"
