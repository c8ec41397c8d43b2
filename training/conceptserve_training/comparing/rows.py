"""Choosing the examples that neither version was trained on, and finding their groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import InvalidInputError, listed
from conceptserve_training.data.dataset import Example, Source
from conceptserve_training.evaluation.own_splits import own_splits, recipe_of, was_trained_on
from conceptserve_training.inputs.groups import group_ids

FEWEST = 30  # examples, or groups, for intervals that can be relied on

_UNSEEN = "unseen"  # in place of a split, for an example that was added after training


class Rows(NamedTuple):
    indices: np.ndarray  # into the source's examples
    scope: str
    trained_on: list[int | None]  # for each version: how many of them, if that is known
    is_marked: bool = False  # whether the data itself says that they are for testing


def choose_rows(
    manifests: Sequence[Manifest], sources: Sequence[Source], split: str | None
) -> Rows:
    """Each version has its own reading of the data, with the same examples in the same order."""
    marked = np.array([example.split or "" for example in sources[0].examples])
    if split in (None, "test") and len(test := np.flatnonzero(marked == "test")):
        return Rows(test, f"the {len(test):,} examples of the test split", [None, None], True)
    drawn = [_drawn_splits(*pair) for pair in zip(manifests, sources, strict=True)]
    seen = [
        None if own is None else np.isin(own, [s for s in ("train", "val") if was_trained_on(m, s)])
        for m, own in zip(manifests, drawn, strict=True)
    ]
    known = [own for own in drawn if own is not None]
    if split == "all" or (split is None and not known and not (marked == "val").any()):
        chosen, scope = np.ones(len(marked), bool), "all {} examples"
    elif split or not known:
        split = split or "val"
        chosen = np.all([own == split for own in known or [marked]], 0)
        scope = f"the {{}} examples of the {split} split"
        if not chosen.any():
            found = {name for name in ("train", "val", "test") if _is_shared(name, known, marked)}
            raise InvalidInputError(
                f"--split: got {split!r}; expected one that the data marks or that both versions "
                f"drew: {listed([*sorted(found), 'all'])}"
            )
    else:
        whose = "neither version was" if len(known) > 1 else f"{_name(drawn)} wasn't"
        chosen = np.all([np.isin(own, ["test", _UNSEEN]) for own in known], 0)
        scope = f"the {{}} examples that {whose} trained or tuned on"
        unseen = ~np.any([one for one in seen if one is not None], 0)
        if chosen.sum() < min(FEWEST, unseen.sum()):
            chosen = unseen
            scope = f"the {{}} examples that {whose} trained on, with some used for validation"
        if not chosen.any():
            raise InvalidInputError(
                "every example was in one version's training split; expected some that neither "
                "was trained on. Give newer data, or pass --split all to compare on these anyway"
            )
    counts = [None if one is None else int(one[chosen].sum()) for one in seen]
    return Rows(np.flatnonzero(chosen), scope.format(f"{chosen.sum():,}"), counts)


def _name(drawn: Sequence[np.ndarray | None]) -> str:
    return "NEW" if drawn[0] is None else "OLD"


def _is_shared(split: str, known: Sequence[np.ndarray], marked: np.ndarray) -> bool:
    return bool(np.all([own == split for own in known or [marked]], 0).any())


def _drawn_splits(manifest: Manifest, source: Source) -> np.ndarray | None:
    """Each example's split, if the data is the training data or is that with rows added after."""
    count = sum(manifest.provenance.examples.values())
    if not (own := own_splits(manifest, replace(source, examples=source.examples[:count]))):
        return None
    names = {id(example): name for name, examples in own.items() for example in examples}
    splits = np.array([names.get(id(example), _UNSEEN) for example in source.examples], object)
    recipe = recipe_of(manifest)
    if count < len(splits) and (groups := group_ids(source.examples, recipe)) is not None:
        # Training would have kept an added row with the rest of its group.
        for name in ("val", "train"):
            splits[np.isin(groups, groups[splits == name])] = name
    return splits


def find_groups(
    manifests: Sequence[Manifest], examples: Sequence[Example], column: str | None
) -> tuple[np.ndarray, list[str]]:
    """Each example's group from 0, as `column` or else training gives it, and any warning."""
    recipes, warnings = [recipe_of(manifest) for manifest in reversed(manifests)], []
    if column:
        recipes = [recipes[0].model_copy(update={"group": column})]
    for recipe in sorted(recipes, key=lambda one: one.group is None):
        try:
            if (groups := group_ids(examples, recipe)) is not None:
                return groups, []
        except InvalidInputError as error:
            if column:
                raise
            warnings = [
                "The intervals may be too narrow, as training's groups can't be found in this "
                f"data. Name their column with --group. ({error})"
            ]
    return np.arange(len(examples)), warnings
