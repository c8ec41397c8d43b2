"""conceptserve train and export"""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from conceptserve.bundle.manifest import Precision
from conceptserve.cli import table_options as tables
from conceptserve.cli import target_options as targets
from conceptserve.cli.new_bundle import report_bundle
from conceptserve.cli.table_options import Columns, DecimalMark, by_column, names_in
from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.runtime.devices import DeviceChoice, TrainingDevice

Name = Annotated[str | None, typer.Option(help="The model's name; by default, the data's name.")]
# Whatever may be a URL is text, since a Path would drop one of its slashes.
Out = Annotated[str, typer.Option(metavar="PATH|URL", help="The bundle goes to OUT/NAME/VERSION.")]
BundlePlace = Annotated[str, typer.Argument(help="A bundle, or a model's folder: a path or URL.")]
Exemplars = Annotated[bool, typer.Option(help="Store training examples to illustrate concepts.")]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Data = Annotated[
    Path,
    typer.Argument(
        help="A table, a table of image paths, class folders of images or .txt files, or IDX files."
    ),
]
Device = Annotated[DeviceChoice, typer.Option(help="Where to run the model.")]
FromBundle = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="BUNDLE",
        help="An earlier version. Concepts that survive keep their names and ids, and stay "
        "disabled. Training also takes its name and settings.",
    ),
]
TorchDevice = Annotated[TrainingDevice, typer.Option(help="Where PyTorch runs the model.")]


def train(
    family: Annotated[
        str,
        typer.Argument(
            help="For tables: gam, rules, linear, tree, senn or cbm. For images: protopnet, "
            "protonet, pcn, senn, cbm or whitening. For text: linear, cbm, protopnet or "
            "protonet."
        ),
    ],
    data: Data,
    name: Name = None,
    label: Annotated[
        str | None,
        typer.Option(
            help="The label's column; by default label, class, target, or the last. "
            "For multilabel, one column of names or several of 0 and 1."
        ),
    ] = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: tables.Sheet = None,
    text: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Learn from the texts in this column.")
    ] = None,
    types: tables.Types = None,
    missing: tables.Missing = None,
    group: tables.Group = None,
    time: tables.Time = None,
    without: Annotated[
        str | None, typer.Option(metavar="A,B", help="Columns to leave out, such as ids.")
    ] = None,
    task: targets.Task = None,
    positive: targets.Positive = None,
    threshold: targets.Threshold = None,
    costs: targets.Costs = None,
    weights: targets.Weights = None,
    folds: targets.Folds = None,
    monotone: targets.Monotone = None,
    fixed: targets.Fixed = None,
    directions: targets.Directions = None,
    reasons: targets.Reasons = None,
    normal: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS", help="protopnet: the class whose evidence is that no defect is found."
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="protopnet: masks of where to look, each with the stem of its picture.",
        ),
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
        Path | None, typer.Option(help="cbm and whitening: a table of concept labels by class.")
    ] = None,
    concept_names: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="cbm: phrases, one on each line. A pretrained model labels the data with them.",
        ),
    ] = None,
    concepts_from: Annotated[
        Path | None, typer.Option(help="senn: use the concepts of this cbm's checkpoint.")
    ] = None,
    from_bundle: FromBundle = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            help="facebook/dinov2-small, small-cnn, a timm model, a text encoder, or a folder."
        ),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, or a built-in one's name.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. Can be repeated."),
    ] = None,
    baseline: Annotated[
        bool,
        typer.Option("--baseline", help="Also train a black box on the same backbone and split."),
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue this run if it was interrupted.")
    ] = False,
    device: TorchDevice = "auto",
    out: Out = "exported",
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
      conceptserve train gam loans.csv --label status --positive bad --costs 5,1
      conceptserve train senn patients.csv --label diagnosis --set robustness=0.3
      conceptserve train cbm cells/labels.csv --concepts nucleus,granules --baseline
      conceptserve train cbm birds/ --concept-names phrases.txt
      conceptserve train protopnet tickets.csv --text message --label team
      conceptserve train protopnet more-photos/ --from exported/flowers
    """
    settings = dict(map(_parse_assignment, assignments or []))
    if concepts is not None:
        settings["concepts"] = concepts.split(",")
    if without is not None:
        settings["without"] = without.split(",")
    given = {
        **{"backbone": backbone, "task": task, "positive": positive, "threshold": threshold},
        **{"costs": targets.two_costs(costs), "weights": weights, "folds": folds},
        **{"sheet": sheet, "text": text, "group": group, "time": time},
        "types": by_column(types, "--types", "number|category|date"),
        "missing": None if missing is None else names_in(missing),
        "monotone": by_column(monotone, "--monotone", "up|down"),
        "fixed": names_in(fixed) or None,
        "directions": by_column(directions, "--directions", "up|down"),
        "reasons": targets.read_reasons(reasons),
    }
    settings |= {key: value for key, value in given.items() if value is not None}
    with needing_the_train_extra():
        from conceptserve_training import api
    bundle = api.train(
        family,
        data,
        name=name,
        label=label,
        columns=names_in(columns),
        decimal=decimal,
        resume=resume,
        device=device,
        normal=normal,
        masks=masks,
        class_concepts=class_concepts,
        concept_names=concept_names,
        concepts_from=concepts_from,
        from_bundle=from_bundle,
        recipe=recipe,
        baseline=baseline,
        settings=settings,
        out=out,
        checkpoints=checkpoints,
        exemplars=exemplars,
    )
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only the first process reports
        report_bundle(bundle, as_json, compare_concepts=from_bundle is None)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A file that `train` saved.")],
    data: Annotated[Path | None, typer.Option(help="The training data, if it has moved.")] = None,
    name: Name = None,
    out: Out = "exported",
    exemplars: Exemplars = True,
    precision: Annotated[
        Precision, typer.Option(help="The backbone's precision: int8 for a CPU, fp16 for a GPU.")
    ] = "float32",
    max_loss: Annotated[
        float, typer.Option(min=0, help="The most points of accuracy a lower precision may cost.")
    ] = 1,
    from_bundle: FromBundle = None,
    device: TorchDevice = "auto",
    as_json: AsJson = False,
) -> None:
    """Export a checkpoint as the model's next version.

    \b
    Examples:
      conceptserve export checkpoints/flowers-1.safetensors --precision int8
      conceptserve export checkpoints/flowers-1.safetensors --no-exemplars
    """
    with needing_the_train_extra():
        from conceptserve_training import api
    bundle = api.export(
        checkpoint,
        data=data,
        name=name,
        out=out,
        exemplars=exemplars,
        device=device,
        precision=precision,
        max_loss=max_loss,
        from_bundle=from_bundle,
    )
    report_bundle(bundle, as_json, compare_concepts=from_bundle is None)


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
