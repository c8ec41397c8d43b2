"""Starting and stopping a server."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from conceptserve.predictor import Predictor
from conceptserve.runtime.devices import Device, DeviceChoice, on_device
from conceptserve.server.core import Core
from conceptserve.server.grpc_transport import GrpcTransport
from conceptserve.server.metrics import Metrics
from conceptserve.server.monitoring import MonitoringServer
from conceptserve.server.repository import find_models, load_models

_GRACE_SECONDS = 20  # within Kubernetes' default of 30

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings:
    directory: Path
    host: str = "127.0.0.1"
    grpc_port: int = 0  # 0 takes any free port
    metrics_port: int = 0
    device: DeviceChoice = "auto"
    max_batch: int | None = None
    threads: int | None = None
    only: tuple[str, ...] = ()  # if given, other models in the directory are left alone


@dataclass(frozen=True)
class Addresses:
    grpc: str
    metrics: str


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Addresses]:
    """A ready server. On leaving, it turns unready and finishes the calls that it has accepted.

    The ports are bound first, so that a clash shows at once and probes answer while models load.
    """
    models = find_models(settings.directory)
    if settings.only:
        models = {name: models[name] for name in models if name in settings.only}

    def load(device: Device) -> list[Predictor]:
        return load_models(
            models, lambda bundle: Predictor(bundle, device, settings.max_batch, settings.threads)
        )

    async with AsyncExitStack() as stack:
        metrics = Metrics()
        monitoring = MonitoringServer(metrics.registry, settings.host, settings.metrics_port)
        stack.callback(monitoring.stop)
        core = Core(metrics)
        stack.push_async_callback(core.close)
        transport = GrpcTransport(core, settings.host, settings.grpc_port)
        await transport.start()
        stack.push_async_callback(transport.stop, _GRACE_SECONDS)

        async def set_ready(ready: bool) -> None:
            await transport.set_ready(ready)
            monitoring.ready = ready

        predictors = await asyncio.to_thread(on_device, settings.device, load)
        core.serve(predictors)
        for predictor in predictors:
            bundle = predictor.bundle
            log.info("serving %s version %d on %s", bundle.name, bundle.version, predictor.device)
        await set_ready(True)
        stack.push_async_callback(set_ready, False)
        log.info("ready: gRPC at %s, metrics at %s/metrics", transport.address, monitoring.url)
        yield Addresses(transport.address, monitoring.url)


async def serve_until_signalled(settings: Settings) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # Windows has no loop.add_signal_handler
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with running(settings):
        await stop.wait()
        log.info("stopping")
