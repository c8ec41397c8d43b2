"""Errors, each with its gRPC status. Their messages are written for users and safe to send."""

import difflib
import heapq
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from grpc import StatusCode

Fault = Literal["incomplete", "checksum", "format", "manifest", "replay", "device", "pin"]

_QUOTED_LENGTH = 60
# difflib takes up to cubic time in a name's length, so it gets the starts of a few likely names.
_COMPARED_LENGTH, _COMPARED_NAMES = 99, 100


class ConceptServeError(Exception):
    """The base of every error that conceptserve raises on purpose."""

    code = StatusCode.INTERNAL
    request_id = ""  # on a client: the id under which the server logged the call


class InvalidInputError(ConceptServeError, ValueError):
    """An input, option, data set or recipe can't be used as it is."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(ConceptServeError, LookupError):
    """There is no such model, version or concept."""

    code = StatusCode.NOT_FOUND


class UnavailableError(ConceptServeError):
    """The server can't be reached or isn't ready. The call is safe to repeat."""

    code = StatusCode.UNAVAILABLE


class UnauthenticatedError(ConceptServeError):
    """The server wants a bearer token, and the call had none that it knows."""

    code = StatusCode.UNAUTHENTICATED


class ForbiddenError(ConceptServeError):
    """The request came from another site's page, or under a Host that isn't the server's."""

    code = StatusCode.PERMISSION_DENIED


class OverloadedError(ConceptServeError):
    """The server is too busy for this call. It may have room in `retry_after` seconds."""

    code = StatusCode.RESOURCE_EXHAUSTED

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class LimitError(ConceptServeError):
    """The request or its reply is too large, or its deadline too short, for even an idle server."""

    code = StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceededError(ConceptServeError):
    """The server didn't answer within the client's timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class SumMismatchError(ConceptServeError):
    """An explanation's terms don't add up to its logit."""

    @classmethod
    def of(cls, total: float, logit: float, tolerance: float) -> Self:
        return cls(
            f"the explanation adds up to {total:.9g}, but the logit is {logit:.9g} "
            f"(tolerance {tolerance:.2g})"
        )


class BundleError(ConceptServeError):
    """A bundle is missing, damaged, or doesn't give the answers that it was exported with."""

    fault: Fault = "incomplete"
    summary = "it can't be read"  # the message without paths, which a client may be told

    @classmethod
    def at(cls, path: Path, fault: Fault, summary: str, cause: object = None) -> Self:
        error = cls(f"{path}: {summary}" + (f" ({cause})" if cause else ""))
        error.fault, error.summary = fault, summary
        return error


class DeviceError(ConceptServeError):
    """The requested device can't run models."""


def error_from_status(code: StatusCode, message: str) -> ConceptServeError:
    """Rebuilds, on the client, the error that a status stands for."""
    for kind in (
        InvalidInputError,
        NotFoundError,
        UnavailableError,
        UnauthenticatedError,
        LimitError,
        DeadlineExceededError,
    ):
        if kind.code == code:
            return kind(message)
    error = ConceptServeError(message)
    error.code = code
    return error


def quoted(value: object) -> str:
    """A user's value, cut short: gRPC replaces a long message with a different status."""
    text = repr(value[:_QUOTED_LENGTH] if isinstance(value, str | bytes) else value)
    return text if len(text) <= _QUOTED_LENGTH else text[: _QUOTED_LENGTH - 3] + "..."


def listed(names: Iterable[object], near: str = "", limit: int = 8) -> str:
    """A few of the valid names. If there are too many to show, those most like `near`."""
    names = list(names)
    if len(names) <= limit:
        return ", ".join(map(quoted, names))
    shown = _nearest(map(str, names), near[:_COMPARED_LENGTH], limit) if near else names[:limit]
    return f"{', '.join(map(quoted, shown))} and {len(names) - len(shown)} more"


def _nearest(names: Iterable[str], near: str, count: int) -> list[str]:
    starts, letters = (name[:_COMPARED_LENGTH] for name in names), set(near)
    likely = heapq.nsmallest(_COMPARED_NAMES, starts, key=lambda name: len(letters ^ set(name)))
    return difflib.get_close_matches(near, likely, count, 0)
