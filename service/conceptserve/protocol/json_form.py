"""Replies in protobuf's JSON form.

Protobuf's own converter takes longer than all the rest of a call. So this module writes the form
itself, and the tests compare the two.
"""

import base64
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from conceptserve.batch_result import BatchResult
from conceptserve.columns import as_dataclasses, as_dicts, to_list
from conceptserve.protocol.limits import check_reply_size
from conceptserve.protocol.requests import intervention_message
from conceptserve.results import Intervention

_Converter = Callable[[Any], Any]
_json_name = cache(to_camel)


def reply(results: Sequence[BatchResult], request_id: str, is_batch: bool) -> bytes:
    """A PredictBatchResponse, or the PredictResponse of the only input."""
    outcomes = [
        {"prediction": one | {"requestId": request_id}}
        if type(one) is dict
        else {"error": {"code": one.code.value[0], "message": str(one)}}
        for result in results
        for one in result.records(_documents)
    ]
    body = to_bytes({"results": outcomes} if is_batch else outcomes[0]["prediction"])
    check_reply_size(len(body))  # so far only the shorter protobuf form has been estimated
    return body


def to_bytes(document: object) -> bytes:
    return to_json(document, inf_nan_mode="strings")


def as_document(message: Message) -> Any:
    """With every field that has no presence, even at its default."""
    return _converter(message.DESCRIPTOR)(message)


def _as_documents(kind: type, fields: dict[str, list[Any]]) -> list[Any]:
    if kind is Intervention:  # its fields are oneofs, under other names
        return [as_document(intervention_message(one)) for one in as_dataclasses(kind, fields)]
    return as_dicts(kind, {_json_name(name): values for name, values in fields.items()})


_documents = partial(to_list, build=_as_documents)


@cache
def _converter(kind: Descriptor) -> _Converter:
    if kind.full_name.startswith("google.protobuf."):
        return json_format.MessageToDict
    fields = {field: (field.json_name, _field_converter(field)) for field in kind.fields}
    defaults = json_format.MessageToDict(
        GetMessageClass(kind)(), always_print_fields_with_no_presence=True
    )

    def convert(message: Message) -> dict[str, Any]:
        document = defaults.copy()
        for field, value in message.ListFields():
            name, converter = fields[field]
            document[name] = converter(value) if converter else value
        return document

    return convert


def _field_converter(field: FieldDescriptor) -> _Converter | None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return dict
    if field.message_type:
        each = _converter(field.message_type)
        return (lambda values: list(map(each, values))) if field.is_repeated else each
    if field.type == field.TYPE_BYTES:
        return lambda data: base64.b64encode(data).decode()
    return list if field.is_repeated else None
