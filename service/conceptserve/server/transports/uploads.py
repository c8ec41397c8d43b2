"""Limiting concurrent uploads, before a request's size and model are known."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

from conceptserve.errors import (
    ConceptServeError,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)

T = TypeVar("T")
_Task = asyncio.Task[Any]

MAX_UNREAD = 4096  # each holds no more than a stream's flow-control window of 64 KiB
_RECEIVE_SECONDS = 120
_CLOSING_SECONDS = 5
_TICKS_IN_SLOT = 4
_TICKS_BEHIND_SLOW = 10 * _TICKS_IN_SLOT  # the longest wait for a slot while senders are slow


class UploadLimiter:
    """Lets a few requests be read at a time. Use it only on the event loop.

    A slow sender loses its slot and continues in the background. Once there are `max_slow` slow
    senders, the next is refused. Those that wait behind a slow sender may be as slow, and only
    reading them would tell. So for a while the newest goes first, and the oldest are refused.

    One timer checks them all, since a timer for each would cost more than reading a row does. Time
    is counted in its ticks, so that a pause of the event loop doesn't make senders seem slow.
    """

    def __init__(self, slots: int, slot_seconds: float, max_slow: int) -> None:
        self._slots, self._max_slow = slots, max_slow
        self._tick_seconds = slot_seconds / _TICKS_IN_SLOT
        self._calls = self._now = self._newest_first_until = 0
        # Each of these three has the tick at which a task began to wait, or to read.
        self._waiting: OrderedDict[_Task, tuple[int, asyncio.Future[None]]] = OrderedDict()
        self._in_slot: dict[_Task, int] = {}
        self._slow: dict[_Task, int] = {}
        self._aborted: dict[_Task, ConceptServeError] = {}
        self._watching = False
        self._closes_at = math.inf

    async def receive(self, read: Callable[[], Awaitable[T]]) -> T:
        if self._calls >= MAX_UNREAD:
            raise OverloadedError(f"the server has {self._calls} requests that it has yet to read")
        task = asyncio.current_task()
        assert task is not None
        if not self._watching:
            self._watching = True
            task.get_loop().call_later(self._tick_seconds, self._tick)
        self._calls += 1
        try:
            if len(self._in_slot) < self._slots:
                self._in_slot[task] = self._now
            else:
                self._waiting[task] = self._now, (turn := task.get_loop().create_future())
                await turn
            return await read()
        except asyncio.CancelledError:
            if task in self._aborted and not task.uncancel():
                raise self._aborted[task] from None
            raise
        finally:
            self._calls -= 1
            if self._in_slot.pop(task, None) is None:
                self._waiting.pop(task, None)
                self._slow.pop(task, None)
                self._aborted.pop(task, None)
            elif self._waiting:
                self._fill_slots()

    def close(self) -> None:
        """Gives slow senders a few more seconds, so that a stalled one can't hold up the exit."""
        self._closes_at = monotonic() + _CLOSING_SECONDS

    def _fill_slots(self) -> None:
        while self._waiting and len(self._in_slot) < self._slots:
            task, (_, turn) = self._waiting.popitem(last=self._now < self._newest_first_until)
            if not turn.cancelled():
                self._in_slot[task] = self._now
                turn.set_result(None)

    def _tick(self) -> None:
        self._now = now = self._now + 1
        for task in [task for task, at in self._in_slot.items() if now - at > _TICKS_IN_SLOT]:
            self._newest_first_until = now + 2 * _TICKS_IN_SLOT
            if len(self._slow) < self._max_slow:
                self._slow[task] = self._in_slot.pop(task)
            else:
                why = f"the server has its limit of {self._max_slow} slow uploads"
                self._abort(task, OverloadedError(why))
        if now < self._newest_first_until:
            for task, (began, _) in list(self._waiting.items()):
                if now - began > _TICKS_BEHIND_SLOW:
                    self._abort(task, OverloadedError("the server is busy with slow uploads"))
        is_closed = monotonic() > self._closes_at
        for task, began in list(self._slow.items()):
            if is_closed or (now - began) * self._tick_seconds > _RECEIVE_SECONDS:
                why = f"the request took over {_RECEIVE_SECONDS} s to arrive"
                self._abort(task, DeadlineExceededError(why))
        self._fill_slots()
        self._watching = bool(self._calls)
        if self._watching:
            asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    def _abort(self, task: _Task, error: ConceptServeError) -> None:
        if self._closes_at < math.inf:
            error = UnavailableError("the server is stopping, and the request has not all arrived")
        for place in (self._waiting, self._in_slot, self._slow):
            place.pop(task, None)
        self._aborted[task] = error
        task.cancel()
