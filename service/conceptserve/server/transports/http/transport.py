"""The routes over HTTP/1.1, with the same limits, authorisation and logging as gRPC."""

import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from weakref import WeakKeyDictionary

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError
from grpc import StatusCode

from conceptserve.errors import (
    ConceptServeError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
    quoted,
)
from conceptserve.protocol.headers import AUTHORIZATION, REQUEST_ID
from conceptserve.protocol.json_form import to_bytes
from conceptserve.server.ports import bind_socket, http_url
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call, CallTracker, public_error
from conceptserve.server.transports.http.connections import Connections
from conceptserve.server.transports.http.explorer import page_files
from conceptserve.server.transports.http.origins import OriginChecker
from conceptserve.server.transports.http.routes import JSON, HttpRequest, Reply, Route
from conceptserve.server.transports.receiver import Receiver

TIMEOUT_HEADER = "x-timeout-seconds"

_FLUSH_SECONDS = 6  # for the last replies to reach their clients
_START_BYTES = 2**16  # of a body, which are read without a slot
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 405,
    StatusCode.DEADLINE_EXCEEDED: 408,  # only for a slow upload; other deadlines give 413 or 429
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.UNAVAILABLE: 503,
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Server": "conceptserve",
}
_BASE_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_PAGE_POLICY = (
    f"{_BASE_POLICY}; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; require-trusted-types-for 'script'"
)
_CARD_POLICY = f"{_BASE_POLICY}; style-src 'unsafe-inline'; img-src data:; sandbox"


class _WrongVerbError(ConceptServeError):
    code = StatusCode.UNIMPLEMENTED

    def __init__(self, verb: str, expected: str) -> None:
        super().__init__(f"got the method {quoted(verb)}; this path expects {expected}")
        self.expected = expected


class HttpTransport:
    """Binds its port when it is created, on the event loop."""

    def __init__(
        self,
        routes: Sequence[Route],
        settings: Settings,
        receiver: Receiver,
        calls: CallTracker,
    ) -> None:
        self._routes, self._settings = routes, settings
        self._receiver, self._calls = receiver, calls
        self._origins, self._files = OriginChecker(settings), page_files()
        self._first_seen: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._tls = receiver.credentials.for_http()
        self._socket = bind_socket(
            settings.host, settings.http_port, "--http-port", settings.workers > 1
        )
        self.url = http_url(settings, self._socket.getsockname()[1])
        self._server = Connections(self._handle)

    async def start(self) -> None:
        self._server.listen(self._socket, self._tls)

    async def stop(self) -> None:
        """Closes the port, and cancels any calls that remain after a while."""
        await self._server.stop_listening()
        self._socket.close()
        self._server.pre_shutdown()
        # aiohttp waits this long twice: for the calls to finish, and then for their cancellation.
        await self._server.shutdown(0.01 if self._calls.active else _FLUSH_SECONDS / 2)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        path, verb = request.path, "GET" if request.method == "HEAD" else request.method
        self._server.call_began(protocol := request.protocol)
        try:
            self._origins.check(request.headers, opens_the_page=path == "/")
            if path in self._files:
                if verb != "GET":
                    raise _WrongVerbError(verb, "GET")
                return _response(Reply(*self._files[path]), policy=_PAGE_POLICY)
            route, names = self._find(verb, path)
        except ConceptServeError as error:
            return _error_response(error, "", path)
        else:
            response = await self._call(route, names, request)
        finally:
            self._server.call_ended(protocol, now := monotonic())
        limit = self._settings.max_connection_seconds
        if limit and now - self._first_seen.setdefault(request.task, now) > limit:
            response.force_close()
        return response

    def _find(self, verb: str, path: str) -> tuple[Route, dict[str, str]]:
        for route in self._routes:
            if found := route.pattern.fullmatch(path):
                if route.verb != verb:
                    raise _WrongVerbError(verb, route.verb)
                return route, found.groupdict()
        if _is_open_inference(path):
            raise NotFoundError(
                f"got the path {quoted(path)}; expected /v2, /v2/health/live or ready, or "
                "/v2/models/NAME[/versions/N] alone or with /infer, /ready or /config"
            )
        raise NotFoundError(
            f"got the path {quoted(path)}; expected one in /openapi.json, such as "
            "/v1/models/NAME:predict"
        )

    async def _call(
        self, route: Route, names: dict[str, str], request: web.BaseRequest
    ) -> web.Response:
        headers = request.headers
        if route.is_probe:
            call = Call("http", route.method, "", None)
            return _response(await route.answer(HttpRequest(names, {}, headers, b""), call))
        call = self._calls.begin("http", route.method, headers.get(REQUEST_ID, ""), None, headers)
        if call.trace:
            call.trace.describe_http(request.method, route.path, request.path, request.scheme)
        try:
            self._receiver.authorise(headers.get(AUTHORIZATION, ""))
            if TIMEOUT_HEADER in headers:
                call.set_timeout(_seconds(headers[TIMEOUT_HEADER]))
            body = await self._body(request, call) if route.verb == "POST" else b""
            reply = await route.answer(HttpRequest(names, request.query, headers, body), call)
            response = _response(reply, call.id)
        except Exception as error:
            response = _error_response(public_error(error, call), call.id, route.path)
            self._calls.end(call, error, response.status)
            return response
        except BaseException as error:
            self._calls.end(call, error)
            raise
        self._calls.end(call, None, response.status)
        return response

    async def _body(self, request: web.BaseRequest, call: Call) -> bytes:
        if (encoding := request.headers.get("Content-Encoding", "identity")) != "identity":
            raise InvalidInputError(f"got the Content-Encoding {quoted(encoding)}; expected none")
        receiver, content, size = self._receiver, request.content, request.content_length or 0
        if size > receiver.max_bytes:
            raise receiver.too_large(size)
        try:
            if size and content.is_eof():  # usually a small body arrives with its headers
                call.size = size
                return content.read_nowait()
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            # Only a sender that has sent this much takes a slot, so those that stall take none.
            body = bytearray()
            await receiver.receive_start(partial(self._read, content, body, _START_BYTES))
            if not content.at_eof():
                return await receiver.receive(call, size, partial(self._read_all, content, body))
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise InvalidInputError("the body ended early; send the request again") from None
        call.size = len(body)
        return bytes(body)

    async def _read_all(self, content: StreamReader, body: bytearray) -> bytes:
        await self._read(content, body, math.inf)
        return bytes(body)

    async def _read(self, content: StreamReader, body: bytearray, enough: float) -> None:
        while len(body) < enough and (chunk := await content.readany()):
            body += chunk
            if len(body) > self._receiver.max_bytes:
                raise self._receiver.too_large(len(body))


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidInputError(f"{TIMEOUT_HEADER}: got {quoted(text)}; expected a positive number")


def _response(reply: Reply, request_id: str = "", policy: str = _CARD_POLICY) -> web.Response:
    headers = {"Content-Type": reply.media_type, **_HEADERS, **reply.headers}
    if request_id:
        headers[REQUEST_ID] = request_id
    if reply.media_type != JSON:
        headers["Content-Security-Policy"] = policy
    return web.Response(body=reply.body, status=reply.status, headers=headers)


def _is_open_inference(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def _error_response(error: ConceptServeError, request_id: str, path: str) -> web.Response:
    status = _HTTP_STATUSES.get(error.code, 500)
    headers = {}
    if isinstance(error, OverloadedError):
        status, headers["Retry-After"] = 429, str(math.ceil(error.retry_after))
    elif isinstance(error, _WrongVerbError):
        headers["Allow"] = error.expected
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    details = {"code": status, "status": error.code.name, "message": str(error)}
    content = str(error) if _is_open_inference(path) else details | {"requestId": request_id}
    return _response(Reply(to_bytes({"error": content}), JSON, status, headers), request_id)
