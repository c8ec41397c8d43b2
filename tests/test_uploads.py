"""Senders that stall while their request is being read."""

import asyncio
import socket
import time
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection

import pytest

from conceptserve import Client, OverloadedError, UnavailableError
from conceptserve.server.transports import uploads
from raw_sockets import host_and_port
from servers import serving


def test_stalled_senders_are_limited_and_block_neither_others_nor_shutdown(monkeypatch):
    monkeypatch.setattr(uploads, "_CLOSING_SECONDS", 0)

    async def prompt():
        return "read"

    async def scenario():
        limiter, never = (
            uploads.UploadLimiter(slots=1, slot_seconds=0.01, max_slow=2),
            asyncio.Event(),
        )
        tasks = [asyncio.create_task(limiter.receive(never.wait)) for _ in range(3)]
        (extra,), slow = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with pytest.raises(OverloadedError, match="2 slow uploads"):
            await extra
        assert await limiter.receive(prompt) == "read"
        assert not any(task.done() for task in slow)
        limiter.close()
        errors = await asyncio.gather(*slow, return_exceptions=True)
        assert [type(error) for error in errors] == [UnavailableError] * 2

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_the_newest_goes_first_once_senders_are_slow_and_the_oldest_are_refused():
    reading = []

    async def stalled():
        reading.append("stalled")
        await asyncio.Event().wait()

    async def prompt():
        reading.append("prompt")

    async def scenario():
        limiter = uploads.UploadLimiter(slots=1, slot_seconds=0.01, max_slow=999)
        tasks = [asyncio.create_task(limiter.receive(stalled)) for _ in range(100)]
        await asyncio.create_task(limiter.receive(prompt))
        assert reading[:2] == ["stalled", "prompt"]
        with pytest.raises(OverloadedError, match="busy with slow uploads"):
            await tasks[1]

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_prompt_senders_are_read_in_order_even_if_the_loop_pauses_or_some_leave():
    order = []

    async def read(index):
        time.sleep(0.02)  # far longer than a slot
        await asyncio.sleep(0)
        order.append(index)

    async def scenario():
        limiter = uploads.UploadLimiter(slots=1, slot_seconds=0.004, max_slow=0)
        tasks = [asyncio.create_task(limiter.receive(partial(read, i))) for i in range(6)]
        await asyncio.sleep(0)
        tasks[2].cancel()
        tasks[0].cancel()
        await asyncio.wait(tasks)

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert order == [1, 3, 4, 5]


@pytest.mark.parametrize("declared", [100, 2**19, 2**24])
def test_stalled_http_senders_keep_no_call_waiting(directory, garment, monkeypatch, declared):
    monkeypatch.setattr(uploads.UploadLimiter, "_tick", lambda self: None)  # no slot is ever lost
    path = "/v1/models/fashion:predict"
    with serving(directory) as server, ExitStack() as stack:
        for _ in range(20):
            sender = stack.enter_context(socket.create_connection(host_and_port(server.http)))
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared}\r\n\r\n"
            sender.sendall(head.encode() + b"{")
        connection = HTTPConnection(*host_and_port(server.http), timeout=60)
        stack.callback(connection.close)
        for body in (garment, garment + bytes(2**18), garment + bytes(2**21), iter([garment])):
            connection.request("POST", path, body)
            with connection.getresponse() as reply:
                assert (reply.status, b'"label"' in reply.read()) == (200, True)
        with Client(server.grpc, timeout=60) as client:
            assert client.predict("fashion", garment).label
