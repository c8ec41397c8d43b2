"""Counting a request's tensors before any value is unpacked."""

import math
from typing import Any

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.predictor import Predictor
from conceptserve.protocol.json_counts import structure
from conceptserve.protocol.limits import (
    MAX_BATCH_INPUTS,
    MAX_JSON_CONTAINERS,
    MAX_TENSOR_CELLS,
    too_many,
)


def check_counts(request: Any, predictor: Predictor) -> None:
    """Unpacked, a value of one byte may take a hundred. Shapes that are invalid fail later."""
    width, cells = len(predictor.kind.columns), 0
    for tensor in request.inputs:
        shape = tensor.shape[:6]
        cells += (count := abs(math.prod(shape)))
        held = max((len(values) for _, values in tensor.contents.ListFields()), default=0)
        if held > max(count, MAX_BATCH_INPUTS):
            raise InvalidInputError(
                f"the input {quoted(tensor.name)}: got {held} values; expected {count}, for the "
                f"shape {shape}"
            )
        if width and held > MAX_BATCH_INPUTS * width:
            rows = math.ceil(held / width) if len(request.inputs) == 1 else held
            raise too_many("inputs", rows, MAX_BATCH_INPUTS)
    if len(request.inputs) > 1 and cells > MAX_TENSOR_CELLS:
        raise too_many("the values of all the columns' tensors", cells, MAX_TENSOR_CELLS)


def check_json_counts(text: bytes) -> None:
    """A tensor's array may be longer than any in the native calls, so the total is limited."""
    marks = structure(text)
    if (count := marks.count(b"{") + marks.count(b"[")) > MAX_JSON_CONTAINERS:
        raise InvalidInputError(
            f"the body: got {count} objects and arrays; expected at most {MAX_JSON_CONTAINERS}. "
            "Send each tensor's data flat, or as binary data"
        )
    if (count := marks.count(b",") + 1) > MAX_TENSOR_CELLS:
        raise InvalidInputError(
            f"the body: got {count} JSON values; expected at most {MAX_TENSOR_CELLS}. Send fewer "
            "inputs, images as files, or the tensors as binary data"
        )
