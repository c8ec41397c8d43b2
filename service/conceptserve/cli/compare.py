"""conceptserve compare"""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from conceptserve.cli.evaluate import Require
from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, Text, hints_from
from conceptserve.cli.training import AsJson, Data, Device
from conceptserve.drafts import replacing
from conceptserve.errors import InvalidInputError
from conceptserve.stores.copies import local_copy

if TYPE_CHECKING:
    from conceptserve_training.comparing.report import Flip

_EXAMPLES = "'metrics.accuracy.difference.low>=-0.01' or 'flips.broken<=10'"


def compare(
    old: Annotated[str, typer.Argument(help="The bundle in use, such as exported/NAME/1.")],
    new: Annotated[str, typer.Argument(help="The bundle that would replace it.")],
    data: Data,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="By default the examples that neither version was trained on."),
    ] = None,
    require: Require = None,
    out: Annotated[
        Path | None, typer.Option(help="Write every flipped example to this .csv or .jsonl file.")
    ] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many flips of each kind to show.")] = 3,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Examples that share its value aren't independent, which widens the intervals. "
            "By default, the groups in training.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="For a number: a larger move counts as a flip. By default, OLD's mean error.",
        ),
    ] = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    text: Text = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Show what changed between two versions of a model.

    \b
    Examples:
      conceptserve compare exported/loans/1 exported/loans/2 loans.csv --out flips.csv
      conceptserve compare exported/cells/1 exported/cells/2 cells.csv \\
        --require 'metrics.accuracy.difference.low>=-0.01' --require 'concepts.counts.meaning<=0'
    """
    from conceptserve_training.audit.requirements import enforce, parse
    from conceptserve_training.comparing import comparison
    from conceptserve_training.comparing.report import Report
    from conceptserve_training.comparing.summary import summary_lines

    wanted = [parse(one, Report, _EXAMPLES) for one in require or ()]
    if tolerance is not None and not math.isfinite(tolerance):
        raise InvalidInputError(f"--tolerance: got {tolerance}; expected a finite number")
    if out:
        _check_out(out, data)
    with local_copy(old) as old_path, local_copy(new) as new_path:
        report, every_flip = comparison.compare(
            old_path,
            new_path,
            data,
            split=split,
            group=group,
            tolerance=tolerance,
            examples=examples,
            requirements=wanted,
            device=device,
            hints=hints_from(columns, decimal, sheet, text),
        )
        if as_json:
            for warning in report.warnings:
                typer.echo(f"Warning: {warning}", err=True)
            typer.echo(json.dumps(dataclasses.asdict(report), allow_nan=False))
        else:
            typer.echo("\n".join(summary_lines(report)))
        if out:
            lines = _csv_lines if out.suffix.lower() == ".csv" else _json_lines
            with replacing(out) as draft, draft.open("wb") as file:
                file.writelines(
                    line.encode(errors="backslashreplace") for line in lines(every_flip())
                )
            typer.echo(f"Wrote the {report.flips.total:,} flipped examples to {out}.", err=as_json)
    enforce(report.requirements)


def _check_out(out: Path, data: Path) -> None:
    """Before the slow work, so that a mistake costs no time."""
    from conceptserve_training.exporting.publishing import require_writable

    if out.suffix.lower() not in (".csv", ".jsonl") or out.is_dir():
        raise InvalidInputError(f"--out: got {out}; expected a file that ends in .csv or .jsonl")
    if out.resolve() == data.resolve():
        raise InvalidInputError(f"--out: got {out}, which is the data; expected another file")
    require_writable(out.parent, "--out")


def _json_lines(flips: Iterable["Flip"]) -> Iterator[str]:
    return (json.dumps(dataclasses.asdict(flip)) + "\n" for flip in flips)


def _csv_lines(flips: Iterable["Flip"]) -> Iterator[str]:
    from conceptserve.cli.scores import as_cells
    from conceptserve_training.comparing.flips import TERMS
    from conceptserve_training.comparing.report import Flip, MovedTerm

    own = [field.name for field in dataclasses.fields(Flip) if field.name != "terms"]
    parts = [field.name for field in dataclasses.fields(MovedTerm)]
    names = [*own, *(f"term_{rank + 1}_{part}" for rank in range(TERMS) for part in parts)]
    yield ",".join(names) + "\r\n"
    for flip in flips:
        cells = [getattr(flip, name) for name in own]
        cells += [getattr(term, part) for term in flip.terms for part in parts]
        yield ",".join(as_cells(cells + [None] * (len(names) - len(cells)))) + "\r\n"
