"""One model's versions: which is the default, which stay in memory, and which were rejected."""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic

from conceptserve.bundle.directory import Fingerprint, find_versions, fingerprint
from conceptserve.bundle.promotions import Promotions, Trial, part_in_traffic, read_promotions
from conceptserve.bundle.reading import open_version
from conceptserve.bundle.versions import is_bundle, read_pin
from conceptserve.errors import BundleError, DeviceError
from conceptserve.predictor import Predictor
from conceptserve.results import Rejection
from conceptserve.runtime.devices import on_device
from conceptserve.runtime.gpu.options import GpuOptions
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.metrics import Metrics

_IDLE_SECONDS = 300  # a version that isn't the default is freed this long after its last request
_RETRY_SECONDS = 300  # a load can fail for lack of memory, even if the files are fine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedVersions:
    """An immutable snapshot of one model."""

    default: Predictor
    loaded: Mapping[int, Predictor]  # includes the default
    versions: tuple[int, ...]  # on disk or in memory, oldest first
    pin: int
    aliases: Mapping[str, int]  # one whose version isn't loaded can't be served
    trial: Trial | None  # its version is loaded, and isn't the default

    @property
    def waiting(self) -> list[int]:
        return [version for version in self.versions if version > self.pin > 0]


class VersionLoader:
    """Loads one model's versions. Other threads touch only `last_requested`."""

    def __init__(self, name: str, settings: Settings, metrics: Metrics) -> None:
        self.current: LoadedVersions | None = None
        self.last_requested: dict[int, float] = {}
        self._folder_name = name
        self._settings, self._metrics = settings, metrics
        self._gpu_options = GpuOptions.parse(settings.gpu_options, settings.engine_cache)
        self._loaded: dict[int, tuple[Predictor, Fingerprint]] = {}
        # Key 0 is an error in the pin file or the promotions file.
        self._failed: dict[int, tuple[BundleError, Fingerprint, float]] = {}
        self._promotions: Promotions | None = None  # the last that could be read
        self._was_missing = False

    @property
    def name(self) -> str:
        if self.current:
            return self.current.default.bundle.name
        return (
            self._folder_name
            or self._settings.model_name
            or self._settings.directory.absolute().name
        )

    def rejections(self) -> list[Rejection]:
        return [
            Rejection(model=self.name, version=version, reason=error.fault, message=error.summary)
            for version, (error, *_) in sorted(self._failed.items())
        ]

    def was_removed(self) -> bool:
        """Call on each scan that finds no versions.

        It takes two such scans in a row, since the first may have caught the folder being replaced.
        """
        emptied = self._folder_name and (self._settings.directory / self._folder_name).is_dir()
        is_gone, self._was_missing = self._was_missing and not emptied, True
        return is_gone or self.current is None

    def update(self, folder: Path, starting: bool) -> None:
        self._was_missing = False
        versions, tried = find_versions(folder), set()
        pin, eligible, errors = 0, list(versions), []
        if not is_bundle(folder):
            try:
                self._promotions = read_promotions(folder)
            except BundleError as error:
                errors.append(error)
            try:
                if pin := read_pin(folder):
                    # If it isn't known which were skipped, any earlier version may be one of them.
                    state = self._promotions
                    earlier = (
                        v for v in versions if v < pin and state and not state.was_skipped(v)
                    )
                    eligible = [pin, *earlier]
            # Don't fall back to the newest, which may be the one rolled back.
            except BundleError as error:
                errors.append(error)
                eligible = []
        if errors:
            self._reject(0, errors[-1], ())
            tried.add(0)

        def load(version: int) -> Predictor | None:
            """A version whose folder has gone stays for as long as it is wanted."""
            if version not in versions:
                return self._loaded.get(version, (None,))[0]
            tried.add(version)
            return self._get_or_load(version, versions[version], starting)

        # Kept if none of the eligible versions loads.
        kept = self.current.default if self.current else None
        if default := next(filter(None, map(load, eligible)), kept):
            loaded = {default.bundle.version: default}
            aliases, trial = self._load_promoted(loaded, load, pin)
            room = self._settings.max_versions + len(loaded) - 1
            for version in self._recently_requested(versions):
                if version not in loaded and len(loaded) < room and (predictor := load(version)):
                    loaded[version] = predictor
            known = tuple(sorted({*versions, *loaded}))
            model = LoadedVersions(default, loaded, known, pin, aliases, trial)
            _log_changes(self.current, model)
            self.current = model
            self._loaded = {version: self._loaded[version] for version in loaded}
        self._failed = {version: self._failed[version] for version in tried & self._failed.keys()}

    def _load_promoted(
        self, loaded: dict[int, Predictor], load: Callable[[int], Predictor | None], pin: int
    ) -> tuple[dict[str, int], Trial | None]:
        """Adds the aliases' and the candidate's versions to `loaded`, which has the default."""
        promotions, (default,) = self._promotions or Promotions(), loaded

        def keep(version: int) -> bool:
            if version not in loaded and (predictor := load(version)):
                loaded[version] = predictor
            return version in loaded

        aliases, before = dict(promotions.aliases), self.current.aliases if self.current else {}
        for alias, version in promotions.aliases.items():
            # Like the default, an alias stays where it was if its new version doesn't load.
            if not keep(version) and alias in before and keep(before[alias]):
                aliases[alias] = before[alias]
        trial = promotions.candidate
        is_on = trial and pin and trial.version not in (pin, default) and keep(trial.version)
        return aliases, trial if is_on else None

    def _recently_requested(self, versions: Mapping[int, Path]) -> list[int]:
        times, now = self.last_requested.copy(), monotonic()
        recent = [v for v in times if v in versions and now - times[v] < _IDLE_SECONDS]
        return sorted(recent, key=times.__getitem__, reverse=True)

    def _get_or_load(self, version: int, path: Path, starting: bool) -> Predictor | None:
        """Loads the version if its files have changed. If that fails, returns the loaded copy."""
        held, held_files = self._loaded.get(version, (None, ()))
        _, failed_files, failed_at = self._failed.get(version, (None, (), 0.0))
        before = fingerprint(path)
        if before == held_files:
            self._failed.pop(version, None)
            return held
        if before == failed_files and monotonic() - failed_at < _RETRY_SECONDS:
            return held
        try:
            bundle = open_version(path)
            name = self._folder_name or self._settings.model_name or bundle.name
            bundle = replace(bundle, name=name, version=version)
            settings = self._settings
            load = partial(
                Predictor,
                bundle,
                max_batch=settings.max_batch,
                threads=settings.threads,
                cores=settings.cores,
                concurrent=True,
                gpu_options=self._gpu_options,
            )
            # A new version must not quietly take the place of one on the GPU, at a CPU's speed.
            is_on_gpu = self.current and self.current.default.device != "cpu"
            predictor = on_device(settings.device, bundle, load, may_fall_back=not is_on_gpu)
            if fingerprint(path) != before:
                raise BundleError.at(path, "incomplete", "it changed while it was being loaded")
        except DeviceError as error:
            if starting:
                raise
            failure = BundleError.at(path, "device", "it runs on the CPU but not the GPU", error)
            self._reject(version, failure, before)
        except BundleError as error:
            self._reject(version, error, before)
        else:
            self._failed.pop(version, None)
            self._loaded[version] = predictor, before
            self._metrics.loads.labels(name, "loaded").inc()
            return predictor
        return held

    def _reject(self, version: int, error: BundleError, files: Fingerprint) -> None:
        if version not in self._failed or str(self._failed[version][0]) != str(error):
            self._metrics.loads.labels(self.name, "rejected").inc()
            fields = {"model": self.name, "version": version, "reason": error.fault}
            log.error("not serving %s", error, extra=fields)
        # Keep a copy without the traceback, which would keep the half-loaded model in memory.
        self._failed[version] = copy(error), files, monotonic()


def _log_changes(old: LoadedVersions | None, new: LoadedVersions) -> None:
    name = new.default.bundle.name

    def say(version: int, what: str) -> None:
        log.info("%s version %d %s", name, version, what, extra={"model": name, "version": version})

    if not old or old.default is not new.default:
        _log_default(new.default, pinned=bool(new.pin))
    for version in new.waiting:
        if version not in old.versions if old else version == new.versions[-1]:
            say(version, "is waiting; `conceptserve promote` makes it the default")
    for alias, version in new.aliases.items():
        if not old or old.aliases.get(alias) != version:
            say(version, f"has the alias {alias}")
    if new.trial and not (old and old.trial == new.trial):
        say(
            new.trial.version,
            f"is on trial, and {part_in_traffic(new.trial.share, new.trial.shadow)}",
        )
    elif old and old.trial and not new.trial:
        say(old.trial.version, "is no longer on trial")


def _log_default(predictor: Predictor, pinned: bool) -> None:
    bundle, options = predictor.bundle, predictor.gpu_options
    device = f"{predictor.device} with [{options}]" if predictor.device != "cpu" else "cpu"
    log.info(
        "serving %s version %d on %s%s",
        *(bundle.name, bundle.version, device, " (pinned)" if pinned else ""),
        extra={"model": bundle.name, "version": bundle.version, "sha256": bundle.sha256},
    )
