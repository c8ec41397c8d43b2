"""The protocol's calls. ModelInfer is PredictBatch, with tensors on both sides."""

import asyncio
import math
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, TypeVar

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.versions import version_number
from conceptserve.errors import NotFoundError, UnavailableError, quoted
from conceptserve.inputs.raw import RawInputs
from conceptserve.predictor import Predictor
from conceptserve.protocol.limits import check_batch_size, check_reply_size
from conceptserve.protocol.requests import Request
from conceptserve.server.health import Health
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.service import PredictionService
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.oip.counts import check_counts
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.parameters import (
    adopt_id,
    requested_options,
    requested_outputs,
)
from conceptserve.server.transports.oip.replies import (
    SMALLER_REPLY,
    GrpcForm,
    ReplyForm,
    each_output,
)
from conceptserve.server.transports.oip.rest import RestRoutes
from conceptserve.server.transports.oip.signature import (
    Signature,
    input_signature,
    output_signatures,
)
from conceptserve.server.transports.oip.tensors import read_inputs

T = TypeVar("T")

_PLATFORM = "conceptserve"
_SMALL_BYTES = 2**14  # a larger request is counted, and then unpacked off the event loop


class InferenceService:
    """Use it only on the event loop."""

    def __init__(self, service: PredictionService, catalog: Catalog, health: Health) -> None:
        self._service, self._catalog, self._health = service, catalog, health
        self.routes = RestRoutes(self).routes

    async def server_live(self, *_: object) -> Any:
        return message("ServerLiveResponse")(live=not self._health.fault())

    async def server_ready(self, *_: object) -> Any:
        return message("ServerReadyResponse")(ready=self._health.ready())

    async def server_metadata(self, request: Any, call: Call) -> Any:
        return message("ServerMetadataResponse")(
            name=_PLATFORM, version=version("conceptserve"), extensions=["model_configuration"]
        )

    async def model_ready(self, request: Any, call: Call) -> Any:
        try:
            await self.predictor(request.name, request.version, call)
        except (NotFoundError, UnavailableError):
            return message("ModelReadyResponse")(ready=False)
        return message("ModelReadyResponse")(ready=self._health.ready())

    async def model_metadata(self, request: Any, call: Call) -> Any:
        manifest = (await self.predictor(request.name, request.version, call)).bundle.manifest
        versions = map(str, self._catalog.model(request.name, call).versions)
        inputs, outputs = (
            [{"name": name, "datatype": one.datatype, "shape": one.shape} for name, one in side]
            for side in _signatures(manifest)
        )
        return message("ModelMetadataResponse")(
            name=request.name, versions=versions, platform=_PLATFORM, inputs=inputs, outputs=outputs
        )

    async def model_config(self, request: Any, call: Call) -> Any:
        """Sets no max_batch_size, since `bias` has no batch axis."""
        manifest = (await self.predictor(request.name, request.version, call)).bundle.manifest
        inputs, outputs = (
            [
                {"name": name, "data_type": _triton_type(one.datatype), "dims": one.shape}
                for name, one in side
            ]
            for side in _signatures(manifest)
        )
        config = {"name": request.name, "platform": _PLATFORM, "input": inputs, "output": outputs}
        return message("ModelConfigResponse")(config=config)

    async def model_infer(self, request: Any, call: Call) -> bytes:
        adopt_id(call, request.id)
        predictor = await self.predictor(request.model_name, request.model_version, call)
        return await self.infer(request, call, predictor, GrpcForm())

    async def infer(self, request: Any, call: Call, predictor: Predictor, form: ReplyForm) -> bytes:
        name = request.model_name
        wanted = requested_outputs(request, predictor.bundle.manifest)
        options = requested_options(request)

        def read() -> RawInputs:
            if call.size > _SMALL_BYTES:
                check_counts(request, predictor)
            tensors = read_inputs(request)
            check_batch_size(predictor.kind.count_in(tensors))
            return predictor.kind.from_tensors(tensors)

        def encode(results: Sequence[BatchResult], *_: object) -> bytes:
            number = str(predictor.bundle.version)
            head = {"model_name": name, "model_version": number, "id": request.id}
            return form.write(head, each_output(wanted, results, predictor))

        inputs = await self.unpack(name, call, read)
        check_reply_size(size := _tensor_bytes(wanted, len(inputs), form), SMALLER_REPLY)
        batch = Request(name, 0, inputs, options, is_batch=True, tensor_bytes=size)
        return await self._service.predict(batch, call, encode, predictor)

    async def unpack(self, name: str, call: Call, read: Callable[[], T]) -> T:
        """It goes through admission too, so that an overloaded server refuses before the work."""
        with self._catalog.executor(name, call).admission.reserve(call):
            return await asyncio.to_thread(read) if call.size > _SMALL_BYTES else read()

    async def predictor(self, name: str, text: str, call: Call) -> Predictor:
        if text not in ("", "0") and not version_number(text):
            self._catalog.model(name, call)
            raise NotFoundError(
                f"version: got {quoted(text)}; expected a version's number, or none"
            )
        return await self._catalog.predictor(name, version_number(text), call)


def _signatures(manifest: Manifest) -> tuple[Any, Any]:
    return input_signature(manifest.input).items(), output_signatures(manifest).items()


def _triton_type(datatype: str) -> str:
    return f"TYPE_{datatype.replace('BYTES', 'STRING')}"


def _tensor_bytes(wanted: dict[str, Signature], count: int, form: ReplyForm) -> int:
    return sum(
        form.value_bytes(name) * math.prod(count if n < 0 else n for n in one.shape)
        for name, one in wanted.items()
        if not one.column
    )
