"""The JSON routes. Each builds a request from the path, query and body, and replies in JSON."""

import asyncio
import re

from google.protobuf.message import Message

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.files import is_dicom_data
from conceptserve.protocol import json_form
from conceptserve.protocol.feedback_requests import parse_feedback
from conceptserve.protocol.json_form import as_document, to_bytes
from conceptserve.protocol.json_requests import EXAMPLE, parse_request
from conceptserve.protocol.requests import RequestMessage, read_request
from conceptserve.server.service import PredictionService
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.http.routes import HttpRequest, Reply, Route
from conceptserve.v1 import prediction_pb2 as pb

_SMALL_BYTES = 2**15  # a larger body is parsed off the event loop
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")
# Characters other than a Netpbm header. Of the image formats, only DICOM may start so.
_TEXT_START = re.compile(r"(?!P\d\s)[^\x00-\x08\x0e-\x1f\ufffd]+")
_OPTIONS = pb.ExplainOptions.DESCRIPTOR


class Api:
    def __init__(self, service: PredictionService) -> None:
        self._service = service
        self.routes = [
            Route("POST", "/v1/models/{name}:predict", "Predict", self._predict),
            Route("POST", "/v1/models/{name}:predictBatch", "PredictBatch", self._predict_batch),
            Route("POST", "/v1/models/{name}:feedback", "Feedback", self._feedback),
            Route("GET", "/v1/models", "ListModels", self._list_models),
            Route("GET", "/v1/models/{name}", "GetModel", self._get_model),
            Route("GET", "/v1/models/{name}/concepts/{id}", "GetConcept", self._get_concept),
        ]

    async def _predict(self, http: HttpRequest, call: Call) -> Reply:
        request = pb.PredictRequest()
        content_type = http.headers.get("Content-Type", "").lower()
        if content_type.startswith("multipart/"):
            raise InvalidInputError(
                "got a multipart form; expected JSON, or the image file itself as the body, as "
                "`curl --data-binary @photo.jpg` sends it"
            )
        # Look at the body too, since by default curl labels both JSON and images as form data.
        is_dicom = is_dicom_data(http.body)  # its first 128 bytes may be any text
        is_json = "json" in content_type or (not is_dicom and _JSON_START.match(http.body))
        if not (is_json or is_dicom) and _is_text(http.body, content_type):
            raise InvalidInputError(
                f"the body: got text that starts with {quoted(http.body[:20])}; expected an "
                f"image file, or JSON in UTF-8 such as {EXAMPLE}"
            )
        if not is_json and http.body:
            request.input.image = http.body
        await _fill(request, http, bool(is_json))
        return Reply(await self._service.predict(read_request(request), call, json_form.reply))

    async def _predict_batch(self, http: HttpRequest, call: Call) -> Reply:
        await _fill(request := pb.PredictBatchRequest(), http, is_json=True)
        return Reply(await self._service.predict(read_request(request), call, json_form.reply))

    async def _feedback(self, http: HttpRequest, call: Call) -> Reply:
        for key in http.query:
            raise InvalidInputError(f"the query: got {quoted(key)}; expected no query")
        _name_model(request := parse_feedback(http.body), http)
        return _json(await self._service.feedback(request, call))

    async def _list_models(self, http: HttpRequest, call: Call) -> Reply:
        return _json(await self._service.list_models(pb.ListModelsRequest(), call))

    async def _get_model(self, http: HttpRequest, call: Call) -> Reply:
        request = pb.GetModelRequest(model=http.path["name"], version=version_in(http))
        return await asyncio.to_thread(_json, await self._service.get_model(request, call))

    async def _get_concept(self, http: HttpRequest, call: Call) -> Reply:
        request = pb.GetConceptRequest(model=http.path["name"], version=version_in(http))
        request.concept_id = _whole_number("the concept's id", http.path["id"])
        return _json(await self._service.get_concept(request, call))


def version_in(http: HttpRequest) -> int:
    """The `version` in the query, for a route that takes no other parameters."""
    for key in http.query.keys() - {"version"}:
        raise InvalidInputError(f"the query: got {quoted(key)}; expected only 'version'")
    return _whole_number("version", http.query.get("version", "0"))


def _is_text(body: bytes, content_type: str) -> bool:
    start = body[:64].decode(errors="replace")[:16]
    if len(start) < 16 and not content_type.startswith("text/"):  # it may be a cut-off image
        return False
    return body.startswith(_UTF_16_MARKS) or bool(_TEXT_START.fullmatch(start))


async def _fill(request: RequestMessage, http: HttpRequest, is_json: bool) -> None:
    if is_json and len(http.body) > _SMALL_BYTES:
        await asyncio.to_thread(parse_request, http.body, request)
    elif is_json:
        parse_request(http.body, request)
    _name_model(request, http)
    for key, text in http.query.items():
        field = _OPTIONS.fields_by_name.get(key) or _OPTIONS.fields_by_camelcase_name.get(key)
        if key == "version":
            request.version = _whole_number(key, text)
        elif not field:
            expected = listed(["version", *_OPTIONS.fields_by_name])
            raise InvalidInputError(f"the query: got {quoted(key)}; expected one of {expected}")
        elif field.type == field.TYPE_BOOL:
            if text not in ("true", "false"):
                raise InvalidInputError(f"{key}: got {quoted(text)}; expected true or false")
            setattr(request.options, field.name, text == "true")
        else:
            value = text if field.type == field.TYPE_STRING else _whole_number(key, text)
            setattr(request.options, field.name, value)


def _name_model(request: RequestMessage | pb.FeedbackRequest, http: HttpRequest) -> None:
    if request.model not in ("", name := http.path["name"]):
        raise InvalidInputError(
            f"model: got {quoted(request.model)} in the body; expected {quoted(name)}, as in the "
            "path, or none"
        )
    request.model = name


def _whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 11 and int(text) < 2**32):
        raise InvalidInputError(f"{name}: got {quoted(text)}; expected a whole number from 0 up")
    return int(text)


def _json(message: Message) -> Reply:
    return Reply(to_bytes(as_document(message)))
