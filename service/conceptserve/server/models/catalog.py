"""Finds the Predictor for a request's model and version, while the directory changes."""

import asyncio
import logging
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from conceptserve.bundle.versions import version_number
from conceptserve.errors import (
    ConceptServeError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    listed,
    quoted,
)
from conceptserve.predictor import Predictor
from conceptserve.results import Rejection
from conceptserve.runtime.memory import release_freed_memory
from conceptserve.runtime.priority import lower_thread_priority
from conceptserve.server.execution.executor import Executor
from conceptserve.server.models.repository import Repository
from conceptserve.server.models.shadows import Pair
from conceptserve.server.models.trials import choose
from conceptserve.server.models.versions import LoadedVersions
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.telemetry.metrics import Metrics

# The minimum between scans, even if callers keep asking for a missing version.
_PAUSE_SECONDS = 0.01
# Only these take part in a trial. The calls that describe a model always describe its default.
_PREDICTING = frozenset({"Predict", "PredictBatch", "PredictTable", "PredictStream", "ModelInfer"})

log = logging.getLogger(__name__)


class Catalog:
    """Use it on the event loop. It loads models on a separate thread.

    Other threads may read `executors`, `models` and `rejections`, which are replaced and never
    changed in place. Wherever a method takes a model's name, it may be NAME@ALIAS.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.executors: Mapping[str, Executor] = {}
        self.models: Mapping[str, LoadedVersions] = {}
        self.rejections: tuple[Rejection, ...] = ()
        self._settings, self._metrics = settings, metrics
        self._loader = ThreadPoolExecutor(1, "load", lower_thread_priority)
        self._scan_requested = asyncio.Event()  # a request is waiting for a version
        self._next_scan = asyncio.Event()  # set when the next scan to start has finished
        self._removed: list[Executor] = []
        self._replaced: weakref.WeakSet[Predictor] = weakref.WeakSet()
        self._has_garbage = False
        self._to_compare: weakref.WeakKeyDictionary[Call, Pair] = weakref.WeakKeyDictionary()

    async def load(self) -> None:
        self._repository = await asyncio.get_running_loop().run_in_executor(
            self._loader, Repository, self._settings, self._metrics
        )
        self._publish()

    async def watch(self) -> None:
        """Polls the directory until it is cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.poll_seconds):
                    await self._scan_requested.wait()
            self._scan_requested.clear()
            scan, self._next_scan = self._next_scan, asyncio.Event()
            try:
                await loop.run_in_executor(self._loader, self._repository.refresh)
                self._publish()
            except Exception:  # the loaded models keep serving
                log.exception("the directory couldn't be scanned")
            finally:
                scan.set()
            await self._free_replaced()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def close(self) -> None:
        """Call once no requests remain."""
        await asyncio.gather(*(p.close() for p in [*self.executors.values(), *self._removed]))
        self._loader.shutdown(wait=False)

    def models_once_ready(self) -> Mapping[str, LoadedVersions]:
        if not self.models:
            raise UnavailableError("the server is still loading its models")
        return self.models

    def plain_name(self, name: str) -> str:
        """Without any alias. A folder's own name may have an @ too."""
        return name if name in self.models or "@" not in name else name.rpartition("@")[0]

    def model(self, name: str, call: Call) -> LoadedVersions:
        name = self.plain_name(name)
        if model := self.models_once_ready().get(name):
            call.model = name
            return model
        if error := self._rejection_error(name):
            raise error
        kind = NotFoundError if name else InvalidInputError
        raise kind(f"model: got {quoted(name)}; expected one of {listed(self.models, name)}")

    def executor(self, name: str, call: Call) -> Executor:
        self.model(name, call)
        return self.executors[call.model]

    async def predictor(self, name: str, version: int, call: Call) -> Predictor:
        """Version 0 means the alias's, or else the default. Any other is loaded on demand."""
        model = self.model(name, call)
        if name != call.model:
            aliased = await self._aliased_version(name, call)
            name, model = call.model, self.model(name, call)
            if not version and aliased in model.loaded:
                call.version = aliased
                return model.loaded[aliased]
            version = version or aliased
        if version > model.versions[-1]:  # another worker or replica may have seen it first
            await self._scan()
            model = self.model(name, call)
        if version:
            if version not in model.versions:
                newest_first = listed(reversed(model.versions))
                raise NotFoundError(f"version: got {version}; {name!r} has {newest_first}")
            self._repository.note_request(name, version)
            if version not in model.loaded and not self._rejection_error(name, version):
                await self._scan()
                model = self.model(name, call)
            if version not in model.loaded:
                raise self._rejection_error(name, version) or self._not_loaded(name, version, model)
        predictor = model.loaded[version] if version else model.default
        if model.trial and not version and call.method in _PREDICTING:
            predictor, other = choose(model, call.id)
            if other:
                self._to_compare[call] = Pair(predictor, other, model.trial.version)
        call.version = predictor.bundle.version
        return predictor

    def to_compare(self, call: Call) -> Pair | None:
        """The versions to compare on this call's inputs, if `predictor` put it in a trial."""
        return self._to_compare.pop(call, None) if self._to_compare else None

    async def _aliased_version(self, name: str, call: Call) -> int:
        plain, _, alias = name.rpartition("@")
        if alias not in self.model(name, call).aliases:  # it may have been made a moment ago
            await self._scan()
        if alias in (aliases := self.model(name, call).aliases):
            return aliases[alias]
        has = f"the aliases {listed(aliases, alias)}" if aliases else "no aliases"
        fix = "`conceptserve promote --alias` adds one"
        if version_number(alias):
            fix = "Send a version's number as `version`"
        raise NotFoundError(f"model: got {quoted(name)}; {plain!r} has {has}. {fix}")

    async def _scan(self) -> None:
        self._scan_requested.set()
        await self._next_scan.wait()

    def _rejection_error(self, name: str, version: int | None = None) -> NotFoundError | None:
        for found in reversed(self.rejections):
            if found.model == name and version in (None, found.version):
                which = f"version {found.version} of {name!r}" if found.version else repr(name)
                return NotFoundError(f"{which} is not served: {found.message}")
        return None

    def _not_loaded(self, name: str, version: int, model: LoadedVersions) -> ConceptServeError:
        if version not in model.versions:
            return NotFoundError(f"version: got {version}, which {name!r} no longer has")
        limit = self._settings.max_versions
        message = f"version: got {version}, but {name!r} has its limit of {limit} in memory"
        return OverloadedError(message) if limit > 1 else LimitError(message)

    def _publish(self) -> None:
        """Swaps in the repository's current models, all at once as far as requests can see."""
        models, executors = self._repository.models, dict(self.executors)
        for name, model in models.items():
            if name not in executors:
                executors[name] = Executor(model.default, self._settings, self._metrics)
            elif executors[name].default is not model.default:
                executors[name].set_default(model.default)
        self._removed += [executors.pop(name) for name in executors.keys() - models]
        if replaced := _predictors(self.models) - _predictors(models):
            self._replaced |= replaced
            self._has_garbage = True
        self._has_garbage |= self.rejections != self._repository.rejections
        self.executors, self.models = executors, models
        self.rejections = self._repository.rejections

    async def _free_replaced(self) -> None:
        """Frees replaced versions and removed models once their last requests have ended."""
        for index in reversed(range(len(self._removed))):
            if not self._removed[index].admission.requests:
                name = self._removed[index].default.bundle.name
                if name not in self.executors:
                    self._metrics.forget(name)
                await self._removed.pop(index).close()
        if self._has_garbage:
            await asyncio.get_running_loop().run_in_executor(self._loader, release_freed_memory)
            self._has_garbage = bool(self._replaced)


def _predictors(models: Mapping[str, LoadedVersions]) -> set[Predictor]:
    return {predictor for model in models.values() for predictor in model.loaded.values()}
