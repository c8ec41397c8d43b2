"""Accepting HTTP connections, and limiting their number and their time outside a call."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from itertools import takewhile
from ssl import SSLContext
from time import monotonic
from typing import Any

from aiohttp import web

from conceptserve.server.transports.open_files import max_connections

_FIRST_REQUEST_SECONDS = 30  # for the TLS handshake and the first request's headers
_KEEP_ALIVE_SECONDS = 75  # longer than the minute for which load balancers keep a connection
_REPLY_SECONDS = 120  # for the client to read a reply
_GRACE_SECONDS = 1  # a connection that has been idle for less is not closed to make room
_CHECK_SECONDS = 1
_RETRY_SECONDS = 0.02


class Connections(web.Server):
    """Use it only on the event loop. The handler calls `call_began` and `call_ended`.

    At its limit it closes the connection that has been idle longest. If all are in use, new ones
    wait in the system's backlog. It accepts them itself, since asyncio's server can't pause, and
    shows a connection only after its TLS handshake.
    """

    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> None:
        super().__init__(
            handle,
            handler_cancellation=True,
            access_log=None,
            logger=logging.Logger("http", logging.CRITICAL),  # it would log malformed requests
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            auto_decompress=False,  # a small body must not unpack past the limit
        )
        # Each is keyed by the connection's protocol.
        self._open: dict[object, asyncio.Task[None] | asyncio.Transport] = {}
        self._unused: dict[object, float] = {}  # when it was accepted, oldest first
        self._idle: dict[object, float] = {}  # when its last call ended, oldest first
        self._tasks: list[asyncio.Task[None]] = []

    def listen(self, listener: socket.socket, tls: SSLContext | None) -> None:
        listener.setblocking(False)
        listener.listen(1024)
        work = self._accept(listener, tls), self._close_overdue()
        self._tasks = list(map(asyncio.create_task, work))

    async def stop_listening(self) -> None:
        """After this the listening socket may be closed."""
        tasks = [*self._tasks, *(one for one in self._open.values() if type(one) is asyncio.Task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def call_began(self, protocol: object) -> None:
        if self._idle.pop(protocol, None) is None:
            self._unused.pop(protocol, None)

    def call_ended(self, protocol: object, now: float) -> None:
        if protocol in self._open:
            self._idle[protocol] = now

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if handler in self._open:
            self._open[handler] = transport

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    async def _accept(self, listener: socket.socket, tls: SSLContext | None) -> None:
        loop, limit = asyncio.get_running_loop(), max_connections()
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError as error:
                if not isinstance(error, ConnectionError):  # such as a lack of descriptors
                    await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                while len(self._open) >= limit:
                    await asyncio.sleep(0 if self._close_longest_idle() else _RETRY_SECONDS)
            except asyncio.CancelledError:
                accepted.close()
                raise
            protocol = self()
            self._unused[protocol] = monotonic()
            self._open[protocol] = loop.create_task(self._connect(protocol, accepted, tls))

    async def _connect(self, protocol: Any, sock: socket.socket, tls: SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
        except OSError:  # the handshake failed, and the loop has closed the socket
            self._forget(protocol)

    def _close_longest_idle(self) -> bool:
        oldest = [next(iter(group.items())) for group in (self._unused, self._idle) if group]
        protocol, since = min(oldest, key=lambda one: one[1], default=(None, monotonic()))
        if found := monotonic() - since > _GRACE_SECONDS:
            self._close(protocol)
        return found

    async def _close_overdue(self) -> None:
        """Aiohttp closes an idle connection itself, but then waits for the client to read."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for protocol in (
                *_older_than(_FIRST_REQUEST_SECONDS, self._unused),
                *_older_than(_REPLY_SECONDS, self._idle),
            ):
                self._close(protocol)

    def _close(self, protocol: object) -> None:
        if isinstance(connection := self._open[protocol], asyncio.Task):
            connection.cancel()
        else:
            connection.abort()
        self._forget(protocol)

    def _forget(self, protocol: object) -> None:
        for group in (self._open, self._unused, self._idle):
            group.pop(protocol, None)


def _older_than(seconds: float, group: dict[object, float]) -> list[object]:
    latest = monotonic() - seconds
    return list(takewhile(lambda protocol: group[protocol] < latest, group))
