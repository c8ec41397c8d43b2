"""From data to a bundle: the two things that a user asks for."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from conceptserve.bundle.manifest import NAME_PATTERN
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve_training import progress
from conceptserve_training.baseline import baseline_metrics
from conceptserve_training.checkpoint import (
    Checkpoint,
    load_weights,
    read_checkpoint,
    write_checkpoint,
)
from conceptserve_training.data.feed import Feed
from conceptserve_training.data.sources import read_source
from conceptserve_training.data.splits import Dataset, encode_splits, split_examples
from conceptserve_training.exporter import export_bundle
from conceptserve_training.families import FAMILIES
from conceptserve_training.families.cbm import Cbm
from conceptserve_training.family import Family, Task
from conceptserve_training.preparation import prepare, require_suitable, require_unclaimed_label
from conceptserve_training.recipe import read_settings
from conceptserve_training.trainer import fit

StrPath = str | os.PathLike[str]

_SPLITTING = ("seed", "val_fraction", "test_fraction")


def train(
    family: str | type[Family],
    data: StrPath,
    *,
    name: str | None = None,
    label: str | None = None,
    class_concepts: StrPath | None = None,
    concepts_from: StrPath | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    baseline: bool = False,
    out: StrPath = "exported",
    checkpoints: StrPath = "checkpoints",
    exemplars: bool = True,
) -> Path:
    """Trains, calibrates, evaluates and exports a model. Returns the new bundle's path.

    `settings` override `recipe`, a TOML file or a built-in one's name. `class_concepts` is a CSV
    file of concept labels by class, and `concepts_from` a cbm's checkpoint. `baseline` also trains
    a black box. With `exemplars=False` the bundle holds no training examples. The checkpoint is
    written first, so an export that fails loses no training.
    """
    family_type = _find_family(family)
    settings = (read_settings(Path(recipe)) if recipe else {}) | dict(settings or {})
    data = Path(data).resolve()
    name = _checked_name(_name_after(data) if name is None else name)
    source = read_source(data, label)
    columns = bool(settings.get("concepts"))
    require_suitable(family_type, source, columns, bool(class_concepts), bool(concepts_from))
    lent, lender = _load_concept_model(Path(concepts_from)) if concepts_from else (None, None)
    if lent:  # so that the same data falls into the same splits
        settings = {key: lent.recipe[key] for key in _SPLITTING} | settings
    options = family_type.recipe_type.from_settings(settings)
    if label and not source.label_column:
        raise InvalidInputError(
            f"label: got {quoted(label)}, but {data} has no columns; leave it out"
        )

    if not label:
        require_unclaimed_label(source, getattr(options, "concepts", ()))
    by_class = Path(class_concepts) if class_concepts else None
    model, dataset = prepare(family_type, options, source, by_class, lender)
    task = model.task
    if lent and not _has_same_splits(dataset, lent):
        progress.say(
            "This is not the cbm's own data in its own splits. If the cbm learned from examples "
            "that are held out here, the accuracy will look better than it is."
        )
    for folder in (out, checkpoints):
        _require_writable(Path(folder))

    # First, so that nothing stands between a trained model and its checkpoint.
    black_box = baseline_metrics(model, dataset) if baseline else {}
    model.load_pretrained()
    feed = Feed(model, dataset, options)
    fit(model, feed)

    checkpoint = Checkpoint(
        name=name,
        family=model.name,
        recipe=options.model_dump(mode="json"),
        input=task.spec,
        classes=task.classes,
        label_column=source.label_column,
        data=str(data),
        data_sha256=dataset.sha256(),
        examples=task.examples,
        vocabulary=task.vocabulary,
        concept_model=lent,
        baseline=black_box,
    )
    progress.say(f"Saved {write_checkpoint(Path(checkpoints), checkpoint, model)}")
    return export_bundle(model, feed, Path(out, name), checkpoint, exemplars)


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
    model = _rebuild(stored, family)
    if data is None and not Path(stored.data).exists():
        raise InvalidInputError(f"the training data is no longer at {stored.data}; pass --data")
    source = read_source(Path(data or stored.data), stored.label_column)
    dataset = None
    if source.kind == stored.input.kind:
        splits = split_examples(source, model.recipe)
        dataset = encode_splits(splits, stored.input, stored.classes, stored.vocabulary)
    if dataset is None or dataset.sha256() != stored.data_sha256:
        raise InvalidInputError(
            f"{data or stored.data} is not the data that {checkpoint} was trained on; "
            "pass the original with --data, or train again"
        )
    load_weights(Path(checkpoint), model)
    feed = Feed(model, dataset, model.recipe)
    return export_bundle(model, feed, Path(out, name), stored, exemplars)


def _rebuild(stored: Checkpoint, family: type[Family] | None = None) -> Family:
    """The model that a checkpoint describes, without its weights."""
    family_type = _find_family(family or stored.family)
    task = Task(
        spec=stored.input,
        classes=stored.classes,
        examples=stored.examples,
        vocabulary=stored.vocabulary,
        concept_model=_rebuild(stored.concept_model) if stored.concept_model else None,
    )
    return family_type(task, family_type.recipe_type.from_settings(stored.recipe))


def _load_concept_model(path: Path) -> tuple[Checkpoint, Family]:
    stored = read_checkpoint(path)
    if stored.family != Cbm.name:
        raise InvalidInputError(
            f"--concepts-from: {path} holds a {stored.family}; expected a cbm's checkpoint"
        )
    model = _rebuild(stored)
    load_weights(path, model)
    return stored, model


def _has_same_splits(dataset: Dataset, stored: Checkpoint) -> bool:
    assert stored.vocabulary is not None
    return (
        dataset.classes == stored.classes
        and dataset.with_concepts(stored.vocabulary).sha256() == stored.data_sha256
    )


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
