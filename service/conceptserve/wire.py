"""Python values to request messages, and reply messages to verified results."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import numpy as np
from google.protobuf import struct_pb2
from grpc import StatusCode
from PIL import Image

from conceptserve import results
from conceptserve.errors import ConceptServeError, InvalidInputError, error_from_status, quoted
from conceptserve.inputs.images import encode_image, image_from_pixels, shown_upright
from conceptserve.v1 import prediction_pb2 as pb

# gRPC metadata.
AUTHORIZATION = "authorization"
REQUEST_ID = "x-request-id"
REQUEST_ID_PATTERN = re.compile(r"[!-~]{1,128}")
REQUEST_BYTES = "x-request-bytes"
RETRY_AFTER_MS = "grpc-retry-pushback-ms"  # gRPC's own retry policies read this one too

# An image's file, as bytes or a path, or its pixels; a row by column name, or as packed numbers.
# A pandas Series, or a DataFrame of one row, is a row too.
Input = (
    bytes
    | str
    | os.PathLike[str]
    | Image.Image
    | np.ndarray
    | Mapping[str, object]
    | Sequence[float]
)
Interventions = Mapping[str, object] | Iterable[results.Intervention]  # a dict holds values by name
Request = pb.PredictRequest | pb.PredictBatchRequest
Outcome = results.Prediction | ConceptServeError
Sent = TypeVar("Sent")

_STATUS_CODES = {code.value[0]: code for code in StatusCode}
_MOST_RAW_BYTES = 48 * 2**20  # more pixels go as a PNG file, to stay within a request's limit


class Options(TypedDict, total=False):
    """The fields of ExplainOptions, and the interventions, as keyword arguments."""

    top_k: int
    label: str
    against: str
    omit_similarity_maps: bool
    suggestions: int
    counterfactual: bool
    interventions: Interventions


def options_messages(options: Options) -> tuple[pb.ExplainOptions, list[pb.Intervention]]:
    rest: dict[str, Any] = dict(options)
    interventions = _intervention_messages(rest.pop("interventions", None))
    try:
        return pb.ExplainOptions(**rest), interventions
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"options: got {quoted(rest)}; expected top_k and suggestions (counts), label and "
            "against (class names), counterfactual, omit_similarity_maps, or interventions"
        ) from error


def _intervention_messages(given: Any) -> list[pb.Intervention]:
    messages = []
    try:
        if hasattr(given, "items"):
            given = [results.Intervention(name, value=value) for name, value in given.items()]
        for one in () if given is None else given:
            messages.append(message := pb.Intervention())
            if isinstance(one.concept, str):
                message.concept_name = one.concept
            else:
                message.concept_id = one.concept
            if one.activation is None:
                message.value.CopyFrom(value_message(one.value))
            elif one.value is None:
                message.activation = one.activation
            else:
                raise ValueError("both")
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"interventions: got {quoted(given)}; expected a dict of values by concept name, or a "
            "list of Intervention, each with either a value or an activation"
        ) from error
    return messages


def value_message(value: object) -> struct_pb2.Value:
    holder = struct_pb2.ListValue()
    holder.append(_cell(value))
    return holder.values[0]


def intervention(sent: pb.Intervention) -> results.Intervention:
    concept = sent.concept_name if sent.HasField("concept_name") else sent.concept_id
    if sent.HasField("activation"):
        return results.Intervention(concept, activation=sent.activation)
    kind = sent.value.WhichOneof("kind")
    return results.Intervention(concept, value=getattr(sent.value, kind) if kind else None)


def each_input(inputs: Any) -> Iterable[Input]:
    """A DataFrame's rows, or else the inputs themselves."""
    if _is_pandas(inputs, "DataFrame"):
        names = _column_names(inputs.columns)
        rows = inputs.astype(object).where(inputs.notna(), None).itertuples(False, None)
        return (dict(zip(names, row, strict=True)) for row in rows)
    if _is_pandas(inputs, "Series") and any(
        isinstance(one, int | float) for one in inputs.dropna()
    ):
        raise InvalidInputError("inputs: got a row; expected a DataFrame. predict takes one row")
    # One path or row must not be taken apart as if it were a batch.
    if isinstance(inputs, str | bytes | os.PathLike | Mapping) or not isinstance(inputs, Iterable):
        raise InvalidInputError(
            f"inputs: got a {type(inputs).__name__}; expected a list of inputs, or a DataFrame"
        )
    if isinstance(inputs, np.ndarray) and inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4):
        raise InvalidInputError(
            f"inputs: got one image, of shape {inputs.shape}; expected several. predict takes one"
        )
    return inputs


def request(kind: Callable[..., Sent], **fields: Any) -> Sent:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        given = {k: v for k, v in fields.items() if k in ("model", "version", "concept_id")}
        raise InvalidInputError(
            f"got {quoted(given)}; expected the model as text, and whole numbers from 0 up"
        ) from error


def index_of(inputs: Any) -> Any:
    return inputs.index if _is_pandas(inputs, "DataFrame") or _is_pandas(inputs, "Series") else None


def _is_pandas(value: object, kind: str) -> bool:
    """Without importing it: whoever has such a value already has."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind, ()))


def _column_names(labels: Any) -> list[str]:
    if labels.has_duplicates:
        repeated = labels[labels.duplicated()][0]
        raise InvalidInputError(f"got the column {quoted(repeated)} twice; expected each once")
    return list(map(str, labels))


def _pandas_row(value: Any) -> Input:
    frame = value.to_frame().T if value.ndim == 1 else value
    if len(frame) != 1:
        raise InvalidInputError(
            f"input: got a DataFrame of {len(frame)} rows; expected one. predict_batch takes many"
        )
    return next(iter(each_input(frame)))


def input_message(value: Input) -> pb.Input:
    if _is_pandas(value, "DataFrame") or _is_pandas(value, "Series"):
        value = _pandas_row(value)
    if isinstance(value, bytes | bytearray):
        return pb.Input(image=bytes(value))
    if isinstance(value, str | os.PathLike):
        try:
            return pb.Input(image=Path(value).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise InvalidInputError(f"input: can't read {value}: {reason}") from error
    if isinstance(value, Image.Image):
        try:
            pixels = np.asarray(shown_upright(value))
        except Exception as error:  # Pillow reads a file only now, and raises many types
            reason = str(error)[:100] or type(error).__name__
            raise InvalidInputError(f"input: can't read the PIL image: {reason}") from error
        return _image_message(pixels)
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return _image_message(value)
    message = pb.Input()
    try:
        if isinstance(value, Mapping):
            message.row.SetInParent()
            for name, cell in value.items():
                message.row[str(name)] = _cell(cell)
        elif np.ndim(value) == 1 and not hasattr(value, "keys"):  # never drop a row's names
            message.features.values.extend(np.asarray(value, np.float64).tolist())
    except (TypeError, ValueError, OverflowError):
        message.Clear()
    if message.WhichOneof("kind") is None:
        raise InvalidInputError(
            f"input: got {quoted(value)}; expected an image file's bytes or path, a PIL image "
            "or its array, a dict of numbers and text by column name, or a flat list of numbers"
        )
    return message


def _image_message(array: np.ndarray) -> pb.Input:
    pixels = np.atleast_3d(array)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise InvalidInputError(
            f"input: got a {array.dtype} array of shape {array.shape}; expected one row of "
            "numbers, or an image as uint8 height × width, with 1, 3 or 4 channels last"
        )
    if pixels.nbytes > _MOST_RAW_BYTES:
        return pb.Input(image=encode_image(image_from_pixels(pixels)))
    return pixels_message(pixels)


def pixels_message(pixels: np.ndarray) -> pb.Input:
    height, width, channels = pixels.shape
    sent = pb.Pixels(height=height, width=width, channels=channels, data=pixels.tobytes())
    return pb.Input(pixels=sent)


def prediction(reply: pb.PredictResponse) -> results.Prediction:
    sent = reply.explanation
    explanation = results.Explanation(
        label=sent.label,
        against=sent.against,
        logit=sent.logit,
        bias=sent.bias,
        terms=tuple(_term(term) for term in sent.terms),
        remainder=sent.remainder,
        tolerance=sent.tolerance,
        is_rule=sent.is_rule,
    )
    explanation.verify()
    return results.Prediction(
        model=reply.model,
        version=reply.version,
        label=reply.label,
        probability=reply.probability,
        classes=tuple(map(_score, reply.classes)),
        explanation=explanation,
        warnings=tuple(reply.warnings),
        unfamiliar=reply.unfamiliar,
        novelty=reply.novelty,
        original=_score(reply.original) if reply.HasField("original") else None,
        suggestions=tuple(map(_suggestion, reply.suggestions)),
        counterfactual=(
            _counterfactual(reply.counterfactual) if reply.HasField("counterfactual") else None
        ),
        request_id=reply.request_id,
    )


def outcome(result: pb.PredictResult) -> Outcome:
    if result.HasField("error"):
        return error(result.error)
    try:
        return prediction(result.prediction)
    except ConceptServeError as mismatch:
        return mismatch


def error(sent: pb.Error) -> ConceptServeError:
    return error_from_status(_STATUS_CODES.get(sent.code, StatusCode.UNKNOWN), sent.message)


def model_info(model: pb.Model) -> results.ModelInfo:
    image = model.image
    return results.ModelInfo(
        name=model.name,
        version=model.version,
        family=model.family,
        device=model.device,
        metrics=dict(sorted(model.metrics.items())),
        sha256=model.sha256,
        versions=tuple(model.versions),
        pinned_version=model.pinned_version,
        takes_activations=model.takes_activations,
        classes=tuple(model.classes),
        concepts=tuple(map(_concept, model.concepts)),
        named_concepts=tuple(
            results.NamedConcept(
                name=named.name,
                values=tuple(named.values),
                concept_ids=tuple(named.concept_ids),
                accuracy=named.accuracy if named.HasField("accuracy") else None,
            )
            for named in model.named_concepts
        ),
        columns=tuple(
            results.Column(name=column.name, categories=tuple(column.categories))
            for column in model.table.columns
        ),
        image_shape=(image.height, image.width, image.channels) if image.channels else None,
    )


def rejection(sent: pb.Rejection) -> results.Rejection:
    return results.Rejection(
        model=sent.model, version=sent.version, reason=sent.reason, message=sent.message
    )


def concept(reply: pb.GetConceptResponse) -> results.Concept:
    exemplars = tuple(
        results.Exemplar(
            image=exemplar.image or None,
            row=dict(exemplar.row.items()) if exemplar.HasField("row") else None,
            label=exemplar.label,
            activation=exemplar.activation,
            box=_box(exemplar.box) if exemplar.HasField("box") else None,
            synthetic=exemplar.synthetic,
            source_sha256=exemplar.source_sha256,
        )
        for exemplar in reply.exemplars
    )
    return _concept(reply.concept, exemplars)


def _concept(sent: pb.Concept, exemplars: tuple[results.Exemplar, ...] = ()) -> results.Concept:
    return results.Concept(
        id=sent.id, name=sent.name, group=sent.group, disabled=sent.disabled, exemplars=exemplars
    )


def _score(sent: pb.ClassScore) -> results.ClassScore:
    return results.ClassScore(label=sent.label, probability=sent.probability, logit=sent.logit)


def _suggestion(sent: pb.Suggestion) -> results.Suggestion:
    return results.Suggestion(
        concept_name=sent.concept_name,
        value=sent.value,
        expected_change=sent.expected_change,
        accuracy=sent.accuracy if sent.HasField("accuracy") else None,
    )


def _counterfactual(sent: pb.Counterfactual) -> results.Counterfactual:
    changes = tuple(
        results.Change(intervention=intervention(c.intervention), before=c.before, after=c.after)
        for c in sent.changes
    )
    return results.Counterfactual(
        found=sent.found, label=sent.label, probability=sent.probability, changes=changes
    )


def _cell(value: object) -> bool | float | str | None:
    """Anything else, such as a Decimal or a date, travels as text for the server to judge."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _term(term: pb.Term) -> results.Term:
    return results.Term(
        concept_id=term.concept_id,
        concept_name=term.concept_name,
        group=term.group,
        value=term.value,
        activation=term.activation,
        relevance=term.relevance,
        contribution=term.contribution,
        box=_box(term.box) if term.HasField("box") else None,
        similarity_map=_map(term.similarity_map) if term.HasField("similarity_map") else None,
        nearest_exemplar=term.nearest_exemplar if term.HasField("nearest_exemplar") else None,
        overridden=term.overridden,
    )


def _map(heat: pb.SimilarityMap) -> results.SimilarityMap:
    return results.SimilarityMap(
        height=heat.height, width=heat.width, values=tuple(heat.values), extent=_box(heat.extent)
    )


def _box(box: pb.Box) -> results.Box:
    return results.Box(x=box.x, y=box.y, width=box.width, height=box.height)
