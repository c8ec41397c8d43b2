from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PredictRequest(_message.Message):
    __slots__ = ("model", "version", "input", "options", "interventions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INTERVENTIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    input: Input
    options: ExplainOptions
    interventions: _containers.RepeatedCompositeFieldContainer[Intervention]
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., input: _Optional[_Union[Input, _Mapping]] = ..., options: _Optional[_Union[ExplainOptions, _Mapping]] = ..., interventions: _Optional[_Iterable[_Union[Intervention, _Mapping]]] = ...) -> None: ...

class Intervention(_message.Message):
    __slots__ = ("concept_id", "concept_name", "activation", "value")
    CONCEPT_ID_FIELD_NUMBER: _ClassVar[int]
    CONCEPT_NAME_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    concept_id: int
    concept_name: str
    activation: float
    value: _struct_pb2.Value
    def __init__(self, concept_id: _Optional[int] = ..., concept_name: _Optional[str] = ..., activation: _Optional[float] = ..., value: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("image", "row", "features", "pixels", "text")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    row: _struct_pb2.Struct
    features: Features
    pixels: Pixels
    text: str
    def __init__(self, image: _Optional[bytes] = ..., row: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., features: _Optional[_Union[Features, _Mapping]] = ..., pixels: _Optional[_Union[Pixels, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class Pixels(_message.Message):
    __slots__ = ("height", "width", "channels", "data")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    channels: int
    data: bytes
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., channels: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Features(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class ExplainOptions(_message.Message):
    __slots__ = ("top_k", "label", "against", "omit_similarity_maps", "suggestions", "counterfactual")
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    AGAINST_FIELD_NUMBER: _ClassVar[int]
    OMIT_SIMILARITY_MAPS_FIELD_NUMBER: _ClassVar[int]
    SUGGESTIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTERFACTUAL_FIELD_NUMBER: _ClassVar[int]
    top_k: int
    label: str
    against: str
    omit_similarity_maps: bool
    suggestions: int
    counterfactual: bool
    def __init__(self, top_k: _Optional[int] = ..., label: _Optional[str] = ..., against: _Optional[str] = ..., omit_similarity_maps: bool = ..., suggestions: _Optional[int] = ..., counterfactual: bool = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("model", "version", "label", "probability", "classes", "explanation", "warnings", "request_id", "original", "suggestions", "counterfactual", "unfamiliar", "novelty", "positive", "threshold", "reasons", "labels", "value", "interval")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ORIGINAL_FIELD_NUMBER: _ClassVar[int]
    SUGGESTIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTERFACTUAL_FIELD_NUMBER: _ClassVar[int]
    UNFAMILIAR_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    POSITIVE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    label: str
    probability: float
    classes: _containers.RepeatedCompositeFieldContainer[ClassScore]
    explanation: Explanation
    warnings: _containers.RepeatedScalarFieldContainer[str]
    request_id: str
    original: ClassScore
    suggestions: _containers.RepeatedCompositeFieldContainer[Suggestion]
    counterfactual: Counterfactual
    unfamiliar: bool
    novelty: float
    positive: str
    threshold: float
    reasons: _containers.RepeatedCompositeFieldContainer[Term]
    labels: _containers.RepeatedScalarFieldContainer[str]
    value: float
    interval: Interval
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., label: _Optional[str] = ..., probability: _Optional[float] = ..., classes: _Optional[_Iterable[_Union[ClassScore, _Mapping]]] = ..., explanation: _Optional[_Union[Explanation, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., request_id: _Optional[str] = ..., original: _Optional[_Union[ClassScore, _Mapping]] = ..., suggestions: _Optional[_Iterable[_Union[Suggestion, _Mapping]]] = ..., counterfactual: _Optional[_Union[Counterfactual, _Mapping]] = ..., unfamiliar: bool = ..., novelty: _Optional[float] = ..., positive: _Optional[str] = ..., threshold: _Optional[float] = ..., reasons: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., labels: _Optional[_Iterable[str]] = ..., value: _Optional[float] = ..., interval: _Optional[_Union[Interval, _Mapping]] = ...) -> None: ...

class Interval(_message.Message):
    __slots__ = ("low", "high", "coverage")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    coverage: float
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ..., coverage: _Optional[float] = ...) -> None: ...

class Suggestion(_message.Message):
    __slots__ = ("concept_name", "value", "expected_change", "accuracy")
    CONCEPT_NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_CHANGE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    concept_name: str
    value: str
    expected_change: float
    accuracy: float
    def __init__(self, concept_name: _Optional[str] = ..., value: _Optional[str] = ..., expected_change: _Optional[float] = ..., accuracy: _Optional[float] = ...) -> None: ...

class Counterfactual(_message.Message):
    __slots__ = ("found", "label", "probability", "changes")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    found: bool
    label: str
    probability: float
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    def __init__(self, found: bool = ..., label: _Optional[str] = ..., probability: _Optional[float] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("intervention", "before", "after")
    INTERVENTION_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    intervention: Intervention
    before: str
    after: str
    def __init__(self, intervention: _Optional[_Union[Intervention, _Mapping]] = ..., before: _Optional[str] = ..., after: _Optional[str] = ...) -> None: ...

class ClassScore(_message.Message):
    __slots__ = ("label", "probability", "logit")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    label: str
    probability: float
    logit: float
    def __init__(self, label: _Optional[str] = ..., probability: _Optional[float] = ..., logit: _Optional[float] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("label", "against", "logit", "bias", "terms", "remainder", "tolerance", "is_rule", "is_rule_list", "probability", "is_value")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    AGAINST_FIELD_NUMBER: _ClassVar[int]
    LOGIT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    IS_RULE_FIELD_NUMBER: _ClassVar[int]
    IS_RULE_LIST_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    IS_VALUE_FIELD_NUMBER: _ClassVar[int]
    label: str
    against: str
    logit: float
    bias: float
    terms: _containers.RepeatedCompositeFieldContainer[Term]
    remainder: float
    tolerance: float
    is_rule: bool
    is_rule_list: bool
    probability: float
    is_value: bool
    def __init__(self, label: _Optional[str] = ..., against: _Optional[str] = ..., logit: _Optional[float] = ..., bias: _Optional[float] = ..., terms: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., remainder: _Optional[float] = ..., tolerance: _Optional[float] = ..., is_rule: bool = ..., is_rule_list: bool = ..., probability: _Optional[float] = ..., is_value: bool = ...) -> None: ...

class Term(_message.Message):
    __slots__ = ("concept_id", "concept_name", "group", "value", "activation", "relevance", "contribution", "box", "similarity_map", "nearest_exemplar", "overridden", "model_labelled", "span")
    CONCEPT_ID_FIELD_NUMBER: _ClassVar[int]
    CONCEPT_NAME_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_MAP_FIELD_NUMBER: _ClassVar[int]
    NEAREST_EXEMPLAR_FIELD_NUMBER: _ClassVar[int]
    OVERRIDDEN_FIELD_NUMBER: _ClassVar[int]
    MODEL_LABELLED_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    concept_id: int
    concept_name: str
    group: str
    value: str
    activation: float
    relevance: float
    contribution: float
    box: Box
    similarity_map: SimilarityMap
    nearest_exemplar: int
    overridden: bool
    model_labelled: bool
    span: Span
    def __init__(self, concept_id: _Optional[int] = ..., concept_name: _Optional[str] = ..., group: _Optional[str] = ..., value: _Optional[str] = ..., activation: _Optional[float] = ..., relevance: _Optional[float] = ..., contribution: _Optional[float] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., similarity_map: _Optional[_Union[SimilarityMap, _Mapping]] = ..., nearest_exemplar: _Optional[int] = ..., overridden: bool = ..., model_labelled: bool = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("x", "y", "width", "height")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    width: float
    height: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ..., width: _Optional[float] = ..., height: _Optional[float] = ...) -> None: ...

class SimilarityMap(_message.Message):
    __slots__ = ("height", "width", "values", "extent")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    values: _containers.RepeatedScalarFieldContainer[float]
    extent: Box
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., extent: _Optional[_Union[Box, _Mapping]] = ...) -> None: ...

class PredictBatchRequest(_message.Message):
    __slots__ = ("model", "version", "inputs", "options", "interventions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INTERVENTIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    options: ExplainOptions
    interventions: _containers.RepeatedCompositeFieldContainer[Intervention]
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., options: _Optional[_Union[ExplainOptions, _Mapping]] = ..., interventions: _Optional[_Iterable[_Union[Intervention, _Mapping]]] = ...) -> None: ...

class PredictBatchResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[PredictResult]
    def __init__(self, results: _Optional[_Iterable[_Union[PredictResult, _Mapping]]] = ...) -> None: ...

class PredictResult(_message.Message):
    __slots__ = ("prediction", "error")
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    prediction: PredictResponse
    error: Error
    def __init__(self, prediction: _Optional[_Union[PredictResponse, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class PredictTableRequest(_message.Message):
    __slots__ = ("model", "version", "columns", "options", "interventions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INTERVENTIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    columns: _containers.RepeatedCompositeFieldContainer[TableColumn]
    options: ExplainOptions
    interventions: _containers.RepeatedCompositeFieldContainer[Intervention]
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[TableColumn, _Mapping]]] = ..., options: _Optional[_Union[ExplainOptions, _Mapping]] = ..., interventions: _Optional[_Iterable[_Union[Intervention, _Mapping]]] = ...) -> None: ...

class PredictTableResponse(_message.Message):
    __slots__ = ("model", "version", "request_id", "rows", "columns", "errors")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    request_id: str
    rows: _containers.RepeatedScalarFieldContainer[int]
    columns: _containers.RepeatedCompositeFieldContainer[TableColumn]
    errors: _containers.RepeatedCompositeFieldContainer[RowError]
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., request_id: _Optional[str] = ..., rows: _Optional[_Iterable[int]] = ..., columns: _Optional[_Iterable[_Union[TableColumn, _Mapping]]] = ..., errors: _Optional[_Iterable[_Union[RowError, _Mapping]]] = ...) -> None: ...

class TableColumn(_message.Message):
    __slots__ = ("name", "doubles", "floats", "integers", "booleans", "texts", "cells", "lengths", "present")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    BOOLEANS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    doubles: Doubles
    floats: Floats
    integers: Integers
    booleans: Booleans
    texts: Texts
    cells: _struct_pb2.ListValue
    lengths: Integers
    present: Booleans
    def __init__(self, name: _Optional[str] = ..., doubles: _Optional[_Union[Doubles, _Mapping]] = ..., floats: _Optional[_Union[Floats, _Mapping]] = ..., integers: _Optional[_Union[Integers, _Mapping]] = ..., booleans: _Optional[_Union[Booleans, _Mapping]] = ..., texts: _Optional[_Union[Texts, _Mapping]] = ..., cells: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., lengths: _Optional[_Union[Integers, _Mapping]] = ..., present: _Optional[_Union[Booleans, _Mapping]] = ...) -> None: ...

class Doubles(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class Floats(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class Integers(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class Booleans(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, values: _Optional[_Iterable[bool]] = ...) -> None: ...

class Texts(_message.Message):
    __slots__ = ("values", "indices")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    indices: Integers
    def __init__(self, values: _Optional[_Iterable[str]] = ..., indices: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class RowError(_message.Message):
    __slots__ = ("row", "error")
    ROW_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    row: int
    error: Error
    def __init__(self, row: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models", "rejections")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    rejections: _containers.RepeatedCompositeFieldContainer[Rejection]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., rejections: _Optional[_Iterable[_Union[Rejection, _Mapping]]] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("model", "version", "reason", "message")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    reason: str
    message: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("model", "version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class GetModelResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "version", "family", "device", "metrics", "classes", "concepts", "image", "table", "text", "sha256", "versions", "pinned_version", "named_concepts", "takes_activations", "task", "positive", "thresholds", "aliases", "candidate")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PINNED_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAMED_CONCEPTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    POSITIVE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    family: str
    device: str
    metrics: _containers.ScalarMap[str, float]
    classes: _containers.RepeatedScalarFieldContainer[str]
    concepts: _containers.RepeatedCompositeFieldContainer[Concept]
    image: ImageInput
    table: TableInput
    text: TextInput
    sha256: str
    versions: _containers.RepeatedScalarFieldContainer[int]
    pinned_version: int
    named_concepts: _containers.RepeatedCompositeFieldContainer[NamedConcept]
    takes_activations: bool
    task: str
    positive: str
    thresholds: _containers.RepeatedScalarFieldContainer[float]
    aliases: _containers.ScalarMap[str, int]
    candidate: Candidate
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., family: _Optional[str] = ..., device: _Optional[str] = ..., metrics: _Optional[_Mapping[str, float]] = ..., classes: _Optional[_Iterable[str]] = ..., concepts: _Optional[_Iterable[_Union[Concept, _Mapping]]] = ..., image: _Optional[_Union[ImageInput, _Mapping]] = ..., table: _Optional[_Union[TableInput, _Mapping]] = ..., text: _Optional[_Union[TextInput, _Mapping]] = ..., sha256: _Optional[str] = ..., versions: _Optional[_Iterable[int]] = ..., pinned_version: _Optional[int] = ..., named_concepts: _Optional[_Iterable[_Union[NamedConcept, _Mapping]]] = ..., takes_activations: bool = ..., task: _Optional[str] = ..., positive: _Optional[str] = ..., thresholds: _Optional[_Iterable[float]] = ..., aliases: _Optional[_Mapping[str, int]] = ..., candidate: _Optional[_Union[Candidate, _Mapping]] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("version", "share", "shadow")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    SHADOW_FIELD_NUMBER: _ClassVar[int]
    version: int
    share: float
    shadow: bool
    def __init__(self, version: _Optional[int] = ..., share: _Optional[float] = ..., shadow: bool = ...) -> None: ...

class NamedConcept(_message.Message):
    __slots__ = ("name", "values", "concept_ids", "accuracy")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CONCEPT_IDS_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[str]
    concept_ids: _containers.RepeatedScalarFieldContainer[int]
    accuracy: float
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[str]] = ..., concept_ids: _Optional[_Iterable[int]] = ..., accuracy: _Optional[float] = ...) -> None: ...

class ImageInput(_message.Message):
    __slots__ = ("height", "width", "channels")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    channels: int
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., channels: _Optional[int] = ...) -> None: ...

class TextInput(_message.Message):
    __slots__ = ("max_characters", "max_tokens", "column")
    MAX_CHARACTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    max_characters: int
    max_tokens: int
    column: str
    def __init__(self, max_characters: _Optional[int] = ..., max_tokens: _Optional[int] = ..., column: _Optional[str] = ...) -> None: ...

class TableInput(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "categories")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    categories: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., categories: _Optional[_Iterable[str]] = ...) -> None: ...

class Concept(_message.Message):
    __slots__ = ("id", "name", "group", "disabled", "importance", "rule", "model_labelled")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    DISABLED_FIELD_NUMBER: _ClassVar[int]
    IMPORTANCE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    MODEL_LABELLED_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    group: str
    disabled: bool
    importance: float
    rule: Rule
    model_labelled: bool
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., group: _Optional[str] = ..., disabled: bool = ..., importance: _Optional[float] = ..., rule: _Optional[_Union[Rule, _Mapping]] = ..., model_labelled: bool = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("support", "outcome")
    SUPPORT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    support: int
    outcome: str
    def __init__(self, support: _Optional[int] = ..., outcome: _Optional[str] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("axes", "scores", "contributions", "shares")
    AXES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedCompositeFieldContainer[Axis]
    scores: _containers.RepeatedScalarFieldContainer[str]
    contributions: _containers.RepeatedScalarFieldContainer[float]
    shares: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, axes: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., scores: _Optional[_Iterable[str]] = ..., contributions: _Optional[_Iterable[float]] = ..., shares: _Optional[_Iterable[float]] = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("column", "edges", "labels", "levels")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    column: str
    edges: _containers.RepeatedScalarFieldContainer[float]
    labels: _containers.RepeatedScalarFieldContainer[str]
    levels: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, column: _Optional[str] = ..., edges: _Optional[_Iterable[float]] = ..., labels: _Optional[_Iterable[str]] = ..., levels: _Optional[_Iterable[str]] = ...) -> None: ...

class GetConceptRequest(_message.Message):
    __slots__ = ("model", "version", "concept_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONCEPT_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    concept_id: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., concept_id: _Optional[int] = ...) -> None: ...

class GetConceptResponse(_message.Message):
    __slots__ = ("concept", "exemplars", "shape")
    CONCEPT_FIELD_NUMBER: _ClassVar[int]
    EXEMPLARS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    concept: Concept
    exemplars: _containers.RepeatedCompositeFieldContainer[Exemplar]
    shape: Shape
    def __init__(self, concept: _Optional[_Union[Concept, _Mapping]] = ..., exemplars: _Optional[_Iterable[_Union[Exemplar, _Mapping]]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ...) -> None: ...

class Exemplar(_message.Message):
    __slots__ = ("image", "row", "text", "label", "activation", "box", "synthetic", "source_sha256", "span")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    SYNTHETIC_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SHA256_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    row: _struct_pb2.Struct
    text: str
    label: str
    activation: float
    box: Box
    synthetic: bool
    source_sha256: str
    span: Span
    def __init__(self, image: _Optional[bytes] = ..., row: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., text: _Optional[str] = ..., label: _Optional[str] = ..., activation: _Optional[float] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., synthetic: bool = ..., source_sha256: _Optional[str] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class FeedbackRequest(_message.Message):
    __slots__ = ("model", "request_id", "index", "label", "labels", "value")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    model: str
    request_id: str
    index: int
    label: str
    labels: Labels
    value: float
    def __init__(self, model: _Optional[str] = ..., request_id: _Optional[str] = ..., index: _Optional[int] = ..., label: _Optional[str] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., value: _Optional[float] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values: _Optional[_Iterable[str]] = ...) -> None: ...

class FeedbackResponse(_message.Message):
    __slots__ = ("model", "version", "correct", "error", "replaced")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CORRECT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    correct: bool
    error: float
    replaced: bool
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., correct: bool = ..., error: _Optional[float] = ..., replaced: bool = ...) -> None: ...
