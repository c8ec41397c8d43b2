"""Saying how the examples were split, and warning where that will make a score too high."""

from collections.abc import Mapping, Sequence

import numpy as np

from conceptserve_training import progress
from conceptserve_training.data.dataset import Example, Split
from conceptserve_training.inputs.groups import (
    copy_ids,
    group_ids,
    may_have_similar,
    similar_ids,
    times_of,
)
from conceptserve_training.recipe import Recipe

Splits = Mapping[Split, Sequence[Example]]

_MIN_SHARE = 0.01  # of a split, before its copies are worth a warning


def describe_splits(splits: Splits, recipe: Recipe) -> None:
    progress.say(f"Examples: {', '.join(f'{len(one)} {name}' for name, one in splits.items())}.")
    examples = [example for own in splits.values() for example in own]
    if recipe.group is not None:
        progress.say(f"Examples with the same {recipe.group!r} share a split. It isn't an input.")
        problem = f"have a {recipe.group!r} that is also in training"
        _warn_of_overlap(splits, group_ids(examples, recipe), problem, "Move them", 0)
    elif recipe.group_similar:
        _describe_similar(splits, recipe)
    elif recipe.group_copies and any(own[0].split != k for k, own in splits.items()):  # drawn
        progress.say("Some examples are copies of others. Copies share a split.")
    if (times := times_of(examples, recipe)) is not None:
        progress.say(f"The latest examples by {recipe.time!r} are held out. It isn't an input.")
        own = _by_split(splits, times)
        for name in (name for name in splits if splits[name][0].split == name != "train"):
            if early := int((own[name] < own["train"].max()).sum()):
                progress.warn(
                    f"{early} examples that the data marks as {name} are earlier than the last "
                    "training example. Remove the marks to split by time."
                )
    if isinstance(examples[0].content, Mapping):  # images have a check of their own
        ids = copy_ids(examples, recipe)
        _warn_of_overlap(splits, ids, "are copies of training rows", "Keep one of each", _MIN_SHARE)
    elif isinstance(examples[0].content, str):
        ids = copy_ids(examples, recipe)
        _warn_of_overlap(splits, ids, "are copies of training texts", "Keep one of each", 0)
    else:
        _warn_of_similar(splits, recipe)


def independent_ids(splits: Splits, recipe: Recipe) -> dict[Split, np.ndarray]:
    """By split, an id that examples share if they are not independent, as far as can be told."""
    examples = [example for own in splits.values() for example in own]
    if recipe.group is None and may_have_similar(examples, recipe):
        return _by_split(splits, similar_ids(examples, recipe))
    ids = group_ids(examples, recipe)
    return _by_split(splits, np.arange(len(examples)) if ids is None else ids)


def _describe_similar(splits: Splits, recipe: Recipe) -> None:
    pool = [one for own in splits.values() for one in own if one.split in (None, "train")]
    sizes = np.bincount(ids := similar_ids(pool, recipe))
    if sizes.max() == 1:
        return
    sure = similar_ids(pool, recipe, sure=True)
    shown = sure if sure.max() + 1 < len(pool) else ids
    first, second = np.flatnonzero(shown == np.bincount(shown).argmax())[:2]
    progress.say(
        f"{sizes[sizes > 1].sum()} pictures are near copies of others, in {(sizes > 1).sum()} "
        f"groups of up to {sizes.max()}. Each group shares a split. To name the groups yourself, "
        f"use --group; to turn this off, --set group_similar=false. One pair is:\n"
        f"  {pool[first].origin} and {pool[second].origin}"
    )


def _warn_of_similar(splits: Splits, recipe: Recipe) -> None:
    examples = [example for own in splits.values() for example in own]
    is_arranged = recipe.group_similar or recipe.group is not None or recipe.time is not None
    # A split that was drawn by groups or by time is as it should be.
    names = [
        k for k, own in splits.items() if k != "train" and (own[0].split == k or not is_arranged)
    ]
    if names and may_have_similar(examples, recipe):
        problem = "look like other shots of an object that is in training"
        fix = "Put all the pictures of an object in one split"
        ids = similar_ids(examples, recipe, sure=True)
        _warn_of_overlap(splits, ids, problem, fix, _MIN_SHARE, names)


def _warn_of_overlap(
    splits: Splits,
    ids: np.ndarray | None,
    problem: str,
    fix: str,
    tolerated: float,
    names: Sequence[Split] = ("val", "test"),
) -> None:
    if ids is None:
        return
    own = _by_split(splits, ids)
    for name in (name for name in splits if name in names):
        shared = np.flatnonzero(np.isin(own[name], own["train"]))
        if len(shared) > tolerated * len(own[name]):
            original = splits["train"][int((own["train"] == own[name][shared[0]]).argmax())]
            progress.warn(
                f"{len(shared)} of the {len(own[name])} {name} examples {problem}, so the {name} "
                f"scores will be too high. {fix}, such as:\n"
                f"  {splits[name][shared[0]].origin} and {original.origin}"
            )


def _by_split(splits: Splits, values: np.ndarray) -> dict[Split, np.ndarray]:
    ends = np.cumsum([len(own) for own in splits.values()])
    return dict(zip(splits, np.split(values, ends[:-1]), strict=True))
