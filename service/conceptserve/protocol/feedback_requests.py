"""A client's arguments, or a JSON body, as a FeedbackRequest."""

import json
import operator
from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.raw import plain_cell
from conceptserve.protocol.limits import MAX_FEEDBACK_BYTES
from conceptserve.tables.cells import as_text
from conceptserve.v1 import prediction_pb2 as pb

_EXAMPLE = (
    '{"requestId": "5f0c", "label": "bad"}, or with "value": 1.5 or "labels": ["a", "b"] in '
    'place of "label"'
)


def feedback_request(
    model: str,
    request_id: str,
    index: int | None,
    label: object,
    labels: Iterable[object] | None,
    value: float | None,
) -> pb.FeedbackRequest:
    """A class may be given as the number or truth value that a DataFrame holds it as."""
    given = {"label": label, "labels": labels, "value": value}
    fields: dict[str, Any] = {name: one for name, one in given.items() if one is not None}
    if len(fields) != 1:
        raise InvalidInputError(
            f"got {' and '.join(fields) or 'no outcome'}; expected one of label, labels and value"
        )
    if isinstance(labels, str):
        raise InvalidInputError(f"labels: got {quoted(labels)}; expected a list of labels")
    try:
        if labels is not None:
            fields["labels"] = pb.Labels(values=[as_text(plain_cell(one)) for one in labels])
        elif label is not None:
            fields["label"] = as_text(plain_cell(label))
        position = None if index is None else operator.index(index)
        return pb.FeedbackRequest(model=model, request_id=request_id, index=position, **fields)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            f"got {quoted((request_id, index, label or labels or value))}; expected the model and "
            "the request id as text, an index from 0 up, and a class, a list of labels or a number"
        ) from error


def parse_feedback(body: bytes) -> pb.FeedbackRequest:
    check_feedback_size(len(body))
    try:
        if not (text := body.decode("utf-8-sig")).lstrip().startswith("{"):
            raise ValueError(f"got {quoted(text)}")
        fields = json.loads(text)
        if isinstance(labels := fields.get("labels"), list):
            fields["labels"] = {"values": list(map(_class_name, labels))}
        if "label" in fields:
            fields["label"] = _class_name(fields["label"])
        return json_format.ParseDict(fields, pb.FeedbackRequest())
    except (json_format.ParseError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InvalidInputError(
            f"the body: {reason[:300]}; expected JSON like {_EXAMPLE}"
        ) from None


def _class_name(value: object) -> object:
    """A number or a truth value names a class here, as it does in a client's call."""
    return as_text(value) if isinstance(value, int | float) else value


def check_feedback_size(size: int) -> None:
    if size > MAX_FEEDBACK_BYTES:
        raise InvalidInputError(
            f"got {size} bytes; expected one outcome, of at most {MAX_FEEDBACK_BYTES} bytes"
        )
