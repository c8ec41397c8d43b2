"""conceptserve predict"""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from conceptserve.cli import remote
from conceptserve.cli.assignments import read_interventions
from conceptserve.cli.scores import Score, error_message, json_line, kept_cell, writing_scores
from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, hints_from, names_in
from conceptserve.cli.text_options import TextColumn
from conceptserve.display.bars import show_prediction
from conceptserve.display.passages import excerpt, passage_lines, printable
from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.explain.options import Options
from conceptserve.inputs.raw import RawInput
from conceptserve.local import load
from conceptserve.results import Concept, Outcome, Prediction
from conceptserve.tables.cells import canonical

if TYPE_CHECKING:
    from conceptserve.cli.input_files import Item

_ROWS_PER_CALL, _IMAGES_PER_CALL = 1024, 8


@remote.with_connection_flags
def predict(
    connection: remote.Connection,
    model: Annotated[
        str, typer.Argument(help="A served model's NAME or NAME@ALIAS, or a bundle's path.")
    ],
    inputs: Annotated[
        list[str],
        typer.Argument(help="Texts, a JSON row, or files and folders of images, tables or texts."),
    ],
    version: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="On the server; 0 is its default.")
    ] = 0,
    top_k: Annotated[int, typer.Option(min=0, help="The most terms to show.")] = 5,
    label: Annotated[str, typer.Option(help="Explain this class, not the predicted one.")] = "",
    against: Annotated[str, typer.Option(help="Explain the margin over this class.")] = "",
    values: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="CONCEPT=VALUE", help="Correct a concept; may repeat."),
    ] = None,
    activations: Annotated[
        list[str] | None,
        typer.Option("--activation", metavar="CONCEPT=NUMBER", help="Set one term; may repeat."),
    ] = None,
    suggestions: Annotated[
        int, typer.Option(min=0, help="List this many concepts that are worth checking.")
    ] = 0,
    counterfactual: Annotated[
        bool, typer.Option("--counterfactual", help="Find a few changes that flip the label.")
    ] = False,
    picture: Annotated[
        Path | None, typer.Option(help='Save a "this looks like that" picture of one image.')
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Write the answers to this .csv, .parquet or .jsonl file.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="A,B", help="Copy these columns to --out or --json.")
    ] = None,
    text: TextColumn = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
) -> None:
    """Predict, and show why.

    The model may be on a server, or a bundle on disk.

    \b
    Examples:
      conceptserve predict flowers tulip.jpg --picture why.png
      conceptserve predict exported/penguins rows.csv --against Gentoo --counterfactual
      conceptserve predict cells smear.jpg --set nucleus=round --suggestions 3
      conceptserve predict loans applicants.xlsx --keep id --out scores.csv
      conceptserve predict exported/banking77 "My card still hasn't arrived"
    """
    from conceptserve.cli.input_files import holds_rows
    from conceptserve.cli.input_texts import reader_for

    if out and os.path.realpath(out) in map(os.path.realpath, inputs):
        raise InvalidInputError(f"--out: {out} is an input; expected a new file's name")
    if picture and len(inputs) > 1:
        raise InvalidInputError(f"--picture: got {len(inputs)} inputs; expected one image")
    # Unlike Path.is_dir, this takes a text that is too long to be a name.
    if picture and (holds_rows(inputs[0]) or os.path.isdir(inputs[0])):  # noqa: PTH112
        raise InvalidInputError(f"--picture: got {quoted(inputs[0])}; expected an image")
    options = Options(
        top_k=top_k,
        label=label,
        against=against,
        suggestions=suggestions,
        counterfactual=counterfactual,
        omit_similarity_maps=not (picture or as_json or (out and out.suffix.lower() == ".jsonl")),
    )
    console = Console(highlight=False, soft_wrap=True)
    count = failures = 0
    gc.set_threshold(100_000)  # each row makes dozens of objects, and none outlives its batch
    with ExitStack() as stack:
        predict_batch: Callable[..., list[Outcome]]
        get_concept: Callable[[int], Concept]
        if connection.server is None and remote.is_path(model):
            local = load(Path(model, str(version)) if version else remote.bundle_path(model))
            info = local.get_model()
            predict_batch, get_concept = local.predict_batch, local.get_concept
        else:
            client = stack.enter_context(connection.client())
            # Pinned, so that every reply and exemplar comes from one version.
            info = client.get_model(model, version=version)
            predict_batch = partial(client.predict_batch, info.name, version=info.version)
            get_concept = partial(client.get_concept, info.name, version=info.version)
        if picture and info.text:
            raise InvalidInputError(f"--picture: {quoted(info.name)} reads texts; leave it out")
        get_concept = lru_cache(1024)(get_concept)
        options["interventions"] = read_interventions(values or [], activations or [], info)
        predict_batch = partial(predict_batch, **options)

        kept = names_in(keep)
        hints = hints_from(columns, decimal, sheet)
        reader = reader_for(info, text, hints, kept, out)
        write = stack.enter_context(writing_scores(out, kept, options, info)) if out else None
        items = (item for argument in inputs for item in reader.read(argument))
        for scores in _scores(items, kept, predict_batch):
            count += len(scores)
            if write:
                write(scores)
            for score in scores:
                source, _, outcome, own_text = score
                name = excerpt(source) if source == own_text else printable(source)
                if as_json:
                    typer.echo(json_line(score))
                if isinstance(outcome, ConceptServeError):
                    typer.echo(f"error: {name}: {error_message(outcome)}", err=True)
                    failures += 1
                    continue
                if not as_json and not write:
                    passages = partial(passage_lines, text=own_text or "", get_concept=get_concept)
                    if own_text is None:
                        show_prediction(console, name, outcome)
                    else:
                        below = None if own_text == source else own_text
                        show_prediction(console, name, outcome, below, passages)
                if picture:
                    drawn = _with_runner_up(outcome, Path(source), predict_batch)
                    _save_picture(picture, Path(source), drawn, get_concept)
        if out and failures == count:
            raise InvalidInputError(f"no input could be scored, so {out} wasn't written")
    if out:
        typer.echo(f"Wrote {out}: {count - failures} scored, {failures} failed.", err=True)
    raise typer.Exit(int(failures > 0))


def _scores(
    items: Iterable["Item"], keep: Sequence[str], predict_batch: Callable[..., list[Outcome]]
) -> Iterator[list[Score]]:
    wanted, loose = {name: canonical(name) for name in keep}, lru_cache(4096)(canonical)
    for batch in _batches(items):
        values = [
            RawInput("row", value) if is_text else value
            for _, value, is_text, _ in batch
            if not isinstance(value, Exception)
        ]
        outcomes = iter(predict_batch(values) if values else ())
        scores = []
        for item in batch:
            kept, value = {}, item.value
            if wanted and isinstance(row := item.row or value, dict):
                spelled = {loose(name): name for name in row}
                kept = {
                    name: kept_cell(row[name if name in row else spelled[key]])
                    for name, key in wanted.items()
                    if key in spelled
                }
            outcome = value if isinstance(value, Exception) else next(outcomes)
            scores.append(Score(item.source, kept, outcome, item.text))
        yield scores


def _batches(items: Iterable["Item"]) -> Iterator[list["Item"]]:
    batch, shares = [], 0.0
    for item in items:
        batch.append(item)
        shares += 1 / (_IMAGES_PER_CALL if isinstance(item.value, Path) else _ROWS_PER_CALL)
        if shares >= 1:
            yield batch
            batch, shares = [], 0.0
    yield batch


def _with_runner_up(
    prediction: Prediction, image: Path, predict_batch: Callable[..., list[Outcome]]
) -> Prediction:
    """The distance to one centroid says little, so a picture sets it beside the next one's."""
    explanation = prediction.explanation
    if explanation.against or all(term.nearest_exemplar is None for term in explanation.terms):
        return prediction
    rival = next(score.label for score in prediction.classes if score.label != explanation.label)
    (margin,) = predict_batch([image], against=rival)
    if isinstance(margin, ConceptServeError):
        raise margin
    return margin


def _save_picture(
    target: Path, image: Path, prediction: Prediction, get_concept: Callable[[int], Concept]
) -> None:
    from conceptserve.display.picture import draw_picture

    if target.resolve() == image.resolve():
        raise InvalidInputError(f"--picture: {target} is the input; expected a new file's name")
    drawn = draw_picture(image.read_bytes(), prediction, get_concept)
    try:
        drawn.save(target)
    except ValueError as error:
        raise InvalidInputError(f"--picture: got {target}; expected a .png or .jpg name") from error
    typer.echo(f"saved {target}", err=True)
