"""The explorer's static files, and the extra routes that it needs."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import PurePath

from conceptserve.bundle.versions import card_path
from conceptserve.errors import NotFoundError
from conceptserve.protocol.json_form import to_bytes
from conceptserve.runtime.priority import lower_thread_priority
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.models.versions import LoadedVersions
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.http.api import version_in
from conceptserve.server.transports.http.explorer_details import details
from conceptserve.server.transports.http.model_cards import has_card
from conceptserve.server.transports.http.previews import preview
from conceptserve.server.transports.http.routes import HttpRequest, Reply, Route

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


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
        # One thread, so that previews can't take the cores or the memory from predictions.
        self._previewer = ThreadPoolExecutor(1, "preview", lower_thread_priority)
        self.routes = [
            Route("GET", "/explorer/models", "Watch", self._list),
            Route("GET", "/explorer/models/{name}", "Explore", self._details),
            Route("GET", "/explorer/models/{name}/card", "Card", self._card),
            Route("POST", "/explorer/models/{name}/preview", "Preview", self._preview),
        ]

    async def _list(self, http: HttpRequest, call: Call) -> Reply:
        return Reply(await asyncio.to_thread(_listing, self._catalog.models_once_ready()))

    async def _details(self, http: HttpRequest, call: Call) -> Reply:
        predictor = await self._catalog.predictor(http.path["name"], version_in(http), call)
        return Reply(await asyncio.to_thread(details, predictor))

    async def _card(self, http: HttpRequest, call: Call) -> Reply:
        predictor = await self._catalog.predictor(http.path["name"], version_in(http), call)
        if not await asyncio.to_thread(has_card, predictor.bundle):
            raise NotFoundError("this version has no model card; `conceptserve audit` writes one")
        card = await asyncio.to_thread(card_path(predictor.bundle.path).read_bytes)
        return Reply(card, _MEDIA_TYPES[".html"])

    async def _preview(self, http: HttpRequest, call: Call) -> Reply:
        """The body is an image file. It takes a place in the model's queue, like a prediction."""
        with self._catalog.executor(http.path["name"], call).admission.reserve(call):
            loop = asyncio.get_running_loop()
            return Reply(await loop.run_in_executor(self._previewer, preview, http.body))


def _listing(models: Mapping[str, LoadedVersions]) -> bytes:
    """What an open page checks again and again, to follow the server's changes."""
    listed = [
        {
            "name": name,
            "version": model.default.bundle.version,
            "sha256": model.default.bundle.sha256,
            "versions": model.versions,
            "hasCard": has_card(model.default.bundle),
        }
        for name, model in sorted(models.items())
    ]
    return to_bytes({"models": listed})
