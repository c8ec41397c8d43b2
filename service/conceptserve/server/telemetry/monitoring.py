"""The metrics port: /metrics, /healthz and /readyz."""

import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from conceptserve.errors import ForbiddenError
from conceptserve.server.ports import address, cant_listen
from conceptserve.server.settings import Settings

_MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 30  # for a request and its reply


class HealthSource(Protocol):
    def ready(self) -> bool: ...

    def fault(self) -> str: ...


class MonitoringServer:
    """Starts when it is created. It has its own threads, so a busy event loop doesn't delay it."""

    def __init__(
        self,
        registry: CollectorRegistry,
        health: HealthSource,
        settings: Settings,
        check_host: Callable[[str], None],
    ) -> None:
        self._health, self._check_host = health, check_host
        self._metrics = make_wsgi_app(registry)
        host, port = settings.host, settings.metrics_port
        try:
            self._server = _Server(host, port)
        except OSError as error:
            raise cant_listen(host, port, "--metrics-port", error.strerror) from error
        self.url = f"http://{address(host, self._server.server_port)}"
        self._server.set_app(self._route)
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _route(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            self._check_host(environ.get("HTTP_HOST", "").lower())
        except ForbiddenError as error:
            start_response("403 Forbidden", [("Content-Type", "text/plain")])
            return [f"{error}\n".encode()]
        path = environ["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, start_response)
            return body
        if path == "/healthz" and (fault := self._health.fault()):
            status, text = "503 Service Unavailable", f"{fault}\n".encode()
        elif path == "/healthz" or (path == "/readyz" and self._health.ready()):
            status, text = "200 OK", b"ok\n"
        elif path == "/readyz":
            status, text = "503 Service Unavailable", b"not ready\n"
        else:
            status, text = "404 Not Found", b"try /metrics, /healthz or /readyz\n"
        start_response(status, [("Content-Type", "text/plain")])
        return [text]


class _Server(ThreadingWSGIServer):
    """Each connection holds a thread. At the limit the oldest is closed, so a probe gets in."""

    request_queue_size = 1024

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._accepted_at: dict[socket.socket, float] = {}  # oldest first
        self._lock = threading.Lock()
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            if len(self._accepted_at) >= _MAX_CONNECTIONS:
                self._disconnect(next(iter(self._accepted_at)))
            self._accepted_at[request] = monotonic()
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        latest = monotonic() - _CONNECTION_SECONDS
        with self._lock:
            for connection in [one for one, at in self._accepted_at.items() if at < latest]:
                self._disconnect(connection)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._accepted_at.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a lost connection needs no traceback
            super().handle_error(request, client_address)

    def _disconnect(self, connection: socket.socket) -> None:
        """Wakes the connection's thread, which closes it."""
        del self._accepted_at[connection]
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class _Handler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since probes and scrapes would fill the log."""
