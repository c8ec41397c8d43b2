"""Errors, each with its gRPC status. Their messages are written for users and safe to send."""

import difflib
from collections.abc import Iterable

from grpc import StatusCode


class ConceptServeError(Exception):
    """The base of every error that conceptserve raises on purpose."""

    code = StatusCode.INTERNAL


class InvalidInputError(ConceptServeError, ValueError):
    """An input, option, data set or recipe can't be used as it is."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(ConceptServeError, LookupError):
    """There is no such model, version or concept."""

    code = StatusCode.NOT_FOUND


class UnavailableError(ConceptServeError):
    """The server can't be reached or isn't ready. The call is safe to repeat."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceededError(ConceptServeError):
    """The server didn't answer within the client's timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class SumMismatchError(ConceptServeError):
    """An explanation's terms don't add up to its logit."""


class BundleError(ConceptServeError):
    """A bundle is missing, damaged, or doesn't give the answers that it was exported with."""


class DeviceError(ConceptServeError):
    """The requested device can't run models."""


def error_from_status(code: StatusCode, message: str) -> ConceptServeError:
    """Rebuilds, on the client, the error that a status stands for."""
    for kind in (InvalidInputError, NotFoundError, UnavailableError, DeadlineExceededError):
        if kind.code == code:
            return kind(message)
    error = ConceptServeError(message)
    error.code = code
    return error


def quoted(value: object) -> str:
    """A user's value, cut short: gRPC replaces a long message with a different status."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def listed(names: Iterable[object], near: str = "", limit: int = 8) -> str:
    """A few of the valid names. If there are too many to show, those most like `near`."""
    names = list(names)
    if len(names) <= limit:
        return ", ".join(map(quoted, names))
    if near:
        shown: list[object] = [*difflib.get_close_matches(near[:99], map(str, names), limit, 0)]
    else:
        shown = names[:limit]
    return f"{', '.join(map(quoted, shown))} and {len(names) - limit} more"
