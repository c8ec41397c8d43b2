"""From a user's data and options to an untrained model. Mismatches are refused before any work."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from conceptserve.bundle.manifest import InputSpec, TableSpec, TargetSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.files import is_dicom
from conceptserve.tables.cells import canonical, matches
from conceptserve.tables.table import Hints
from conceptserve_training import progress
from conceptserve_training.data.concepts import (
    MISSING,
    Vocabulary,
    concepts_by_class,
    concepts_by_example,
)
from conceptserve_training.data.dataset import Dataset, Source
from conceptserve_training.data.layouts.frame import FRAME_NAME, DataFrame
from conceptserve_training.data.layouts.table import LABEL_COLUMNS
from conceptserve_training.data.phrases import concepts_by_phrase, parse_phrases
from conceptserve_training.data.sources import read_source
from conceptserve_training.families import FAMILIES
from conceptserve_training.families.cbm import Cbm
from conceptserve_training.family import Family, Task
from conceptserve_training.inputs.encoding import encode_splits
from conceptserve_training.inputs.images.marked_cells import describe_masks
from conceptserve_training.inputs.phrase_labels import add_phrase_labels
from conceptserve_training.inputs.registry import KINDS
from conceptserve_training.inputs.split_checks import describe_splits
from conceptserve_training.inputs.splits import split_examples, with_split_settings
from conceptserve_training.inputs.tables.free_text import free_text_advice
from conceptserve_training.loop.checkpoint import Checkpoint, load_state, read_checkpoint, rebuild
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.registry import target_for, target_type

_GROUPINGS = ("group_copies", "group_similar")
_SPLIT_SETTINGS = ("seed", "val_fraction", "test_fraction", "group", "time", *_GROUPINGS)
_PATCH_SETTINGS = ("normal", "masks")  # only a family that finds patches takes them
_PICTURE_SETTINGS = (
    *("image_size", "augmentation", "cached_views", "crop", "tile_size", "feature_layer"),
    *("middle_features", "parts", "turned_classes", "group_similar", *_PATCH_SETTINGS),
)
_READING_SETTINGS = ("without", "sheet", "text", "types", "missing", "weights", "group", "time")


def prepare_run(
    family: type[Family],
    data: Path | DataFrame,
    hints: Hints,
    name: str,
    label: str | None,
    settings: dict[str, object],
    class_concepts: Path | None,
    concepts_from: Path | None,
    unfinished: Sequence[Checkpoint] = (),
    device: str = "cpu",
) -> tuple[Family, Dataset, Checkpoint]:
    """Returns an untrained model, its data, and the description of the run.

    If one of the `unfinished` runs has these settings and data, its reading of the columns and its
    splits are kept. Any phrases are scored on the `device`.
    """
    for setting in _PATCH_SETTINGS:
        if setting in settings and setting not in family.recipe_type.model_fields:
            raise InvalidInputError(
                f"{family.name} takes no --{setting}; expected the family protopnet, which "
                "finds its evidence in patches of a picture. Train that, or leave the option out"
            )
    cbm_run, cbm = (
        _load_cbm(concepts_from) if concepts_from and family.takes_concept_model else (None, None)
    )
    if cbm_run:  # so that the same data falls into the same splits
        settings = {k: cbm_run.recipe[k] for k in _SPLIT_SETTINGS if k in cbm_run.recipe} | settings
    reading = Recipe.from_settings({k: settings[k] for k in _READING_SETTINGS if k in settings})
    hints = replace(hints, sheet=reading.sheet)
    source = read_source(data, label, hints, recipe=reading)
    where = str(data).encode(errors="replace").decode() if isinstance(data, Path) else FRAME_NAME
    if reading.text and source.label_column is None:
        raise InvalidInputError(
            f"text: got {quoted(reading.text)}, but {where} has no columns; leave it out"
        )
    has_concepts = bool(settings.get("concepts"))
    if settings.get("phrases"):
        _require_phrases_suit(family, source, has_concepts or bool(concepts_from))
        # The recipe names the model, so that the bundle says what made its labels.
        settings = {"labeller": KINDS[source.kind].default_labeller} | settings
    else:
        _require_suitable(family, source, has_concepts, bool(class_concepts), bool(concepts_from))
    if source.kind == "text":
        _refuse_picture_settings(family, settings)
    defaults = family.recipe_type.defaults_for(source.kind)
    recipe = family.recipe_type.from_settings({**defaults, **settings})
    _check_label_column(source, where, label, getattr(recipe, "concepts", ()))
    _require_task(family, recipe, source.kind)
    spec = None
    for earlier in (run for run in unfinished if run.family == family.name):
        for own in _possible_recipes(family, settings, source):
            same = own.model_dump(mode="json") == earlier.recipe
            if not spec and same and trained_on(earlier, own, source):
                recipe, spec = own, earlier.input
    model, dataset = prepare(family, recipe, source, class_concepts, cbm, spec, device)
    # Only these, since a family may also fill in settings of its own, which are stored unset.
    decided = {key: getattr(model.recipe, key) for key in ("folds", *_GROUPINGS)}
    recipe = recipe.model_copy(update=decided)
    if cbm_run and not _has_same_splits(dataset, cbm_run):
        progress.warn(
            "The data or its splits differ from those that the cbm was trained on. If the cbm "
            "learned from examples that are held out here, the accuracy will be overestimated."
        )
    run = Checkpoint(
        format_version=_oldest_format(recipe, model.task, cbm_run),
        name=name,
        family=model.name,
        recipe=recipe.model_dump(mode="json"),
        input=dataset.spec,
        classes=dataset.classes,
        target=model.task.target,
        label_column=source.label_column,
        data=where,
        hints=hints,
        data_sha256=dataset.sha256(),
        examples=model.task.examples,
        vocabulary=model.task.vocabulary,
        concept_model=cbm_run,
    )
    return model, dataset, run


def prepare(
    family: type[Family],
    recipe: Recipe,
    source: Source,
    class_concepts: Path | None = None,
    concept_model: Family | None = None,
    spec: InputSpec | None = None,
    device: str = "cpu",
) -> tuple[Family, Dataset]:
    """Seeds PyTorch, builds the model, and encodes and describes its data.

    A `spec` is that of an earlier run, whose recipe already says how it split the data.
    """
    if spec is None:
        if source.objection:
            raise InvalidInputError(source.objection)
        if concept_model is None or recipe.time:  # otherwise it keeps that model's splits
            recipe = with_split_settings(recipe, source)
    splits, target = split_examples(source, recipe), target_type(recipe).infer(source, recipe)
    classes, train, wanted = target.classes, splits["train"], getattr(recipe, "concepts", ())
    if class_concepts and recipe.task != "classification":
        raise InvalidInputError(
            f"--class-concepts: expected classes, but the task is {recipe.task}"
        )
    vocabulary: Vocabulary | None = None
    concept_columns = ()  # the model predicts these, so they are not among its inputs
    if lines := getattr(recipe, "phrases", ()):
        phrases = parse_phrases(lines)
        vocabulary = concepts_by_phrase(phrases, source.examples, classes, class_concepts)
    elif class_concepts:
        vocabulary = concepts_by_class(class_concepts, classes, wanted)
    elif family.needs_concept_labels:
        vocabulary, concept_columns = concepts_by_example(train, wanted), wanted

    kind = KINDS[source.kind]
    for setting in ("without", "types", "fixed", "directions", "reasons"):
        # An image list's own columns may be named too, to say how the splits are drawn.
        allowed = {"split", *map(canonical, recipe.roles.values())}
        if set(map(canonical, getattr(recipe, setting))) - allowed and not kind.has_columns:
            raise InvalidInputError(
                f"{setting}: got columns, but {source.kind} data has no input columns; leave it out"
            )
    if concept_model is None:
        spec = spec or kind.infer_spec(train, recipe, concept_columns)
    elif (spec := concept_model.task.spec).kind != source.kind:
        raise InvalidInputError(
            f"got {source.kind} data; the concepts' model expects {spec.kind} data"
        )
    task = Task(
        spec=spec,
        classes=classes,
        examples=len(train),
        target=target.spec,
        vocabulary=vocabulary,
        concept_model=concept_model,
    )
    torch.manual_seed(recipe.seed)
    model = family(task, recipe)
    dataset = encode_splits(splits, spec, target, vocabulary, recipe.weights)
    describe_splits(splits, recipe)
    target.describe(dataset, source.label_column)
    kind(spec).describe(dataset)
    if masks := getattr(recipe, "masks", None):
        describe_masks(masks, splits)
    if vocabulary and vocabulary.model_labelled:
        labeller = getattr(recipe, "labeller", None) or kind.default_labeller
        progress.say(f"The concepts are model-labelled, by {labeller}.")
        dataset = add_phrase_labels(dataset, vocabulary, labeller, device)
    elif vocabulary:
        names = [concept.name for concept in vocabulary.concepts]
        missing = (dataset.splits["train"].concepts == MISSING).mean()
        gaps = f" {missing:.0%} of their training labels are missing." if missing else ""
        progress.say(f"{len(names)} concepts: {listed(names)}.{gaps}")
    return model, dataset


def trained_on(run: Checkpoint, recipe: Recipe, source: Source) -> Dataset | None:
    """The source in the run's own splits and encoding, or None if it is other data."""
    if source.kind != run.input.kind:
        return None
    if dataset := _encoded_as_in(run, recipe, source):
        return dataset
    # An earlier release passed over the DICOM files in class folders.
    others = [
        one
        for one in source.examples
        if not (isinstance(one.content, Path) and is_dicom(one.content))
    ]
    if 0 < len(others) < len(source.examples):
        return _encoded_as_in(run, recipe, replace(source, examples=others))
    return None


def _encoded_as_in(run: Checkpoint, recipe: Recipe, source: Source) -> Dataset | None:
    splits, target = split_examples(source, recipe), target_for(run.target, run.classes)
    try:
        dataset = encode_splits(splits, run.input, target, run.vocabulary, recipe.weights)
    except InvalidInputError:
        return None
    return dataset if dataset.sha256() == run.data_sha256 else None


def _possible_recipes(
    family: type[Family], settings: dict[str, object], source: Source
) -> Iterator[Recipe]:
    """What a run with these settings stored, whether this release began it or an earlier one."""
    for defaults in (family.recipe_type.defaults_for(source.kind), {}):
        with suppress(InvalidInputError):  # the settings may be valid only with the new defaults
            yield (recipe := family.recipe_type.from_settings({**defaults, **settings}))
            yield (decided := with_split_settings(recipe, source))
            yield decided.model_copy(update={"group_similar": recipe.group_similar})


def _oldest_format(recipe: Recipe, task: Task, concept_model: Checkpoint | None) -> int:
    """2 if a release that reads only format 1 would misread the checkpoint."""
    new_settings = {*_PATCH_SETTINGS, "group_similar", *recipe.for_new_runs}
    parts = task.spec.columns if isinstance(task.spec, TableSpec) else (task.spec,)
    is_plain = task.target == TargetSpec() and new_settings.isdisjoint(recipe.model_dump())
    is_plain &= concept_model is None or concept_model.format_version == 1
    return 1 if is_plain and not any(part.needs_format_2 for part in parts) else 2


def _refuse_picture_settings(family: type[Family], settings: dict[str, object]) -> None:
    fields = family.recipe_type.model_fields
    for setting in (name for name in _PICTURE_SETTINGS if name in fields and name in settings):
        if (value := settings[setting]) != fields[setting].default:
            raise InvalidInputError(
                f"{setting}: got {quoted(value)} with text; expected pictures with it. Leave it out"
            )


def _require_task(family: type[Family], recipe: Recipe, kind: str) -> None:
    def mismatch(candidate: type[Family]) -> str | None:
        if recipe.task not in candidate.tasks:
            return f"can't learn the task {recipe.task}"
        return "takes no --weights" if recipe.weights and not candidate.takes_weights else None

    if reason := mismatch(family):
        readers = {name: other for name, other in FAMILIES.items() if kind in other.input_kinds}
        suitable = [name for name, other in readers.items() if not mismatch(other)]
        raise InvalidInputError(f"{family.name} {reason}. These families can: {listed(suitable)}")


def _require_phrases_suit(family: type[Family], source: Source, has_other_concepts: bool) -> None:
    if "phrases" not in family.recipe_type.model_fields:
        raise InvalidInputError(
            f"{family.name} takes no --concept-names; expected the family {Cbm.name}. To name "
            "another family's concepts after training, use `conceptserve rename --suggest`"
        )
    if not KINDS[source.kind].default_labeller:
        kinds = " or ".join(name for name, kind in KINDS.items() if kind.default_labeller)
        raise InvalidInputError(
            f"--concept-names: got {source.kind} data; expected {kinds} data, which a pretrained "
            "model can score. Name columns of concept labels with --concepts instead"
        )
    if has_other_concepts:
        raise InvalidInputError(
            "got concepts both as --concept-names and in another way; expected one. To check a "
            "phrase against a column, write its line as PHRASE | COLUMN=VALUE"
        )


def _require_suitable(
    family: type[Family], source: Source, columns: bool, by_class: bool, concept_model: bool
) -> None:
    """The three flags say whether the user gave concepts as columns, by class, or as a model."""

    def mismatch(candidate: type[Family]) -> str | None:
        if source.kind not in candidate.input_kinds:
            return f"can't learn from {source.kind} data"
        if concept_model and not candidate.takes_concept_model:
            return "can't take its concepts from another model"
        if candidate.needs_concept_labels:
            if not columns and not by_class:
                cells = source.examples[0].cells
                such_as = f" (the data has {listed(cells)})" if cells else ""
                takes_phrases = "phrases" in candidate.recipe_type.model_fields
                can_score = takes_phrases and KINDS[source.kind].default_labeller
                phrases = ", or a list of phrases with --concept-names" if can_score else ""
                return (
                    f"needs concept labels: name their columns with --concepts{such_as}, or give "
                    f"a CSV file with --class-concepts{phrases}"
                )
        elif by_class or columns:
            has_setting = "concepts" in candidate.recipe_type.model_fields
            if by_class or concept_model or not (has_setting and KINDS[source.kind].has_columns):
                return "takes no concept labels"
        return None

    if reason := mismatch(family):
        advice = "Give concepts in one way only"
        if suitable := [name for name, other in FAMILIES.items() if not mismatch(other)]:
            advice = f"With these options, the data suits {listed(suitable)}"
        could_be_text = source.kind not in family.input_kinds and "text" in family.input_kinds
        if could_be_text and (free_text := free_text_advice(source.examples)):
            advice = free_text
        raise InvalidInputError(f"{family.name} {reason}. {advice}")


def _check_label_column(
    source: Source, data: str, label: str | None, concepts: Sequence[str]
) -> None:
    column = source.label_column
    if label and not column:
        raise InvalidInputError(
            f"label: got {quoted(label)}, but {data} has no columns; leave it out"
        )
    if not label and column and canonical(column) not in LABEL_COLUMNS:  # it was only a guess
        for pattern in concepts:
            if matches(column, pattern):
                raise InvalidInputError(
                    f"concepts: {pattern!r} matches {column!r}, the last column, which would be "
                    "the label; name the label's column with --label"
                )


def _load_cbm(path: Path) -> tuple[Checkpoint, Family]:
    stored = read_checkpoint(path)
    if stored.family != Cbm.name:
        raise InvalidInputError(
            f"--concepts-from: {path} holds a {stored.family}; expected a cbm's checkpoint"
        )
    load_state(model := rebuild(stored), load_file(path))
    return stored, model


def _has_same_splits(dataset: Dataset, cbm: Checkpoint) -> bool:
    assert cbm.vocabulary is not None
    same_classes = dataset.classes == cbm.classes
    return same_classes and cbm.vocabulary.add_labels(dataset).sha256() == cbm.data_sha256
