"""Bounding the requests that are being received, whose size and model are not yet known."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from conceptserve.errors import DeadlineExceededError, OverloadedError

T = TypeVar("T")

_MAX_WAITING = 4096  # each holds no more than a stream's flow-control window of 64 KiB
_TURN_SECONDS = 1
_RECEIVE_SECONDS = 120


class Intake:
    """Lets a few requests be read at a time. Lives on the event loop.

    A slow sender loses its turn and reads on beside the others, so it can't hold them up.
    """

    def __init__(self, turns: int) -> None:
        self._turns = asyncio.Semaphore(turns)
        self._calls = 0

    async def receive(self, read: Callable[[], Awaitable[T]]) -> T:
        if self._calls >= _MAX_WAITING:
            raise OverloadedError(f"the server has {self._calls} requests that it has yet to read")
        self._calls += 1
        try:
            await self._turns.acquire()
            return await self._read_in_turn(read)
        finally:
            self._calls -= 1

    async def _read_in_turn(self, read: Callable[[], Awaitable[T]]) -> T:
        loop, held = asyncio.get_running_loop(), True

        def step_aside() -> None:
            nonlocal held
            held = False
            self._turns.release()
            limit.reschedule(loop.time() + _RECEIVE_SECONDS)

        timer = loop.call_later(_TURN_SECONDS, step_aside)
        try:
            async with asyncio.timeout(None) as limit:
                return await read()
        except TimeoutError:
            message = f"the request took over {_RECEIVE_SECONDS} s to arrive"
            raise DeadlineExceededError(message) from None
        finally:
            timer.cancel()
            if held:
                self._turns.release()
