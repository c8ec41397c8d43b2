"""Bounding the requests that are being received, whose size and model are not yet known."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from conceptserve.errors import (
    ConceptServeError,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)

T = TypeVar("T")

_MAX_WAITING = 4096  # each holds no more than a stream's flow-control window of 64 KiB
_RECEIVE_SECONDS = 120
_CLOSING_SECONDS = 5


class Intake:
    """Lets a few requests be read at a time. Lives on the event loop.

    A slow sender loses its turn and reads on beside the others, so it can't hold them up. Past
    `max_slow` of those, the next is refused.
    """

    def __init__(self, turns: int, turn_seconds: float, max_slow: int) -> None:
        self._turns = asyncio.Semaphore(turns)
        self._turn_seconds, self._max_slow = turn_seconds, max_slow
        self._calls = 0
        self._slow: set[asyncio.Timeout] = set()
        self._closes_at = math.inf

    async def receive(self, read: Callable[[], Awaitable[T]]) -> T:
        if self._calls >= _MAX_WAITING:
            raise OverloadedError(f"the server has {self._calls} requests that it has yet to read")
        self._calls += 1
        try:
            await self._turns.acquire()
            return await self._read_in_turn(read)
        finally:
            self._calls -= 1

    def close(self) -> None:
        """Gives slow senders a few more seconds, so that a stalled one can't hold up the exit."""
        self._closes_at = asyncio.get_running_loop().time() + _CLOSING_SECONDS
        for limit in self._slow:
            if not limit.expired():
                limit.reschedule(min(limit.when() or math.inf, self._closes_at))

    async def _read_in_turn(self, read: Callable[[], Awaitable[T]]) -> T:
        loop = asyncio.get_running_loop()

        def end_turn() -> None:
            if len(self._slow) < self._max_slow:
                self._slow.add(limit)
                self._turns.release()
                limit.reschedule(min(loop.time() + _RECEIVE_SECONDS, self._closes_at))
            else:
                limit.reschedule(loop.time())

        limit = asyncio.timeout(None)
        timer = loop.call_later(self._turn_seconds, end_turn)
        try:
            async with limit:
                return await read()
        except TimeoutError:
            raise self._too_slow(had_room=limit in self._slow) from None
        finally:
            timer.cancel()
            if limit in self._slow:
                self._slow.remove(limit)
            else:
                self._turns.release()

    def _too_slow(self, had_room: bool) -> ConceptServeError:
        if self._closes_at < math.inf:
            return UnavailableError("the server is stopping, and the request has not all arrived")
        if had_room:
            return DeadlineExceededError(f"the request took over {_RECEIVE_SECONDS} s to arrive")
        return OverloadedError(f"the server has its limit of {self._max_slow} slow uploads")
