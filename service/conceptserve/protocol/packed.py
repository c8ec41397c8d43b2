"""NumPy arrays to and from the messages that hold one packed array.

On the wire such an array is its values' own bytes, so they are copied whole. Protobuf's containers
would make a Python object of each value.
"""

from functools import lru_cache
from typing import TypeVar

import numpy as np

from conceptserve.v1 import prediction_pb2 as pb

Packed = TypeVar("Packed", pb.Doubles, pb.Floats, pb.Integers, pb.Booleans)

_DTYPES = {pb.Doubles: "<f8", pb.Floats: "<f4", pb.Integers: "<u4", pb.Booleans: "?"}
LENGTH_DELIMITED = 2  # protobuf's wire type for texts, messages and packed arrays


def fill(message: Packed, values: np.ndarray) -> None:
    data = values.astype(_DTYPES[type(message)], copy=False).tobytes()
    message.SetInParent()
    message.MergeFromString(field_header(1, len(data)) + data)


def as_array(message: Packed) -> np.ndarray:
    """It is read-only."""
    dtype, count = np.dtype(_DTYPES[type(message)]), len(message.values)
    if not count:
        return np.empty(0, dtype)
    # However the values were sent, the library writes them packed, and before any unknown field.
    start = len(field_header(1, count * dtype.itemsize))
    return np.frombuffer(message.SerializeToString(), dtype, count, start)


@lru_cache(1024)
def field_header(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a length-delimited field."""
    return varint(number << 3 | LENGTH_DELIMITED) + varint(size)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
