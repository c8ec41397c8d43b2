"""Requests in protobuf's JSON form.

Protobuf's own converter takes longer than all the rest of a call. So it reads only the unusual
parts of a request, and the tests compare this module with it.
"""

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic_core import from_json

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.protocol.limits import check_batch_size
from conceptserve.protocol.requests import RequestMessage
from conceptserve.v1 import prediction_pb2 as pb

EXAMPLE = '{"input": {"row": {"age": 52}}, "options": {"topK": 3}}'


def parse_request(body: bytes, request: RequestMessage) -> None:
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInputError(f"the body: got {quoted(document)}; expected a JSON object")
    if isinstance(request, pb.PredictRequest):
        _read_input(document.pop("input", None), request.input, "input")
    elif isinstance(document.get("inputs"), list):
        check_batch_size(len(document["inputs"]))
        for index, value in enumerate(document.pop("inputs")):
            _read_input(value, request.inputs.add(), f"inputs[{index}]")
    if document:
        _merge(document, request, "the body")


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


def _read_input(value: object, message: pb.Input, where: str) -> None:
    try:
        match value:
            case None:
                return
            case {"image": str(text)} if text.startswith("data:"):
                raise InvalidInputError(f"{where}.image: got a data URL; expected its base64 alone")
            case {"row": dict(row), **rest} if not rest:
                message.row.SetInParent()
                cells = message.row.fields
                for name, cell in row.items():
                    if type(cell) is float or type(cell) is int:
                        cells[name].number_value = cell
                    else:  # a list or an object is never valid, so its contents aren't needed
                        message.row[name] = type(cell)() if isinstance(cell, list | dict) else cell
                return
            case {"features": {"values": list(values), **inner}, **rest} if not rest and not inner:
                if set(map(type, values)) <= {float, int}:
                    message.features.SetInParent()
                    message.features.values.extend(values)
                    return
    except InvalidInputError:
        raise
    except (ValueError, OverflowError):  # an integer beyond any float, which the next step names
        message.Clear()
    _merge(value, message, where)
