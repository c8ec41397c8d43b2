"""The entry point. It turns errors into a one-line message and an exit status."""

import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from conceptserve.cli.audit import audit
from conceptserve.cli.bench import bench
from conceptserve.cli.compare import compare
from conceptserve.cli.demo import demo
from conceptserve.cli.evaluate import evaluate
from conceptserve.cli.outcomes import outcomes
from conceptserve.cli.predict import predict
from conceptserve.cli.promote import promote
from conceptserve.cli.revising import disable, enroll, rename, revise
from conceptserve.cli.serve import serve
from conceptserve.cli.stopping import cleaning_up_on_signals
from conceptserve.cli.training import export, train
from conceptserve.cli.verify import verify
from conceptserve.cli.versions import models, rollback
from conceptserve.errors import ConceptServeError

app = typer.Typer(
    help="Train concept-based models, and serve predictions whose explanations add up.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"conceptserve {metadata.version('conceptserve')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version and exit.", callback=_print_version)


@app.callback()
def _main_options(version: Annotated[bool, _VERSION] = False) -> None:
    """Holds the options that come before a command."""


for command in (
    *(demo, train, export, evaluate, audit, compare, enroll, rename, disable, revise),
    *(serve, predict, bench, models, promote, rollback, verify, outcomes),
):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats our errors, less clearly
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not be able to encode class names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with cleaning_up_on_signals():
            app()
    except ConceptServeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
