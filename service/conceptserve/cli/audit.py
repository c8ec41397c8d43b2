"""conceptserve audit"""

from pathlib import Path
from typing import Annotated

import typer

from conceptserve.cli.evaluate import Require, SplitName
from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, Text, hints_from
from conceptserve.cli.training import AsJson, BundlePlace, Data, needing_the_train_extra
from conceptserve.stores.copies import as_given, local_copy


def audit(
    bundle: BundlePlace,
    data: Data,
    split: SplitName = None,
    require: Require = None,
    protected: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Compare this column's groups, and find what stands in for it. Can be repeated.",
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Check that the boxes fall on these masks, each with the stem of its picture.",
        ),
    ] = None,
    rewrites: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Rows with one value here are rewrites of one input: check that correcting a "
            "concept predicts their effect. By default, the column of the model's --group.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The card's .html file, or its folder; by default, beside the bundle."),
    ] = None,
    thorough: Annotated[
        bool,
        typer.Option("--thorough", help="Give the slow checks their full samples of photos."),
    ] = False,
    effort: Annotated[
        float, typer.Option(min=0.01, max=1000, help="Multiplies the slow checks' sample sizes.")
    ] = 1,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    text: Text = None,
    as_json: AsJson = False,
) -> None:
    """Test a model's concepts and write a model card.

    \b
    Examples:
      conceptserve audit exported/flowers photos/
      conceptserve audit exported/tiles photos/ --masks masks/
      conceptserve audit exported/reviews reviews.csv --rewrites original
      conceptserve audit exported/loans loans.csv --protected sex --require 'auc>=0.8'
      conceptserve audit exported/cells cells.csv --require 'accuracy>=0.95' --require 'problems<=0'
    """
    with needing_the_train_extra():
        from conceptserve_training.audit import auditing
        from conceptserve_training.audit.report import Report
        from conceptserve_training.audit.requirements import enforce, parse
        from conceptserve_training.audit.summary import summary_lines
    wanted = [parse(one, Report, "'accuracy>=0.9' or 'problems<=0'") for one in require or ()]
    hints = hints_from(columns, decimal, sheet, text)
    with local_copy(bundle, write_back=out is None) as path:
        card = auditing.audit(
            path,
            data,
            split,
            out,
            effort,
            wanted,
            hints,
            protected or (),
            masks,
            thorough,
            rewrites,
        )
        html, as_text = as_given(card.html), card.json.read_text("utf-8")
    report = card.report
    if as_json:
        typer.echo(as_text, nl=False)
    else:
        typer.echo("\n".join(["", *summary_lines(report)]))
        typer.echo(f"Wrote {html} and {card.json.name}.")
    enforce(report.requirements)
