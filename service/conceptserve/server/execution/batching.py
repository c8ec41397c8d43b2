"""Dynamic batching with no timer."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from conceptserve.runtime.priority import lower_thread_priority

Job = TypeVar("Job")
Result = TypeVar("Result")

_CLOSE_SECONDS = 5  # a stalled run must not hold up the exit
_MOST_LIGHT = 256
# gRPC takes in one call in about six turns of the loop. Idle turns take microseconds.
_IDLE_TURNS = 12


class _Waiting(NamedTuple, Generic[Job, Result]):
    job: Job
    size: int
    limit: int  # on the size of a batch that it shares
    future: asyncio.Future[Result | Exception]


class Batcher(Generic[Job, Result]):
    """Runs jobs on `lanes` threads. Each takes as a batch whatever arrived while all were busy.

    A single job therefore starts at once, and batches grow with the load. `process` gives one
    result for each job. If it raises, the error is the result of them all.

    Create it, and call `submit`, on the event loop.
    """

    def __init__(
        self, process: Callable[[list[Job]], Sequence[Result]], name: str, lanes: int = 1
    ) -> None:
        self._process = process
        self._name = name
        self._began: list[float | None] = []  # when each thread's batch began
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Waiting[Job, Result]] = deque()
        self._light: deque[_Waiting[Job, Result]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._lanes = self._running = 0
        self.set_lanes(lanes)

    def set_lanes(self, lanes: int) -> None:
        """A new version on another device may want more batches at once, or fewer."""
        with self._changed:
            self._lanes = lanes
        for lane in range(len(self._threads), lanes):
            self._began.append(None)
            thread = threading.Thread(target=self._work, args=[lane], name=self._name, daemon=True)
            self._threads.append(thread)
            thread.start()

    def running_since(self) -> list[float]:
        """When each batch that is now running began. Any thread may ask."""
        return [began for began in self._began if began is not None]

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def depth(self) -> int:
        with self._changed:
            return sum(one.size for one in self._waiting)

    def submit(self, job: Job, size: int, limit: int) -> asyncio.Future[Result | Exception]:
        """The job shares a batch up to a size of `limit`. Cancelling drops it until it starts."""
        future = self._loop.create_future()
        with self._changed:
            self._waiting.append(_Waiting(job, size, limit, future))
            self._changed.notify()
        return future

    def submit_light(self, job: Job, limit: int) -> asyncio.Future[Result | Exception]:
        """Runs a job of microseconds on the event loop, with the others that arrive with it.

        A thread would take each one singly, and spend longer waiting for the GIL than working.
        """
        if not self._light:
            self._loop.call_soon(self._run_light, 1, 0)
        self._light.append(_Waiting(job, 1, min(limit, _MOST_LIGHT), self._loop.create_future()))
        return self._light[-1].future

    async def close(self) -> None:
        """Finishes the queued jobs and ends the threads."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            await asyncio.to_thread(thread.join, max(deadline - monotonic(), 0))

    def _run_light(self, known: int, idle_turns: int) -> None:
        idle_turns = idle_turns + 1 if known == len(self._light) else 0
        if idle_turns < _IDLE_TURNS and len(self._light) < self._light[0].limit:
            self._loop.call_soon(self._run_light, len(self._light), idle_turns)
            return
        while batch := _take_batch(self._light):
            _deliver(batch, self._run(batch))

    def _work(self, lane: int) -> None:
        lower_thread_priority()
        while batch := self._next_batch():
            self._began[lane] = monotonic()
            # One wake-up of the loop for the whole batch.
            self._loop.call_soon_threadsafe(_deliver, batch, self._run(batch))
            self._began[lane] = None
            with self._changed:
                self._running -= 1
            del batch  # or it would keep a replaced model in memory

    def _next_batch(self) -> list[_Waiting[Job, Result]]:
        """Blocks until there is work. Empty once closed and drained."""
        with self._changed:
            while True:
                if self._running < self._lanes and (batch := _take_batch(self._waiting)):
                    self._running += 1
                    return batch
                if self._closed:  # a thread that is still running takes whatever is left
                    return []
                self._changed.wait()

    def _run(self, batch: list[_Waiting[Job, Result]]) -> Sequence[Result | Exception]:
        try:
            return self._process([one.job for one in batch])
        except Exception as error:
            return [error] * len(batch)


def _take_batch(queue: deque[_Waiting[Job, Result]]) -> list[_Waiting[Job, Result]]:
    batch: list[_Waiting[Job, Result]] = []
    size = limit = 0
    while queue and (not batch or size + queue[0].size <= min(limit, queue[0].limit)):
        one = queue.popleft()
        if not one.future.cancelled():  # read off the loop: at worst, a cancelled job runs
            size, limit = size + one.size, min(limit, one.limit) if batch else one.limit
            batch.append(one)
    return batch


def _deliver(batch: list[_Waiting[Job, Result]], outcomes: Sequence[Result | Exception]) -> None:
    for waiting, outcome in zip(batch, outcomes, strict=True):
        if not waiting.future.cancelled():
            waiting.future.set_result(outcome)
