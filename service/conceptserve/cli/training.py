"""conceptserve train, export and evaluate"""

import dataclasses
import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.runtime.devices import DeviceChoice

Name = Annotated[str | None, typer.Option(help="The model's name; by default, after the data.")]
Out = Annotated[Path, typer.Option(help="The bundle goes to OUT/NAME/VERSION.")]
Exemplars = Annotated[bool, typer.Option(help="Show concepts by training examples in the bundle.")]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Data = Annotated[
    Path, typer.Argument(help="A CSV table, a CSV of image paths, class folders, or IDX files.")
]


def train(
    family: Annotated[
        str, typer.Argument(help="senn (tables, small images) or protopnet (images).")
    ],
    data: Data,
    name: Name = None,
    label: Annotated[
        str | None,
        typer.Option(help="The label's column; by default label, class, target, or the last."),
    ] = None,
    concepts: Annotated[
        str | None, typer.Option(metavar="A,B", help="Explain by these columns alone.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(help="facebook/dinov2-small, small-cnn, or a timm model.")
    ] = None,
    recipe: Annotated[Path | None, typer.Option(help="A TOML file of settings.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="One setting; may repeat."),
    ] = None,
    out: Out = Path("exported"),
    checkpoints: Annotated[Path, typer.Option(help="Where the checkpoint goes.")] = Path(
        "checkpoints"
    ),
    exemplars: Exemplars = True,
    as_json: AsJson = False,
) -> None:
    """Train a model, evaluate it, and export it as a bundle.

    \b
    Examples:
      conceptserve train protopnet photos/ --name flowers
      conceptserve train senn patients.csv --label diagnosis --set robustness=0.3
    """
    settings = dict(map(_parse_assignment, assignments or []))
    if concepts is not None:
        settings["concepts"] = concepts.split(",")
    if backbone is not None:
        settings["backbone"] = backbone
    with _needing_the_train_extra():
        from conceptserve_training import pipeline
    bundle = pipeline.train(
        family,
        data,
        name=name,
        label=label,
        recipe=recipe,
        settings=settings,
        out=out,
        checkpoints=checkpoints,
        exemplars=exemplars,
    )
    _report(bundle, as_json)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A file that `train` saved.")],
    data: Annotated[Path | None, typer.Option(help="The training data, if it has moved.")] = None,
    name: Name = None,
    out: Out = Path("exported"),
    exemplars: Exemplars = True,
    as_json: AsJson = False,
) -> None:
    """Export a checkpoint again, as the model's next version.

    \b
    Example:
      conceptserve export checkpoints/flowers-1.safetensors --no-exemplars
    """
    with _needing_the_train_extra():
        from conceptserve_training import pipeline
    _report(
        pipeline.export(checkpoint, data=data, name=name, out=out, exemplars=exemplars), as_json
    )


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="A bundle, or a model's folder.")],
    data: Data,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="By default the test split, or all if the data marks none."),
    ] = None,
    device: Annotated[DeviceChoice, typer.Option(help="Where to run the model.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a bundle's ONNX file on labelled data.

    \b
    Example:
      conceptserve evaluate exported/flowers photos/ --json
    """
    from conceptserve_training import evaluation

    result = evaluation.evaluate(bundle, data, split, device)
    scores = result.scores
    if as_json:
        header = {"model": result.model, "version": result.version, "split": result.split}
        typer.echo(json.dumps(header | dataclasses.asdict(scores)))
        return
    which = (
        f"all {scores.examples} examples, including any that it was trained on"
        if result.split == "all"
        else f"the {result.split} split, {scores.examples} examples"
    )
    typer.echo(
        f"{result.model} version {result.version}, on {which}:\n"
        f"  accuracy {scores.accuracy:.2%}, log loss {scores.log_loss:.3f}, "
        f"calibration error {scores.calibration_error:.3f}"
    )


def _parse_assignment(assignment: str) -> tuple[str, object]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InvalidInputError(f"--set: got {quoted(assignment)}; expected KEY=VALUE")
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text.strip()  # a bare word


@contextmanager
def _needing_the_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConceptServeError(
            f"training needs {error.name}, which isn't installed; "
            "in the checkout, run `make install` or `pip install '.[train]'`"
        ) from error


def _report(path: Path, as_json: bool) -> None:
    from conceptserve.bundle.reading import open_bundle

    bundle = open_bundle(path)
    manifest, metrics = bundle.manifest, bundle.manifest.metrics
    if as_json:
        header = {"bundle": str(path), "model": bundle.name, "version": bundle.version}
        typer.echo(json.dumps(header | {"concepts": len(manifest.concepts), "metrics": metrics}))
        return
    typer.echo(f"\nWrote {path}, with {len(manifest.concepts)} concepts. From the ONNX file:")
    for split, count in manifest.provenance.examples.items():
        if f"{split}_accuracy" in metrics:
            typer.echo(
                f"  {split:<4} accuracy {metrics[f'{split}_accuracy']:.2%} on {count} examples "
                f"(a linear probe on the same features: {metrics[f'{split}_probe_accuracy']:.2%})"
            )
    typer.echo(f"Serve it with:  conceptserve serve {path.parents[1]}")
