"""BatchResults as a PredictTableResponse.

The columns are found by walking PredictResponse's fields, so a new field needs no code here.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from conceptserve.batch_result import BatchResult
from conceptserve.columns import Coded, Column, Deferred, Masked, Repeated, Struct
from conceptserve.errors import ConceptServeError
from conceptserve.protocol.limits import check_reply_size
from conceptserve.protocol.packed import field_header, fill
from conceptserve.protocol.protobuf_form import error_message
from conceptserve.v1 import prediction_pb2 as pb

SHARED_FIELDS = ("model", "version", "request_id")  # which the reply has once, and not as columns

_NUMBER_FORMS = {
    FieldDescriptor.TYPE_DOUBLE: "doubles",
    FieldDescriptor.TYPE_FLOAT: "floats",
    FieldDescriptor.TYPE_UINT32: "integers",
    FieldDescriptor.TYPE_BOOL: "booleans",
}


class _Part(NamedTuple):
    """Some consecutive rows of a column."""

    column: Column
    start: int
    stop: int


def reply(results: Sequence[BatchResult], request_id: str, model: str, version: int) -> bytes:
    message = pb.PredictTableResponse(model=model, version=version, request_id=request_id)
    count = 0
    for result in results:
        for position, error in result.errors().items():
            assert isinstance(error, ConceptServeError)  # the service has replaced any other
            message.errors.add(row=count + position, error=error_message(error))
        count += len(result.outcomes)
    parts = [_Part(r.columns, run.start, run.stop) for r in results for run in r.answered_runs()]
    for field in pb.PredictResponse.DESCRIPTOR.fields if parts else ():
        if field.name not in SHARED_FIELDS:
            _add_field(message, field.name, field, _inner(parts, field.name))
    rows = np.delete(np.arange(count, dtype="<u4"), [one.row for one in message.errors]).tobytes()
    # Serialised messages merge when they are joined.
    body: bytes = message.SerializeToString() + field_header(message.ROWS_FIELD_NUMBER, len(rows))
    check_reply_size(len(body) + len(rows))
    return body + rows


def _add_field(reply: pb.PredictTableResponse, path: str, field: Any, parts: list[_Part]) -> None:
    first = parts[0].column  # one model and one set of options made all the parts
    if first is None or (field.message_type and type(first) is tuple and not first):
        return
    column = pb.TableColumn()
    if field.is_repeated or type(first) is Masked or not field.message_type:
        column = reply.columns.add(name=path)
    if type(first) is Masked:
        fill(column.present, np.concatenate([c.present[a:b] for c, a, b in parts]))
        parts = [_Part(c.column, a, b) for c, a, b in parts]
    if field.is_repeated:
        lengths, items = zip(*map(_items, parts), strict=True)
        fill(column.lengths, np.concatenate(lengths))
        parts = list(items)
    if field.message_type:
        for inner in field.message_type.fields:
            _add_field(reply, f"{path}.{inner.name}", inner, _inner(parts, inner.name))
    elif field.type == field.TYPE_STRING:
        _fill_texts(column.texts, parts)
    else:
        arrays = [c[a:b] if type(c) is np.ndarray else np.full(b - a, c) for c, a, b in parts]
        fill(getattr(column, _NUMBER_FORMS[field.type]), np.concatenate(arrays))


def _inner(parts: list[_Part], name: str) -> list[_Part]:
    assert type(parts[0].column) is Struct
    return [_Part(column.fields[name], start, stop) for column, start, stop in parts]


def _items(part: _Part) -> tuple[np.ndarray, _Part]:
    """Of a repeated field: how many items each row has, and the items."""
    column, start, stop = part
    if type(column) is Repeated:
        ends = column.offsets[start : stop + 1]
        return ends[1:] - ends[:-1], _Part(column.items, ends.item(0), ends.item(-1))
    if type(column) is tuple:
        lengths, items = np.full(stop - start, len(column)), list(column) * (stop - start)
    else:
        rows = column[start:stop]
        lengths, items = np.fromiter(map(len, rows), int), list(chain.from_iterable(rows))
    return lengths, _Part(items, 0, len(items))


def _fill_texts(texts: pb.Texts, parts: list[_Part]) -> None:
    texts.SetInParent()
    first = parts[0].column
    if type(first) is Coded:
        names, indices = first.names, np.concatenate([c.indices[a:b] for c, a, b in parts])
        if len(names) > len(indices):
            used, indices = np.unique(indices, return_inverse=True)
            names = names[used]
        texts.values.extend(names.tolist())
        fill(texts.indices, indices)
    elif isinstance(first, str):
        texts.values.append(first)
        fill(texts.indices, np.zeros(sum(stop - start for _, start, stop in parts), np.uint32))
    else:
        for column, start, stop in parts:
            texts.values.extend((column.column if type(column) is Deferred else column)[start:stop])
