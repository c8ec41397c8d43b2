"""Reply messages to the public results, whose fields have the same names. For clients."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, get_args

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from grpc import StatusCode

from conceptserve import results
from conceptserve.errors import ConceptServeError, error_from_status
from conceptserve.protocol.requests import read_intervention
from conceptserve.v1 import prediction_pb2 as pb

_STATUS_CODES = {code.value[0]: code for code in StatusCode}
_RENAMED = {
    "PredictResponse": "Prediction",
    "Model": "ModelInfo",
    "FeedbackResponse": "FeedbackReceipt",
}
_SPECIAL: dict[str, Callable[[Any], Any]] = {
    "Intervention": read_intervention,
    "Struct": lambda row: dict(row.items()),
}


def read(message: Any) -> Any:
    return _reader(message.DESCRIPTOR)(message)


def read_prediction(reply: pb.PredictResponse) -> results.Prediction:
    """Raises SumMismatchError unless the explanation adds up."""
    prediction: results.Prediction = read(reply)
    prediction.explanation.verify()
    return prediction


def read_outcome(result: pb.PredictResult) -> results.Outcome:
    if result.HasField("error"):
        return read_error(result.error)
    try:
        return read_prediction(result.prediction)
    except ConceptServeError as mismatch:
        return mismatch


def read_error(error: pb.Error) -> ConceptServeError:
    return error_from_status(_STATUS_CODES.get(error.code, StatusCode.UNKNOWN), error.message)


def result_class(descriptor: Descriptor) -> Any:
    return getattr(results, _RENAMED.get(descriptor.name, descriptor.name))


def read_model(model: pb.Model) -> results.ModelInfo:
    image, info = model.image, read(model)
    vars(info).update(
        columns=tuple(map(read, model.table.columns)),
        image_shape=(image.height, image.width, image.channels) if image.channels else None,
    )
    return results.ModelInfo(**vars(info))


def read_concept(reply: pb.GetConceptResponse) -> results.Concept:
    return results.Concept(
        **vars(read(reply.concept)),
        exemplars=tuple(map(read, reply.exemplars)),
        shape=read(reply.shape) if reply.HasField("shape") else None,
    )


@cache
def _reader(descriptor: Descriptor) -> Callable[[Any], Any]:
    """Reads the fields that a message and its dataclass both have."""
    if descriptor.name in _SPECIAL:
        return _SPECIAL[descriptor.name]
    kind = result_class(descriptor)
    fields = [
        (field.name, _converter(sent), type(None) in get_args(field.type))
        for field in dataclasses.fields(kind)
        if (sent := descriptor.fields_by_name.get(field.name))
    ]

    def read_fields(message: Any) -> Any:
        record = object.__new__(kind)  # `__init__` is slow for a frozen dataclass
        values = vars(record)
        for name, convert, is_optional in fields:
            if is_optional and not message.HasField(name):
                values[name] = None
            else:
                values[name] = (
                    convert(getattr(message, name)) if convert else getattr(message, name)
                )
        return record

    return read_fields


def _converter(field: FieldDescriptor) -> Callable[[Any], Any] | None:
    if not field.message_type:
        return tuple if field.is_repeated else None
    if field.message_type.GetOptions().map_entry:
        return lambda entries: dict(sorted(entries.items()))
    each = _reader(field.message_type)
    return (lambda messages: tuple(map(each, messages))) if field.is_repeated else each
