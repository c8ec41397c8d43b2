"""Rendering a report as one self-contained HTML page with no scripts."""

import base64
from dataclasses import replace
from typing import NamedTuple

import jinja2

from conceptserve.bundle.manifest import LOGITS
from conceptserve.display.score_text import SCORE_NAMES, score_text
from conceptserve.display.steps import amount
from conceptserve.display.wording import class_name, class_word, is_numeral
from conceptserve.results import Shape
from conceptserve_training.audit import plots
from conceptserve_training.audit.masks import Masks
from conceptserve_training.audit.quotes import Quotes
from conceptserve_training.audit.report import Report
from conceptserve_training.audit.subject import Subject
from conceptserve_training.audit.summary import main_scores
from conceptserve_training.audit.thumbnails import Thumbnails


class _Curve(NamedTuple):
    name: str
    shape: Shape


def render_card(report: Report, subject: Subject, masks: Masks) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,  # names come from users' data
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda value: _shown(value, "z.1%"),
        "number": lambda value: _shown(value, "z.2f" if abs(value or 0) >= 0.1 else "z.2g"),
        "amount": amount,
        "score": lambda value, key: "–" if value is None else score_text(key, value, named=False),
        "label": lambda label: _label(label, subject),
        "credit": subject.target.credit_in_words,
        "duration": lambda s: f"{s:.2g}\xa0s" if s >= 0.1 else f"{1000 * s:.2g}\xa0ms",
        "embedded": lambda data, kind: (
            f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        ),
    }
    return environment.get_template("card.html").render(
        r=report,
        text=subject.kind.card_text,
        manifest=subject.manifest,
        target=subject.target,
        scores=main_scores(report),
        score_names=SCORE_NAMES,
        forecasts=subject.target.forecasts(subject.outputs[LOGITS], subject.labels),
        curves=_curves(subject),
        plots=plots,
        masks=masks,
        thumbnails=Thumbnails(subject),
        concepts_are_words=subject.concepts_are_words,
        quotes=Quotes(subject),
        gallery_sizes=subject.kind.gallery_sizes,
    )


def _curves(subject: Subject) -> dict[int, _Curve]:
    """By concept id. A column goes by the name of its own concept, which may be a new name."""
    if not subject.shapes:
        return {}
    curves = {
        index: _Curve(concept.name, subject.shapes.of(index))
        for index, concept in enumerate(subject.manifest.concepts)
        if not concept.gone
    }
    titles = {shape.axes[0].column: name for name, shape in curves.values() if len(shape.axes) == 1}
    return {index: _titled(curve, titles) for index, curve in curves.items()}


def _titled(curve: _Curve, titles: dict[str, str]) -> _Curve:
    name, shape = curve
    axes = tuple(replace(one, column=titles.get(one.column, one.column)) for one in shape.axes)
    if name == " & ".join(one.column for one in shape.axes):
        name = " & ".join(one.column for one in axes)
    return _Curve(name, replace(shape, axes=axes))


def _label(label: str, subject: Subject) -> str:
    """A bare number says little, and after a quoted text it reads as part of it."""
    if subject.target.has_probabilities or not is_numeral(label):
        return class_name(label, class_word(subject.manifest))
    return f"{subject.manifest.classes[0]} {label}"


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
