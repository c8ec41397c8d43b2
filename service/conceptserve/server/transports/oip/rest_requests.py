"""A REST inference request as the gRPC form's message, so that the two share all later steps.

The body is JSON. With Triton's binary extension, raw tensors follow it and a header gives its size.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.protocol.limits import MAX_LIST_ITEMS, UNCOUNTED_BYTES
from conceptserve.server.transports.oip.counts import check_json_counts
from conceptserve.server.transports.oip.json_tensors import raw_contents
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.parameters import OPTION_NAMES

JSON_LENGTH = "Inference-Header-Content-Length"

_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 3]}]}'
_LIST = Field(max_length=MAX_LIST_ITEMS, fail_fast=True)


class _Part(BaseModel):
    """Platforms add keys and parameters of their own, so unknown ones are ignored."""

    model_config = ConfigDict(strict=True)
    parameters: dict[str, Any] | None = None

    def get(self, parameter: str) -> Any:
        return (self.parameters or {}).get(parameter)


class _Input(_Part):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[int, Field(gt=-(2**63), lt=2**63)]], _LIST]
    data: Any = None


class _Output(_Part):
    name: str


class _Body(_Part):
    id: str | None = None
    inputs: Annotated[list[_Input], _LIST]
    outputs: Annotated[list[_Output], _LIST] | None = None


class ParsedBody(NamedTuple):
    document: _Body
    data: bytes
    json_length: int


class RestRequest(NamedTuple):
    message: Any  # a ModelInferRequest, without the model's name and version
    binary_outputs: dict[str, bool]  # for those that say
    binary_by_default: bool

    def wants_binary(self, output: str) -> bool:
        return self.binary_outputs.get(output, self.binary_by_default)


def parse_body(data: bytes, json_length: str | None) -> ParsedBody:
    """`json_length` is the header's text, if it came."""
    length = len(data) if json_length is None else _json_length(json_length, len(data))
    return ParsedBody(_parse(data[:length]), data, length)


def read_rest_request(parsed: ParsedBody, reads_files: bool) -> RestRequest:
    """If the model `reads_files`, strings are base64, since JSON has no other way to hold one."""
    body, data, at = parsed
    request = message("ModelInferRequest")(id=body.id)
    for tensor in body.inputs:
        try:
            if (size := tensor.get("binary_data_size")) is None:
                raw = _json_contents(tensor, reads_files, body.get("content_type"))
            else:
                _check_binary_size(tensor, size, len(data) - at)
                raw = data[at : (at := at + size)]
        except InvalidInputError as error:
            raise InvalidInputError(f"the input {quoted(tensor.name)}: {error}") from None
        request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(raw)
    if at < len(data):
        raise InvalidInputError(
            f"the body: got {len(data) - at} bytes after the last tensor; expected none. Give each "
            "binary input its binary_data_size"
        )
    for name in OPTION_NAMES:
        if (value := body.get(name)) is not None:
            request.parameters[name].string_param = str(value)
    binary = {}
    for output in body.outputs or ():
        added = request.outputs.add(name=output.name)
        if output.get("classification"):
            added.parameters["classification"].bool_param = True
        if output.get("binary_data") is not None:
            binary[output.name] = _flag(output, "binary_data")
    return RestRequest(request, binary, _flag(body, "binary_data_output"))


def _json_length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19 and 0 < int(text) <= most):
        raise InvalidInputError(
            f"{JSON_LENGTH}: got {quoted(text)}; expected the size of the JSON that starts the "
            f"body, which has {most} bytes"
        )
    return int(text)


def _parse(text: bytes) -> _Body:
    if len(text) > UNCOUNTED_BYTES:
        check_json_counts(text)
    try:
        return _Body.model_validate(from_json(text.removeprefix(b"\xef\xbb\xbf")))
    except ValidationError as error:
        first = error.errors()[0]
    except ValueError as error:
        raise InvalidInputError(
            f"the body is not valid JSON: {error}. If binary tensors follow the JSON, give its "
            f"size in the header {JSON_LENGTH}"
        ) from None
    where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
    if first["type"] == "too_long":
        got, expected = len(first["input"]), f"at most {MAX_LIST_ITEMS} in one call"
        raise InvalidInputError(f"{where[1:]}: got {got}; expected {expected}")
    came = "none" if first["type"] == "missing" else quoted(first["input"])
    raise InvalidInputError(f"{where[1:] or 'the body'}: got {came}; expected the form {_EXAMPLE}")


def _json_contents(tensor: _Input, reads_files: bool, content_type: object) -> bytes:
    if tensor.data is None:
        raise InvalidInputError("got no values; expected data, or the parameter binary_data_size")
    is_base64 = reads_files or (tensor.get("content_type") or content_type) == "base64"
    return raw_contents(tensor.data, tensor.datatype, tensor.shape, is_base64)


def _check_binary_size(tensor: _Input, size: object, left: int) -> None:
    if tensor.data:
        raise InvalidInputError("got both data and binary_data_size; expected one of them")
    if type(size) is not int or not 0 <= size <= left:
        raise InvalidInputError(
            f"got the binary_data_size {quoted(size)}; expected a number of bytes, up to the "
            f"{left} that are left after the JSON, whose size is in the header {JSON_LENGTH}"
        )


def _flag(part: _Part, name: str) -> bool:
    if not isinstance(value := part.get(name), bool | None):
        raise InvalidInputError(f"parameters.{name}: got {quoted(value)}; expected true or false")
    return bool(value)
