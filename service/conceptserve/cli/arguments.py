"""The inputs and interventions that a command's arguments stand for."""

import json
from collections.abc import Iterator
from pathlib import Path

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.rows import parse_number
from conceptserve.results import Intervention, ModelInfo
from conceptserve.wire import Input


def holds_rows(argument: str) -> bool:
    from conceptserve.inputs import tables

    suffix = Path(argument).suffix.lower()
    return argument.lstrip().startswith("{") or suffix == ".json" or suffix in tables.SUFFIXES


def read_inputs(argument: str) -> Iterator[tuple[str, Input]]:
    """The inputs that an argument stands for, each with a name for the report."""
    from conceptserve.inputs import tables

    path = Path(argument)
    if argument.lstrip().startswith("{"):
        yield "row", _parse_json(argument)[0]
    elif not path.is_file():
        raise InvalidInputError(
            "no such file; expected an image, a CSV or JSON file, or a JSON row"
        )
    elif path.suffix.lower() == ".json":
        for number, row in enumerate(_parse_json(path.read_bytes()), start=1):
            yield f"{argument}, row {number}", row
    elif path.suffix.lower() in tables.SUFFIXES:
        for line, cells in tables.read_rows(path):
            yield f"{argument}, line {line}", cells
    else:
        yield argument, path


def read_interventions(
    values: list[str], activations: list[str], model: ModelInfo
) -> list[Intervention]:
    names = {part.name for part in model.concepts} | {part.name for part in model.columns}
    names |= {part.name for part in model.named_concepts}

    def split(flag: str, assignment: str) -> tuple[str | int, str]:
        if "=" not in assignment:
            raise InvalidInputError(f"{flag}: got {quoted(assignment)}; expected CONCEPT=VALUE")
        # Either side may hold an equals sign, so the longest name that fits decides.
        fitting = [name for name in names if assignment.startswith(f"{name}=")]
        name = max(fitting, key=len) if fitting else assignment.rpartition("=")[0]
        is_id = name.isdecimal() and len(name) < 10 and not fitting
        return int(name) if is_id else name, assignment[len(name) + 1 :]

    interventions = []
    for assignment in values:
        concept, text = split("--set", assignment)
        interventions.append(Intervention(concept, value=text))
    for assignment in activations:
        concept, text = split("--activation", assignment)
        if (number := parse_number(text)) is None:
            raise InvalidInputError(f"--activation: got {quoted(text)}; expected a number")
        interventions.append(Intervention(concept, activation=number))
    return interventions


def _parse_json(text: str | bytes) -> list[dict[str, object]]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"not valid JSON: {error}") from error
    rows = parsed if isinstance(parsed, list) else [parsed]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InvalidInputError(
            f"got {quoted(parsed)}; expected an object by column name, or a list"
        )
    return rows
