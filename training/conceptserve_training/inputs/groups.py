"""Which examples must stay in one split, and in what order the examples happened."""

import math
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve.tables.cells import canonical, canonical_label, is_missing, matches, parse_number
from conceptserve.tables.dates import parse_date
from conceptserve_training.data.column import Column
from conceptserve_training.data.concepts import match_columns
from conceptserve_training.data.dataset import Example
from conceptserve_training.inputs.images.similar import are_large, joined, similar_groups
from conceptserve_training.recipe import SMALL_IMAGE, Recipe

# A row's equals are copies if independent columns would give it fewer than _MAX_EXPECTED, and would
# give it as many as it has with less than this chance.
_MAX_EXPECTED, _MAX_CHANCE = 0.25, 0.01
_MAX_DISAGREEMENT = 0.1  # real copies share their label, so more than this shows coincidence
_MIN_SHARE = 0.01  # of the examples; fewer copies barely change a score


def group_ids(examples: Sequence[Example], recipe: Recipe) -> np.ndarray | None:
    """Each example's group, from 0. None if every example stands alone."""
    if recipe.group is None:
        copies = copy_ids(examples, recipe) if recipe.group_copies else None
        return _merged(copies, similar_ids(examples, recipe)) if recipe.group_similar else copies
    column = _named(recipe.group, "group", examples, recipe)
    if blank := [text for text in column.counts if column.markers.in_text(text)]:
        raise column.error(blank[0], "; expected the example's group. Fill it in")
    keys = {text: canonical(text).removesuffix(".0") for text in column.counts}
    return _ids(map(keys.__getitem__, column.cells))


def times_of(examples: Sequence[Example], recipe: Recipe) -> np.ndarray | None:
    """The numbers or dates in the recipe's time column, if it has one."""
    if recipe.time is None:
        return None
    column = _named(recipe.time, "time", examples, recipe)
    if blank := [text for text in column.counts if column.markers.in_text(text)]:
        raise column.error(blank[0], "; expected a date or a number. Fill it in")
    times = {text: parse_number(text) for text in column.counts}
    if column.is_declared_a_date or not all(t is not None and t == t for t in times.values()):
        order = column.date_order(column.counts)
        times = {text: parse_date(text, order) for text in column.counts}
    return np.array([times[cell] for cell in column.cells], np.float64)


def copy_ids(examples: Sequence[Example], recipe: Recipe) -> np.ndarray | None:
    """An id that copies of one row or image file share. None if there are hardly any copies.

    With a few columns of few values, rows are equal by coincidence, and so will new rows be. Those
    are not copies. Texts are copies if they differ only in case and spacing, however few they are.
    """
    if isinstance(examples[0].content, str):
        ids = _ids(_plain(str(example.content)) for example in examples)
        return ids if ids.max() + 1 < len(ids) else None
    if isinstance(examples[0].content, Path):
        ids = _ids(str(example.content) for example in examples)
    elif examples[0].cells:
        ids = _equal_rows(examples, recipe)
    else:
        return None
    if not has_many_copies(ids):
        return None
    labels = _ids(canonical_label(example.label) for example in examples)
    kinds = np.bincount(np.unique(np.stack([ids, labels]), axis=1)[0])
    return None if (kinds[np.bincount(ids) > 1] > 1).mean() > _MAX_DISAGREEMENT else ids


def may_have_similar(examples: Sequence[Example], recipe: Recipe) -> bool:
    """Whether to look for near copies: only among large pictures, and unless it is turned off."""
    if recipe.group_similar is not None:
        return recipe.group_similar
    is_shrunk = recipe.image_size is not None and np.max(recipe.image_size) <= SMALL_IMAGE
    return not is_shrunk and are_large(_files(examples))


def similar_ids(examples: Sequence[Example], recipe: Recipe, sure: bool = False) -> np.ndarray:
    """An id that near copies share, such as several exposures of one object."""
    if not (files := _files(examples)):
        raise InvalidInputError(
            "group_similar: got data that isn't image files; expected pictures. Leave it out, or "
            "name a column of groups with --group"
        )
    has_classes = recipe.task == "classification"
    classes = _ids(canonical_label(one.label) if has_classes else "" for one in examples)
    return _ids(similar_groups(files, classes, sure).tolist())


def has_many_copies(ids: np.ndarray) -> bool:
    return bool(len(ids) - ids.max() - 1 >= _MIN_SHARE * len(ids))


def _files(examples: Sequence[Example]) -> list[Path]:
    return [example.content for example in examples if isinstance(example.content, Path)]


def _merged(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    """Examples that share either id share the new one."""
    if first is None:
        return second
    groups = rows = np.arange(len(first))
    for ids in (first, second):
        groups = joined(groups, rows, np.unique(ids, return_index=True)[1][ids])
    return _ids(groups.tolist())


def _equal_rows(examples: Sequence[Example], recipe: Recipe) -> np.ndarray:
    count, left_out = len(examples), (*recipe.without, *recipe.roles.values())
    ids, log_expected = np.zeros(count, np.int64), np.full(count, math.log(count))
    for name in examples[0].cells or ():
        if any(matches(name, pattern) for pattern in left_out):
            continue
        column = Column(name, examples, recipe)
        keys = {text: _value(text) for text in column.counts}
        values = _ids(map(keys.__getitem__, column.cells))
        log_expected += np.log(np.bincount(values)[values] / count)
        ids = np.unique(ids * count + values, return_inverse=True)[1]
        if count - ids.max() - 1 < _MIN_SHARE * count:
            return ids  # most tables get here after a few columns
    equals = np.bincount(ids)[ids] - 1
    is_copy = (log_expected < math.log(_MAX_EXPECTED)) & (
        equals * log_expected < math.log(_MAX_CHANCE)
    )
    return _ids(np.where(is_copy, ids, -1 - np.arange(count)).tolist())


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _value(text: str) -> Hashable:
    """The same however the file was saved."""
    number = parse_number(text)
    return None if is_missing(text) else canonical(text) if number is None else number


def _named(wanted: str, setting: str, examples: Sequence[Example], recipe: Recipe) -> Column:
    return Column(
        match_columns([wanted], list(examples[0].cells or ()), setting)[0], examples, recipe
    )


def _ids(keys: Iterable[Hashable]) -> np.ndarray:
    """Numbers the keys in the order of their first appearance."""
    known: dict[Hashable, int] = {}
    return np.array([known.setdefault(key, len(known)) for key in keys], np.int64)
