"""The core over gRPC, with standard health checks and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from conceptserve import wire
from conceptserve.errors import (
    ConceptServeError,
    InvalidInputError,
    LimitError,
    OverloadedError,
    UnavailableError,
)
from conceptserve.server.calls import Call, Ledger, public_error
from conceptserve.server.core import Core
from conceptserve.server.credentials import Credentials
from conceptserve.server.intake import Intake
from conceptserve.server.ports import address, cant_listen
from conceptserve.server.settings import MB, Settings
from conceptserve.v1 import prediction_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PredictionService"].full_name

_FLUSH_SECONDS = 10  # for the last replies to reach their clients

Answerer = Callable[[Any, Call], Awaitable[Message | bytes]]


class GrpcTransport:
    """Binds its port when it is created, on the event loop."""

    def __init__(
        self, core: Core, settings: Settings, credentials: Credentials, ledger: Ledger
    ) -> None:
        self._accepting = True
        self._settings, self._credentials, self._ledger = settings, credentials, ledger
        # Requests that say they are large wait among themselves.
        self._intake = Intake(turns=8, turn_seconds=0.1, max_slow=64)
        self._large_intake = Intake(turns=2, turn_seconds=1, max_slow=16)
        self._server = grpc.aio.server(options=_options(settings))
        self._health = _Health()
        methods: dict[str, tuple[type[Message], Answerer]] = {
            "Predict": (pb.PredictRequest, core.predict),
            "PredictBatch": (pb.PredictBatchRequest, core.predict_batch),
            "ListModels": (pb.ListModelsRequest, core.list_models),
            "GetModel": (pb.GetModelRequest, core.get_model),
            "GetConcept": (pb.GetConceptRequest, core.get_concept),
        }
        # On the wire these are unary calls. As streams, they reach us before their message is
        # read, so that we choose when to read it, and whether to.
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._handle, name, *method))
            for name, method in methods.items()
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        self.address = self._bind(credentials.for_grpc())

    async def start(self) -> None:
        await self.set_ready(False)  # the health service starts as SERVING
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    def stop_accepting(self) -> None:
        self._accepting = False
        self._intake.close()
        self._large_intake.close()

    async def stop(self) -> None:
        """Closes the port, and cancels any calls that remain after a while."""
        self._health.end_watches()
        await self._server.stop(0 if self._ledger.active else _FLUSH_SECONDS)

    def _bind(self, tls: grpc.ServerCredentials | None) -> str:
        host, port = self._settings.host, self._settings.grpc_port
        try:
            if tls:
                return address(host, self._server.add_secure_port(address(host, port), tls))
            return address(host, self._server.add_insecure_port(address(host, port)))
        except RuntimeError as error:
            raise cant_listen(host, port, "--grpc-port", "it may be in use") from error

    async def _handle(
        self, method: str, kind: type[Message], answer: Answerer, _: object, context: Any
    ) -> bytes:
        headers = dict(context.invocation_metadata())
        call = self._ledger.begin(
            method, headers.get(wire.REQUEST_ID, ""), context.time_remaining()
        )
        trailer = (wire.REQUEST_ID, call.id)
        try:
            if not self._accepting:
                raise UnavailableError("the server is stopping")
            self._credentials.authorise(headers.get(wire.AUTHORIZATION, ""))
            announced = headers.get(wire.REQUEST_BYTES, "")
            reply = await answer(await self._receive(kind, call, announced, context), call)
            context.set_trailing_metadata((trailer,))
            body = reply if isinstance(reply, bytes) else reply.SerializeToString()
        except BaseException as error:
            self._ledger.end(call, error)
            if not isinstance(error, Exception):
                raise
            code, message, hint = _status(public_error(error, call))  # gRPC would send its text
        else:
            self._ledger.end(call, None)
            return body
        # Out here, so that gRPC doesn't keep the error, and through it the request.
        with suppress(grpc.aio.InternalError):  # the client has gone; gRPC would print a traceback
            await context.abort(code, message, (trailer, *hint))
        raise asyncio.CancelledError

    async def _receive(self, kind: type[Message], call: Call, announced: str, context: Any) -> Any:
        limit = self._settings.max_request_mb
        size = int(announced[:18]) if announced.isdecimal() else 0
        if size > limit * MB:
            raise LimitError(
                f"the request is {size / MB:.1f} MiB, over the limit of {limit}; send fewer or "
                "smaller inputs, or raise the server's --max-request-mb"
            )
        body = await (self._large_intake if size > MB else self._intake).receive(context.read)
        if not isinstance(body, bytes):  # gRPC has already said so, if it was too large
            raise LimitError(f"got no request; expected one of at most {limit} MiB")
        call.size = len(body)
        try:
            return kind.FromString(body)
        except DecodeError:
            raise InvalidInputError(f"got bytes that are not a {kind.__name__}") from None


class _Health(health.aio.HealthServicer):
    """A Watch never ends by itself, and would hold up the server's exit."""

    def __init__(self) -> None:
        super().__init__()
        self._ended = asyncio.Event()

    def end_watches(self) -> None:
        self._ended.set()

    async def Watch(self, request: Any, context: Any) -> None:  # noqa: N802
        waits = (super().Watch(request, context), self._ended.wait())
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()


def _status(error: ConceptServeError) -> tuple[grpc.StatusCode, str, list[tuple[str, str]]]:
    hint = []
    if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        after = round(1000 * error.retry_after) if isinstance(error, OverloadedError) else -1
        hint = [(wire.RETRY_AFTER_MS, str(after))]
    return error.code, str(error), hint


def _options(settings: Settings) -> list[tuple[str, int]]:
    options = [
        # Only among workers, or a second server would silently take half of the calls.
        ("grpc.so_reuseport", int(settings.workers > 1)),
        ("grpc.max_receive_message_length", settings.max_request_mb * MB),
        # Probing widens every stream's window to megabytes, which unread requests then fill.
        ("grpc.http2.bdp_probe", 0),
        # Past these, gRPC cancels a burst's calls before we can refuse them with a hint.
        ("grpc.server.max_pending_requests", 8192),
        ("grpc.server.max_pending_requests_hard_limit", 16384),
    ]
    if seconds := settings.max_connection_seconds:
        options.append(("grpc.max_connection_age_ms", 1000 * seconds))
    return options
