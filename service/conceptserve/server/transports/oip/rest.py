"""The protocol's REST routes, which translate to and from the gRPC form's calls."""

from functools import partial
from typing import TYPE_CHECKING, Any

from conceptserve.protocol.json_form import to_bytes
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.http.routes import HttpRequest, Reply, Route
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.parameters import adopt_id
from conceptserve.server.transports.oip.replies import RestForm
from conceptserve.server.transports.oip.rest_requests import (
    JSON_LENGTH,
    parse_body,
    read_rest_request,
)

if TYPE_CHECKING:
    from conceptserve.server.transports.oip.service import InferenceService

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


class RestRoutes:
    """Use it only on the event loop."""

    def __init__(self, service: "InferenceService") -> None:
        self._service = service
        self.routes = [
            Route("GET", "/v2", "ServerMetadata", self._server_metadata),
            Route("GET", "/v2/", "ServerMetadata", self._server_metadata),
            Route("GET", "/v2/health/live", "ServerLive", self._live, is_probe=True),
            Route("GET", "/v2/health/ready", "ServerReady", self._ready, is_probe=True),
        ]
        for model in _MODEL_PATHS:
            self.routes += [
                Route("POST", f"{model}/infer", "ModelInfer", self._infer),
                Route("GET", model, "ModelMetadata", self._model_metadata),
                Route("GET", f"{model}/ready", "ModelReady", self._model_ready),
                Route("GET", f"{model}/config", "ModelConfig", self._model_config),
            ]

    async def _live(self, *_: object) -> Reply:
        return _health("live", (await self._service.server_live()).live)

    async def _ready(self, *_: object) -> Reply:
        return _health("ready", (await self._service.server_ready()).ready)

    async def _server_metadata(self, http: HttpRequest, call: Call) -> Reply:
        metadata = _document(await self._service.server_metadata(None, call))
        metadata["extensions"].append("binary_tensor_data")
        return Reply(to_bytes(metadata))

    async def _model_ready(self, http: HttpRequest, call: Call) -> Reply:
        """Clients read only the status, so an unknown model can have the error that says why."""
        await self._service.predictor(http.path["name"], http.path.get("version", ""), call)
        return _health("ready", (await self._service.server_ready()).ready, name=http.path["name"])

    async def _model_metadata(self, http: HttpRequest, call: Call) -> Reply:
        request = message("ModelMetadataRequest")(**http.path)
        return Reply(to_bytes(_document(await self._service.model_metadata(request, call))))

    async def _model_config(self, http: HttpRequest, call: Call) -> Reply:
        request = message("ModelConfigRequest")(**http.path)
        return Reply(to_bytes(_document((await self._service.model_config(request, call)).config)))

    async def _infer(self, http: HttpRequest, call: Call) -> Reply:
        service, name = self._service, http.path["name"]
        parse = partial(parse_body, http.body, http.headers.get(JSON_LENGTH))
        parsed = await service.unpack(name, call, parse)
        adopt_id(call, parsed.document.id or "")
        predictor = await service.predictor(name, http.path.get("version", ""), call)
        reads_files = "image" in predictor.kind.forms
        request = await service.unpack(name, call, partial(read_rest_request, parsed, reads_files))
        del parsed  # it is many times the size of the tensors, and the call may wait for long
        request.message.model_name = name
        request.message.id = request.message.id or call.id  # which feedback needs
        form = RestForm(request.wants_binary)
        body = await service.infer(request.message, call, predictor, form)
        if not form.json_length:
            return Reply(body)
        return Reply(body, "application/octet-stream", headers={JSON_LENGTH: str(form.json_length)})


def _health(key: str, is_so: bool, **more: str) -> Reply:
    if is_so:
        return Reply(to_bytes({**more, key: True}))
    return Reply(to_bytes({**more, key: False, "error": f"the server is not {key}"}), status=503)


def _document(reply: Any) -> dict[str, Any]:
    """Protobuf's own JSON form has sizes as strings, where this protocol has numbers."""

    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return _document(value) if field.message_type else value

    values = ((field, getattr(reply, field.name)) for field in reply.DESCRIPTOR.fields)
    return {
        field.name: [plain(field, one) for one in value]
        if field.is_repeated
        else plain(field, value)
        for field, value in values
    }
