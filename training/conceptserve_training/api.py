"""`train` and `export`: the two public ways to make a bundle."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors.torch import load_file

from conceptserve.bundle.manifest import NAME_PATTERN, Precision, TaskName
from conceptserve.bundle.reading import Bundle, open_bundle
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.runtime.devices import TrainingDevice
from conceptserve.stores.copies import local_copy
from conceptserve.stores.destinations import Destination, destination
from conceptserve.tables.cells import as_text
from conceptserve.tables.records import Decimal
from conceptserve.tables.table import Hints
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset
from conceptserve_training.data.layouts.frame import FRAME_NAME, DataFrame
from conceptserve_training.data.phrases import parse_phrases, read_phrases
from conceptserve_training.data.sources import read_source
from conceptserve_training.distributed import SINGLE_PROCESS, Ranks, process_group
from conceptserve_training.exporting.exporter import export_bundle
from conceptserve_training.exporting.publishing import require_writable
from conceptserve_training.families import find_family
from conceptserve_training.family import Family
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop.baseline import BlackBox, baseline_metrics
from conceptserve_training.loop.checkpoint import (
    Checkpoint,
    load_state,
    read_checkpoint,
    rebuild,
    write_checkpoint,
)
from conceptserve_training.loop.devices import choose_device, deterministic
from conceptserve_training.loop.preparation import prepare_run, trained_on
from conceptserve_training.loop.resuming import ResumeFile, unfinished_runs
from conceptserve_training.loop.trainer import fit, require_learning
from conceptserve_training.loop.validation import decide
from conceptserve_training.recipe import ColumnType, read_settings
from conceptserve_training.revise.carrying_over import carry_over
from conceptserve_training.revise.inherited_settings import (
    inherited_label,
    inherited_settings,
    may_show_data,
    require_same_kind,
)

StrPath = str | os.PathLike[str]
# A Path, or a str if `out` is a URL. Any spares those who write to a folder a check of the type.
Written = Path | Any


def train(
    family: str | type[Family],
    data: StrPath | DataFrame,
    *,
    name: str | None = None,
    label: str | None = None,
    columns: Sequence[str] = (),
    decimal: Decimal | None = None,
    sheet: str | None = None,
    text: str | None = None,
    types: Mapping[str, ColumnType] | None = None,
    missing: Sequence[str | float] | None = None,
    group: str | None = None,
    time: str | None = None,
    task: TaskName | None = None,
    positive: str | int | None = None,
    threshold: float | None = None,
    costs: tuple[float, float] | None = None,
    weights: str | None = None,
    monotone: Mapping[str, Literal["up", "down"]] | None = None,
    fixed: Sequence[str] | None = None,
    normal: str | int | None = None,
    masks: StrPath | None = None,
    class_concepts: StrPath | None = None,
    concept_names: StrPath | Sequence[str] | None = None,
    concepts_from: StrPath | None = None,
    from_bundle: StrPath | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    baseline: bool = False,
    resume: bool = False,
    device: TrainingDevice = "auto",
    out: StrPath = "exported",
    checkpoints: StrPath = "checkpoints",
    exemplars: bool = True,
) -> Written:
    """Trains, calibrates, evaluates and exports a model. Returns the new bundle's path.

    `data` is a path or a pandas DataFrame. `columns` names the columns of a file with no header.
    `recipe` is a TOML file or the name of a built-in recipe. `settings` override it, and the
    arguments from `sheet` to `masks` override the settings of the same names. `text` names the
    column that holds a text model's input.

    `class_concepts` is a table of concept labels by class, and `concepts_from` is a cbm's
    checkpoint. `concept_names` is a file of phrases, or its lines, from which a pretrained model
    labels a cbm's concepts. `baseline` also trains a black box. `resume` continues an unfinished
    run. With `exemplars=False` the bundle holds no training examples.

    `from_bundle` is an earlier version. The run takes its name, label and settings unless they are
    given, and the concepts that survive keep their names and ids, and stay disabled if they were.

    `out` and `from_bundle` may be s3://, gs:// or az:// URLs. If `out` is, so is the result.

    The checkpoint is written before the export, so a failed export loses no training. Under
    torchrun, every process calls this function, and only the first one writes files.
    """
    family_type = find_family(family)
    settings = (read_settings(Path(recipe)) if recipe else {}) | dict(settings or {})
    given = {
        **{"sheet": sheet, "types": types, "missing": missing, "group": group, "time": time},
        **{"task": task, "threshold": threshold, "costs": costs, "weights": weights},
        **{"monotone": monotone, "fixed": fixed, "text": text},
        "positive": None if positive is None else as_text(positive),  # it may be True, or 1.0
        "normal": None if normal is None else as_text(normal),
        "masks": None if masks is None else str(Path(masks).resolve()),
    }
    settings |= {key: value for key, value in given.items() if value is not None}
    if isinstance(concept_names, str | os.PathLike):
        settings["phrases"] = list(map(str, read_phrases(Path(concept_names))))
    elif concept_names is not None:
        settings["phrases"] = list(map(str, parse_phrases(list(concept_names), "concept_names")))
    data = Path(data).resolve() if isinstance(data, str | os.PathLike) else data
    with ExitStack() as stack:
        if old := _earlier_version(from_bundle, stack):
            settings = inherited_settings(old, family_type, settings, data)
            name, label = old.name if name is None else name, label or inherited_label(old, data)
        hints, place = Hints(tuple(columns), decimal), choose_device(device)
        name = checked_name(_default_name(data) if name is None else name)
        checkpoints = Path(checkpoints)
        by_class, cbm = (Path(path) if path else None for path in (class_concepts, concepts_from))
        ranks = stack.enter_context(process_group(place))
        stack.enter_context(deterministic(place))
        # Before the data is read, which may take long. Only the first process writes.
        target = stack.enter_context(destination(out if ranks.is_first else "", name))
        earlier = ranks.broadcast(lambda: unfinished_runs(checkpoints, name) if resume else [])
        model, dataset, run = prepare_run(
            family_type, data, hints, name, label, settings, by_class, cbm, earlier, str(place)
        )
        if len(set(ranks.all_gather((run.data_sha256, str(run.recipe))))) > 1:
            raise InvalidInputError(
                "the processes got different data or settings; expected the same on every machine"
            )
        if old:
            require_same_kind(old, run)
        resume_files = [ResumeFile(checkpoints, run, resume)]
        if baseline:
            black_box = run.model_copy(update={"family": f"{BlackBox.name} for {run.family}"})
            resume_files.append(ResumeFile(checkpoints, black_box, resume))
        if ranks.is_first:
            require_writable(target.out, "--out")
            require_writable(checkpoints, "--checkpoints")
            if not any(file.path.exists() for file in resume_files):
                resume_files[0].require_no_other_run()
        try:
            feed, run = _fit(model.to(place), dataset, run, ranks, *resume_files)
            write = partial(_write, model, feed, run, data, target.out / name, old, exemplars)
            return ranks.broadcast(
                lambda: _publish(model, feed, run, resume_files, checkpoints, write, target)
            )
        except KeyboardInterrupt:
            if any(file.path.exists() for file in resume_files):
                progress.say("Interrupted. To continue, run the same command with --resume.")
            raise


def export(
    checkpoint: StrPath,
    *,
    data: StrPath | DataFrame | None = None,
    name: str | None = None,
    out: StrPath = "exported",
    exemplars: bool = True,
    device: TrainingDevice = "auto",
    family: type[Family] | None = None,
    precision: Precision = "float32",
    max_loss: float = 1,
    from_bundle: StrPath | None = None,
) -> Written:
    """Exports a checkpoint again, as the model's next version. Returns the bundle's path.

    The checks and exemplars need the training data: pass `data` if it has moved or was a DataFrame.
    Pass `family` if it isn't a built-in one. `precision` is the backbone's: "int8" suits a CPU and
    "fp16" a GPU. The export is refused if that loses more than `max_loss` points of held-out
    accuracy.

    A checkpoint holds the model as it was trained. `from_bundle` is a version whose names, ids and
    disabled concepts to keep, as in `train`. It and `out` may be URLs, as there.
    """
    if precision not in get_args(Precision):
        expected = listed(get_args(Precision))
        raise InvalidInputError(f"precision: got {quoted(precision)}; expected one of {expected}")
    stored, place = read_checkpoint(Path(checkpoint)), choose_device(device)
    name = checked_name(stored.name if name is None else name)
    with ExitStack() as stack:
        if old := _earlier_version(from_bundle, stack):
            require_same_kind(old, stored)
        target = stack.enter_context(destination(out, name))
        model = rebuild(stored, family)
        if data is None and stored.data == FRAME_NAME:
            raise InvalidInputError(
                f"{checkpoint} was trained on a DataFrame; pass it as `data`, "
                "or its file with --data"
            )
        if data is None and not Path(stored.data).exists():
            raise InvalidInputError(f"the training data is no longer at {stored.data}; pass --data")
        data = stored.data if data is None else data
        is_path = isinstance(data, str | os.PathLike)
        hints = stored.hints if is_path else Hints(decimal=stored.hints.decimal)
        source = read_source(data, stored.label_column, hints, recipe=model.recipe)
        if not (dataset := trained_on(stored, model.recipe, source)):
            raise InvalidInputError(
                f"{data if is_path else FRAME_NAME} is not the data that {checkpoint} was "
                "trained on; pass the original with --data, or train again"
            )
        load_state(model, load_file(checkpoint))
        with deterministic(place):
            feed = Feed(model.to(place), dataset, model.recipe)
            stored, folder = stored.model_copy(update={"hints": hints}), target.out / name
            bundle = _write(model, feed, stored, data, folder, old, exemplars, precision, max_loss)
        return target.deliver(bundle, Path(checkpoint).parent)


def _earlier_version(place: StrPath | None, stack: ExitStack) -> Bundle | None:
    return None if place is None else open_bundle(stack.enter_context(local_copy(place)))


def _write(
    model: Family,
    feed: Feed,
    run: Checkpoint,
    data: StrPath | DataFrame,
    folder: Path,
    old: Bundle | None,
    exemplars: bool,
    precision: Precision = "float32",
    max_loss: float = 0,
) -> Path:
    """Publishes the model's next version, with whatever survives of an `old` one."""
    exemplars = exemplars and (old is None or may_show_data(old))

    def write(where: Path) -> Path:
        return export_bundle(model, feed, where, run, exemplars, precision, max_loss)

    if old is None:
        return write(folder)
    if precision == "float32" != old.manifest.precision:
        progress.say(
            f"Version {old.version} is {old.manifest.precision}, and the new one is float32. To "
            "convert it, export its checkpoint with --precision and --from."
        )
    return carry_over(old, write, feed.dataset, data, run.hints, folder)


def _fit(
    model: Family,
    dataset: Dataset,
    run: Checkpoint,
    ranks: Ranks,
    resume_file: ResumeFile,
    baseline: ResumeFile | None = None,
) -> tuple[Feed, Checkpoint]:
    is_gpu = model.device.type == "cuda" and torch.cuda.is_available()
    where = torch.cuda.get_device_name(model.device) if is_gpu else "the CPU"
    progress.say(
        f"Training on {where}" + (f", in {ranks.count} processes." if ranks.count > 1 else ".")
    )
    # The black box trains first, so that the model's checkpoint is saved as soon as it is trained.
    black_box = baseline_metrics(model, dataset, ranks, baseline) if baseline else {}
    model.load_pretrained()
    feed = Feed(model, dataset, model.recipe, ranks)
    curves = fit(model, feed, resume_file)
    run = decide(model, feed, run)
    feed.ranks = SINGLE_PROCESS
    return feed, run.model_copy(update={"baseline": black_box, "curves": tuple(curves)})


def _publish(
    model: Family,
    feed: Feed,
    run: Checkpoint,
    resume_files: list[ResumeFile],
    checkpoints: Path,
    write: Callable[[], Path],
    target: Destination,
) -> Path | str:
    """The resume files are deleted last, so that --resume also finishes an interrupted export."""
    progress.say(f"Saved {(checkpoint := write_checkpoint(checkpoints, run, model))}")
    try:
        require_learning(model, feed, checkpoint)
        bundle = target.deliver(write(), checkpoints)
    except Exception:
        _discard(resume_files)  # resuming would fail again, and the checkpoint is saved
        raise
    _discard(resume_files)
    return bundle


def _discard(resume_files: list[ResumeFile]) -> None:
    for file in resume_files:
        file.discard()


def _default_name(data: Path | DataFrame) -> str:
    if not isinstance(data, Path):
        return "model"
    stem = data.stem if data.is_file() else data.name
    stem = data.parent.name if data.is_file() and stem == "labels" else stem
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-")[:64] or "model"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInputError(
            f"name: got {quoted(name)}; expected up to 64 letters, digits, dots, dashes or "
            "underscores, starting with a letter or digit"
        )
    return name
