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
        self._waiting: deque[tuple[Job, asyncio.Future[Result]]] = deque()
        self._changed = threading.Condition()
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
        return len(self._waiting)

    def submit(self, jobs: Sequence[Job]) -> list[asyncio.Future[Result]]:
        """Queues jobs together. Cancelling a future drops its job, unless that has started."""
        futures: list[asyncio.Future[Result]] = [self._loop.create_future() for _ in jobs]
        with self._changed:
            self._waiting.extend(zip(jobs, futures, strict=True))
            self._changed.notify(-(-len(jobs) // self.max_batch))
        return futures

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
            jobs, futures = zip(*batch, strict=True)
            self._began[lane] = monotonic()
            # One wake-up of the loop for the whole batch.
            self._loop.call_soon_threadsafe(_deliver, futures, self._run(list(jobs)))
            self._began[lane] = None
            del batch, jobs, futures  # or they would keep a replaced model in memory

    def _next_batch(self) -> list[tuple[Job, asyncio.Future[Result]]]:
        """Blocks until there is work. Empty once closed and drained."""
        batch: list[tuple[Job, asyncio.Future[Result]]] = []
        with self._changed:
            while len(batch) < self.max_batch:
                if self._waiting:
                    job, future = self._waiting.popleft()
                    if not future.cancelled():  # read off the loop: at worst a job runs in vain
                        batch.append((job, future))
                elif batch or self._closed:
                    break
                else:
                    self._changed.wait()
        return batch

    def _run(self, jobs: list[Job]) -> Sequence[Result | Exception]:
        try:
            return self._process(jobs)
        except Exception as error:
            return [error] if len(jobs) == 1 else [self._run([job])[0] for job in jobs]


def _deliver(
    futures: Sequence[asyncio.Future[Result]], outcomes: Sequence[Result | Exception]
) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if future.cancelled():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
