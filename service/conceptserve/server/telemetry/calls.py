"""Each call's id and deadline, and the metrics and log line for its outcome."""

import asyncio
import logging
import math
import random
from time import monotonic, time

from conceptserve.errors import ConceptServeError, OverloadedError
from conceptserve.protocol.headers import REQUEST_ID_PATTERN
from conceptserve.server.telemetry.logs import Entry, log_together
from conceptserve.server.telemetry.metrics import UNKNOWN_MODEL, Metrics

_COUNTED = frozenset({"Predict", "PredictBatch", "PredictTable", "PredictStream", "ModelInfer"})
_FLUSH_SECONDS = 0.02

log = logging.getLogger(__name__)


class Call:
    """Created by a transport when the headers arrive. The service fills in the model later."""

    def __init__(self, protocol: str, method: str, request_id: str, timeout: float | None) -> None:
        self.protocol, self.method = protocol, method
        is_usable = request_id and REQUEST_ID_PATTERN.fullmatch(request_id)
        self.id = request_id if is_usable else f"{random.getrandbits(96):024x}"
        self.start = monotonic()
        self.set_timeout(math.inf if timeout is None else timeout)
        self.size = 0  # of the request, in bytes
        self.inputs = 1
        self.model, self.version = UNKNOWN_MODEL, 0

    def set_timeout(self, seconds: float) -> None:
        self.timeout, self.deadline = seconds, self.start + seconds


class CallTracker:
    """Counts the calls in progress on all transports, and records each one as it ends.

    Use it only on the event loop.
    """

    def __init__(self, metrics: Metrics) -> None:
        self.active = 0  # calls accepted and not yet answered
        self._metrics = metrics
        self._unlogged: list[tuple[Call, str, float, float]] = []

    def begin(self, protocol: str, method: str, request_id: str, timeout: float | None) -> Call:
        self.active += 1
        return Call(protocol, method, request_id, timeout)

    def end(self, call: Call, error: BaseException | None) -> None:
        """Counts and logs a call.

        An error's message is not logged, since it may quote the input.
        """
        self.active -= 1
        code, seconds = "OK" if error is None else _code(error), monotonic() - call.start
        if call.method in _COUNTED:
            self._metrics.count_request(call.model, code, seconds)
        # Refusals are logged only at debug level, since a line for each would add to the overload.
        if log.isEnabledFor(logging.DEBUG if isinstance(error, OverloadedError) else logging.INFO):
            if not self._unlogged:
                asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
            self._unlogged.append((call, code, seconds, time()))

    def flush(self) -> None:
        """Logs the ended calls together, which is much faster than logging each as it ends."""
        ended, self._unlogged = self._unlogged, []
        log_together(log, [_log_entry(*one) for one in ended])


def public_error(error: BaseException, call: Call) -> ConceptServeError:
    """The error to send to the client. The details of a crash go only to the log."""
    fields = {"request_id": call.id, "model": call.model}
    if not isinstance(error, ConceptServeError):
        log.error("a request failed", exc_info=error, extra=fields)
        return ConceptServeError(f"internal error; the server's log has the cause under {call.id}")
    if error.code == ConceptServeError.code:
        log.error("a request failed: %s", error, extra=fields)
    return error


def _log_entry(call: Call, code: str, seconds: float, ended_at: float) -> Entry:
    fields = {
        "request_id": call.id,
        "protocol": call.protocol,
        "method": call.method,
        "model": call.model,
        "version": call.version,
        "code": code,
        "seconds": round(seconds, 6),
        "bytes": call.size,
    }
    return ended_at, f"{call.method} {call.model} {code}", fields


def _code(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):  # the client left, or its deadline passed
        return "CANCELLED"
    return error.code.name if isinstance(error, ConceptServeError) else "INTERNAL"
