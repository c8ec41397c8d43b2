"""Freeing a gRPC reply that its client never reads.

A client that answers pings but grants no flow-control window keeps its call for ever. grpcio can't
cancel a call from the server, and even an abort waits behind the unsent reply. So the connection's
socket is shut down, which gRPC takes as the client leaving.
"""

import asyncio
import ipaddress
import os
import socket
import stat
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

LARGE_REPLY_BYTES = 2**16  # a smaller reply fits in a stream's first flow-control window
_REPLY_SECONDS = 120


def limit_reply_time(context: Any, own_address: str) -> None:
    """Call it on the event loop, as a handler ends with much left to send."""
    loop = asyncio.get_running_loop()
    work = None, _disconnect, context.peer(), int(own_address.rpartition(":")[2])
    timer = loop.call_later(_REPLY_SECONDS, loop.run_in_executor, *work)
    context.add_done_callback(lambda _: timer.cancel())


def _disconnect(peer: str, own_port: int) -> None:
    """`peer` is like ipv4:10.0.0.1:5000. It does nothing on Windows, which has no /dev/fd."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):
                if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    continue
                # A copy of the descriptor, so that it can't become another socket meanwhile.
                with socket.socket(fileno=os.dup(descriptor)) as one:
                    if one.family not in (socket.AF_INET, socket.AF_INET6):
                        continue
                    theirs, ports = one.getpeername(), (int(port), own_port)
                    if (theirs[1], one.getsockname()[1]) == ports and _ip(theirs[0]) == _ip(host):
                        one.shutdown(socket.SHUT_RDWR)


def _ip(text: str) -> object:
    address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
