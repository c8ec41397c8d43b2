"""Requests in protobuf's JSON form.

Protobuf's own converter takes longer than all the rest of a call. So it reads only the unusual
parts of a request, and the tests compare this module with it.
"""

import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic_core import from_json

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.protocol.json_counts import check_counts
from conceptserve.protocol.limits import UNCOUNTED_BYTES, check_batch_size, check_interventions
from conceptserve.protocol.requests import RequestMessage
from conceptserve.v1 import prediction_pb2 as pb

EXAMPLE = '{"input": {"row": {"age": 52}}, "options": {"topK": 3}} or {"input": {"text": "Hi"}}'


def parse_request(body: bytes, request: RequestMessage) -> None:
    if len(body) > UNCOUNTED_BYTES:
        check_counts(body)
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInputError(f"the body: got {quoted(document)}; expected a JSON object")
    keys, row_keys = len(document), 0
    if isinstance(request, pb.PredictRequest):
        row_keys = _read_input(document.pop("input", None), request.input, "input")
    elif isinstance(document.get("inputs"), list):
        check_batch_size(len(document["inputs"]))
        for index, value in enumerate(document.pop("inputs")):
            row_keys += _read_input(value, request.inputs.add(), f"inputs[{index}]")
    if document:
        if isinstance(interventions := document.get("interventions"), list):
            check_interventions(len(interventions))
            document["interventions"] = [_shallow(one) for one in interventions]
            keys += sum([len(one) for one in interventions if isinstance(one, dict)])
        keys += len(options) if isinstance(options := document.get("options"), dict) else 0
        _merge(document, request, "the body")
    # Each key has a colon, so a key can have been given twice only if there are more colons.
    if row_keys and body.count(b":") > keys + row_keys:
        _check_repeated_columns(body, keys + row_keys)


def _check_repeated_columns(body: bytes, keys: int) -> None:
    """The parser keeps a repeated key's last value, though either could be meant."""
    if sum(map(body.count, (b'":', b" :", b"\t:", b"\n:", b"\r:"))) <= keys:
        return  # the other colons are in texts, such as times of day
    fields = dict(json.loads(body, object_pairs_hook=tuple))
    inputs = {f"inputs[{index}]": one for index, one in enumerate(fields.get("inputs") or ())}
    for where, one in (inputs or {"input": fields.get("input")}).items():
        cells: dict[str, object] = {}
        for name, cell in dict(one or ()).get("row") or ():
            if (first := cells.setdefault(name, cell)) != cell:
                raise InvalidInputError(
                    f"{where}.row: got {quoted(name)} as {quoted(first)} and as {quoted(cell)}; "
                    "expected one value for each column. Leave one out"
                )


def _shallow(value: Any) -> Any:
    """Empties an object's lists and objects, which are never valid in a cell."""
    if not isinstance(value, dict):
        return value
    return {key: type(one)() if isinstance(one, list | dict) else one for key, one in value.items()}


def _merge(document: object, message: Message, where: str) -> None:
    if not isinstance(document, dict):
        raise InvalidInputError(f"{where}: got {quoted(document)}; expected a JSON object")
    try:
        json_format.ParseDict(document, message)
    except (json_format.ParseError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InvalidInputError(
            f"{where}: {reason[:300]}; expected the form in /openapi.json, such as {EXAMPLE}"
        ) from None


def _read_input(value: object, message: pb.Input, where: str) -> int:
    """Returns the number of keys in a row's input, and 0 for other kinds."""
    try:
        match value:
            case None:
                return 0
            case {"image": str(text)} if text.startswith("data:"):
                raise InvalidInputError(f"{where}.image: got a data URL; expected its base64 alone")
            case {"text": str(text), **rest} if not rest:
                message.text = text
                return 0
            case {"row": dict(row), **rest} if not rest:
                message.row.SetInParent()
                cells = message.row.fields
                for name, cell in row.items():
                    if type(cell) is float or type(cell) is int:
                        cells[name].number_value = cell
                    else:  # a list or an object is never valid, so its contents aren't needed
                        message.row[name] = type(cell)() if isinstance(cell, list | dict) else cell
                return 1 + len(row)
            case {"row": dict(row), **rest}:
                _merge({"row": _shallow(row), **rest}, message, where)
                return 1 + len(row) + len(rest)
            case {"features": {"values": list(values), **inner}, **rest} if not rest and not inner:
                if set(map(type, values)) <= {float, int}:
                    message.features.SetInParent()
                    message.features.values.extend(values)
                    return 0
    except InvalidInputError:
        raise
    except (ValueError, OverflowError):  # an integer beyond any float, which the next step names
        message.Clear()
    _merge(value, message, where)
    return 0
