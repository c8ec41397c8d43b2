"""conceptserve demo"""

import asyncio
from pathlib import Path

from rich.console import Console

from conceptserve.cli.bars import show_prediction
from conceptserve.client import AsyncClient
from conceptserve.wire import Input

_MODELS = {
    "penguins": "A self-explaining network names a penguin's species from its measurements.",
    "fashion": "A prototype network names a Fashion-MNIST garment by the patches it resembles.",
}


def demo() -> None:
    """Serve the demo models on a free port, and print an explained prediction from each.

    \b
    Example:
      conceptserve demo
    """
    asyncio.run(_run(Console(highlight=False, markup=False, soft_wrap=True)))


def demo_directory() -> Path:
    """Inside the package in a wheel, and at the top of a checkout."""
    package = Path(__file__).parents[1]
    packaged = package / "exported"
    return packaged if packaged.is_dir() else package.parents[1] / "exported"


async def _run(console: Console) -> None:
    from conceptserve.server.lifecycle import running
    from conceptserve.server.settings import Settings

    directory = demo_directory()
    settings = Settings(directory=directory, only=tuple(_MODELS))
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
    console.print(f"To keep them running:  conceptserve serve {directory}")


def _samples(model: Path) -> list[Input]:
    """The validation examples that a bundle keeps for its replay."""
    from conceptserve.bundle.reading import open_bundle
    from conceptserve.samples import replayed_inputs

    bundle = open_bundle(model)
    samples = replayed_inputs(bundle.manifest.input, bundle.replay())
    return [sample.image or dict(sample.row.items()) for sample in samples]
