"""Dynamic batching with no timer."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Generic, TypeVar

from conceptserve.runtime.priority import yield_to_the_loop

Job = TypeVar("Job")
Result = TypeVar("Result")
Submission = tuple[Sequence[Job], asyncio.Future[Sequence[Result | Exception]]]

_CLOSE_SECONDS = 5  # a stalled run must not hold up the exit


class Batcher(Generic[Job, Result]):
    """Runs jobs on `lanes` threads. Each takes as a batch whatever arrived while all were busy.

    A lone job therefore starts at once, and batches grow with the load. `process` gives one
    result for each job; if it raises, the jobs are run again singly so that only the culprit fails.

    Create it, and call `submit`, on the event loop.
    """

    def __init__(
        self,
        process: Callable[[list[Job]], Sequence[Result]],
        max_batch: int,
        name: str,
        lanes: int = 1,
    ) -> None:
        self._process = process
        self.max_batch = max_batch
        self._began: list[float | None] = [None] * lanes  # when each one's batch did
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Submission[Job, Result]] = deque()
        self._depth = 0
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=[lane], name=name, daemon=True)
            for lane in range(lanes)
        ]
        for thread in self._threads:
            thread.start()

    def running_since(self) -> list[float]:
        """When each batch that is now running began. Any thread may ask."""
        return [began for began in self._began if began is not None]

    def depth(self) -> int:
        return self._depth

    def submit(self, jobs: Sequence[Job]) -> asyncio.Future[Sequence[Result | Exception]]:
        """These jobs stay together in one batch. Cancelling drops them, unless it has started."""
        future: asyncio.Future[Sequence[Result | Exception]] = self._loop.create_future()
        with self._changed:
            self._waiting.append((jobs, future))
            self._depth += len(jobs)
            self._changed.notify()
        return future

    async def close(self) -> None:
        """Finishes the queued jobs and ends the threads."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            await asyncio.to_thread(thread.join, max(deadline - monotonic(), 0))

    def _work(self, lane: int) -> None:
        yield_to_the_loop()
        while batch := self._next_batch():
            self._began[lane] = monotonic()
            outcomes = self._run([job for jobs, _ in batch for job in jobs])
            # One wake-up of the loop for the whole batch.
            self._loop.call_soon_threadsafe(_deliver, batch, outcomes)
            self._began[lane] = None
            del batch, outcomes  # or they would keep a replaced model in memory

    def _next_batch(self) -> list[Submission[Job, Result]]:
        """Blocks until there is work. Empty once closed and drained."""
        batch: list[Submission[Job, Result]] = []
        room = self.max_batch
        with self._changed:
            while not batch and (self._waiting or not self._closed):
                if not self._waiting:
                    self._changed.wait()
                while self._waiting and (not batch or len(self._waiting[0][0]) <= room):
                    batch.append(self._waiting.popleft())
                    self._depth -= len(batch[-1][0])
                    if batch[-1][1].cancelled():  # read off the loop: at worst it runs in vain
                        batch.pop()
                    else:
                        room -= len(batch[-1][0])
        return batch

    def _run(self, jobs: list[Job]) -> Sequence[Result | Exception]:
        try:
            return self._process(jobs)
        except Exception as error:
            return [error] if len(jobs) == 1 else [self._run([job])[0] for job in jobs]


def _deliver(batch: list[Submission[Job, Result]], outcomes: Sequence[Result | Exception]) -> None:
    end = 0
    for jobs, future in batch:
        end += len(jobs)
        if not future.cancelled():
            future.set_result(outcomes[end - len(jobs) : end])
