"""conceptserve serve"""

import asyncio
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from conceptserve.runtime.devices import DeviceChoice


def _setting(name: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=f"CONCEPTSERVE_{name}", help=help, **limits)


def serve(
    directory: Annotated[
        Path,
        typer.Argument(envvar="CONCEPTSERVE_DIRECTORY", help="Models, one model, or one bundle."),
    ] = Path("exported"),
    host: Annotated[str, _setting("HOST", "The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[
        int, _setting("GRPC_PORT", "For predictions; 0 takes a free port.", min=0, max=65535)
    ] = 8001,
    metrics_port: Annotated[
        int, _setting("METRICS_PORT", "For /metrics, /healthz and /readyz.", min=0, max=65535)
    ] = 8002,
    device: Annotated[
        DeviceChoice, _setting("DEVICE", "auto takes CUDA if it works, and says which it took.")
    ] = "auto",
    max_batch: Annotated[
        int | None,
        _setting("MAX_BATCH", "Most inputs in one run; by default, by input and device.", min=1),
    ] = None,
    threads: Annotated[
        int | None,
        _setting("THREADS", "CPU threads a model; by default all for images, 1 for tables.", min=1),
    ] = None,
) -> None:
    """Serve the newest version of each model over gRPC.

    \b
    Example:
      conceptserve serve exported --device cuda
    """
    from conceptserve.server.lifecycle import Settings, serve_until_signalled

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = Settings(
        directory=directory,
        host=host,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        device=device,
        max_batch=max_batch,
        threads=threads,
    )
    asyncio.run(serve_until_signalled(settings))
