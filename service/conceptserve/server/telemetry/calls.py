"""Each call's id and deadline, and the metrics, log line and spans for its outcome."""

import asyncio
import logging
import math
import random
from collections.abc import Mapping
from time import monotonic, time
from typing import TYPE_CHECKING

from conceptserve.errors import ConceptServeError, OverloadedError
from conceptserve.protocol.headers import REQUEST_ID_PATTERN
from conceptserve.server.telemetry.logs import Entry, log_together
from conceptserve.server.telemetry.metrics import UNKNOWN_MODEL, Metrics
from conceptserve.server.telemetry.stages import Stages
from conceptserve.server.telemetry.tracing import start_tracing

if TYPE_CHECKING:
    from conceptserve.server.telemetry.spans import CallTrace

_COUNTED = frozenset({"Predict", "PredictBatch", "PredictTable", "PredictStream", "ModelInfer"})
_FLUSH_SECONDS = 0.02

log = logging.getLogger(__name__)


class Call:
    """Created by a transport when the headers arrive. The service fills in the model later."""

    trace: "CallTrace | None" = None  # set while tracing is on
    stages: Stages | None = None  # set if the call is sampled as well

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
        self._tracer = start_tracing()

    def begin(
        self,
        protocol: str,
        method: str,
        request_id: str,
        timeout: float | None,
        headers: Mapping[str, str] | None = None,
    ) -> Call:
        """`headers` may name the caller's trace."""
        self.active += 1
        call = Call(protocol, method, request_id, timeout)
        if self._tracer:
            call.trace = self._tracer.begin(protocol, method, headers or {})
            call.stages = call.trace.stages
        return call

    def end(self, call: Call, error: BaseException | None, http_status: int = 0) -> None:
        """Counts and logs a call.

        An error's message is not logged, since it may quote the input.
        """
        self.active -= 1
        code, seconds = "OK" if error is None else _code(error), monotonic() - call.start
        if call.method in _COUNTED:
            self._metrics.count_request(call.model, code, seconds)
        if call.trace:
            call.trace.end(code, http_status, _span_attributes(call, code))
        # Refusals are logged only at debug level, since a line for each would add to the overload.
        # So is an open explorer page's check for new versions.
        is_routine = isinstance(error, OverloadedError) or call.method == "Watch"
        if log.isEnabledFor(logging.DEBUG if is_routine else logging.INFO):
            if not self._unlogged:
                asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._log_ended)
            self._unlogged.append((call, code, seconds, time()))

    def flush(self) -> None:
        """Writes the last log lines and spans. Call it once, when no calls remain."""
        self._log_ended()
        if self._tracer:
            self._tracer.close()

    def _log_ended(self) -> None:
        """Logs the ended calls together, which is much faster than logging each as it ends."""
        ended, self._unlogged = self._unlogged, []
        log_together(log, [_log_entry(*one) for one in ended])


def public_error(error: BaseException, call: Call) -> ConceptServeError:
    """The error to send to the client. The details of a crash go only to the log."""
    fields = {"request_id": call.id, "model": call.model}
    if call.trace:
        fields["trace_id"] = call.trace.id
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
    if call.trace:
        fields["trace_id"] = call.trace.id
    return ended_at, f"{call.method} {call.model} {code}", fields


def _span_attributes(call: Call, code: str) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {"request_id": call.id, "code": code, "bytes": call.size}
    if call.model != UNKNOWN_MODEL:
        attributes["model"] = call.model
    if call.version:
        attributes["version"] = call.version
        if call.method in _COUNTED:
            attributes["inputs"] = call.inputs
    return attributes


def _code(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):  # the client left, or its deadline passed
        return "CANCELLED"
    return error.code.name if isinstance(error, ConceptServeError) else "INTERNAL"
