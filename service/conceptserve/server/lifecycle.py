"""Starting and stopping a server."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from conceptserve.decisions.writing import DecisionLog
from conceptserve.errors import ConceptServeError
from conceptserve.server.catalog import Catalog
from conceptserve.server.core import Core
from conceptserve.server.credentials import Credentials
from conceptserve.server.directory import find_models
from conceptserve.server.gauges import StateCollector
from conceptserve.server.grpc_transport import GrpcTransport
from conceptserve.server.health import Health
from conceptserve.server.metrics import Metrics
from conceptserve.server.monitoring import MonitoringServer
from conceptserve.server.settings import Settings

_CREDENTIALS_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addresses:
    grpc: str
    metrics: str


@asynccontextmanager
async def running(settings: Settings, metrics: Metrics | None = None) -> AsyncIterator[Addresses]:
    """A ready server. On leaving, it turns unready and finishes the calls that it has accepted.

    The ports are bound first, so that a clash shows at once and probes answer while models load.
    """
    find_models(settings.directory)
    metrics = metrics or Metrics()
    credentials = Credentials(settings)
    _warn_if_open(settings)
    catalog = Catalog(settings, metrics)
    health = Health(catalog, settings.stall_seconds)
    metrics.registry.register(StateCollector(catalog, health))

    async with AsyncExitStack() as stack:

        def in_background(work: Coroutine[None, None, None]) -> None:
            stack.callback(asyncio.create_task(work).cancel)

        monitoring = MonitoringServer(
            metrics.registry, health, settings.host, settings.metrics_port
        )
        stack.callback(monitoring.stop)
        decisions = None
        if settings.decision_log:
            decisions = DecisionLog(settings.decision_log, metrics.count_decisions)
            stack.push_async_callback(asyncio.to_thread, decisions.close)
        stack.push_async_callback(catalog.close)
        transport = GrpcTransport(Core(catalog, metrics, decisions), settings, credentials, metrics)
        await transport.start()
        stack.push_async_callback(transport.stop)
        in_background(health.watch(transport.set_ready))
        in_background(_follow(credentials))

        await catalog.load()
        in_background(catalog.watch())
        health.serving = True
        await transport.set_ready(True)
        stack.push_async_callback(_drain, transport, health, settings.drain_seconds)
        log.info("ready: gRPC at %s, metrics at %s/metrics", transport.address, monitoring.url)
        yield Addresses(transport.address, monitoring.url)


async def serve_until_signalled(settings: Settings, metrics: Metrics) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        loop.call_soon_threadsafe(stop.set)
        # A second Ctrl-C means now. A second SIGTERM may be only a supervisor passing it on.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))

    for number in numbers:  # Windows has no loop.add_signal_handler
        signal.signal(number, on_signal)
    gc.freeze()  # the imported modules, which would make each full collection a long pause
    gc.set_threshold(10_000)  # each call makes hundreds of objects, and few outlive it
    async with running(settings, metrics):
        await stop.wait()
        log.info("stopping")
    log.info("stopped")


async def _drain(transport: GrpcTransport, health: Health, seconds: float) -> None:
    health.serving = False
    await transport.set_ready(False)
    await asyncio.sleep(seconds)  # for load balancers to notice
    transport.stop_accepting()
    # A lost device fails its calls by itself, but a stalled run would hold them for ever.
    while transport.active and not health.stall():
        await asyncio.sleep(0.01)
    if transport.active:
        raise ConceptServeError(f"gave up on {transport.active} calls, since {health.stall()}")


async def _follow(credentials: Credentials) -> None:
    while True:
        await asyncio.sleep(_CREDENTIALS_SECONDS)
        await asyncio.to_thread(credentials.refresh)


def _warn_if_open(settings: Settings) -> None:
    loopback = settings.host == "localhost"
    with suppress(ValueError):
        loopback = ipaddress.ip_address(settings.host).is_loopback
    if loopback:
        return
    if not (settings.token_file or settings.tls_client_ca):
        log.warning(
            "anyone who can reach %s may predict and read the exemplars, which are training data; "
            "set --token-file or --tls-client-ca",
            settings.host,
        )
    elif not settings.tls_cert:
        log.warning("tokens will cross the network unencrypted; set --tls-cert and --tls-key")
