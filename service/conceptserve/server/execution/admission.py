"""Deciding, before any decoding, whether one model can take a call."""

import logging
from dataclasses import dataclass
from time import monotonic
from typing import Self

from conceptserve.errors import LimitError, OverloadedError
from conceptserve.protocol.limits import MB
from conceptserve.server.execution.latency import DecodingEstimate, LatencyEstimate
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.telemetry.metrics import Metrics

# Latency varies, and an answer that is just too late costs as much as one that is in time.
_HEADROOM = 1.5
_WARNING_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Backlog:
    inputs: int = 0
    searches: int = 0  # those of the inputs that ask for a counterfactual or suggestions
    bytes: float = 0


class Reservation:
    """An admitted call's part of the backlog, which it gives up at the end of a `with` block."""

    def __init__(self, owner: "Admission", backlog: _Backlog, call: Call, searches: bool) -> None:
        self._owner, self._backlog, self._size, self._searches = owner, backlog, call.size, searches
        self.remaining, self._bytes_each = 0, call.size / max(call.inputs, 1)
        owner.requests += 1
        owner.bytes += call.size
        self.finish(-call.inputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.remaining:
            self.finish(self.remaining)
        self._owner.requests -= 1
        self._owner.bytes -= self._size

    def finish(self, inputs: int) -> None:
        inputs = min(inputs, self.remaining)
        self.remaining -= inputs
        self._backlog.inputs -= inputs
        self._backlog.searches -= inputs * self._searches
        self._backlog.bytes -= inputs * self._bytes_each


class Admission:
    """One model's limits, so that overloading it doesn't affect the others. For the event loop.

    A call of more than `window` inputs is long. Long calls run one after another, `window` inputs
    at a time, and short calls run in between. Calls that need searches have a smaller window, and
    the long ones among them wait only for each other.
    """

    def __init__(self, name: str, settings: Settings, metrics: Metrics) -> None:
        self.requests = self.bytes = 0
        self.window = self.search_window = 1
        self.latency = LatencyEstimate(0, 1)
        self.decoding = DecodingEstimate()
        self._name, self._settings, self._decoders = name, settings, settings.cores
        self._short, self._long, self._long_searches = _Backlog(), _Backlog(), _Backlog()
        self._next_warning_at = 0.0
        self._refusals = {
            reason: metrics.refusals.labels(name, reason)
            for reason in ("deadline", "wait", "requests", "bytes")
        }

    def expected_wait(self, own: _Backlog | None = None) -> float:
        """Seconds until the model reaches a call that joins `own` now. By default it is short."""
        if not self.requests:
            return 0.0
        inputs: float = self._short.inputs
        searches: float = self._short.searches
        size = self._short.bytes
        if self._long.inputs or self._long_searches.inputs:
            windows = (self._long, self.window), (self._long_searches, self.search_window)
            for long, window in windows:
                share = 1 if long is own else min(1, window / max(long.inputs, 1))
                inputs += share * long.inputs
                searches += share * long.searches
                size += share * long.bytes
        decoding = self.decoding.expected(inputs, size) / self._decoders
        return max(self.latency.expected(inputs, searches), decoding)

    def reserve(self, call: Call, searches: bool = False) -> Reservation:
        """Raises if the call can't be taken."""
        if searches:
            backlog = self._long_searches if call.inputs > self.search_window else self._short
        else:
            backlog = self._long if call.inputs > self.window else self._short
        self._check(call, backlog)
        return Reservation(self, backlog, call, searches)

    def refusal(self, reason: str, why: str, own: _Backlog | None = None) -> OverloadedError:
        """Counts a refusal. Any thread may call it."""
        self._refusals[reason].inc()
        if (now := monotonic()) > self._next_warning_at:
            self._next_warning_at = now + _WARNING_SECONDS
            log.warning("%s is refusing calls: %s", self._name, why, extra={"model": self._name})
        # By then half of the queue has gone, and the model has not yet run out of work.
        after = min(max(self.expected_wait(own) / 2, 0.05), self._settings.max_queue_seconds)
        return OverloadedError(
            f"{self._name!r} is overloaded: {why}; retry in {after:.2f} s", after
        )

    def _check(self, call: Call, backlog: _Backlog) -> None:
        settings, inputs, left = self._settings, call.inputs, call.deadline - monotonic()
        own = self.latency.at_least(inputs)
        if own > call.timeout:
            self._refusals["deadline"].inc()
            raise LimitError(
                f"deadline: got {call.timeout:.3g} s, and {inputs} of this model's inputs take at "
                f"least {own:.3g} s; allow more time, or send fewer"
            )
        wait, limit = self.expected_wait(backlog), settings.max_queue_seconds
        if _HEADROOM * wait + own > left:
            why = f"the wait is about {wait:.2f} s, and the deadline is in {max(left, 0):.2f} s"
            raise self.refusal("deadline", why, backlog)
        if wait > limit:
            why = f"the wait is about {wait:.1f} s, over the limit of {limit:g}"
            raise self.refusal("wait", why, backlog)
        if self.requests >= settings.max_queue_requests:
            raise self.refusal("requests", f"it holds its limit of {self.requests} requests")
        if self.requests and self.bytes + call.size > settings.max_queue_mb * MB:
            raise self.refusal("bytes", f"it holds its limit of {settings.max_queue_mb} MiB")
