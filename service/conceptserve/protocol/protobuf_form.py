"""BatchResults as serialised protobuf replies.

Filling in messages field by field would take several times as long as a table model does. So this
module writes the wire format itself, a column at a time. It takes each field's number and type
from the message's descriptor, so a new field needs no code here. Tests compare it with the library.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import pairwise, repeat
from operator import add, mul
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from conceptserve.batch_result import BatchResult
from conceptserve.columns import (
    Coded,
    Column,
    Deferred,
    Masked,
    Repeated,
    Struct,
    as_dataclasses,
    as_dicts,
    to_list,
)
from conceptserve.errors import ConceptServeError
from conceptserve.protocol.limits import check_reply_size
from conceptserve.protocol.packed import LENGTH_DELIMITED, field_header, varint
from conceptserve.protocol.requests import intervention_message
from conceptserve.results import Intervention
from conceptserve.v1 import prediction_pb2 as pb

# For each type of floating-point field: its `struct` code, and protobuf's wire type.
_FLOATS = {FieldDescriptor.TYPE_DOUBLE: ("d", 1), FieldDescriptor.TYPE_FLOAT: ("f", 5)}


class MessageEncoder:
    """Serialises a Struct's rows as messages of one type. Any thread may use it."""

    def __init__(self, descriptor: Any) -> None:
        self.fields = {field.name: _FieldEncoder(field) for field in descriptor.fields}

    def __call__(self, records: Struct, start: int, stop: int) -> list[bytes]:
        pieces, layout = [], "<"
        floats: list[Iterable[object]] = []  # each one's tag and then its values, packed together
        for name, column in records.fields.items():
            field = self.fields[name]
            if field.float_code and type(column) is np.ndarray:
                layout += field.layout
                floats += repeat(field.tag), column[start:stop].tolist()
            elif column is not None:
                pieces.append(field.encode(column, start, stop))
        if floats:
            pieces.append(map(_packer(layout), *floats))
        return list(map(b"".join, zip(*pieces, strict=True)))


class _FieldEncoder:
    def __init__(self, field: Any) -> None:
        self._field, self._message = field, GetMessageClass(field.containing_type)
        self.float_code, wire_type = _FLOATS.get(field.type, ("", LENGTH_DELIMITED))
        wire_type = LENGTH_DELIMITED if field.is_repeated else wire_type
        self.tag = varint(field.number << 3 | wire_type)
        self.layout = f"{len(self.tag)}s{self.float_code}"
        self._prefix = lru_cache(4096)(lambda length: self.tag + varint(length))
        self._cached = lru_cache(2**14)(self._by_the_library)

    def encode(self, column: Column, start: int, stop: int) -> Iterable[bytes]:
        """This field's bytes in each row."""
        kind = type(column)
        if kind is np.ndarray:  # of ids and flags, which recur
            return map(self._cached, column[start:stop].tolist())
        if kind is Coded:
            return map(self._cached, column.names.take(column.indices[start:stop]).tolist())
        if kind is Struct:
            return self.delimited(encoder_of(self._field.message_type)(column, start, stop))
        if kind is Repeated:
            ends = column.offsets[start : stop + 1].tolist()
            if self.float_code:
                numbers = column.items.astype(f"<{self.float_code}", copy=False)
                return self.delimited([numbers[a:b].tobytes() for a, b in pairwise(ends)])
            first, items = ends[0], list(self.encode(column.items, ends[0], ends[-1]))
            return [b"".join(items[a - first : b - first]) for a, b in pairwise(ends)]
        if kind is Deferred:
            return self.delimited(list(map(str.encode, column.column[start:stop])))
        if kind is Masked:
            present = column.present[start:stop].tolist()
            return map(mul, self.encode(column.column, start, stop), present)
        if kind is list:
            return map(self._by_the_library, to_list(column, start, stop, as_arguments))
        # Warnings may quote an input, so they are not cached.
        encode = self._by_the_library if kind is tuple and column else self._cached
        return repeat(encode(column), stop - start)

    def delimited(self, contents: list[bytes]) -> Iterable[bytes]:
        return map(add, map(self._prefix, map(len, contents)), contents)

    def _by_the_library(self, value: object) -> bytes:
        if self._field.is_repeated and type(value) is not tuple:  # one of its items
            value = (value,)
        encoded: bytes = self._message(**{self._field.name: value}).SerializeToString()
        return encoded


encoder_of = cache(MessageEncoder)


def reply(results: Sequence[BatchResult], request_id: str, is_batch: bool) -> bytes:
    """A PredictBatchResponse, or the PredictResponse of the only input."""
    body = _serialised(results, request_id, is_batch)
    check_reply_size(len(body))  # so far it has only been estimated
    return body


def streamed(results: Sequence[BatchResult], request_id: str, is_batch: bool) -> bytes:
    """The PredictResult of the only input."""
    body = reply(results, request_id, is_batch)
    return field_header(pb.PredictResult.PREDICTION_FIELD_NUMBER, len(body)) + body


def failed(error: ConceptServeError) -> bytes:
    """A PredictResult."""
    return pb.PredictResult(error=error_message(error)).SerializeToString()


def error_message(error: ConceptServeError) -> pb.Error:
    return pb.Error(code=error.code.value[0], message=str(error))


def _serialised(results: Sequence[BatchResult], request_id: str, is_batch: bool) -> bytes:
    encode = encoder_of(pb.PredictResponse.DESCRIPTOR)
    # Serialised messages merge when they are joined.
    suffix = request_id.encode()
    suffix = field_header(pb.PredictResponse.REQUEST_ID_FIELD_NUMBER, len(suffix)) + suffix
    if not is_batch:
        return b"".join([*results[0].records(encode), suffix])
    records = [one for result in results for one in result.records(encode)]
    prediction = encoder_of(pb.PredictResult.DESCRIPTOR).fields["prediction"]
    answers = iter(prediction.delimited([one + suffix for one in records if type(one) is bytes]))
    outcomes = [next(answers) if type(one) is bytes else failed(one) for one in records]
    batch = encoder_of(pb.PredictBatchResponse.DESCRIPTOR)
    return b"".join(batch.fields["results"].delimited(outcomes))


def as_arguments(kind: type, fields: dict[str, list[Any]]) -> list[Any]:
    """A `Builder` of what the constructor of a message takes."""
    if kind is Intervention:  # its fields are oneofs, under other names
        return list(map(intervention_message, as_dataclasses(kind, fields)))
    return as_dicts(kind, fields)


@cache
def _packer(layout: str) -> Any:
    return struct.Struct(layout).pack
