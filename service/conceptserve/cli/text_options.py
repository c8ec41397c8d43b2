"""The option of every command that reads a text model's inputs."""

from typing import Annotated

import typer

TextColumn = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="A table's column of texts; by default, as in training."),
]
