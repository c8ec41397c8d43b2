"""conceptserve train and export"""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from conceptserve.errors import ConceptServeError, InvalidInputError, quoted

Name = Annotated[str | None, typer.Option(help="The model's name; by default, after the data.")]
Out = Annotated[Path, typer.Option(help="The bundle goes to OUT/NAME/VERSION.")]
Exemplars = Annotated[bool, typer.Option(help="Show concepts by training examples in the bundle.")]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
BundlePath = Annotated[Path, typer.Argument(help="A bundle, or a model's folder.")]
Data = Annotated[
    Path, typer.Argument(help="A CSV table, a CSV of image paths, class folders, or IDX files.")
]

_RIVALS = {
    "baseline_accuracy": "a black box",
    "probe_accuracy": "a linear probe on the same features",
}
_ROUTINE = {
    *_RIVALS,
    "accuracy",
    "calibration_error",
    "onnx_logit_difference",
    "temperature",
    "unfamiliar_share",
}


def train(
    family: Annotated[
        str,
        typer.Argument(
            help="For tables: linear, tree, senn or cbm. For images: protopnet, protonet, pcn, "
            "senn, cbm or whitening."
        ),
    ],
    data: Data,
    name: Name = None,
    label: Annotated[
        str | None,
        typer.Option(help="The label's column; by default label, class, target, or the last."),
    ] = None,
    concepts: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="cbm and whitening: the columns of concept labels, where * matches anything. "
            "senn: explain by these columns alone.",
        ),
    ] = None,
    class_concepts: Annotated[
        Path | None, typer.Option(help="cbm and whitening: a CSV file of concept labels by class.")
    ] = None,
    concepts_from: Annotated[
        Path | None, typer.Option(help="senn: use the concepts of this cbm's checkpoint.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(help="facebook/dinov2-small, small-cnn, or a timm model.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, or a built-in one's name.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="One setting; may repeat."),
    ] = None,
    baseline: Annotated[
        bool,
        typer.Option("--baseline", help="Also train a black box on the same backbone and split."),
    ] = False,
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
      conceptserve train cbm cells/labels.csv --concepts nucleus,granules --baseline
    """
    settings = dict(map(_parse_assignment, assignments or []))
    if concepts is not None:
        settings["concepts"] = concepts.split(",")
    if backbone is not None:
        settings["backbone"] = backbone
    with needing_the_train_extra():
        from conceptserve_training import pipeline
    bundle = pipeline.train(
        family,
        data,
        name=name,
        label=label,
        class_concepts=class_concepts,
        concepts_from=concepts_from,
        recipe=recipe,
        baseline=baseline,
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
    with needing_the_train_extra():
        from conceptserve_training import pipeline
    _report(
        pipeline.export(checkpoint, data=data, name=name, out=out, exemplars=exemplars), as_json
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
def needing_the_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConceptServeError(
            f"this command needs {error.name}, which isn't installed; "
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
            rivals = "; ".join(
                f"{words}: {metrics[f'{split}_{key}']:.2%}"
                for key, words in _RIVALS.items()
                if f"{split}_{key}" in metrics
            )
            typer.echo(
                f"  {split:<4} accuracy {metrics[f'{split}_accuracy']:.2%} on {count} examples"
                + (f" ({rivals})" if rivals else "")
            )
    for key, value in metrics.items():
        bare = key.removeprefix("val_").removeprefix("test_")
        has_test_twin = key.startswith("val_") and f"test_{bare}" in metrics
        if not ("/" in key or has_test_twin or bare in _ROUTINE):
            typer.echo(f"  {key.replace('_', ' ')}: {value:.3g}")
    typer.echo(f"Serve it with:  conceptserve serve {path.parents[1]}")
