"""An explanation as a waterfall: steps from the bias through each term to the logit."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from conceptserve.display.wording import class_name, is_numeral, worded
from conceptserve.results import ClassScore, Concept, Explanation, Prediction, Term

Kind = Literal["bias", "term", "remainder", "total"]

UNFAMILIAR = "Unlike most training data, so don't rely on it. 5% of ordinary inputs get this too."
NO_COUNTERFACTUAL = "Found no small set of changes that flips the label."
MODEL_LABELLED = "* Model-labelled, so the name may be wrong."
# Blue and orange stay distinct under every common kind of colour blindness.
BLUE, ORANGE, GREY = "#3b7ddd", "#d9741a", "#7b8696"


class Step(NamedTuple):
    kind: Kind
    name: str
    value: str
    start: float
    amount: float

    @property
    def colour(self) -> str:
        if self.kind in ("bias", "total"):
            return GREY
        return ORANGE if self.amount < 0 else BLUE


def waterfall(explanation: Explanation, is_log_odds: bool = False) -> list[Step]:
    steps, total = [Step("bias", "bias", "", 0, explanation.bias)], explanation.bias
    for rank, term in enumerate(explanation.terms):
        word = ("and " if rank else "if ") if is_path(explanation) else ""
        steps.append(Step("term", word + starred(term), value_of(term), total, term.contribution))
        total += term.contribution
    if explanation.remainder:
        steps.append(Step("remainder", "other terms", "", total, explanation.remainder))
    name = f"log-odds of {explanation.label}" if is_log_odds else subject(explanation)
    return [*steps, Step("total", name, "", 0, explanation.logit)]


def starred(one: Term | Concept) -> str:
    """Its name, with a star if it is model-labelled. Show the `footnote` with it."""
    return (worded(one) if isinstance(one, Term) else one).name + "*" * one.model_labelled


def value_of(term: Term) -> str:
    """The value that goes with its `starred` name. It is empty if the name says it all."""
    return f"{worded(term).value} (set)".lstrip() if term.overridden else worded(term).value


def footnote(shown: Iterable[Term | Concept]) -> list[str]:
    """The line that explains the stars, if there are any."""
    return [MODEL_LABELLED] if any(one.model_labelled for one in shown) else []


def is_path(explanation: Explanation) -> bool:
    """Whether its terms are the conditions of one rule, and not a list of whole rules."""
    return explanation.is_rule and not explanation.is_rule_list


def subject(explanation: Explanation) -> str:
    if explanation.against:
        return f"margin of {class_name(explanation.label)} over {class_name(explanation.against)}"
    if explanation.is_value:
        return f"predicted {explanation.label}"
    return f"logit of {class_name(explanation.label)}"


def headline(score: Prediction | ClassScore) -> str:
    if isinstance(score, ClassScore):
        return f"{score.label}{' at' * is_numeral(score.label)} {percent(score.probability)}"
    if score.value is not None:
        return f"{score.label} {amount(score.value)}"
    if score.threshold is not None and not score.positive:  # several labels
        return (
            ", ".join(headline(one) for one in score.classes if one.label in score.labels)
            or "no label"
        )
    return f"{class_name(score.label)}{',' * is_numeral(score.label)} {percent(score.probability)}"


def uncorrected(prediction: Prediction, original: ClassScore) -> str:
    return headline(original) if prediction.value is None else amount(original.logit)


def alternatives(prediction: Prediction) -> str:
    """What else the headline might have been."""
    if interval := prediction.interval:
        return f"{interval.coverage:.0%} interval {amount(interval.low)} to {amount(interval.high)}"
    if prediction.positive and prediction.threshold is not None:
        rule = f"{class_name(prediction.positive)} from {percent(prediction.threshold)}"
        (own,) = (one for one in prediction.classes if one.label == prediction.positive)
        return rule if prediction.label == own.label else f"{headline(own)}; {rule}"
    shown = prediction.labels if prediction.threshold is not None else (prediction.label,)
    return ", ".join([headline(one) for one in prediction.classes if one.label not in shown][:2])


def reason_lines(prediction: Prediction) -> list[str]:
    return [
        f"{rank}. {starred(one)}" + (f" ({value})" if (value := worded(one).value) else "")
        for rank, one in enumerate(prediction.reasons, 1)
    ]


def amount(number: float, sign: str = "") -> str:
    """About four digits, but all of a large number's whole part."""
    return f"{number:{sign},.0f}" if 1000 <= abs(number) < 1e15 else f"{number:{sign}z.4g}"


def signed(number: float) -> str:
    return amount(number, "+") if abs(number) >= 100 else f"{number:+z.3f}"


def percent(probability: float) -> str:
    """Never rounds to 0% or 100%."""
    if 0.0005 <= probability < 0.9995:
        return f"{probability:.1%}"
    return ">99.9%" if probability > 0.5 else "<0.1%"
