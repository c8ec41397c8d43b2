"""A JSON tensor's `data`, flat or nested, as the raw contents that gRPC would carry."""

import base64
from itertools import chain
from typing import Any

import numpy as np
from pydantic_core import to_json

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.protocol.limits import MAX_TENSOR_TEXTS, too_many
from conceptserve.server.transports.oip.tensors import layout_of, with_lengths

# By NumPy's kind of type. Some clients write a NaN as null.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, type(None)},
}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def raw_contents(data: object, datatype: str, shape: list[int], is_base64: bool) -> bytes:
    """`is_base64` says how to read the strings of a BYTES tensor. The caller checks the count."""
    layout, values = layout_of(datatype), _flattened(data, shape)
    if layout == "O":
        if len(values) > MAX_TENSOR_TEXTS:
            raise too_many("BYTES values", len(values), MAX_TENSOR_TEXTS)
        return with_lengths([_as_bytes(value, is_base64) for value in values])
    if wrong := set(map(type, values)) - _JSON_TYPES[np.dtype(layout).kind]:
        value = next(one for one in values if type(one) in wrong)
        raise InvalidInputError(f"got {quoted(value)} in its data; expected {datatype} values")
    try:
        with np.errstate(over="raise"):
            return np.array(values, layout).tobytes()
    except (OverflowError, FloatingPointError):
        raise InvalidInputError(
            f"got a number that {datatype} can't hold; expected {datatype} values"
        ) from None


def _flattened(data: object, shape: list[int]) -> list[Any]:
    values, sizes = [data], list[int]()
    while values and type(values[0]) is list:
        rows: list[Any] = values
        if set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1:
            raise InvalidInputError(
                "got rows of different lengths or depths; expected flat data, or data nested as "
                f"its shape {shape[:6]}"
            )
        sizes.append(len(rows[0]))
        values = rows[0] if len(rows) == 1 else [*chain.from_iterable(rows)]
    if len(sizes) == len(shape) > 1 and sizes != shape:  # its rows and columns may be swapped
        raise InvalidInputError(f"got data nested as {sizes[:6]}; expected its shape {shape[:6]}")
    return values


def _as_bytes(value: object, is_base64: bool) -> bytes:
    match value:
        case str(text):
            return _from_base64(text) if is_base64 else text.encode()
        case {"b64": str(text)}:
            return _from_base64(text)
        case int() | float() | None if not is_base64:  # a row may mix categories and numbers
            return b"" if value is None else to_json(value)
    expected = "base64" if is_base64 else "text"
    raise InvalidInputError(f"got {quoted(value)} in its data; expected strings of {expected}")


def _from_base64(text: str) -> bytes:
    """Either alphabet, with or without padding and line breaks."""
    if text.startswith("data:"):
        raise InvalidInputError("got a data URL; expected its base64 alone")
    data = text.encode().translate(_FROM_URL_SAFE, b"\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise InvalidInputError(
            f"got {quoted(text)}; expected a file's bytes in base64, or as binary data"
        ) from None
