"""The explorer's static files, and the extra routes that it needs."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

import numpy as np

from conceptserve.bundle.versions import card_path
from conceptserve.errors import NotFoundError
from conceptserve.inputs.raw import RawInput
from conceptserve.inputs.rows import cell_value
from conceptserve.predictor import Predictor
from conceptserve.protocol.json_form import as_document, to_bytes
from conceptserve.protocol.requests import input_message
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.http.api import HttpRequest, Route, version_in

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_TRAINING_SAMPLES = 10


def page_files() -> dict[str, tuple[bytes, str]]:
    """Maps each URL path to its content and media type. The files contain no model data."""
    found = {
        f"/explorer/{file.name}": (file.read_bytes(), _MEDIA_TYPES[suffix])
        for file in (files(__package__) / "page").iterdir()
        if (suffix := PurePath(file.name).suffix) in _MEDIA_TYPES
    }
    found["/"] = found.pop("/explorer/index.html")
    openapi = files("conceptserve.v1") / "openapi.json"
    return found | {"/openapi.json": (openapi.read_bytes(), "application/json")}


class Explorer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.routes = [
            Route("GET", "/explorer/models/{name}", "Explore", self._details),
            Route("GET", "/explorer/models/{name}/card", "Card", self._card, _MEDIA_TYPES[".html"]),
        ]

    async def _details(self, http: HttpRequest, call: Call) -> bytes:
        predictor = await self._catalog.predictor(http.path["name"], version_in(http), call)
        return await asyncio.to_thread(_details, predictor)

    async def _card(self, http: HttpRequest, call: Call) -> bytes:
        predictor = await self._catalog.predictor(http.path["name"], version_in(http), call)
        if not await asyncio.to_thread(_has_card, predictor):
            raise NotFoundError("this version has no model card; `conceptserve audit` writes one")
        return await asyncio.to_thread(card_path(predictor.bundle.path).read_bytes)


def _has_card(predictor: Predictor) -> bool:
    path = card_path(predictor.bundle.path)
    try:
        return path.is_file() and not path.is_symlink()  # a link could lead to any file
    except OSError:
        return False


def _details(predictor: Predictor) -> bytes:
    manifest = predictor.bundle.manifest
    shown = {"measure", "offset", "gain", "seen"}
    concepts = [
        one.model_dump(include=shown) | {"columns": one.columns} for one in manifest.concepts
    ]
    ranges = [
        [cell_value(column, np.float32(end)) for end in column.seen[:1] + column.seen[-1:]]
        for column in predictor.kind.columns
    ]
    return to_bytes(
        {
            "samples": _samples(predictor),
            "hasCard": _has_card(predictor),
            "concepts": concepts,
            "ranges": ranges,
        }
    )


def _samples(predictor: Predictor) -> list[dict[str, object]]:
    """The bundle's validation examples, and then a training example of each of a few classes."""
    manifest = predictor.bundle.manifest
    real = [one for concept in manifest.concepts for one in concept.exemplars if not one.synthetic]
    samples: list[dict[str, object]] = []
    if real or predictor.kind.has_readable_noise:  # without exemplars, the samples are random
        source = "held out" if real else "made up"
        stored = map(input_message, map(predictor.kind.example, predictor.samples))
        samples += [{"input": as_document(one), "source": source} for one in stored]
    # Take each class's last exemplar: a prototype's first is its source, and matches too well.
    for label, one in list({one.label: one for one in real}.items())[:_TRAINING_SAMPLES]:
        image = predictor.exemplars.read(one.image) if one.image and predictor.exemplars else None
        text = RawInput("text", one.text) if one.text else None
        message = input_message(image or text or one.row or {})
        samples.append({"input": as_document(message), "source": "training", "label": label})
    return samples
