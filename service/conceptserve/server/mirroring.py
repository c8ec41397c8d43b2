"""Serving from an object store, through a local folder that a thread keeps in step with it."""

import hashlib
import itertools
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from conceptserve.bundle.directory import find_models
from conceptserve.errors import BundleError, InvalidInputError
from conceptserve.server.settings import Settings
from conceptserve.stores.address import Address, address_of
from conceptserve.stores.connecting import endpoint
from conceptserve.stores.failures import OutageError, StoreError
from conceptserve.stores.mirror import Mirror, Outcome, Wanted
from conceptserve.stores.store import Store

_AT_START = 2  # versions of each model, so that one is left if the newest is rejected
_STOP_SECONDS = 1  # a request to a store that hangs can't be interrupted

log = logging.getLogger(__name__)


@contextmanager
def mirroring(settings: Settings, registry: CollectorRegistry) -> Iterator[Settings]:
    """Yields settings whose directory is local, once it has models to serve."""
    if not (address := address_of(settings.store)):
        yield settings
        return
    store = Store(address)
    with ExitStack() as stack:
        folder = _own_folder(address, settings.store_cache, stack) / address.name
        follower = _Follower(Mirror(store, address, folder, settings.model_name), settings)
        follower.fill()
        registry.register(follower)
        thread = threading.Thread(target=follower.follow, name="store", daemon=True)
        thread.start()
        stack.callback(thread.join, _STOP_SECONDS)
        stack.callback(follower.mirror.stop.set)
        yield replace(settings, directory=folder, store="")


def _own_folder(address: Address, cache: Path | None, stack: ExitStack) -> Path:
    """Servers that share a cache each lock a folder in it, and a restart takes the first free."""
    from filelock import FileLock, Timeout

    try:
        if cache is None:
            private = tempfile.TemporaryDirectory("", "conceptserve-", ignore_cleanup_errors=True)
            return Path(stack.enter_context(private))
        key = hashlib.sha256(f"{endpoint(address.scheme)} {address}".encode()).hexdigest()[:16]
        for slot in itertools.count():
            folder = cache.absolute() / f"{key}-{slot}"
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                stack.enter_context(FileLock(f"{folder}.lock", timeout=0))
                break
    except OSError as error:
        raise InvalidInputError(
            f"can't keep a copy of {address} in {cache or 'a temporary folder'}: "
            f"{error.strerror}; name a writable folder with --store-cache"
        ) from error
    for left in folder.glob(".draft-*"):  # by a server that was killed
        shutil.rmtree(left, ignore_errors=True)
    return folder


class _Follower(Collector):
    """`fill` and then `follow` run on one thread at a time. Any thread may call `collect`."""

    def __init__(self, mirror: Mirror, settings: Settings) -> None:
        self.mirror, self._settings = mirror, settings
        self._wanted = Wanted(settings.store_versions, before_named=1, downloads=1)
        self._failing, self._errors, self._synced_at = False, 0, 0.0
        self._incomplete: set[tuple[str, ...]] = set()
        self._has_more = False

    def fill(self) -> None:
        """Only an outage is a reason to start from the cache, since a refusal needs a person."""
        mirror = self.mirror
        try:
            outcome = mirror.update(replace(self._wanted, downloads=_AT_START))
        except OutageError as error:
            outcome = Outcome([error])
        try:
            find_models(mirror.folder, self._settings.model_name)
        except BundleError as error:
            if reasons := [*outcome.failures, *outcome.incomplete.values()]:
                raise reasons[0] from None
            raise BundleError(str(error).replace(str(mirror.folder), str(mirror.source))) from None
        self._note(outcome)

    def follow(self) -> None:
        stop, seconds = self.mirror.stop, self._settings.store_poll_seconds
        while not stop.wait(0 if self._has_more else seconds):
            try:
                outcome = self.mirror.update(self._wanted)
            except (StoreError, OSError) as error:
                outcome = Outcome([error])
            except Exception as error:  # the thread must outlive a bug
                outcome = Outcome([StoreError(f"can't follow {self.mirror.source}: {error!r}")])
            if not stop.is_set():
                self._note(outcome)

    def _note(self, outcome: Outcome) -> None:
        failing = bool(outcome.failures)
        if failing and not self._failing:
            log.error("serving the copy from before, since %s", outcome.failures[0])
        elif self._failing and not failing:
            log.info("%s is being followed again", self.mirror.source)
        for version in outcome.incomplete.keys() - self._incomplete:
            log.warning("waiting, since %s", outcome.incomplete[version])
        unvisited = self._incomplete if failing or outcome.has_more else ()
        self._incomplete = {*outcome.incomplete, *unvisited}
        self._failing, self._has_more = failing, outcome.has_more and not failing
        self._errors += failing
        self._synced_at = self._synced_at if failing else time.time()

    def collect(self) -> Iterable[Metric]:
        name = "conceptserve_store"
        return [
            GaugeMetricFamily(f"{name}_up", "1 if the last poll succeeded.", not self._failing),
            CounterMetricFamily(f"{name}_errors", "Polls of the store that failed.", self._errors),
            GaugeMetricFamily(
                f"{name}_last_success_timestamp_seconds",
                "When a poll of the store last succeeded.",
                self._synced_at,
            ),
            GaugeMetricFamily(
                f"{name}_incomplete_versions",
                "Versions whose files are missing or don't match their manifest.",
                len(self._incomplete),
            ),
        ]
