"""Finding a data set's classes, and warning about those that will be hard to learn or measure."""

from collections.abc import Sequence

import numpy as np

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import canonical, canonical_label, parse_number
from conceptserve.tables.markers import Markers
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Example, Source
from conceptserve_training.data.spellings import distinct_values, merged_spellings

MIN_EXAMPLES = 10  # of a class, in the training split
_MANY_NUMBERS = 5
_MAX_IMBALANCE = 10  # the largest class's size over the smallest one's


def find_classes(source: Source, missing: Sequence[str] | None = None) -> tuple[str, ...]:
    source.require_one_label()
    _require_labels(source.examples, Markers(missing), source.label_column)
    labels = [example.label for example in source.training_examples()]
    classes = distinct_values(labels, canonical_label)
    column = source.label_column
    where = f"in the label column {column!r}" if column else "in the training data"
    hint = "; name the right column with --label" if column else ""
    if merged := merged_spellings(set(labels), canonical_label):
        if not column:  # separate folders were made on purpose, so they must not be merged silently
            raise InvalidInputError(
                f"got the classes {listed(merged)}, whose names count as the same; "
                "merge them, or give them names that differ in more than case"
            )
        progress.say(f"Reading {listed(merged)} as one class, and any others that are spelt alike.")
    if len(classes) < 2:
        raise InvalidInputError(
            f"got only the class {listed(classes)} {where}; expected two or more{hint}"
        )
    are_numbers = all(parse_number(name) is not None for name in classes)
    if column and len(classes) > max(20, len(labels) // 3):
        hint = ". To predict a number, pass --task regression" if are_numbers else hint
        raise InvalidInputError(
            f"got {len(classes)} different values among {len(labels)} {where}; "
            f"expected classes, not ids or measurements{hint}"
        )
    if column and are_numbers and len(classes) > _MANY_NUMBERS:
        progress.say(
            f"Reading the {len(classes)} numbers {where} as classes, which have no order. To "
            "predict a number, pass --task regression."
        )
    return tuple(sorted(classes, key=int if all(map(str.isdecimal, classes)) else canonical))


def class_indices(examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
    known = {canonical_label(name): index for index, name in enumerate(classes)}
    labels = dict.fromkeys(example.label for example in examples)
    if unknown := [label for label in labels if canonical_label(label) not in known]:
        _require_labels([example for example in examples if example.label == unknown[0]], Markers())
        first = next(example for example in examples if example.label == unknown[0])
        split = f"the {first.split} split" if first.split else "the data"
        raise InvalidInputError(
            f"{first.origin}: {split} has the class {listed(unknown)}; expected those of the "
            f"training data: {listed(classes, first.label)}. Use the same class names in every "
            "split, or remove the examples of a class that the model shouldn't learn"
        )
    indices = {label: known[canonical_label(label)] for label in labels}
    return np.array([indices[example.label] for example in examples], np.int64)


def describe_classes(dataset: Dataset, label_column: str | None) -> None:
    counts = np.bincount(dataset.splits["train"].labels, minlength=len(dataset.classes))
    where = f" in the column {label_column!r}" if label_column else ""
    progress.say(f"{len(counts)} classes{where}: {with_counts(dataset.classes, counts)}.")


def check_classes(dataset: Dataset, rare_class_advice: str) -> None:
    classes = np.array(dataset.classes, object)
    counts = np.bincount(dataset.splits["train"].labels, minlength=len(classes))
    if not counts.all():
        raise InvalidInputError(
            "the split by --group or --time left no training example of "
            f"{listed(classes[counts == 0])}; expected every class in training. Mark the splits "
            "in a column named 'split'"
        )
    if (tiny := counts < MIN_EXAMPLES).any():
        progress.warn(
            f"A class needs {MIN_EXAMPLES} training examples to be learned and measured, and "
            f"these have fewer: {with_counts(classes[tiny].tolist(), counts[tiny])}. Add "
            "examples, merge the class with another, or correct its spelling."
        )
    if rare_class_advice and counts.max() >= _MAX_IMBALANCE * counts.min():
        progress.warn(
            f"The classes are imbalanced: {classes[counts.argmax()]!r} is "
            f"{counts.max() / counts.sum():.1%} of the training data, and "
            f"{classes[counts.argmin()]!r} is {counts.min() / counts.sum():.2%}. "
            + rare_class_advice
        )
    for name, split in dataset.splits.items():
        absent = np.bincount(split.labels, minlength=len(classes)) == 0
        if (absent & ((split.examples[0].split == name) | (counts >= MIN_EXAMPLES))).any():
            progress.warn(
                f"The {name} split has no {listed(classes[absent])}, so its accuracy doesn't "
                "cover every class. Put examples of every class in every split."
            )


def with_counts(names: Sequence[str], counts: np.ndarray, limit: int = 10) -> str:
    shown = ", ".join(f"{quoted(n)} ({c})" for n, c in zip(names[:limit], counts, strict=False))
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _require_labels(
    examples: Sequence[Example], markers: Markers, column: str | None = None
) -> None:
    """A class folder may have any name, but a table's cell may be blank."""
    labels = {example.label for example in examples if example.cells is not None}
    if blanks := set(filter(markers.in_text, labels)):
        first = next(example for example in examples if example.label in blanks)
        name = f"the label {column!r}" if column else "the label"
        is_a_usual_word = column and first.label and markers.given is None
        raise InvalidInputError(
            f"{first.origin}: {name} is {quoted(first.label)}; expected a class. Fill it in, "
            "remove the row, or train on another column with --label"
            + ". If it is a class, pass --missing= with no values"
            * bool(is_a_usual_word)
        )
