"""The core over gRPC, with standard health checks and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from conceptserve.errors import ConceptServeError
from conceptserve.server.core import Core, public_error
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import add_PredictionServiceServicer_to_server
from conceptserve.wire import MAX_MESSAGE_BYTES

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PredictionService"].full_name

_FLUSH_SECONDS = 2  # for the last replies to reach their clients
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the calls
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


class GrpcTransport:
    """Binds its port when it is created, on the event loop."""

    def __init__(self, core: Core, host: str, port: int) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._servicer = _Servicer(core)
        add_PredictionServiceServicer_to_server(self._servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        host = f"[{host}]" if ":" in host else host
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError as error:
            raise ConceptServeError(
                f"can't listen on {host}:{port}; is it in use? Choose another with --grpc-port"
            ) from error

    async def start(self) -> None:
        await self.set_ready(False)  # the health service starts as SERVING
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        """Refuses new calls, and gives those accepted `grace` seconds to finish."""
        stopping = asyncio.create_task(self._server.stop(grace))
        # A health Watch never ends by itself, and would hold that for the whole grace.
        while self._servicer.active and not stopping.done():
            await asyncio.sleep(0.05)
        await asyncio.gather(self._server.stop(_FLUSH_SECONDS), stopping)


class _Servicer:
    def __init__(self, core: Core) -> None:
        self.active = 0
        self.Predict = self._handler(core.predict)
        self.PredictBatch = self._handler(core.predict_batch)
        self.ListModels = self._handler(core.list_models)
        self.GetModel = self._handler(core.get_model)
        self.GetConcept = self._handler(core.get_concept)

    def _handler(
        self, call: Callable[[Any], Awaitable[object]]
    ) -> Callable[..., Awaitable[object]]:
        async def handle(request: object, context: "grpc.aio.ServicerContext[Any, Any]") -> object:
            self.active += 1
            try:
                return await call(request)
            except Exception as error:  # gRPC would send the client its text
                public = public_error(error)
                return await context.abort(public.code, str(public))
            finally:
                self.active -= 1

        return handle
