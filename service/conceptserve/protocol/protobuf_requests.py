"""Serialised protobuf requests, checked and parsed."""

from google.protobuf.message import DecodeError, Message

from conceptserve.errors import InvalidInputError


def parse(kind: type[Message], body: bytes) -> Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidInputError(f"got bytes that are not a {kind.__name__}") from None
