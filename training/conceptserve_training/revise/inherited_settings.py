"""What a run takes from the bundle that it follows, unless the user gives it anew."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve.files import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, visible
from conceptserve_training import progress
from conceptserve_training.data.layouts.frame import DataFrame
from conceptserve_training.data.layouts.table import TEXT_COLUMN
from conceptserve_training.family import Family
from conceptserve_training.loop.checkpoint import Checkpoint
from conceptserve_training.recipe import Recipe

_ALTERNATIVES = ({"threshold", "costs"}, {"concepts", "phrases"})  # a run takes one of each pair
_LONGEST_SHOWN = 60  # characters of a setting's value


def require_same_kind(old: Bundle, run: Checkpoint) -> None:
    """The concepts of another kind of model could not be matched."""
    _require_family(old, run.family)
    if (kind := old.manifest.input.kind) != run.input.kind:
        raise InvalidInputError(
            f"--from: got {run.input.kind} data; expected {kind} data, as {old.path} had. Give "
            "such data, or leave out --from"
        )
    if old.manifest.named_concepts and not (run.vocabulary or run.concept_model):
        raise InvalidInputError(
            f"--from: {old.path} took its concepts from a cbm; expected a cbm's checkpoint in "
            "--concepts-from again. Give one, or leave out --from"
        )


def _require_family(old: Bundle, family: str) -> None:
    if (own := old.manifest.family) != family:
        raise InvalidInputError(
            f"--from: {old.path} is a {own}; expected a {family}. Use the same family, or leave "
            "out --from"
        )


def may_show_data(old: Bundle) -> bool:
    """Without exemplars, the data is private."""
    if not (has_exemplars := any(concept.exemplars for concept in old.manifest.concepts)):
        progress.say(f"Version {old.version} holds no training examples, so neither will this one.")
    return has_exemplars


def inherited_settings(
    old: Bundle, family: type[Family], given: Mapping[str, object], data: Path | DataFrame = None
) -> dict[str, object]:
    """The old settings under the `given` ones. An empty or None one goes back to its default."""
    _require_family(old, family.name)
    stored = _chosen_settings(
        old.manifest.provenance.recipe, family.recipe_type, old.manifest.input.kind
    )
    dropped = {key for key in ("group_copies", "group_similar") if stored.get(key)}  # by the data
    dropped |= {key for pair in _ALTERNATIVES if pair & given.keys() for key in pair}
    if stored.get("time") and "time" in given:
        dropped.add("folds")  # the time column set them
    if old.manifest.input.kind == "text":
        if _has_columns(old, data):
            stored.setdefault("text", TEXT_COLUMN)
        else:
            dropped.add("text")
    if "backbone" in given:
        dropped.add("backbone_weights")
    if "masks" not in given and (masks := stored.get("masks")):  # they belong to the old data
        progress.warn(f"Version {old.version} had the masks in {masks}. To use any, pass --masks.")
        dropped.add("masks")
    kept = {key: value for key, value in stored.items() if key not in {*dropped, *given}}
    own = [f"{key}={_short(value)}" for key, value in kept.items()]
    progress.say(
        f"Starting from the settings of {old.name} version {old.version}"
        + (f": {', '.join(own)}." if own else ", which are the defaults.")
    )
    return kept | {key: value for key, value in given.items() if value not in (None, "")}


def _chosen_settings(
    stored: Mapping[str, object], recipe_type: type[Recipe], kind: str
) -> dict[str, object]:
    """Only those that differ from their default, which may depend on a setting that now changes."""
    recipe, defaults = recipe_type.from_settings(stored), recipe_type.defaults_for(kind)
    # A stored recipe that lacks a changed default means the earlier one.
    chosen = {key: getattr(recipe, key) for key in defaults} | dict(stored)
    for key in list(chosen):
        others = {name: value for name, value in chosen.items() if name != key}
        with suppress(InvalidInputError):  # the others may need it
            if (
                recipe_type.from_settings({**defaults, **others}).model_dump()
                == recipe.model_dump()
            ):
                chosen = others
    return chosen


def inherited_label(old: Bundle, data: Path | DataFrame) -> str | None:
    return old.manifest.label_column if _has_columns(old, data) else None


def _has_columns(old: Bundle, data: Path | DataFrame) -> bool:
    """False for class folders."""
    if not (isinstance(data, Path) and data.is_dir()):
        return True
    tables = TABLE_SUFFIXES - {".txt"}
    if old.manifest.input.kind != "image":  # beside folders of images, they are only notes
        tables |= JSON_LINES_SUFFIXES
    return any(file.suffix.lower() in tables for file in visible(data))


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
