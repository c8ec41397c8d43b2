"""The protocol's tensors as NumPy arrays, and back."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from conceptserve.errors import InvalidInputError, listed, quoted

# Each datatype's NumPy layout in raw contents, and its field in typed contents.
_DATATYPES = {
    "BOOL": ("?", "bool_contents"),
    **{f"INT{8 * size}": (f"<i{size}", "int_contents") for size in (1, 2, 4)},
    **{f"UINT{8 * size}": (f"<u{size}", "uint_contents") for size in (1, 2, 4)},
    "INT64": ("<i8", "int64_contents"),
    "UINT64": ("<u8", "uint64_contents"),
    "FP16": ("<f2", "fp32_contents"),
    "FP32": ("<f4", "fp32_contents"),
    "FP64": ("<f8", "fp64_contents"),
    "BYTES": ("O", "bytes_contents"),
}
_MAX_RAW_ELEMENTS = 2**20  # of a BYTES tensor; enough for the largest batch of 256 columns


def read_inputs(request: Any) -> dict[str, np.ndarray]:
    """The input tensors by name. A BYTES tensor becomes an array of objects."""
    raws = request.raw_input_contents
    if raws and len(raws) != len(request.inputs):
        raise InvalidInputError(
            f"raw_input_contents: got {len(raws)} for {len(request.inputs)} inputs; expected one "
            "for each, or none"
        )
    arrays = {}
    for index, tensor in enumerate(request.inputs):
        try:
            if tensor.name in arrays:
                raise InvalidInputError("got it a second time; expected each input once")
            arrays[tensor.name] = _array(tensor, raws[index] if raws else None)
        except InvalidInputError as error:
            raise InvalidInputError(f"the input {quoted(tensor.name)}: {error}") from None
    return arrays


def datatype_of(dtype: str) -> str:
    return next(name for name, (layout, _) in _DATATYPES.items() if np.dtype(layout) == dtype)


def layout_of(datatype: str) -> str:
    if datatype not in _DATATYPES:
        expected = listed(_DATATYPES, limit=len(_DATATYPES))
        raise InvalidInputError(f"got the datatype {quoted(datatype)}; expected {expected}")
    return _DATATYPES[datatype][0]


def add_output(response: Any, name: str, datatype: str, values: object) -> None:
    """Adds a tensor as raw contents, the only form in which tritonclient reads numbers."""
    array = as_array(datatype, values)
    response.outputs.add(name=name, datatype=datatype, shape=array.shape)
    response.raw_output_contents.append(as_raw(array))


def as_array(datatype: str, values: object) -> np.ndarray:
    return np.asarray(values, layout_of(datatype))


def as_raw(array: np.ndarray) -> bytes:
    if array.dtype == object:
        return with_lengths(text.encode() for text in array.flat)
    return array.tobytes()


def with_lengths(elements: Iterable[bytes]) -> bytes:
    """The raw contents of a BYTES tensor."""
    return b"".join([len(one).to_bytes(4, "little") + one for one in elements])


def _array(tensor: Any, raw: bytes | None) -> np.ndarray:
    layout, shape = layout_of(tensor.datatype), tuple(tensor.shape[:6])
    if len(shape) > 5 or min(shape, default=1) < 1:
        raise InvalidInputError(f"got the shape {list(shape)}; expected up to 5 sizes of 1 or more")
    count = math.prod(shape)
    if raw is not None and layout == "O" and count > _MAX_RAW_ELEMENTS:
        raise InvalidInputError(
            f"got the shape {list(shape)}; expected at most {_MAX_RAW_ELEMENTS:,} BYTES values. "
            "Send fewer inputs, or one tensor for each column"
        )
    try:
        if raw is None:
            field = _DATATYPES[tensor.datatype][1]
            with np.errstate(over="raise"):  # FP16 arrives in a field of float32
                array = np.array(getattr(tensor.contents, field)[:], layout)
        elif layout == "O":
            array = np.array(list(_elements(raw, count)), layout)
        else:
            array = np.frombuffer(raw, layout)
    except (ValueError, OverflowError, FloatingPointError):
        raise InvalidInputError(f"got contents that are not {tensor.datatype} values") from None
    if array.size != count:
        more = " or more" * (raw is not None and layout == "O" and array.size > count)
        raise InvalidInputError(
            f"got {array.size} values{more}; expected {count}, for the shape {list(shape)}"
        )
    return array.reshape(shape)


def _elements(raw: bytes, most: int) -> Iterator[bytes]:
    end = 0
    for _ in range(most + 1):  # read one extra, to detect a wrong shape
        if end == len(raw):
            return
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise ValueError("an element runs past the end")
        yield raw[start:end]
