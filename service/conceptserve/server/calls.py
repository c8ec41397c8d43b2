"""One call as every transport sees it: its identity, its outcome, and what is kept of both."""

import asyncio
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from conceptserve.errors import ConceptServeError, OverloadedError
from conceptserve.server.metrics import UNKNOWN_MODEL, Metrics
from conceptserve.wire import REQUEST_ID_PATTERN

log = logging.getLogger(__name__)


class Call:
    """A transport makes one as the headers arrive. The core adds the model once it is known."""

    def __init__(self, method: str, request_id: str, timeout: float | None) -> None:
        self.method = method
        self.id = request_id if REQUEST_ID_PATTERN.fullmatch(request_id) else os.urandom(12).hex()
        self.start = monotonic()
        self.timeout = math.inf if timeout is None else timeout
        self.deadline = self.start + self.timeout
        self.size = 0  # of the request, in bytes
        self.inputs = 1
        self.model, self.version = UNKNOWN_MODEL, 0


@contextmanager
def recorded(call: Call, metrics: Metrics) -> Iterator[None]:
    """Counts and logs a call. Never an error's message, which may quote the input."""
    code, level = "INTERNAL", logging.INFO
    try:
        yield
        code = "OK"
    except ConceptServeError as error:
        code = error.code.name
        if isinstance(error, OverloadedError):  # a line each would add to the overload
            level = logging.DEBUG
        raise
    except asyncio.CancelledError:  # the client left, or its deadline passed
        code = "CANCELLED"
        raise
    finally:
        seconds = monotonic() - call.start
        if call.method.startswith("Predict"):
            metrics.requests.labels(call.model, code).inc()
            metrics.request_seconds.labels(call.model).observe(seconds)
        if log.isEnabledFor(level):
            fields = {
                "request_id": call.id,
                "method": call.method,
                "model": call.model,
                "version": call.version,
                "code": code,
                "seconds": round(seconds, 6),
                "bytes": call.size,
            }
            log.log(level, "%s %s %s", call.method, call.model, code, extra=fields)


def public_error(error: BaseException, call: Call) -> ConceptServeError:
    """What a client may be told. The details of a crash go only to the log."""
    fields = {"request_id": call.id, "model": call.model}
    if not isinstance(error, ConceptServeError):
        log.error("a request failed", exc_info=error, extra=fields)
        return ConceptServeError(f"internal error; the server's log has the cause under {call.id}")
    if error.code == ConceptServeError.code:
        log.error("a request failed: %s", error, extra=fields)
    return error
