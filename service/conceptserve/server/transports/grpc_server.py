"""The gRPC server: our service, the Open Inference Protocol, health checks and reflection."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf import struct_pb2
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from conceptserve.batch_result import BatchResult
from conceptserve.errors import ConceptServeError, DeadlineExceededError, OverloadedError
from conceptserve.protocol import protobuf_form, table_form
from conceptserve.protocol.headers import AUTHORIZATION, REQUEST_BYTES, REQUEST_ID, RETRY_AFTER_MS
from conceptserve.protocol.limits import MB
from conceptserve.protocol.protobuf_requests import parse
from conceptserve.protocol.requests import RequestMessage, read_request
from conceptserve.protocol.table_requests import read_table_request
from conceptserve.server.ports import address, cant_listen
from conceptserve.server.service import PredictionService
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call, CallTracker, public_error
from conceptserve.server.transports.grpc_options import server_options
from conceptserve.server.transports.grpc_streams import Streams
from conceptserve.server.transports.grpc_unread import LARGE_REPLY_BYTES, limit_reply_time
from conceptserve.server.transports.oip import messages as oip
from conceptserve.server.transports.oip.service import InferenceService
from conceptserve.server.transports.receiver import Receiver
from conceptserve.v1 import prediction_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["PredictionService"]
SERVICE_NAME = _SERVICE.full_name

_FLUSH_SECONDS = 10  # for the last replies to reach their clients

Handler = Callable[[Any, Call], Awaitable[Message | bytes]]


class GrpcTransport:
    """Binds its port when it is created, on the event loop."""

    def __init__(
        self,
        service: PredictionService,
        inference: InferenceService,
        settings: Settings,
        receiver: Receiver,
        calls: CallTracker,
    ) -> None:
        self._settings, self._receiver, self._calls = settings, receiver, calls
        self._server = grpc.aio.server(options=server_options(settings))
        self._health = _Health()
        self._streams = Streams(service, receiver, calls)

        def predict(message: RequestMessage, call: Call) -> Awaitable[bytes]:
            return service.predict(read_request(message), call, protobuf_form.reply)

        async def predict_table(message: pb.PredictTableRequest, call: Call) -> bytes:
            def encode(results: Sequence[BatchResult], request_id: str, _: bool) -> bytes:
                return table_form.reply(results, request_id, call.model, call.version)

            if call.size < MB:
                request = read_table_request(message)
            else:
                request = await asyncio.to_thread(read_table_request, message)
            # Columns are quick to encode: this much takes about two milliseconds.
            return await service.predict(request, call, encode, small_bytes=MB // 2)

        ours = self._handlers(
            _SERVICE,
            Predict=predict,
            PredictBatch=predict,
            PredictTable=predict_table,
            ListModels=service.list_models,
            GetModel=service.get_model,
            GetConcept=service.get_concept,
            Feedback=service.feedback,
        )
        ours["PredictStream"] = grpc.stream_stream_rpc_method_handler(self._stream)
        standard = self._handlers(
            oip.SERVICE,
            ServerMetadata=inference.server_metadata,
            ModelReady=inference.model_ready,
            ModelMetadata=inference.model_metadata,
            ModelConfig=inference.model_config,
            ModelInfer=inference.model_infer,
        )
        # Like gRPC's own health checks, these need no token and leave no line in the log.
        probes = {"ServerLive": inference.server_live, "ServerReady": inference.server_ready}
        for name, probe in probes.items():
            standard[name] = grpc.unary_unary_rpc_method_handler(
                probe, response_serializer=lambda reply: reply.SerializeToString()
            )
        services = {SERVICE_NAME: ours, oip.SERVICE.full_name: standard}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*one) for one in services.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        # Reflection can serve only one descriptor pool.
        for file in (struct_pb2, pb, health_pb2, reflection_pb2):
            oip.POOL.AddSerializedFile(file.DESCRIPTOR.serialized_pb)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, oip.POOL)
        self.address = self._bind(receiver.credentials.for_grpc())

    async def start(self) -> None:
        await self.set_ready(False)  # the health service starts as SERVING
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME, oip.SERVICE.full_name):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        """Closes the port, and cancels any calls that remain after a while."""
        self._health.end_watches()
        self._streams.close()
        await self._server.stop(0 if self._calls.active else _FLUSH_SECONDS)

    def _bind(self, tls: grpc.ServerCredentials | None) -> str:
        host, port = self._settings.host, self._settings.grpc_port
        try:
            if tls:
                return address(host, self._server.add_secure_port(address(host, port), tls))
            return address(host, self._server.add_insecure_port(address(host, port)))
        except RuntimeError as error:
            raise cant_listen(host, port, "--grpc-port", "it may be in use") from error

    def _handlers(self, service: ServiceDescriptor, **answers: Handler) -> dict[str, Any]:
        """Registers unary calls as client streams, which look the same on the wire.

        A stream's handler starts before its message is read, so we can delay or refuse the read.
        """
        return {
            name: grpc.stream_unary_rpc_method_handler(
                partial(
                    self._handle,
                    name,
                    GetMessageClass(service.methods_by_name[name].input_type),
                    answer,
                )
            )
            for name, answer in answers.items()
        }

    async def _handle(
        self, method: str, kind: type[Message], answer: Handler, _: object, context: Any
    ) -> bytes:
        headers = dict(context.invocation_metadata())
        call = self._calls.begin(
            "grpc", method, headers.get(REQUEST_ID, ""), context.time_remaining(), headers
        )
        try:
            self._receiver.authorise(headers.get(AUTHORIZATION, ""))
            stated = headers.get(REQUEST_BYTES, "")
            size = int(stated[:18]) if stated.isdecimal() else 0
            reply = await answer(
                parse(kind, await self._receiver.receive(call, size, context.read)), call
            )
            context.set_trailing_metadata(((REQUEST_ID, call.id),))
            body = reply if isinstance(reply, bytes) else reply.SerializeToString()
        except BaseException as error:
            self._calls.end(call, error)
            if not isinstance(error, Exception):
                raise
            # If it escaped, gRPC would send the exception's text to the client.
            status = _status(public_error(error, call))
        else:
            self._calls.end(call, None)
            if len(body) >= LARGE_REPLY_BYTES:
                limit_reply_time(context, self.address)
            return body
        # Outside the `except`, so that gRPC keeps no reference to the error and its request.
        raise await _abort(context, call, *status)

    async def _stream(self, _: object, context: Any) -> None:
        """Each request counts as a call of its own. The stream does only if it ends in an error."""
        headers = dict(context.invocation_metadata())
        call = Call("grpc", "PredictStream", headers.get(REQUEST_ID, ""), None)
        try:
            await self._streams.serve(context, call.id, headers)
        except Exception as error:
            self._calls.end(self._calls.begin("grpc", call.method, call.id, None, headers), error)
            if isinstance(error, DeadlineExceededError):  # the status waits behind unread results
                limit_reply_time(context, self.address)
            status = _status(public_error(error, call))
        else:
            context.set_trailing_metadata(((REQUEST_ID, call.id),))
            return
        raise await _abort(context, call, *status)


async def _abort(
    context: Any, call: Call, code: grpc.StatusCode, message: str, hint: list[tuple[str, str]]
) -> BaseException:
    """It raises to end the call. If the client has gone, it returns what to raise instead."""
    with suppress(grpc.aio.InternalError):  # gRPC would print a traceback
        await context.abort(code, message, ((REQUEST_ID, call.id), *hint))
    return asyncio.CancelledError()


class _Health(health.aio.HealthServicer):
    """Lets shutdown end the Watch streams, which never end by themselves."""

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
        hint = [(RETRY_AFTER_MS, str(after))]
    return error.code, str(error), hint
