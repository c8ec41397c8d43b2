"""conceptserve demo"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from conceptserve.client.clients import AsyncClient
from conceptserve.display.bars import show_prediction
from conceptserve.errors import ConceptServeError
from conceptserve.inputs.raw import Input
from conceptserve.server.settings import Settings

_MODELS = {
    "penguins": "A self-explaining network names a penguin's species from its measurements.",
    "fashion": "A prototype network names a Fashion-MNIST garment by the patches it resembles.",
}


def demo(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    http_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help="The port for JSON and the explorer; 0 takes a free one. By default "
            f"{Settings.http_port}, or a free one if that is taken.",
        ),
    ] = None,
    grpc_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port for gRPC; 0 takes a free one.")
    ] = 0,
    metrics_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port for /metrics; 0 takes a free one.")
    ] = 0,
) -> None:
    """Serve the demo models and explain a prediction.

    In a terminal it then leaves the explorer page running until Ctrl-C.

    \b
    Examples:
      conceptserve demo
      conceptserve demo --http-port 9000 --grpc-port 9001
    """
    settings = Settings(
        directory=demo_directory(),
        only=tuple(_MODELS),
        host=host,
        http_port=_usual_port_if_free(host) if http_port is None else http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
    )
    with suppress(KeyboardInterrupt):
        asyncio.run(_run(settings, Console(highlight=False, markup=False, soft_wrap=True)))


def demo_directory() -> Path:
    """The demo models are inside the package in a wheel, and at the top of a checkout."""
    package = Path(__file__).parents[1]
    packaged = package / "exported"
    return packaged if packaged.is_dir() else package.parents[1] / "exported"


def _usual_port_if_free(host: str) -> int:
    from conceptserve.server.ports import bind_socket

    with suppress(ConceptServeError), bind_socket(host, Settings.http_port, "", shared=False):
        return Settings.http_port
    return 0


async def _run(settings: Settings, console: Console) -> None:
    from conceptserve.server.app import running

    directory = demo_directory()
    async with running(settings) as server, AsyncClient(server.grpc) as client:
        for name, introduction in _MODELS.items():
            model = await client.get_model(name)
            console.print(introduction, style="bold")
            console.print(
                f"Test accuracy {model.metrics['test_accuracy']:.1%}; "
                f"served over gRPC at {server.grpc}, on {model.device}.\n"
            )
            predictions = [await client.predict(name, x) for x in _samples(directory / name)]
            clearest = max(predictions, key=lambda one: (not one.unfamiliar, one.probability))
            show_prediction(console, "a held-out example", clearest)
        console.print(f"Explore them at {server.http}/", style="bold")
        console.print(f"Metrics are at {server.metrics}/metrics")
        if sys.stdout.isatty():
            console.print("Ctrl-C stops the server.")
            await asyncio.Event().wait()
    console.print(
        f"The output is not a terminal, so the server has stopped. "
        f"To start it again: conceptserve serve {directory}"
    )


def _samples(model: Path) -> list[Input]:
    from conceptserve.bundle.reading import open_bundle
    from conceptserve.inputs.registry import stored_examples

    return [example.value for example in stored_examples(open_bundle(model))]
