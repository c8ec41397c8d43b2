"""conceptserve predict"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from conceptserve.cli import remote
from conceptserve.cli.arguments import holds_rows, read_inputs, read_interventions
from conceptserve.cli.bars import show_prediction
from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.local import load
from conceptserve.results import Concept, Prediction
from conceptserve.wire import Input, Options, Outcome

_ROWS_PER_CALL = 256


def predict(
    model: Annotated[str, typer.Argument(help="A served model's name, or a bundle's path.")],
    inputs: Annotated[
        list[str], typer.Argument(help="Image files, CSV or JSON files of rows, or a JSON row.")
    ],
    server: remote.Server = None,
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
    token_file: remote.TokenFile = None,
    tls: remote.UseTls = False,
    tls_ca: remote.TlsCa = None,
    tls_cert: remote.TlsCert = None,
    tls_key: remote.TlsKey = None,
) -> None:
    """Classify inputs and show why, through a server or straight from a bundle.

    \b
    Examples:
      conceptserve predict flowers tulip.jpg --picture why.png
      conceptserve predict exported/penguins rows.csv --against Gentoo --counterfactual
      conceptserve predict cells smear.jpg --set nucleus=round --suggestions 3
    """
    if picture and len(inputs) > 1:
        raise InvalidInputError(f"--picture: got {len(inputs)} inputs; expected one image")
    if picture and holds_rows(inputs[0]):
        raise InvalidInputError(f"--picture: got {quoted(inputs[0])}; expected an image")
    options = Options(
        top_k=top_k,
        label=label,
        against=against,
        suggestions=suggestions,
        counterfactual=counterfactual,
    )
    console = Console(highlight=False, soft_wrap=True)
    failed = False
    with ExitStack() as stack:
        predict_batch: Callable[..., list[Outcome]]
        get_concept: Callable[[int], Concept]
        if server is None and _is_path(model):
            local = load(Path(model, str(version)) if version else model)
            info, predict_batch, get_concept = (
                local.get_model(),
                local.predict_batch,
                local.get_concept,
            )
        else:
            client = stack.enter_context(
                remote.connect(server, token_file, tls, tls_ca, tls_cert, tls_key)
            )
            # Pinned, so that every reply and exemplar comes from one version.
            info = client.get_model(model, version=version)
            predict_batch = partial(client.predict_batch, model, version=info.version)
            get_concept = partial(client.get_concept, model, version=info.version)
        options["interventions"] = read_interventions(values or [], activations or [], info)
        predict_batch = partial(predict_batch, **options)

        for argument in inputs:
            for source, outcome in _outcomes(argument, predict_batch):
                _report(console, source, outcome, as_json)
                failed |= not isinstance(outcome, Prediction)
                if picture and isinstance(outcome, Prediction):
                    drawn = _with_runner_up(outcome, Path(argument), predict_batch)
                    _save_picture(picture, Path(argument), drawn, get_concept)
    raise typer.Exit(int(failed))


def _is_path(model: str) -> bool:
    """A bare name is a served model's, unless a bundle of that name lies here."""
    from conceptserve.bundle.manifest import MANIFEST_FILE
    from conceptserve.bundle.versions import version_folders

    folders = [Path(model), *version_folders(Path(model))]
    return Path(model).name != model or any((f / MANIFEST_FILE).is_file() for f in folders)


def _outcomes(
    argument: str, predict_batch: Callable[[list[Input]], list[Outcome]]
) -> Iterator[tuple[str, Outcome]]:
    pending = read_inputs(argument)
    while True:
        batch: list[tuple[str, Input]] = []
        unreadable = None
        try:
            for item in islice(pending, _ROWS_PER_CALL):
                batch.append(item)  # noqa: PERF402 (the rows before an error are still answered)
        except InvalidInputError as error:
            unreadable = error
        if batch:
            sources, values = zip(*batch, strict=True)
            yield from zip(sources, predict_batch(list(values)), strict=True)
        if unreadable:
            yield argument, unreadable
        if len(batch) < _ROWS_PER_CALL:
            return


def _report(console: Console, source: str, outcome: Outcome, as_json: bool) -> None:
    if isinstance(outcome, ConceptServeError):
        # Which batch an input happened to travel in means nothing here; `source` names it.
        message = str(outcome)
        if message.startswith("inputs["):
            message = message.partition(": ")[2]
        typer.echo(f"error: {source}: {message}", err=True)
        if as_json:
            error = {"code": outcome.code.name, "message": message}
            typer.echo(json.dumps({"input": source, "error": error}))
    elif as_json:
        typer.echo(json.dumps({"input": source} | dataclasses.asdict(outcome)))
    else:
        show_prediction(console, source, outcome)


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
    from conceptserve.cli.picture import draw_picture

    if target.resolve() == image.resolve():
        raise InvalidInputError(f"--picture: {target} is the input; expected a new file's name")
    drawn = draw_picture(image.read_bytes(), prediction, get_concept)
    try:
        drawn.save(target)
    except ValueError as error:
        raise InvalidInputError(f"--picture: got {target}; expected a .png or .jpg name") from error
    typer.echo(f"saved {target}", err=True)
