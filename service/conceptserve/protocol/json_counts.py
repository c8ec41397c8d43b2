"""Counting the values in a JSON body before they are built, at about twenty times their size."""

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.protocol import limits

_OTHER_BYTES = bytes(set(range(256)) - set(b'"{}[],'))


def check_counts(body: bytes) -> None:
    """Raises if it has too many objects and arrays, or one that is too long."""
    marks = structure(body)
    if (count := marks.count(b"{") + marks.count(b"[")) > limits.MAX_JSON_CONTAINERS:
        raise InvalidInputError(
            f"the body: got {count} objects and arrays; expected at most "
            f"{limits.MAX_JSON_CONTAINERS}. Send at most {limits.MAX_BATCH_INPUTS} inputs and "
            f"{limits.MAX_INTERVENTIONS} interventions, with no list or object in a cell"
        )
    if b"," * limits.MAX_LIST_ITEMS in marks:
        limit = limits.MAX_LIST_ITEMS
        raise limits.too_many("a row's cells or an array's values", f"over {limit}", limit)


def structure(body: bytes) -> bytes:
    """The brackets and commas that are outside strings."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(None, _OTHER_BYTES).replace(b'""', b"")
    if b'"' not in marks:
        return marks
    codes = np.frombuffer(marks, np.uint8)
    is_quote = codes == ord('"')
    return bytes(codes[~(np.logical_xor.accumulate(is_quote) | is_quote)])
