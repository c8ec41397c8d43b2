"""conceptserve evaluate"""

import dataclasses
import json
from typing import Annotated, Literal

import typer

from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, Text, hints_from
from conceptserve.cli.training import AsJson, BundlePlace, Data, Device
from conceptserve.display.score_text import score_lines, table_lines
from conceptserve.errors import InvalidInputError
from conceptserve.stores.copies import local_copy

SplitName = Annotated[
    Literal["train", "val", "test", "all"] | None,
    typer.Option(help="By default the test split that the data marks or `train` drew, or all."),
]
Require = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIGURE>=NUMBER", help="Exit 1 unless the JSON report meets this. Can be repeated."
    ),
]


def evaluate(
    bundle: BundlePlace,
    data: Data,
    split: SplitName = None,
    ways: Annotated[
        int | None,
        typer.Option(min=2, help="protonet: measure few-shot accuracy among this many classes."),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=1, help="With --ways: examples of each class. [default: 1]")
    ] = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    text: Text = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure how well a model does on labelled data.

    \b
    Examples:
      conceptserve evaluate exported/flowers photos/ --json
      conceptserve evaluate exported/letters other-letters/ --ways 5 --shots 1
    """

    from conceptserve_training.evaluation import evaluating

    hints = hints_from(columns, decimal, sheet, text)
    if shots and not ways:
        raise InvalidInputError("--shots: expected --ways with it")
    with local_copy(bundle) as path:
        if ways:
            result = evaluating.evaluate_few_shot(
                path, data, split, device, ways, shots or 1, hints
            )
        else:
            result = evaluating.evaluate(path, data, split, device, hints)
    scores = result.scores
    if as_json:
        header: dict[str, object]
        header = {"model": result.model, "version": result.version, "split": result.split}
        header["trained_on"] = result.trained_on
        typer.echo(
            json.dumps(
                header | (scores if isinstance(scores, dict) else dataclasses.asdict(scores))
            )
        )
        return
    if not isinstance(scores, dict):
        typer.echo(
            f"{result.model} version {result.version}, in {scores.episodes} episodes among "
            f"{scores.classes} classes, of which it already knew {scores.known_classes}:\n"
            f"  {scores.ways}-way {scores.shots}-shot accuracy {scores.accuracy:.2%} "
            f"± {scores.interval:.2%}"
        )
        return
    which = (
        f"all {scores['examples']} examples, including any that it was trained on"
        if result.split == "all"
        else f"the {result.split} split, {scores['examples']} examples"
        + ", which it was trained on" * result.trained_on
    )
    typer.echo(f"{result.model} version {result.version}, on {which}:")
    for line in (*score_lines(scores), *table_lines(scores)):
        typer.echo(f"  {line}")
