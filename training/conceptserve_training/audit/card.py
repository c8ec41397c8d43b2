"""Rendering a report as one self-contained HTML page with no scripts."""

import base64

import jinja2

from conceptserve.bundle.manifest import LOGITS
from conceptserve.display.score_text import SCORE_NAMES, score_text
from conceptserve.display.steps import amount
from conceptserve_training.audit import plots
from conceptserve_training.audit.masks import Masks
from conceptserve_training.audit.quotes import Quotes
from conceptserve_training.audit.report import Report
from conceptserve_training.audit.subject import Subject
from conceptserve_training.audit.summary import main_scores
from conceptserve_training.audit.thumbnails import Thumbnails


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
        shapes=subject.shapes,
        plots=plots,
        masks=masks,
        thumbnails=Thumbnails(subject),
        concepts_are_words=subject.concepts_are_words,
        quotes=Quotes(subject),
        gallery_sizes=subject.kind.gallery_sizes,
    )


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
