"""From data to a bundle: the two things that a user asks for."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from conceptserve.bundle.manifest import NAME_PATTERN, ImageSpec, InputSpec, TableSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve_training import progress
from conceptserve_training.checkpoint import (
    Checkpoint,
    load_weights,
    read_checkpoint,
    write_checkpoint,
)
from conceptserve_training.data.examples import Source
from conceptserve_training.data.feed import Feed
from conceptserve_training.data.profiling import find_classes, profile_images, profile_table
from conceptserve_training.data.sources import read_source
from conceptserve_training.data.splits import Dataset, encode_splits, split_examples
from conceptserve_training.exporter import export_bundle
from conceptserve_training.families import FAMILIES
from conceptserve_training.family import Family, Task
from conceptserve_training.trainer import fit

StrPath = str | os.PathLike[str]


def train(
    family: str | type[Family],
    data: StrPath,
    *,
    name: str | None = None,
    label: str | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    out: StrPath = "exported",
    checkpoints: StrPath = "checkpoints",
    exemplars: bool = True,
) -> Path:
    """Trains, calibrates, evaluates and exports a model. Returns the new bundle's path.

    `settings` override the TOML file `recipe`. With `exemplars=False` the bundle holds no training
    examples. The checkpoint is written first, so an export that fails loses no training.
    """
    family_type = _find_family(family)
    options = family_type.recipe_type.from_settings(recipe, settings or {})
    data = Path(data).resolve()
    name = _checked_name(_name_after(data) if name is None else name)
    source = read_source(data, label)
    if source.kind not in family_type.input_kinds:
        able = [other for other in FAMILIES if source.kind in FAMILIES[other].input_kinds]
        raise InvalidInputError(
            f"{family_type.name} can't learn from {source.kind} data; use {listed(able)}"
        )
    if label and not source.label_column:
        raise InvalidInputError(
            f"label: got {quoted(label)}, but {data} has no columns; leave it out"
        )

    classes, splits = find_classes(source), split_examples(source, options)
    spec: InputSpec
    if source.kind == "table":
        spec = profile_table(splits["train"])
    else:
        spec = family_type.image_spec(options, profile_images(splits["train"]))
    torch.manual_seed(options.seed)
    model = family_type(Task(spec=spec, classes=classes, examples=len(splits["train"])), options)
    dataset = encode_splits(splits, spec, classes)
    _describe(source, dataset)
    for folder in (out, checkpoints):
        _require_writable(Path(folder))

    model.load_pretrained()
    feed = Feed(model, dataset, options)
    fit(model, feed)

    checkpoint = Checkpoint(
        name=name,
        family=model.name,
        recipe=options.model_dump(mode="json"),
        input=spec,
        classes=classes,
        label_column=source.label_column,
        data=str(data),
        data_sha256=dataset.sha256(),
    )
    progress.say(f"Saved {write_checkpoint(Path(checkpoints), checkpoint, model)}")
    return export_bundle(model, feed, Path(out, name), source.label_column, exemplars)


def export(
    checkpoint: StrPath,
    *,
    data: StrPath | None = None,
    name: str | None = None,
    out: StrPath = "exported",
    exemplars: bool = True,
    family: type[Family] | None = None,
) -> Path:
    """Exports a checkpoint as a model's next version. Returns the new bundle's path.

    The checks and exemplars need the training data: pass `data` if it has moved. Pass `family` if
    it isn't a built-in one.
    """
    stored = read_checkpoint(Path(checkpoint))
    name = _checked_name(stored.name if name is None else name)
    family_type = _find_family(family or stored.family)
    options = family_type.recipe_type.from_settings(None, stored.recipe)
    if data is None and not Path(stored.data).exists():
        raise InvalidInputError(f"the training data is no longer at {stored.data}; pass --data")
    source = read_source(Path(data or stored.data), stored.label_column)
    dataset = None
    if source.kind == stored.input.kind:
        dataset = encode_splits(split_examples(source, options), stored.input, stored.classes)
    if dataset is None or dataset.sha256() != stored.data_sha256:
        raise InvalidInputError(
            f"{data or stored.data} is not the data that {checkpoint} was trained on; "
            "pass the original with --data, or train again"
        )
    task = Task(spec=stored.input, classes=stored.classes, examples=len(dataset.splits["train"]))
    model = family_type(task, options)
    load_weights(Path(checkpoint), model)
    feed = Feed(model, dataset, options)
    return export_bundle(model, feed, Path(out, name), stored.label_column, exemplars)


def _find_family(family: str | type[Family]) -> type[Family]:
    if not isinstance(family, str):
        return family
    if family not in FAMILIES:
        raise InvalidInputError(f"family: got {quoted(family)}; expected one of {listed(FAMILIES)}")
    return FAMILIES[family]


def _name_after(data: Path) -> str:
    stem = (
        data.parent.name
        if data.name == "labels.csv"
        else data.stem
        if data.is_file()
        else data.name
    )
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-")[:64] or "model"


def _checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInputError(
            f"name: got {quoted(name)}; expected up to 64 letters, digits, dots, dashes or "
            "underscores, starting with a letter or digit"
        )
    return name


def _require_writable(folder: Path) -> None:
    """Better to find out before training than after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInputError(
            f"can't write to {folder}: {error.strerror}; choose another with --out or --checkpoints"
        ) from error


def _describe(source: Source, dataset: Dataset) -> None:
    spec = dataset.spec
    if isinstance(spec, TableSpec):
        categorical = [column.name for column in spec.columns if column.categories]
        inputs = f"{len(spec.columns) - len(categorical)} numeric columns"
        inputs += f" and the categorical {listed(categorical)}" if categorical else ""
    else:
        inputs = (
            f"{'grey' if spec.channels == 1 else 'colour'} images at {spec.width} × {spec.height}"
        )
    counts = ", ".join(f"{len(split)} {name}" for name, split in dataset.splits.items())
    column = f" in the column {source.label_column!r}" if source.label_column else ""
    progress.say(f"Examples: {counts}; {inputs}.")
    progress.say(f"{len(dataset.classes)} classes{column}: {listed(dataset.classes)}.")
    if isinstance(spec, ImageSpec) and (brightest := dataset.splits["train"].inputs.max()) < 32:
        progress.say(f"The images are nearly black, at most {brightest} of 255. Rescale them?")
