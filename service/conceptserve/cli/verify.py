"""conceptserve verify"""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, hints_from
from conceptserve.cli.text_options import TextColumn
from conceptserve.cli.training import AsJson
from conceptserve.errors import InvalidInputError, listed
from conceptserve.inputs.raw import Input, RawInput

if TYPE_CHECKING:
    from conceptserve.cli.input_files import InputReader
    from conceptserve.tables.table import Hints

_SHOWN = 100


def verify(
    logs: Annotated[
        list[Path], typer.Argument(help="Decision logs, plain or gzipped, in any order.")
    ],
    models: Annotated[
        Path | None, typer.Option(help="The folder or URL that was served, to check against.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(help="An image, a text file, a table, or a folder of them. Repeatable."),
    ] = None,
    text: TextColumn = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    as_json: AsJson = False,
) -> None:
    """Check a decision log.

    It checks that no record is missing, that each adds up, and that each agrees with its model.
    Decisions whose inputs you supply are run again.

    \b
    Example:
      conceptserve verify decisions.jsonl --models exported --inputs uploads/
    """
    from conceptserve.cli.input_texts import TextInputReader
    from conceptserve.decisions.ledger import is_ledger_file
    from conceptserve.decisions.verifying import Verifier

    logs = [log for log in logs if not is_ledger_file(log)] or logs  # as `logs/*` would name it
    if inputs and not models:
        raise InvalidInputError("--inputs: expected --models too, to run the inputs on")
    for path in inputs or ():
        if not path.exists():
            raise InvalidInputError(f"--inputs: there is no {path}")
    hints = hints_from(columns, decimal, sheet)
    unread: list[str] = []  # the problems of files that a model of another kind may have read
    shown: list[dict[str, str]] = []
    with _local_models(models, logs) as folder:
        verifier = Verifier(
            folder,
            lambda: _each_input(inputs or [], hints, unread),
            lambda column: _each_text(inputs or [], TextInputReader(column, text, hints), unread),
        )
        for problem in verifier.check(*logs):
            if len(shown) < _SHOWN:
                shown.append(dataclasses.asdict(problem))
                if not as_json:
                    typer.echo(f"{problem.where}: {problem.message}")
    tally = verifier.tally
    problems = tally.problems.total()
    if not tally.records:
        raise InvalidInputError(f"{listed(map(str, logs))}: got no decisions; expected one a line")
    if as_json:
        typer.echo(json.dumps(vars(tally) | {"first_problems": shown}))
    else:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in tally.problems.most_common())
        typer.echo(
            f"{tally.records:,} records checked, and {tally.rerun:,} of them run again from their "
            f"inputs. Problems: {kinds or 'none'}."
            + ("" if models else " Pass --models to check them against their models too.")
        )
    if inputs and not tally.rerun and not problems:
        raise InvalidInputError(
            f"--inputs: {unread[0] if unread else 'none of them is the input of a logged decision'}"
        )
    raise typer.Exit(int(problems > 0))


def _local_models(models: Path | None, logs: list[Path]) -> AbstractContextManager[Path | None]:
    """From an object store, it fetches the versions that the logs name, and not every one."""
    from conceptserve.decisions.verifying import logged_versions
    from conceptserve.stores.address import address_of
    from conceptserve.stores.copies import local_copy

    if not (models and address_of(models)):
        return nullcontext(models)
    if pipes := [str(log) for log in logs if log.is_fifo()]:
        raise InvalidInputError(
            f"got the pipe {pipes[0]}; expected a file, since with models in an object store the "
            "log is read twice. Save it first"
        )
    return local_copy(models, if_stored=logged_versions(logs))


def _each_input(paths: list[Path], hints: "Hints", unread: list[str]) -> Iterator[Input | RawInput]:
    from conceptserve.cli.input_files import InputReader

    reader = InputReader(hints)
    for path, file in _files(paths):
        for source, value, *_ in reader.read(str(file)):
            if not isinstance(value, InvalidInputError):
                yield value
            elif source == str(path) and path.suffix.lower() == ".txt":
                unread.append(f"{path}: {value}")
            elif source == str(path):
                raise InvalidInputError(f"--inputs: {path}: {value}")


def _each_text(
    paths: list[Path], reader: "InputReader", unread: list[str]
) -> Iterator[Input | RawInput]:
    from conceptserve.cli.input_files import holds_rows

    for path, file in _files(paths):
        if not holds_rows(str(file)):
            yield file
            continue
        for source, value, *_ in reader.read(str(file)):
            if not isinstance(value, InvalidInputError):
                yield value
            elif source == str(path):
                unread.append(f"{path}: {value}")


def _files(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file with the argument that led to it. Uploads may have no suffix, so all count."""
    from conceptserve.files import files_under

    for path in paths:
        yield from ((path, file) for file in (files_under(path) if path.is_dir() else [path]))
