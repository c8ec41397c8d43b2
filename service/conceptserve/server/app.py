"""Starting and stopping a server."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from conceptserve.bundle.directory import find_models
from conceptserve.decisions.writing import DecisionLog
from conceptserve.errors import ConceptServeError
from conceptserve.runtime.memory import reuse_freed_memory
from conceptserve.server.gauges import StateCollector
from conceptserve.server.health import Health
from conceptserve.server.mirroring import mirroring
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.ports import Addresses
from conceptserve.server.service import PredictionService
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import CallTracker
from conceptserve.server.telemetry.logs import logging_to_stderr
from conceptserve.server.telemetry.metrics import Metrics
from conceptserve.server.telemetry.monitoring import MonitoringServer
from conceptserve.server.transports.credentials import Credentials, warn_if_exposed
from conceptserve.server.transports.grpc_server import GrpcTransport
from conceptserve.server.transports.hosts import metrics_host_check
from conceptserve.server.transports.http.api import Api
from conceptserve.server.transports.http.explorer import Explorer
from conceptserve.server.transports.http.transport import HttpTransport
from conceptserve.server.transports.oip.service import InferenceService
from conceptserve.server.transports.open_files import raise_file_limit
from conceptserve.server.transports.receiver import Receiver

_CREDENTIALS_SECONDS = 1

log = logging.getLogger(__name__)


class Monitor(Protocol):
    url: str

    def stop(self) -> None: ...


Reporter = Callable[[Metrics, Health], Monitor]  # a worker's substitute for a metrics port


@asynccontextmanager
async def running(
    settings: Settings,
    metrics: Metrics | None = None,
    reporter: Reporter | None = None,
    on_lost_device: Callable[[str], object] = lambda reason: None,
) -> AsyncIterator[Addresses]:
    """Runs a server. On exit, it reports that it isn't ready and finishes its accepted calls.

    The ports are bound first, so that a port in use fails at once and probes answer while the
    models load. A worker binds them last, so that the other workers take the calls until it is
    ready.
    """
    find_models(settings.directory, settings.model_name)
    metrics = metrics or Metrics()
    credentials = Credentials(settings)
    if not reporter:
        warn_if_exposed(settings)
    catalog = Catalog(settings, metrics)
    health = Health(catalog, settings.stall_seconds)
    metrics.registry.register(StateCollector(catalog, health))

    async with AsyncExitStack() as stack:

        def in_background(work: Coroutine[None, None, None]) -> None:
            stack.callback(asyncio.create_task(work).cancel)

        monitoring = (
            reporter(metrics, health)
            if reporter
            else MonitoringServer(metrics.registry, health, settings, metrics_host_check(settings))
        )
        stack.callback(monitoring.stop)
        decisions = None
        if settings.decision_log:
            decisions = DecisionLog(settings.decision_log, metrics.count_decisions)
            stack.push_async_callback(asyncio.to_thread, decisions.close)
        stack.push_async_callback(catalog.close)
        calls = CallTracker(metrics)
        stack.callback(calls.flush)
        if reporter:
            await catalog.load()
        service = PredictionService(catalog, metrics, decisions, settings)
        stack.push_async_callback(service.close)
        receiver = Receiver(settings, credentials)
        inference = InferenceService(service, catalog, health)
        transport = GrpcTransport(service, inference, settings, receiver, calls)
        await transport.start()
        stack.push_async_callback(transport.stop)
        http_url = ""
        if settings.http:
            routes = [*Api(service).routes, *inference.routes, *Explorer(catalog).routes]
            http = HttpTransport(routes, settings, receiver, calls)
            await http.start()
            stack.push_async_callback(http.stop)
            http_url = http.url

        async def on_health_change(ready: bool) -> None:
            await transport.set_ready(ready)
            if reason := health.lost_device():
                on_lost_device(reason)

        in_background(health.watch(on_health_change))
        in_background(_reload_credentials(credentials))

        if not reporter:
            await catalog.load()
        in_background(catalog.watch())
        health.serving = True
        await transport.set_ready(True)
        stack.push_async_callback(
            _drain, transport, receiver, calls, health, settings.drain_seconds
        )
        yield Addresses(transport.address, monitoring.url, http_url)


def serve_in_this_process(settings: Settings, reporter: Reporter | None = None) -> None:
    if sys.platform == "win32":
        from asyncio import run
    else:
        from uvloop import run  # uses about a fifth less CPU for each call

    raise_file_limit()
    metrics = Metrics()
    with (
        logging_to_stderr(settings, metrics.lost_log_lines.inc),
        mirroring(settings, metrics.registry) as local,
    ):
        run(_until_signalled(local, metrics, reporter))


async def _until_signalled(settings: Settings, metrics: Metrics, reporter: Reporter | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        loop.call_soon_threadsafe(stop.set)
        # A second Ctrl-C exits at once. A second SIGTERM may be a supervisor forwarding the first.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))

    for number in numbers:  # Windows has no loop.add_signal_handler
        signal.signal(number, on_signal)
    reuse_freed_memory()
    gc.freeze()  # otherwise each full collection pauses to scan the imported modules
    gc.set_threshold(10_000)  # each call makes hundreds of objects, and few outlive it
    level = logging.DEBUG if reporter else logging.INFO  # a supervisor logs these for its workers
    failures: list[str] = []

    def on_lost_device(reason: str) -> None:
        failures.append(reason)
        stop.set()

    async with running(settings, metrics, reporter, on_lost_device) as addresses:
        log.log(level, "%s", addresses.ready_message())
        await stop.wait()
        log.log(level, "stopping")
    if failures:
        raise ConceptServeError(f"stopped, since {failures[0]}")
    log.log(level, "stopped")


async def _drain(
    transport: GrpcTransport, receiver: Receiver, calls: CallTracker, health: Health, seconds: float
) -> None:
    health.serving = False
    await transport.set_ready(False)
    await asyncio.sleep(seconds)  # for load balancers to notice
    receiver.close()
    # A failed device ends its calls by itself, but a stalled run would block shutdown forever.
    while calls.active and not health.stall():
        await asyncio.sleep(0.01)
    if calls.active:
        raise ConceptServeError(f"gave up on {calls.active} calls, since {health.stall()}")


async def _reload_credentials(credentials: Credentials) -> None:
    while True:
        await asyncio.sleep(_CREDENTIALS_SECONDS)
        await asyncio.to_thread(credentials.refresh)
