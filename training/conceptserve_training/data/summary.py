"""What training understood of the data, and what looks amiss in it."""

import re
from collections.abc import Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from conceptserve.bundle.manifest import ColumnSpec, TableSpec
from conceptserve.errors import listed, quoted
from conceptserve_training import progress
from conceptserve_training.data.splits import Dataset

_TINY = 10  # training examples
_IMBALANCE = 10
_SAMPLE = 5000  # rows that a column is tested on
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^(id[\W_]|index$|unnamed: 0$)|(sample|serial|row|case).?(number|no)$)"
    r"|[a-z]I[dD]$"
)


def summarise(dataset: Dataset, label_column: str | None) -> None:
    spec, train = dataset.spec, dataset.splits["train"]
    sizes = ", ".join(f"{len(split)} {name}" for name, split in dataset.splits.items())
    counts = np.bincount(train.labels, minlength=len(dataset.classes))
    where = f" in the column {label_column!r}" if label_column else ""
    progress.say(f"Examples: {sizes}.")
    progress.say(f"{len(counts)} classes{where}: {_counted(dataset.classes, counts)}.")
    if isinstance(spec, TableSpec):
        _describe_columns(spec)
        _check_columns(dataset, spec)
    else:
        kind = "Grey" if spec.channels == 1 else "Colour"
        progress.say(f"{kind} images, seen at {spec.width} × {spec.height}.")
        if all(block.max() < 32 for block in train.inputs.blocks()):
            progress.warn("The images are nearly black, under 32 of 255. Rescale them.")
    _check_classes(dataset, counts)


def _counted(names: Sequence[str], counts: Sequence[int] | np.ndarray, limit: int = 10) -> str:
    shown = ", ".join(f"{quoted(n)} ({c})" for n, c in zip(names[:limit], counts, strict=False))
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _describe_columns(spec: TableSpec) -> None:
    if numeric := [column.name for column in spec.columns if not column.categories]:
        progress.say(
            f"{len(numeric)} of {len(spec.columns)} columns are numbers: "
            f"{listed(numeric, limit=30)}."
        )
    for column in [column for column in spec.columns if column.categories][:30]:
        progress.say(f"{column.name!r} has the categories {listed(column.categories, limit=6)}.")


def _check_classes(dataset: Dataset, counts: np.ndarray) -> None:
    classes = np.array(dataset.classes, object)
    if (tiny := counts < _TINY).any():
        progress.warn(
            f"Under {_TINY} training examples are too few to learn or measure a class by: "
            f"{_counted(classes[tiny].tolist(), counts[tiny])}. Add more, merge it with another, "
            "or correct its spelling."
        )
    if counts.max() >= _IMBALANCE * counts.min():
        progress.warn(
            f"The classes are imbalanced: {classes[counts.argmax()]!r} is "
            f"{counts.max() / counts.sum():.1%} of the training data, and "
            f"{classes[counts.argmin()]!r} {counts.min() / counts.sum():.2%}. Judge the model by "
            "the accuracy of each class, which `conceptserve audit` gives."
        )
    for name, split in dataset.splits.items():
        absent = np.bincount(split.labels, minlength=len(classes)) == 0
        if absent.any() and split.examples[0].split == name:
            progress.warn(
                f"The {name} split has no {listed(classes[absent])}, so its accuracy says nothing "
                "of that. Give every split every class."
            )


def _check_columns(dataset: Dataset, spec: TableSpec) -> None:
    train, total = dataset.splits["train"], sum(map(len, dataset.splits.values()))
    rows = np.sort(np.random.default_rng(0).permutation(len(train))[:_SAMPLE])
    labels = train.labels[rows]
    for column, values in zip(spec.columns, train.inputs[rows].T, strict=True):
        fix = f"Leave it out with --without {column.name!r}"
        if _is_an_id(column, values, total):
            progress.warn(f"{column.name!r} looks like an id, not a measurement. {fix}.")
        elif _gives_away(column, values, labels):
            progress.warn(
                f"{column.name!r} alone gives the label away. {fix}, unless it will be known "
                "before the label is."
            )


def _is_an_id(column: ColumnSpec, values: np.ndarray, examples: int) -> bool:
    distinct = len(np.unique(values))
    if column.categories or distinct < 20 or (values % 1).any():
        return False
    counts_up = distinct >= 0.99 * len(values) and np.ptp(values) < 2 * examples
    return bool(counts_up or _ID_NAME.search(column.name))


def _gives_away(column: ColumnSpec, values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a few thresholds, or its categories, remove all but 3% of a guess's errors."""
    classes = np.bincount(labels)
    leaves = max(len(column.categories) + 1, 2 * int(np.count_nonzero(classes)))
    wrong_by_guessing = len(labels) - classes.max()
    if len(labels) < 5 * leaves or wrong_by_guessing < 10:
        return False
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0)
    x = ((values - column.mean) / column.scale)[:, None]
    return bool((tree.fit(x, labels).predict(x) != labels).sum() <= 0.03 * wrong_by_guessing)
