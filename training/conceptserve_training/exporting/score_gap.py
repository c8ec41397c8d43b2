"""Warning when the validation and test scores are further apart than chance explains."""

import math
from collections.abc import Mapping

import numpy as np

from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Split
from conceptserve_training.inputs.split_checks import independent_ids
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.target import Target

_STANDARD_ERRORS = 2.6  # chance gives this much about one time in a hundred
_MIN_GAP = 0.03  # in a large split, a smaller one is real but changes no decision


def warn_of_gap(
    dataset: Dataset, recipe: Recipe, target: Target, logits: Mapping[Split, np.ndarray]
) -> None:
    """`logits` are those of the validation and test splits, as they are served."""
    if "test" not in logits:
        return
    val, test = (target.credits(logits[k], dataset.splits[k].labels) for k in ("val", "test"))
    if abs(gap := float(val.mean() - test.mean())) < _MIN_GAP:
        return
    ids = independent_ids({k: split.examples for k, split in dataset.splits.items()}, recipe)
    if abs(gap) < _STANDARD_ERRORS * _standard_error([(val, ids["val"]), (test, ids["test"])]):
        return

    def score(credits: np.ndarray, name: Split) -> str:
        groups = len(np.unique(ids[name]))
        among = f" in {groups} groups" * (groups < len(credits))
        return f"{target.credit_in_words(credits.mean())} on {len(credits)} {name} examples{among}"

    progress.warn(
        f"The {target.credit_name} is {score(val, 'val')} but {score(test, 'test')}, which is "
        f"further apart than chance explains. {_advice(gap, recipe)}"
    )


def _standard_error(splits: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of the difference between two means, given each split's credits and groups.

    A group's examples tend to be right or wrong together. The spread is taken over both splits, or
    a small one with no mistake would seem to have no noise.
    """
    mean = np.concatenate([credits for credits, _ in splits]).mean()
    spread = np.concatenate([credits - mean for credits, _ in splits]).var()
    variance = 0.0
    for credits, ids in splits:
        by_group = np.square(np.bincount(ids, credits - mean)).sum()
        variance += max(by_group, spread * len(credits)) / len(credits) ** 2
    return math.sqrt(variance)


def _advice(gap: float, recipe: Recipe) -> str:
    if gap < 0:
        return (
            "The test examples may be easier, or related to training examples. Trust the lower "
            "score, and check that no object or person is in both the training and test data."
        )
    if recipe.time is not None:
        return "The data probably changes over time. Trust the test score, and retrain often."
    related = (
        f"Examples with different values of {recipe.group!r} may still be related: try a wider one"
        if recipe.group is not None
        else "Examples of one object, person or batch may be in both training and validation: "
        "name their column with --group, or mark a val split"
    )
    return (
        f"Trust the test score. {related}. Or the test data may come from another source, time or "
        "mix of labels: add such examples to training."
    )
