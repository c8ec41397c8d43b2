"""Dynamic batching with no timer."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_CLOSE_SECONDS = 5  # a stalled run must not hold up the exit


class Batcher(Generic[Job, Result]):
    """Runs jobs on one thread, taking as a batch whatever arrived while it was busy.

    A lone job therefore starts at once, and batches grow with the load. `process` gives one
    result for each job; if it raises, the jobs are run again singly so that only the culprit fails.

    Create it, and call `submit`, on the event loop.
    """

    def __init__(
        self, process: Callable[[list[Job]], Sequence[Result]], max_batch: int, name: str
    ) -> None:
        self._process = process
        self.max_batch = max_batch
        self.busy_since: float | None = None  # when the batch that is running began
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Job, asyncio.Future[Result]]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def depth(self) -> int:
        return len(self._waiting)

    def submit(self, jobs: Sequence[Job]) -> list[asyncio.Future[Result]]:
        """Queues jobs together. Cancelling a future drops its job, unless that has started."""
        futures: list[asyncio.Future[Result]] = [self._loop.create_future() for _ in jobs]
        with self._changed:
            self._waiting.extend(zip(jobs, futures, strict=True))
            self._changed.notify()
        return futures

    async def close(self) -> None:
        """Finishes the queued jobs and ends the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        await asyncio.to_thread(self._thread.join, _CLOSE_SECONDS)

    def _work(self) -> None:
        while batch := self._next_batch():
            jobs, futures = zip(*batch, strict=True)
            self.busy_since = monotonic()
            # One wake-up of the loop for the whole batch.
            self._loop.call_soon_threadsafe(_deliver, futures, self._run(list(jobs)))
            self.busy_since = None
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
