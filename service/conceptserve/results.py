"""What the clients and `load` return: immutable records with the wire messages' fields."""

import math
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields
from types import NoneType
from typing import TYPE_CHECKING, Any

from conceptserve.errors import ConceptServeError, SumMismatchError
from conceptserve.views import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from conceptserve.display.markup import Highlighted
    from conceptserve.inputs.raw import Input

_MOST_CONCEPTS_IN_REPR = 500


@dataclass(frozen=True, kw_only=True)
class Box:
    """A rectangle in pixels of the upright image, from its top left corner."""

    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, kw_only=True)
class Span:
    """The passage `text[start:end]` of the text as it was sent."""

    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class SimilarityMap:
    """A prototype's similarity to each cell of a grid that covers `extent`, row by row."""

    height: int
    width: int
    values: tuple[float, ...] = field(repr=False)
    extent: Box


@dataclass(frozen=True, kw_only=True)
class Term:
    """One concept's share of a logit: contribution = activation × relevance."""

    concept_id: int
    concept_name: str
    group: str
    value: str
    activation: float
    relevance: float
    contribution: float
    box: Box | None
    similarity_map: SimilarityMap | None
    nearest_exemplar: int | None  # an index into the concept's exemplars
    overridden: bool
    model_labelled: bool = False  # as the concept is
    span: Span | None = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """bias + Σ contribution + remainder = logit, for `label` or its margin over `against`."""

    label: str
    against: str
    logit: float
    bias: float
    terms: tuple[Term, ...]
    remainder: float
    tolerance: float
    is_rule: bool  # whether the terms are a tree's conditions or a list's rules, in order
    is_rule_list: bool = False  # if so, the last term is the rule that held, and no other did
    probability: float = 0.0  # of `label`
    is_value: bool = False  # whether the logit is a predicted number, in the label's units

    def verify(self) -> None:
        """Raises SumMismatchError unless it adds up. Every result has already passed this."""
        for term in self.terms:
            if not math.isclose(term.contribution, term.activation * term.relevance):
                raise SumMismatchError(
                    f"{term.concept_name!r} contributes {term.contribution:.9g}, which is not "
                    f"{term.activation:.9g} × {term.relevance:.9g}"
                )
        total = self.bias + sum(term.contribution for term in self.terms) + self.remainder
        if not abs(total - self.logit) <= self.tolerance < math.inf:  # written so that NaN fails
            raise SumMismatchError.of(total, self.logit, self.tolerance)

    def to_dataframe(self) -> "DataFrame":
        """A row for the bias, each term and any remainder. `contribution` adds up to the logit."""
        from conceptserve.display.frames import terms_frame

        return terms_frame(self)

    def _repr_html_(self) -> str:
        from conceptserve.display.markup import explanation_html

        return explanation_html(self)


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    """One class's calibrated probability and its logit."""

    label: str
    probability: float
    logit: float


@dataclass(frozen=True, kw_only=True)
class Interval:
    """A range that holds the true value for about this share of inputs like those in training."""

    low: float
    high: float
    coverage: float


@dataclass(frozen=True)
class Intervention:
    """Sets a concept, given by name or id, to a `value` as a person says it or an `activation`."""

    concept: str | int
    _: KW_ONLY
    value: str | bool | float | None = None
    activation: float | None = None


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A named concept for a person to check."""

    concept_name: str
    value: str  # the likeliest
    expected_change: float  # the probability that a correction would move between classes
    accuracy: float | None  # on validation data


@dataclass(frozen=True, kw_only=True)
class Change:
    """One step of a counterfactual, with the concept as a person reads it on either side."""

    intervention: Intervention
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Counterfactual:
    """Changes that gave another label when they were applied. Empty unless `found`."""

    found: bool
    label: str
    probability: float
    changes: tuple[Change, ...]

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return tuple(change.intervention for change in self.changes)


@dataclass(frozen=True, kw_only=True)
class Prediction(View):
    """The predicted class, labels or number, and a verified explanation."""

    model: str
    version: int
    label: str
    probability: float
    classes: tuple[ClassScore, ...]
    explanation: Explanation
    warnings: tuple[str, ...]
    unfamiliar: bool  # the input is unlike the training data, so believe none of the above
    novelty: float  # above 1 it is unfamiliar
    original: ClassScore | None  # with interventions: the most probable class without them
    suggestions: tuple[Suggestion, ...]
    counterfactual: Counterfactual | None  # if asked for
    request_id: str = field(default="", compare=False)  # as in the server's logs
    # These have factories, since a plain default would hide a view's own value.
    positive: str = field(default_factory=str)  # the class that `threshold` decides, if any
    threshold: float | None = field(default_factory=NoneType)
    reasons: tuple[Term, ...] = field(default_factory=tuple)  # if `positive` is predicted
    labels: tuple[str, ...] = field(default_factory=tuple)  # all that a multilabel model predicts
    value: float | None = field(default_factory=NoneType)  # for regression
    interval: Interval | None = field(default_factory=NoneType)

    def to_dataframe(self) -> "DataFrame":
        """As `Explanation.to_dataframe`."""
        return self.explanation.to_dataframe()

    def plot(self, ax: "Axes | None" = None, *, image: "Input | None" = None) -> "Axes":
        """Draws the waterfall with matplotlib, and beside it the `image` with each term's box."""
        from conceptserve.display.plots import plot

        return plot(self, ax, image)

    def highlight(self, text: str | os.PathLike[str]) -> "Highlighted":
        """For a notebook: the prediction and its `text`, with each term's passage marked."""
        from conceptserve.display.markup import Highlighted
        from conceptserve.inputs.raw import raw_input

        return Highlighted(self, raw_input(text, text_column="").value)

    def _repr_html_(self) -> str:
        from conceptserve.display.markup import prediction_html

        return prediction_html(self)


Outcome = Prediction | ConceptServeError


class Predictions(list[Outcome]):
    """For each input in order, its prediction or the error that it met."""

    def __init__(self, outcomes: Iterable[Outcome], index: Any = None) -> None:
        super().__init__(outcomes)
        self._index, self._in_order = index, tuple(self) if index is not None else ()

    def to_dataframe(self) -> "DataFrame":
        """A row for each input, under its own index if it came from a DataFrame."""
        from conceptserve.display.frames import outcomes_frame

        # In the index's order, however the list has since been sorted.
        return outcomes_frame(self._in_order or self, self._index)

    def _repr_html_(self) -> str:
        from conceptserve.display.markup import predictions_html

        return predictions_html(self)


@dataclass(frozen=True, kw_only=True)
class Exemplar:
    """An input that shows a concept: an image file's bytes, a row or a text."""

    image: bytes | None = field(repr=False)
    row: dict[str, object] | None
    label: str
    activation: float
    box: Box | None
    synthetic: bool
    source_sha256: str
    text: str | None = None
    span: Span | None = None  # in `text`


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How one rule of a rule list did on the training rows for which it is the first to hold."""

    support: int
    outcome: str  # such as "71.2% bad"


@dataclass(frozen=True, kw_only=True)
class Axis:
    """The bins of one column: first the ranges between its `edges`, and then its `levels`."""

    column: str
    edges: tuple[float, ...] = field(default=(), repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)  # of the edges, if not numbers
    levels: tuple[str, ...] = ()  # categories, "missing" and special codes


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a concept contributes for every value of its column, or of its two columns."""

    axes: tuple[Axis, ...]
    scores: tuple[str, ...]  # the sums that it contributes to, such as "log-odds of bad"
    contributions: tuple[float, ...] = field(repr=False)  # bins (× bins) × scores, row by row
    shares: tuple[float, ...] = field(repr=False)  # bins (× bins): of the training rows


@dataclass(frozen=True, kw_only=True)
class Concept:
    """Something that a model looks for. Only `get_concept` fills in the exemplars and the shape."""

    id: int
    name: str
    group: str
    disabled: bool
    exemplars: tuple[Exemplar, ...] = ()
    importance: float | None = None  # its mean absolute contribution in training
    rule: Rule | None = None
    shape: Shape | None = None
    model_labelled: bool = False  # whether a model, not a person, matched it to its name

    def to_dataframe(self) -> "DataFrame":
        """A row for each bin of its shape, with the contributions and the share of the data."""
        from conceptserve.display.curves import shape_frame, shape_of

        return shape_frame(shape_of(self))

    def plot(self, ax: "Axes | None" = None, *, score: str | None = None) -> "Axes":
        """Draws its shape with matplotlib. `score` picks one of the shape's scores, or a class."""
        from conceptserve.display.curves import plot_shape, shape_of

        ax = plot_shape(shape_of(self), ax, score)
        ax.set_title(self.name, loc="left", parse_math=False)
        return ax

    def _repr_html_(self) -> str:
        from conceptserve.display.markup import concept_html

        return concept_html(self)


@dataclass(frozen=True, kw_only=True)
class NamedConcept:
    """A concept that the training data labelled. An intervention takes any of its `values`."""

    name: str
    values: tuple[str, ...]
    concept_ids: tuple[int, ...]
    accuracy: float | None  # on validation data


@dataclass(frozen=True, kw_only=True)
class Column:
    """A column that a table model reads. A numeric one has no categories."""

    name: str
    categories: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TextInput:
    """The longest text that a model reads, and the column that held the texts in training."""

    max_characters: int
    max_tokens: int
    column: str


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A version on trial in the requests that name no version or alias."""

    version: int
    share: float  # of those requests, which it answers
    shadow: bool  # whether it is also run on the others, to count disagreements


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """One version of a model. `list_models` leaves the fields from `classes` on empty."""

    name: str
    version: int
    family: str
    device: str
    metrics: dict[str, float]
    sha256: str  # of the bundle's manifest
    versions: tuple[int, ...] = field(compare=False)  # all that a server has of this model
    pinned_version: int = field(compare=False)  # the promoted or rolled back default, or 0
    takes_activations: bool  # whether an intervention may set one
    classes: tuple[str, ...]
    concepts: tuple[Concept, ...]
    named_concepts: tuple[NamedConcept, ...]
    columns: tuple[Column, ...]
    image_shape: tuple[int, int, int] | None  # height, width, channels
    task: str = "classification"  # or "regression" or "multilabel"
    positive: str = ""
    thresholds: tuple[float, ...] = ()  # of the positive class, or of each label
    text: TextInput | None = None  # if it is a text model
    aliases: dict[str, int] = field(default_factory=dict, compare=False)  # versions, by alias
    candidate: Candidate | None = field(default=None, compare=False)

    def to_dataframe(self) -> "DataFrame":
        """A row for each concept under its id, most important first, or for each rule in order."""
        from conceptserve.display.overview import concepts_frame

        return concepts_frame(self)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the largest importances, or each rule's support and rate, with matplotlib."""
        from conceptserve.display.overview import plot_model

        return plot_model(self, ax)

    def __repr__(self) -> str:
        """A model of words has thousands of concepts, which a notebook would save with its HTML."""
        shown = {one.name: getattr(self, one.name) for one in fields(self)}
        parts = [
            f"{name}=<{len(value):,} concepts>"
            if name == "concepts" and len(value) > _MOST_CONCEPTS_IN_REPR
            else f"{name}={value!r}"
            for name, value in shown.items()
        ]
        return f"ModelInfo({', '.join(parts)})"

    def _repr_html_(self) -> str:
        from conceptserve.display.markup import model_html

        return model_html(self)


@dataclass(frozen=True, kw_only=True)
class Rejection:
    """A version in a server's directory that failed to load, and why."""

    model: str
    version: int
    reason: str
    message: str


@dataclass(frozen=True, kw_only=True)
class FeedbackReceipt:
    """How a prediction compares with the outcome that the server has now stored for it."""

    model: str
    version: int  # that answered
    correct: bool | None  # None for regression
    error: float | None  # for regression: the prediction minus the outcome
    replaced: bool  # whether it took the place of a different outcome
