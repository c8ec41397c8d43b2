"""The schema of manifest.json. Whatever differs between model families is data here."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt, model_validator

FORMAT_VERSIONS: Final = (1, 2)
NAME_PATTERN: Final = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"

MANIFEST_FILE: Final = "manifest.json"
MODEL_FILE: Final = "model.onnx"
REPLAY_FILE: Final = "replay.npz"
EXEMPLARS_FILE: Final = "exemplars.zip"
CENTROIDS_FILE: Final = "centroids.npz"
PROFILE_FILE: Final = "profile.npz"
SHAPES_FILE: Final = "shapes.npz"
TOKENIZER_FILE: Final = "tokenizer.json"

# The graph's outputs, and the names of its dynamic axes.
LOGITS: Final = "logits"  # N × classes
ACTIVATIONS: Final = "concept_activations"  # N × concepts
RELEVANCES: Final = "relevances"  # (N or 1) × classes × concepts
BIAS: Final = "bias"  # classes
PATCH_SIMILARITIES: Final = "patch_similarities"  # N × concepts × h × w
EMBEDDING: Final = "embedding"  # N × depth
EXEMPLAR_DISTANCES: Final = "exemplar_distances"  # N × concepts × exemplars
NOVELTY: Final = "novelty"  # N
# N × concepts × 2: the places of a passage's first and last token in windows × tokens, flattened.
# They may lie beyond the text. If the last is before the first, there is no passage.
TOKEN_SPANS: Final = "token_spans"
# The part of the large outputs that concerns the predicted class. Most requests need no more.
TOP_CONCEPTS: Final = "top_concepts"  # N × top terms, by absolute contribution
TOP_RELEVANCES: Final = "top_relevances"  # N × concepts, unless they are fixed
TOP_SIMILARITIES: Final = "top_similarities"  # N × top terms × h × w
PEAK_PATCHES: Final = "peak_patches"  # computed outside the graph: each map's best cell index
BATCH_AXIS: Final = "batch"
LENGTH_AXES: Final = ("windows", "window_tokens")  # of a text

# "contribution" lists the largest first. "path" lists the conditions that the input met, by id.
# "rules" lists the rules in order, up to the first that holds.
TermOrder = Literal["contribution", "path", "rules"]
TaskName = Literal["classification", "regression", "multilabel"]
Precision = Literal["float32", "int8", "fp16"]  # of the backbone; the head is always float32

DateOrder = Literal["ymd", "dmy", "mdy"]  # "ymd" takes only dates that show their own order

FULL_RANGE: Final = 65535  # the largest value of a 16-bit pixel
MIN_LEVEL_ROWS: Final = 5  # with fewer in training, what a blank or a code means can't be learned


def optional(default: object, **limits: Any) -> Any:
    """A field that is written only if it is set, so that adding it changes no earlier hash."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


class Record(BaseModel):
    # Unknown keys are ignored, so that an optional field doesn't need a new format version.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class _InputSpec(Record):
    # If so, `shape` is that of one short input, and a batch is padded with zeros to its longest.
    varies_in_length: ClassVar[bool] = False
    # By field: the file that holds it in a bundle, since it is too large for the manifest.
    fields_in_files: ClassVar[Mapping[str, str]] = {}


class ImageSpec(_InputSpec):
    kind: Literal["image"] = "image"
    height: PositiveInt
    width: PositiveInt
    channels: Literal[1, 3]
    resize: Literal["stretch"] = "stretch"  # the whole picture, bicubic, with no crop
    # The value that is white in a 16-bit grey file, such as 4,095 where a sensor has 12 bits.
    white_level: int = optional(FULL_RANGE, ge=1, le=FULL_RANGE)

    @property
    def needs_format_2(self) -> bool:
        return self.white_level != FULL_RANGE

    @property
    def tensor_name(self) -> str:
        return "image"

    @property
    def dtype(self) -> str:
        return "uint8"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, self.width, self.channels)


class ColumnSpec(Record):
    name: str
    categories: tuple[str, ...] = ()  # empty for a numeric column
    # Of the training rows. It replaces a missing number, and no real value of the column equals it.
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    seen: tuple[float, ...] = ()  # values from training, ascending, for counterfactuals
    is_whole: bool = optional(False)  # whether all its numbers in training were whole
    blanks: int = optional(0, ge=0)  # missing cells in the training rows
    codes: tuple[float, ...] = optional(())  # such as −9 for 'no record'; each is a level
    may_change: Literal["any", "up", "down", "no"] = optional("any")  # in a counterfactual
    reason: str = optional("")  # the owner's words for this column as a reason
    # How a value becomes a feature. `mean` and `seen` are features.
    missing: tuple[str, ...] | None = optional(None)  # the markers given with --missing
    # If its values may be written as amounts: a unit such as $ or %, or "" for (1,200) alone.
    unit: str | None = optional(None)
    decimal: Literal["point", "comma"] = optional("point")  # of such amounts
    dates: DateOrder | None = optional(None)  # if so, its number is the days since 1970
    origin: float = optional(0.0)  # subtracted from each number, so that a float32 keeps its digits
    # With "loose", the category "02" also matches 2, and "True" matches 1. "mixed" is the same,
    # and says that the training rows themselves had several such spellings of one category.
    spellings: Literal["exact", "loose", "mixed"] = optional("exact")

    @property
    def has_missing_level(self) -> bool:
        """Whether a missing value is evidence of its own."""
        return self.blanks >= MIN_LEVEL_ROWS

    @property
    def needs_format_2(self) -> bool:
        is_converted = bool(self.dates or self.origin) or self.unit is not None
        is_converted |= self.spellings == "mixed"
        has_markers = bool(self.codes) or self.missing is not None
        return is_converted or has_markers or self.may_change != "any"


class TableSpec(_InputSpec):
    kind: Literal["table"] = "table"
    columns: tuple[ColumnSpec, ...] = Field(min_length=1)

    @property
    def tensor_name(self) -> str:
        return "features"

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.columns),)


class TextSpec(_InputSpec):
    """The graph takes windows × tokens. Each is the tokenizer's id plus one, and 0 is padding."""

    varies_in_length = True
    fields_in_files: ClassVar[Mapping[str, str]] = {"tokenizer": TOKENIZER_FILE}

    kind: Literal["text"] = "text"
    column: str = ""  # where a table holds the texts
    window: PositiveInt  # tokens, with any that the tokenizer adds around the text
    overlap: int = Field(default=0, ge=0)  # tokens that a window repeats from the one before
    max_characters: PositiveInt = 100_000
    max_tokens: PositiveInt = 16_384
    samples: tuple[str, ...] = optional(())  # the texts that replay.npz holds as tokens
    tokenizer: str = optional("", repr=False)  # JSON, as the `tokenizers` library saves it
    # For training: the mean length of a text in tokens, and the configuration of any encoder.
    mean_tokens: float = optional(0.0, ge=0)
    encoder: dict[str, JsonValue] = optional({}, repr=False)

    @property
    def needs_format_2(self) -> bool:
        return True

    @property
    def tensor_name(self) -> str:
        return "tokens"

    @property
    def dtype(self) -> str:
        return "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, min(self.window, 16))


InputSpec = Annotated[ImageSpec | TableSpec | TextSpec, Field(discriminator="kind")]


class PatchGrid(Record):
    """A grid over the whole image. A patch is `window` cells wide, centred on one cell."""

    rows: PositiveInt
    columns: PositiveInt
    window: PositiveInt = 1

    def box(self, cell: int, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """The x, y, width and height of a cell's patch, in an image of this width and height."""
        row, column = divmod(cell, self.columns)
        radius = self.window // 2
        left, right = max(column - radius, 0), min(column + radius + 1, self.columns)
        top, bottom = max(row - radius, 0), min(row + radius + 1, self.rows)
        width, height = image_size[0] / self.columns, image_size[1] / self.rows
        return left * width, top * height, (right - left) * width, (bottom - top) * height


class ExemplarSpec(Record):
    image: str | None = None  # a member of exemplars.zip
    row: dict[str, float | str | None] | None = None
    text: str | None = None
    label: str = ""
    activation: float
    box: tuple[float, float, float, float] | None = None  # x, y, width, height in `image`
    span: tuple[int, int] | None = None  # start and end in `text`
    synthetic: bool = False
    source_sha256: str = ""


class Condition(Record):
    """A part of a rule. It holds if the column's feature is one of `values`, or is in the range."""

    column: int = Field(ge=0)
    values: tuple[float, ...] = ()
    # low ≤ number < high, where None is no limit. A missing number or a code is in no range.
    between: tuple[float | None, float | None] | None = None


class RuleSpec(Record):
    conditions: tuple[Condition, ...]  # none for the final "else"
    support: int  # the training rows for which it is the first rule that holds
    outcome: str  # among those rows, in words


class ConceptSpec(Record):
    name: str
    group: str = ""
    # How the activation is displayed: as the input's value in `column`, or else as the `measure`
    # offset + gain × activation. A "probability" is shown as a percentage, a "presence" as yes or
    # no, and any other measure as its name and a number.
    column: int | None = Field(default=None, ge=0)
    paired_column: int | None = Field(default=None, ge=0)  # if it reads two
    rule: RuleSpec | None = None
    measure: str = "activation"
    offset: float = 0.0
    gain: float = 1.0
    lowest: float | None = None  # the bounds of the measure
    highest: float | None = None
    category: str = ""  # which value of its group the concept represents
    seen: tuple[float, float] | None = None  # the range of its activation in training
    disabled: bool = False
    gone: bool = optional(False)  # if so, it only holds the id of a concept that retraining lost
    model_labelled: bool = optional(False)  # whether a model, not a person, matched it to its name
    importance: float | None = None  # its mean absolute effect on the training examples
    exemplars: tuple[ExemplarSpec, ...] = ()

    @property
    def columns(self) -> tuple[int, ...]:
        """All that it reads."""
        if self.rule:
            return tuple(dict.fromkeys(condition.column for condition in self.rule.conditions))
        return tuple(index for index in (self.column, self.paired_column) if index is not None)


class NamedConceptSpec(Record):
    """A concept that had labels in the training data, and how a correction sets its terms."""

    name: str
    values: tuple[str, ...] = Field(min_length=2)
    concepts: tuple[int, ...] = Field(min_length=1)
    activations: tuple[tuple[float, ...], ...]  # values × concepts
    # The probability of each true value, given the predicted one: values × values. Empty if the
    # activations are already probabilities.
    confusion: tuple[tuple[float, ...], ...] = ()
    accuracy: float | None = None  # on validation data
    # Where an audit finds its labels: a column of the data, or else a value for each class.
    column: str = ""
    by_class: tuple[int, ...] = ()
    yes_values: tuple[str, ...] = optional(())  # if so, the column's other values mean no

    @model_validator(mode="after")
    def _has_right_shapes(self) -> Self:
        count = len(self.values)
        if [len(row) for row in self.activations] != [len(self.concepts)] * count:
            raise ValueError("activations must be values × concepts")
        if [len(row) for row in self.confusion] not in ([], [count] * count):
            raise ValueError("confusion must be values × values")
        return self


class IntervalSpec(Record):
    """A conformal interval, whose width depends on the band that the predicted value falls in."""

    coverage: float = Field(gt=0, lt=1)
    cuts: tuple[float, ...] = ()  # between the bands, ascending
    margins: tuple[float, ...]  # on either side of the value, for each band


class TargetSpec(Record):
    """What the logits mean. The default is a softmax over classes, of which the likeliest wins."""

    task: TaskName = "classification"
    positive: str | None = None  # one of two classes, which is predicted from its threshold up
    rest: tuple[str, ...] = ()  # the data's classes that the other one stands for, if several
    thresholds: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()  # one, or one for each label
    interval: IntervalSpec | None = None
    # Of a numeric label in training. The graph's own output is already in the label's units.
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)


class MarkSpec(Record):
    """Something in pictures, such as a tag, that `revise` made the graph ignore."""

    image: str | None = None  # a file of the bundle: an input, transparent but for the mark
    moves: bool = False  # whether it may lie anywhere in a picture
    varies: bool = False  # whether it is text that reads differently in each picture


class Provenance(Record):
    created: str
    recipe: dict[str, JsonValue]
    seed: int
    data_sha256: str
    examples: dict[str, int]  # by split
    libraries: dict[str, str]
    changes: tuple[str, ...] = ()  # made to the bundle since training, oldest first


class Manifest(Record):
    format_version: int = 1  # `oldest_format` when it is written
    name: str = Field(pattern=NAME_PATTERN)
    family: str
    input: InputSpec
    label_column: str | None = None  # where a CSV of labelled examples holds the class
    classes: tuple[str, ...] = Field(min_length=1)  # a name for each logit
    target: TargetSpec = optional(TargetSpec())
    concepts: tuple[ConceptSpec, ...] = Field(min_length=1)
    fixed_relevances: bool
    term_order: TermOrder = "contribution"
    always_shown: tuple[str, ...] = ()  # groups whose terms are listed however small they are
    patch_grid: PatchGrid | None = None
    marks: tuple[MarkSpec, ...] = optional(())
    has_exemplar_distances: bool = False
    has_spans: bool = optional(False)
    top_terms: int = Field(default=0, ge=0)  # how many of the largest the graph selects
    precision: Precision = "float32"
    named_concepts: tuple[NamedConceptSpec, ...] = ()
    takes_activations: bool = True  # whether an intervention may set an activation
    novelty_threshold: float | None = Field(default=None, gt=0)  # if the graph has that output
    metrics: dict[str, float] = {}
    provenance: Provenance
    files: dict[Annotated[str, Field(pattern=NAME_PATTERN)], str] = {}  # name: SHA-256

    def oldest_format(self) -> int:
        """Format 1 ignores the keys that it lacks, so it will do unless the answers need them."""
        parts = self.input.columns if isinstance(self.input, TableSpec) else (self.input,)
        is_plain = self.target == TargetSpec() and self.term_order != "rules"
        is_plain &= all(concept.paired_column is None for concept in self.concepts)
        return 1 if is_plain and not any(part.needs_format_2 for part in parts) else 2

    @model_validator(mode="after")
    def _has_a_whole_target(self) -> Self:
        target, count = self.target, len(self.classes)
        if target.task == "regression":
            interval = target.interval
            is_whole = count == 1 and interval and len(interval.margins) == len(interval.cuts) + 1
        elif target.task == "multilabel":
            is_whole = len(target.thresholds) == count
        elif target.positive is not None:
            is_whole = (count, len(target.thresholds)) == (2, 1) and target.positive in self.classes
        else:
            is_whole = count >= 2
        if not is_whole:
            raise ValueError(f"the target doesn't fit {count} classes")
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        concept_names = [concept.name for concept in self.concepts]
        for kind, names in (("class", self.classes), ("concept", concept_names)):
            if len(set(names)) != len(names):
                raise ValueError(f"{kind} names must be unique")
        columns = len(self.input.columns) if isinstance(self.input, TableSpec) else 0
        for concept in self.concepts:
            if any(index >= columns for index in concept.columns):
                raise ValueError(f"concept {concept.name!r} reads a column that doesn't exist")
        for named in self.named_concepts:
            if not all(0 <= index < len(self.concepts) for index in named.concepts):
                raise ValueError(f"{named.name!r} sets a concept that doesn't exist")
        if self.patch_grid and not isinstance(self.input, ImageSpec):
            raise ValueError("only image models have a patch grid")
        return self
