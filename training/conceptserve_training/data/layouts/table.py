"""A CSV file of rows, or of image paths."""

import re
from pathlib import Path

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs import images, tables
from conceptserve.inputs.rows import canonical, is_missing
from conceptserve_training import progress
from conceptserve_training.data.examples import SPLIT_NAMES, Example, Source, Split

LABEL_COLUMNS = ("label", "class", "target")


def read_csv(path: Path, label_column: str | None, split: Split | None = None) -> Source:
    rows = list(tables.read_rows(path))
    if not rows:
        raise InvalidInputError(
            f"{path} has no rows; expected a header and then one example a line"
        )
    columns = {canonical(name): name for name in rows[0][1]}
    split_column = columns.pop("split", None)
    path_column = next((c for c in columns.values() if _names_images(rows, c)), None)
    if label_column is None:
        others = [name for name in columns.values() if name != path_column]
        if not others:
            raise InvalidInputError(f"{path} has no label column; expected one named 'label'")
        label_column = next((columns[n] for n in LABEL_COLUMNS if n in columns), others[-1])
    elif canonical(label_column) in columns:
        label_column = columns[canonical(label_column)]
    else:
        raise InvalidInputError(
            f"{path} has no label column {quoted(label_column)}; "
            f"expected one of {listed(columns.values(), label_column)}"
        )

    if path_column:
        progress.say(f"Reading the images named in {path_column!r}; no other column is an input.")

    examples = []
    for line, row in rows:
        origin, label = f"{path}, line {line}", row.pop(label_column)
        if is_missing(label):
            raise InvalidInputError(
                f"{origin}: the label {label_column!r} is {quoted(label)}; expected a class. "
                "Fill it in or remove the row"
            )
        label = re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # a data frame may save 1 as 1.0
        if split_column:
            named = row.pop(split_column)
            if canonical(named) not in SPLIT_NAMES:
                raise InvalidInputError(
                    f"{origin}: {split_column!r} is {quoted(named)}; expected train, val or test"
                )
            split = SPLIT_NAMES[canonical(named)]
        content = path.parent / row.pop(path_column).replace("\\", "/") if path_column else row
        examples.append(Example(content, label, split, origin, row))
    return Source("image" if path_column else "table", examples, label_column)


def _names_images(rows: list[tuple[int, dict[str, str]]], column: str) -> bool:
    sample = [Path(row[column]).suffix.lower() in images.SUFFIXES for _, row in rows[:100]]
    return 2 * sum(sample) > len(sample)
