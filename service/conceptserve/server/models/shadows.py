"""Running a second version on inputs that were already answered, and counting disagreements."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from time import monotonic
from typing import Any, NamedTuple

from conceptserve.batch_result import BatchResult
from conceptserve.decisions.outcomes import ANSWER_FIELDS
from conceptserve.inputs.raw import InputSource
from conceptserve.predictor import Predictor
from conceptserve.protocol.limits import MB
from conceptserve.runtime.priority import lower_thread_priority
from conceptserve.server.telemetry.metrics import Metrics

_MAX_CALLS, _MAX_BYTES = 64, 16 * MB  # waiting; one larger call may wait alone
_MAX_INPUTS = 256  # of one call, from its start
_ROWS_TOGETHER = 32  # which keep the interpreter's lock from the event loop for under a millisecond
_MOST_BUSY = 0.05  # the share of the time for which the thread may work
_LONGEST_REST_SECONDS = 30
_GATHER_SECONDS = 0.05  # so that the reply leaves first, and calls share a run
_SAME_VALUE = 0.1  # two numbers agree within this many of the label's standard deviations

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    """Two versions of one model."""

    live: Predictor
    other: Predictor
    candidate: int  # the version, which may be either of them


class _Call(NamedTuple):
    pair: Pair
    inputs: InputSource
    results: Sequence[BatchResult]
    size: int


class _Input(NamedTuple):
    call: _Call
    position: int
    answer: Any


class Shadows:
    """`offer` is for the event loop and never waits. All the work is on one low-priority thread.

    A low priority alone is not enough, since the thread competes for the interpreter's lock and
    for a GPU. So it also rests after each run, and what doesn't fit in its queue is dropped.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._waiting: deque[_Call] = deque()
        self._bytes_added = self._bytes_done = 0  # each has one writer, so they need no lock
        self._has_work, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._last_crash = ""

    def offer(
        self, pair: Pair, inputs: InputSource, results: Sequence[BatchResult], size: int
    ) -> None:
        """`size` is the bytes that the inputs and the results keep in memory."""
        held = self._bytes_added - self._bytes_done
        if len(self._waiting) >= _MAX_CALLS or (held and held + size > _MAX_BYTES):
            self.drop(pair, results)
            return
        self._bytes_added += size
        self._waiting.append(_Call(pair, inputs, results, size))
        if not self._has_work.is_set():
            self._has_work.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="shadow", daemon=True)
            self._thread.start()

    def drop(self, pair: Pair, results: Sequence[BatchResult]) -> None:
        self._count(pair, "dropped", sum([len(result.rows) for result in results]))

    def close(self) -> None:
        """Waits briefly for a run in progress, and abandons the rest."""
        self._closed.set()
        self._has_work.set()
        if self._thread:
            self._thread.join(5)

    def _work(self) -> None:
        lower_thread_priority()
        while not self._closed.is_set():
            self._has_work.wait()
            self._closed.wait(_GATHER_SECONDS)
            self._has_work.clear()
            self._compare_waiting()

    def _compare_waiting(self) -> None:
        calls = [self._waiting.popleft() for _ in range(len(self._waiting))]
        calls.sort(key=lambda call: (id(call.pair.live), id(call.pair.other), call.pair.candidate))
        for pair, own in groupby(calls, lambda call: call.pair):
            inputs = (one for call in own for one in self._answered_inputs(call))
            step = 1 if pair.other.kind.is_heavy else min(pair.other.max_batch, _ROWS_TOGETHER)
            while not self._closed.is_set():
                began = monotonic()
                if not (some := list(islice(inputs, step))):
                    break
                self._compare(pair, some)
                rest = (monotonic() - began) * (1 / _MOST_BUSY - 1)
                self._closed.wait(min(rest, _LONGEST_REST_SECONDS))
        self._bytes_done += sum(call.size for call in calls)

    def _answered_inputs(self, call: _Call) -> Iterator[_Input]:
        answers = (one for result in call.results for one in _answers(result, call.pair.live))
        left = sum(len(result.rows) for result in call.results)
        for position, answer in enumerate(islice(answers, _MAX_INPUTS)):
            if not isinstance(answer, Exception):
                left -= 1
                yield _Input(call, position, answer)
        if left:
            self._count(call.pair, "dropped", left)

    def _compare(self, pair: Pair, inputs: list[_Input]) -> None:
        other, outcomes = pair.other, Counter[str]()
        try:
            options = other.options.check({"top_k": 1, "omit_similarity_maps": True})
            raws = [one.call.inputs[one.position : one.position + 1] for one in inputs]
            results = other.predict([(other.kind.decode(raw), options) for raw in raws])
            answers = [_answers(result, other)[0] for result in results]
        except Exception as crash:  # its text may quote an input, which is never logged
            answers = [crash] * len(inputs)
            if self._last_crash != (kind := type(crash).__name__):
                self._last_crash = kind
                log.warning("a shadow run of %s raised %s", other.bundle.name, kind)
        margin = _SAME_VALUE * pair.live.bundle.manifest.target.scale
        for (*_, live), answer in zip(inputs, answers, strict=True):
            if isinstance(answer, Exception):
                outcomes["failed"] += 1
            elif isinstance(live, float) and isinstance(answer, float):
                differences = self._metrics.compared_differences
                differences.labels(other.bundle.name, pair.candidate).inc(abs(live - answer))
                outcomes["agreed" if abs(live - answer) <= margin else "disagreed"] += 1
            else:
                outcomes["agreed" if live == answer else "disagreed"] += 1
        for outcome in ("agreed", "disagreed", "failed"):  # so that a rate of zero shows as zero
            self._count(pair, outcome, outcomes[outcome])

    def _count(self, pair: Pair, outcome: str, inputs: int) -> None:
        self._metrics.comparisons.labels(pair.live.bundle.name, pair.candidate, outcome).inc(inputs)


def _answers(result: BatchResult, predictor: Predictor) -> list[Any]:
    """For each input its class, its set of labels, its number or its error."""
    field = ANSWER_FIELDS[predictor.bundle.manifest.target.task]
    values = result.values(result.column(field)) if result.rows else []
    return result.in_order([frozenset(one) if type(one) is tuple else one for one in values])
