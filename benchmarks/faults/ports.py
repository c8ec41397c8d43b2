"""Ports for servers that start later, or start again."""

import socket
import sys
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """A free port that the system gives to no other program, even while no server listens on it.

    A server can bind it with SO_REUSEADDR. Only Linux allows that, so elsewhere it isn't held.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
