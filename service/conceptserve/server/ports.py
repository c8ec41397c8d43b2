"""Where a server listens."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from conceptserve.errors import ConceptServeError
from conceptserve.server.settings import Settings


@dataclass(frozen=True)
class Addresses:
    grpc: str
    metrics: str
    http: str = ""

    def announcement(self) -> str:
        text = f"ready: gRPC at {self.grpc}, metrics at {self.metrics}/metrics"
        return f"{text}, JSON and the explorer at {self.http}/" if self.http else text


@lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(settings: Settings, port: int) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{address(settings.host, port)}"


def bound(host: str, port: int, flag: str, shared: bool, strict: bool = False) -> socket.socket:
    """A socket that doesn't listen yet. Other processes may bind a `shared` one's port too."""
    taken = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if hasattr(socket, "SO_REUSEPORT"):  # on Windows the first of these would share the port
            taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not strict)
            taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        taken.bind((host, port))
    except OSError as error:
        taken.close()
        raise cant_listen(host, port, flag, error.strerror) from error
    return taken


@contextmanager
def reserved(host: str, port: int, flag: str) -> Iterator[int]:
    """Holds a port for workers to share, unless another server, sharing or not, has it."""
    with bound(host, port, flag, shared=False) as trial:
        port = trial.getsockname()[1]
    try:  # a socket that doesn't listen keeps other servers out only if it is strict
        held = bound(host, port, flag, shared=True, strict=True)
    except ConceptServeError:  # an earlier server's connections still linger
        held = bound(host, port, flag, shared=True)
    with held:
        yield port


def cant_listen(host: str, port: int, flag: str, reason: str | None) -> ConceptServeError:
    return ConceptServeError(
        f"can't listen on {address(host, port)}: {reason}; choose another with --host or {flag}"
    )
