"""The protocol's calls. ModelInfer is PredictBatch, with tensors on both sides."""

import asyncio
import math
from collections.abc import Sequence
from copy import copy
from importlib.metadata import version
from typing import Any

import numpy as np

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.versions import version_number
from conceptserve.errors import InvalidInputError, NotFoundError, UnavailableError, listed, quoted
from conceptserve.explain.options import Options
from conceptserve.inputs.raw import RawInputs
from conceptserve.predictor import Predictor
from conceptserve.protocol.headers import REQUEST_ID_PATTERN
from conceptserve.protocol.limits import check_batch_size, check_reply_size
from conceptserve.protocol.requests import Request, read_options
from conceptserve.server.health import Health
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.service import PredictionService
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.oip.counts import check_counts
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.signature import (
    Signature,
    input_signature,
    output_signatures,
    output_values,
)
from conceptserve.server.transports.oip.tensors import add_output, read_inputs
from conceptserve.v1 import prediction_pb2 as pb

_PLATFORM = "conceptserve"
_SMALL_BYTES = 2**14  # a larger request is counted, and then unpacked off the event loop


class InferenceService:
    """Use it only on the event loop."""

    def __init__(self, service: PredictionService, catalog: Catalog, health: Health) -> None:
        self._service, self._catalog, self._health = service, catalog, health
        self.routes: list[Any] = []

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
            await self._predictor(request.name, request.version, call)
        except (NotFoundError, UnavailableError):
            return message("ModelReadyResponse")(ready=False)
        return message("ModelReadyResponse")(ready=self._health.ready())

    async def model_metadata(self, request: Any, call: Call) -> Any:
        manifest = (await self._predictor(request.name, request.version, call)).bundle.manifest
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
        manifest = (await self._predictor(request.name, request.version, call)).bundle.manifest
        inputs, outputs = (
            [
                {"name": name, "data_type": _triton_type(one.datatype), "dims": one.shape}
                for name, one in side
            ]
            for side in _signatures(manifest)
        )
        config = {"name": request.name, "platform": _PLATFORM, "input": inputs, "output": outputs}
        return message("ModelConfigResponse")(config=config)

    async def model_infer(self, request: Any, call: Call) -> Any:
        name = request.model_name
        predictor = await self._predictor(name, request.model_version, call)
        if REQUEST_ID_PATTERN.fullmatch(request.id):
            call.id = request.id
        wanted = _requested_outputs(request, predictor.bundle.manifest)
        options = _options(request)

        def read() -> RawInputs:
            if call.size > _SMALL_BYTES:
                check_counts(request, predictor)
            tensors = read_inputs(request)
            check_batch_size(predictor.kind.count_in(tensors))
            return predictor.kind.from_tensors(tensors)

        def encode(results: Sequence[BatchResult], *_: object) -> bytes:
            response = message("ModelInferResponse")(model_name=name, id=request.id)
            response.model_version = str(predictor.bundle.version)
            return _with_outputs(response, wanted, results, predictor)

        # Unpacking goes through admission too, so that an overloaded server refuses before it.
        with self._catalog.executor(name, call).admission.reserve(call):
            inputs = await asyncio.to_thread(read) if call.size > _SMALL_BYTES else read()
        size = _tensor_bytes(wanted, len(inputs))
        check_reply_size(size, "or name the outputs that you need")
        batch = Request(name, 0, inputs, options, is_batch=True, tensor_bytes=size)
        return await self._service.predict(batch, call, encode, predictor)

    async def _predictor(self, name: str, text: str, call: Call) -> Predictor:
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


def _requested_outputs(request: Any, manifest: Manifest) -> dict[str, Signature]:
    outputs = output_signatures(manifest)
    for name in (output.name for output in request.outputs if output.name not in outputs):
        raise InvalidInputError(
            f"outputs: got {quoted(name)}; expected one of {listed(outputs, limit=len(outputs))}"
        )
    for output in (one for one in request.outputs if "classification" in one.parameters):
        raise InvalidInputError(
            f"outputs: got Triton's class count for {quoted(output.name)}; expected none. Ask for "
            "'label' and 'probability'"
        )
    return {output.name: outputs[output.name] for output in request.outputs} or outputs


def _options(request: Any) -> Options:
    """Platforms add parameters of their own, so unknown ones are ignored."""
    options = pb.ExplainOptions(omit_similarity_maps=True)
    for name, expected in (("top_k", "a count"), ("label", "a class"), ("against", "a class")):
        if name in request.parameters:
            parameter = request.parameters[name]
            value = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
            try:
                setattr(options, name, int(str(value)) if name == "top_k" else str(value))
            except ValueError:
                raise InvalidInputError(
                    f"parameters.{name}: got {quoted(value)}; expected {expected}"
                ) from None
    return read_options(options, [])


def _tensor_bytes(wanted: dict[str, Signature], count: int) -> int:
    shapes = (one.shape for one in wanted.values() if not one.column)
    return sum(4 * math.prod(count if n < 0 else n for n in shape) for shape in shapes)


def _with_outputs(
    response: Any, wanted: dict[str, Signature], results: Sequence[BatchResult], model: Predictor
) -> bytes:
    for error in (error for result in results for error in result.errors().values()):
        raise copy(error)  # the protocol can't report an error for just one input
    for name, signature in wanted.items():
        if signature.column:
            values = output_values(results, signature)
        elif name in model.constants:
            values = model.constants[name]
        else:
            values = np.concatenate([one.tensors[name][one.rows] for one in results])
        add_output(response, name, signature.datatype, values)
    body: bytes = response.SerializeToString()
    return body
