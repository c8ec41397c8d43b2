"""Reading one record of a decision log, and checking that it agrees with itself."""

import json
import math

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from conceptserve import results
from conceptserve.bundle.manifest import TaskName
from conceptserve.decisions.records import FORMAT_VERSIONS
from conceptserve.errors import ConceptServeError, quoted
from conceptserve.targets.multilabel import sigmoid


class _Options(BaseModel):
    top_k: int
    label: str
    against: str


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    writer: str
    sequence: int
    model: str
    version: int
    model_sha256: str
    input_sha256: str
    tf32: bool = False
    options: _Options
    interventions: list[results.Intervention]
    original: results.ClassScore | None
    unfamiliar: bool
    novelty: float
    label: str
    probability: float
    classes: list[results.ClassScore]
    explanation: results.Explanation
    # From format 2:
    task: TaskName = "classification"
    positive: str = ""
    threshold: float | None = None
    reasons: list[results.Term] = []
    labels: list[str] = []
    value: float | None = None
    interval: results.Interval | None = None


class MismatchError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def parse_record(line: bytes) -> Record:
    try:
        document = json.loads(line)
        if (found := document["format_version"]) not in FORMAT_VERSIONS:
            newest = FORMAT_VERSIONS[-1]
            message = f"got format_version {quoted(found)}, and this release reads up to {newest}"
            raise MismatchError("unreadable", message)
        for term in (*document["explanation"]["terms"], *document.get("reasons", ())):
            for optional in ("box", "similarity_map", "nearest_exemplar"):
                term.setdefault(optional, None)
        record = Record.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        message = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise MismatchError("unreadable", message) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        message = "expected a complete decision as one line of JSON"
        raise MismatchError("unreadable", message) from error
    if len(record.classes) < (least := _FEWEST_CLASSES[record.task]):
        raise MismatchError("unreadable", f"classes: expected {least} or more")
    return record


def check_consistency(record: Record) -> None:
    explanation = record.explanation
    try:
        explanation.verify()
    except ConceptServeError as error:
        raise MismatchError("inconsistent", str(error)) from error
    logits = {score.label: score.logit for score in record.classes} | {"": 0.0}
    explained = explanation.label, explanation.against
    claims = _CLAIMS[record.task](record) | {
        "`unfamiliar` doesn't follow from the novelty": record.unfamiliar == (record.novelty > 1),
        "the corrections don't match the interventions": bool(record.interventions)
        == bool(record.original)
        >= any(term.overridden for term in explanation.terms),
        "a term's span is not a passage": all(
            0 <= term.span.start < term.span.end and not term.overridden
            for term in (*explanation.terms, *record.reasons)
            if term.span
        ),
        "the explanation is not of the class asked for": _is_as_asked(record),
        "the explanation's logit is not the class's logit": not logits.keys() >= set(explained)
        or math.isclose(explanation.logit, logits[explained[0]] - logits[explained[1]]),
    }
    for message, holds in claims.items():
        if not holds:
            raise MismatchError("inconsistent", message)


def _is_as_asked(record: Record) -> bool:
    asked, explanation = record.options, record.explanation
    if not record.positive:
        return (asked.label or record.label, asked.against) == (
            explanation.label,
            explanation.against,
        )
    label = asked.label or (explanation.label if asked.against else record.positive)
    return (label, asked.against or explanation.against) == (explanation.label, explanation.against)


def _of_classification(record: Record) -> dict[str, bool]:
    best, by_name = record.classes[0], {score.label: score.probability for score in record.classes}
    is_ranked = all(score.logit <= best.logit for score in record.classes)
    if record.positive:
        reaches = by_name.get(record.positive, math.nan) >= (record.threshold or math.nan)
        claims = {
            "the label doesn't follow from the threshold": is_ranked
            and reaches == (record.label == record.positive),
            "a reason doesn't speak for the positive class": all(
                reaches and one.contribution > 0 for one in record.reasons
            ),
        }
    else:
        is_best = is_ranked and record.label == best.label
        claims = {"the label is not the class with the highest logit": is_best}
    return claims | {
        "the probabilities don't follow from the logits": record.probability
        == by_name.get(record.label)
        and all(
            math.isclose(
                one.probability, best.probability * math.exp(min(one.logit - best.logit, 0))
            )
            for one in record.classes
        )
    }


def _of_multilabel(record: Record) -> dict[str, bool]:
    best = max(record.classes, key=lambda score: score.logit)
    expected = sigmoid(np.array([score.logit for score in record.classes]))
    return {
        "the label is not the one with the highest logit": record.label == best.label,
        "the probabilities don't follow from the logits": record.probability == best.probability
        and np.allclose([score.probability for score in record.classes], expected, 1e-9, 0),
    }


def _of_regression(record: Record) -> dict[str, bool]:
    value, interval = record.explanation.logit, record.interval
    return {
        "the value is not the explanation's sum": record.value == value
        or bool(record.options.against),
        "the value is outside its interval": interval is not None
        and interval.low <= (record.value or 0) <= interval.high,
    }


_FEWEST_CLASSES = {"classification": 2, "multilabel": 1, "regression": 0}
_CLAIMS = {
    "classification": _of_classification,
    "multilabel": _of_multilabel,
    "regression": _of_regression,
}
