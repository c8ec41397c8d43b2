"""Dividing examples into training, validation and test splits."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from conceptserve.errors import InvalidInputError
from conceptserve_training.data.dataset import Dataset, Example, Source, Split
from conceptserve_training.inputs.groups import (
    copy_ids,
    group_ids,
    has_many_copies,
    may_have_similar,
    similar_ids,
    times_of,
)
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.registry import target_type

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)

# A larger split would take away training data, and improve the measurement very little.
_MAX_HELD_OUT = 5000
_GROUPS_PER_STRATUM = 5  # with fewer, taking a group from each would hold out far too much


def with_split_settings(recipe: AnyRecipe, source: Source) -> AnyRecipe:
    """Sets what a new run decides from its data, so that its recipe says how it was split.

    `group_copies` and `group_similar` stay unset unless there are copies or near copies, as in
    every run from before they existed.
    """
    if recipe.time is not None:
        if recipe.folds:
            raise InvalidInputError(
                "folds: a cross-validation would train on examples later than those it is scored "
                "on; expected only one of --folds and --time"
            )
        return recipe.model_copy(update={"folds": 0})
    if recipe.group is not None or not (examples := source.training_examples()):
        return recipe
    if recipe.group_copies is None and copy_ids(examples, recipe) is not None:
        recipe = recipe.model_copy(update={"group_copies": True})
    if recipe.group_similar is None and _needs_similar_groups(source, recipe):
        recipe = recipe.model_copy(update={"group_similar": True})
    return recipe


def _needs_similar_groups(source: Source, recipe: Recipe) -> bool:
    marked, examples = {example.split for example in source.examples}, source.training_examples()
    draws = "val" not in marked or (recipe.test_fraction and "test" not in marked) or recipe.folds
    if not draws or not may_have_similar(examples, recipe):
        return False
    if not has_many_copies(similar_ids(examples, recipe)):
        return False
    try:
        split_examples(source, recipe.model_copy(update={"group_similar": True}))
    except InvalidInputError:  # too few groups to hold any out; `describe_splits` will warn
        return False
    return True


def split_examples(source: Source, recipe: Recipe) -> dict[Split, list[Example]]:
    """Keeps the splits that the data marks, and draws the others from its training examples."""
    splits: dict[Split, list[Example]] = {"train": [], "val": [], "test": []}
    for example in source.examples:
        splits[example.split or "train"].append(example)
    if not (pool := splits["train"]):
        found = " and ".join(f"{len(own)} {name}" for name, own in splits.items() if own)
        raise InvalidInputError(
            f"got {found or 'no'} examples and none for training; expected a train split. Mark "
            "some examples as train, or remove the split column or folders to split at random"
        )
    groups, times = _groups(pool, recipe), times_of(pool, recipe)
    rows, random = np.arange(len(pool)), np.random.default_rng(recipe.seed)
    wanted: dict[Split, float] = {"test": recipe.test_fraction, "val": recipe.val_fraction}
    for name, fraction in wanted.items():
        if fraction and not splits[name]:
            share = min(fraction * len(pool), _MAX_HELD_OUT) / len(rows)
            own = np.unique(groups[rows], return_inverse=True)[1]
            if times is None:
                is_held = _at_random(splits["train"], own, recipe, share, random)
            else:
                is_held = _latest(_periods(times[rows], own), share)
            splits[name], rows = [pool[row] for row in rows[is_held].tolist()], rows[~is_held]
            splits["train"] = [pool[row] for row in rows.tolist()]
    if not splits["val"]:
        if column := recipe.time or recipe.group:
            raise InvalidInputError(
                f"got too few different values of {column!r} to set any aside for validation; "
                "expected at least three. Name another column, or mark a val split"
            )
        column, count = source.label_column, len({example.label for example in pool})
        hint = (
            f". The column {column!r}, with {count} different values, was taken as the label; "
            "name another with --label"
        )
        raise InvalidInputError(
            f"got {len(pool)} training examples, too few to set any aside for validation; "
            "expected at least three in a class. Add more examples, or mark a val split"
            + (hint if column else "")
        )
    return {name: examples for name, examples in splits.items() if examples}


def draw_folds(examples: Sequence[Example], recipe: Recipe, count: int) -> np.ndarray:
    """Each example's fold, from 0. A group, or a row with its copies, is all in one fold.

    Every fold gets about the same share of each class. With a time column each fold is a period
    instead, and fold 0 is the latest.
    """
    groups, random = _groups(examples, recipe), np.random.default_rng(recipe.seed)
    if (times := times_of(examples, recipe)) is not None:
        periods = _periods(times, groups)
        sizes = np.bincount(periods)
        later = (len(examples) - sizes.cumsum()) * count // len(examples)
        later[0] = max(later[0], 1)  # so that there are two folds, even if most rows are earliest
        folds: np.ndarray = np.unique(later[periods], return_inverse=True)[1]
    else:
        sizes = np.bincount(groups)
        lightest, of_group = [(0, fold) for fold in range(count)], np.empty(len(sizes), np.int64)
        for own in _strata(examples, groups, recipe):
            for group in random.permutation(own).tolist():
                size, of_group[group] = lightest[0]
                heapq.heapreplace(lightest, (size + sizes.item(group), lightest[0][1]))
        folds = of_group[groups]
    if not folds.any():
        raise InvalidInputError(
            f"got one value of {recipe.time or recipe.group!r} in the training examples; expected "
            "several, to divide them into folds. Name another column, or add more data"
        )
    return folds


def may_train_on_validation(dataset: Dataset, recipe: Recipe) -> bool:
    """Whether a cross-validation may replace the validation split: only one drawn at random."""
    is_drawn = dataset.splits["val"].examples[0].split != "val"
    return is_drawn and recipe.folds != 0 and recipe.time is None


def _groups(examples: Sequence[Example], recipe: Recipe) -> np.ndarray:
    groups = group_ids(examples, recipe)
    return np.arange(len(examples)) if groups is None else groups


def _strata(examples: Sequence[Example], groups: np.ndarray, recipe: Recipe) -> list[list[int]]:
    """The groups in each stratum. A group with several classes counts as its rarest."""
    members = defaultdict(list)
    for index, key in enumerate(target_type(recipe).strata(examples)):
        members[key].append(index)
    if (count := int(groups.max()) + 1) == len(examples):
        return [groups[own].tolist() for own in members.values()]
    # Nobody asked for groups of near copies, so they must never cost a class its training examples.
    # Nor must a text's copies, which are grouped even if there is only one.
    are_unasked = recipe.group_similar or isinstance(examples[0].content, str)
    by_class = are_unasked and recipe.group is None and recipe.task == "classification"
    if count < _GROUPS_PER_STRATUM * len(members) and not by_class:
        return [list(range(count))]
    strata, is_free = [], np.ones(count, bool)
    for own in sorted(members.values(), key=len):
        found = np.unique(groups[own])
        strata.append(found[is_free[found]].tolist())
        is_free[found] = False
    return list(filter(None, strata))


def _at_random(
    examples: Sequence[Example],
    groups: np.ndarray,
    recipe: Recipe,
    share: float,
    random: np.random.Generator,
) -> np.ndarray:
    """Holds out the same share of every class. Unlike scikit-learn, it allows a class of one."""
    sizes = np.bincount(groups)
    is_held = np.zeros(len(sizes), bool)
    for own in _strata(examples, groups, recipe):
        order = random.permutation(own)
        is_held[order[: _count_for(sizes[order], share)]] = True
    held: np.ndarray = is_held[groups]
    return held


def _periods(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each example's rank in time. A group has its last example's, so none later is trained on."""
    last = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(last, groups, times)
    return np.unique(last[groups], return_inverse=True)[1]


def _latest(periods: np.ndarray, share: float) -> np.ndarray:
    sizes = np.bincount(periods)
    return periods >= len(sizes) - _count_for(sizes[::-1], share)


def _count_for(sizes: np.ndarray, share: float) -> int:
    """How many of the first groups hold about this share. At least one, but never all."""
    wanted = round(share * int(sizes.sum()))
    return min(int(np.abs(sizes.cumsum() - wanted).argmin()) + 1, len(sizes) - 1)
