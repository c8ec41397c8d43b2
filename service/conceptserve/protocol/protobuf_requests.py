"""Serialised protobuf requests, counted and then parsed.

Two bytes on the wire can become a message of forty in memory. So a large request's lists are
counted in its bytes, before the library builds them.
"""

from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message

from conceptserve.errors import InvalidInputError
from conceptserve.protocol import limits

_LIMITS = {
    "conceptserve.v1.PredictBatchRequest.inputs": limits.MAX_BATCH_INPUTS,
    "inference.InferTensorContents.bytes_contents": limits.MAX_TENSOR_TEXTS,
}
_SMALL_BYTES = 2 * limits.MAX_INTERVENTIONS  # too few to pass any limit
_MOST_STEPS = 200_000  # counting blocks the event loop, for about a microsecond a step
_LEAST_BYTES_EACH = 3  # an item's tag, its length and one byte of content
_MOST_DEPTH = 100  # the library refuses what is deeper
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def parse(kind: type[Message], body: bytes) -> Message:
    if len(body) > limits.UNCOUNTED_BYTES:
        _check_counts(kind.DESCRIPTOR, body)
    try:
        message = kind.FromString(body)
    except DecodeError:
        raise InvalidInputError(f"got bytes that are not a {kind.__name__}") from None
    if len(body) > _SMALL_BYTES:
        limits.check_interventions(len(getattr(message, "interventions", ())))
    return message


class _Layout(NamedTuple):
    """What counting needs to know about a type of message."""

    fields: dict[int, Any]  # by number
    limits: dict[int, int]  # of its own lists of messages or texts, by number
    item_tags: bytes  # the first byte of any item of such a list, at any depth


class _Walk:
    """Steps through the fields of one body. Malformed bytes raise IndexError or DecodeError."""

    def __init__(self, body: bytes) -> None:
        self._body, self._steps = body, 0

    def through(self, kind: Any, at: int, end: int, depth: int = 0) -> bool:
        """Raises if a list is too long. Returns False if it ran out of steps."""
        layout, counts = _layout(kind), Counter[int]()
        if not layout.item_tags or (depth and self._has_few_items(layout, at, end)):
            return True
        while at < end:
            tag, at = self._varint(at)
            number, wire_type = tag >> 3, tag & 7
            self._steps += 1
            if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
                return False
            if wire_type == _VARINT:
                at = self._varint(at)[1]
            elif wire_type != _LENGTH_DELIMITED:
                at += _FIXED_BYTES.get(wire_type, 0)  # a group's tags have no content
            else:
                size, start = self._varint(at)
                if (at := start + size) > end:
                    raise DecodeError
                field = layout.fields.get(number)
                if limit := layout.limits.get(number):
                    counts[number] += 1
                    if counts[number] > limit:
                        raise limits.too_many(_name(field), f"over {limit}", limit)
                inner = field and field.message_type
                if inner and size and not self.through(inner, start, at, depth + 1):
                    return False
        return True

    def _has_few_items(self, layout: _Layout, start: int, end: int) -> bool:
        """Spares an ordinary row or column the walk, by counting bytes that might be tags."""
        if not layout.limits:
            return False
        most = 2 * min(layout.limits.values())  # a row's cell and its name have the same tag
        found = sum([self._body.count(tag, start, end) for tag in layout.item_tags])
        return found <= min(most, (end - start) // _LEAST_BYTES_EACH)

    def _varint(self, at: int) -> tuple[int, int]:
        """The number, and the position after it."""
        if (byte := self._body[at]) < 128:
            return byte, at + 1
        number = 0
        for place in range(10):
            byte = self._body[at + place]
            number |= (byte & 127) << 7 * place
            if byte < 128:
                return number, at + place + 1
        raise DecodeError


def _check_counts(kind: Any, body: bytes) -> None:
    try:
        if _Walk(body).through(kind, 0, len(body)):
            return
    except (IndexError, DecodeError):
        raise InvalidInputError(f"got bytes that are not a {kind.name}") from None
    items = len(body) - len(body.translate(None, _layout(kind).item_tags))
    if items * (_LEAST_BYTES_EACH - 0.5) > len(body):  # over half have no content
        raise InvalidInputError(
            f"got about {items} values, most of them empty; expected at most {_MOST_STEPS} of "
            "those in one call. Send fewer inputs or columns"
        )


@cache
def _layout(kind: Any) -> _Layout:
    kinds, numbers = [kind], set[int]()
    for one in kinds:  # it grows until it has every type of message inside
        numbers.update(field.number for field in _lists(one))
        inside = {field.message_type for field in one.fields}
        kinds.extend(inside - {None, *kinds})
    # A tag may be padded to several bytes, which sets the top bit of the first.
    tags = {number << 3 & 127 | _LENGTH_DELIMITED | top for number in numbers for top in (0, 128)}
    own = {field.number: _limit(field) for field in _lists(kind)}
    return _Layout(dict(kind.fields_by_number), own, bytes(tags))


def _lists(kind: Any) -> list[Any]:
    """Lists of numbers are left out, since they take little more memory than they do bytes."""
    return [
        field
        for field in kind.fields
        if field.is_repeated
        and field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES)
    ]


def _limit(field: Any) -> int:
    if field.name == "interventions":
        return limits.MAX_INTERVENTIONS
    return _LIMITS.get(field.full_name, limits.MAX_LIST_ITEMS)


def _name(field: Any) -> str:
    names = {"fields": "a row's cells", "values": "a column's or a list's values"}
    return names.get(field.name, str(field.name))
