"""Inputs as a caller gives them, before any model has read them."""

import os
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.bit_depth import low_bits_as_png
from conceptserve.inputs.images import shown_upright
from conceptserve.tables.cells import canonical

# An image's file, as bytes or a path, or its pixels; a row by column name, or as plain numbers.
# A pandas Series, or a DataFrame of one row, is a row too. For a text model, a str is the text
# itself, and any other path is a file of UTF-8.
Input = (
    bytes
    | str
    | os.PathLike[str]
    | Image.Image
    | np.ndarray
    | Mapping[str, object]
    | Sequence[float]
)


class RawInput(NamedTuple):
    """One input, in one of the forms that the `Input` message has.

    An "image" is a file's bytes, "pixels" are bytes with their height, width and channels, a "row"
    maps names to cells, "features" are a sequence of numbers, and a "text" is a str.
    """

    form: str
    value: Any

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "RawInput":
        return cls("pixels", (pixels.tobytes(), pixels.shape))


class LazyRow(Mapping[str, object]):
    """A row that converts only the cells that are asked for, which is faster than making a dict."""

    @abstractmethod
    def cells(self, names: Sequence[str]) -> list[object]:
        """None for a name that it doesn't have."""


Cells = list[object] | np.ndarray  # one column's; an array holds numbers or truth values


class FrameRows(Sequence[RawInput]):
    """Rows held by column. A model reads them so, and makes a row only if one is unusual."""

    def __init__(self, columns: Mapping[str, Cells], count: int) -> None:
        self.columns, self._count = columns, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return raw_input({name: cells[index] for name, cells in self._lists.items()})

    @cached_property
    def _lists(self) -> dict[str, list[object]]:
        return {name: _as_list(cells) for name, cells in self.columns.items()}


# An error stands for an input that couldn't be read. An array holds N rows of features.
RawInputs = Sequence[RawInput | InvalidInputError] | np.ndarray

_PLAIN_CELLS = frozenset({float, str, bool, type(None)})


class InputSource(Protocol):
    """A call's inputs. Taking a slice may be slow, since it can unpack them."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> RawInputs: ...


def raw_input(value: Input | RawInput, text_column: str | None = None) -> RawInput:
    """`text_column` is None unless the model reads texts. It is empty if it learned from files."""
    if isinstance(value, RawInput):
        return value
    if text_column is not None:
        return RawInput("text", _text(value, text_column))
    if type(value) is not dict and type(value) is not np.ndarray:
        if isinstance(value, bytes | bytearray):
            return RawInput("image", bytes(value))
        if isinstance(value, str | os.PathLike):
            return RawInput("image", _file_contents(value))
        if isinstance(value, Image.Image):
            return _pil_input(value)
        if is_pandas_data(value):
            value = next(iter(each_input(_one_row(value))))
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return RawInput.of_pixels(_checked_pixels(value))
    try:
        if isinstance(value, Mapping):
            return RawInput("row", _row(value))
        # A row that has names must not be read by position.
        if not hasattr(value, "keys") and (numbers := np.asarray(value, np.float64)).ndim == 1:
            return RawInput("features", numbers)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInputError(
        f"input: got {quoted(value)}; expected an image file's bytes or path, a PIL image "
        "or its array, a dict of numbers and text by column name, a flat list of numbers, or a "
        "text for a text model. For several inputs, use predict_batch"
    )


def raw_input_or_error(
    value: Input, text_column: str | None = None
) -> RawInput | InvalidInputError:
    try:
        return raw_input(value, text_column)
    except InvalidInputError as error:
        return error


def plain_cell(value: object) -> bool | float | str | None:
    """Any other type, such as a Decimal or a date, becomes text for the model to check."""
    if isinstance(value, np.datetime64):  # its `item` may be a count of nanoseconds
        return None if np.isnat(value) else str(value)
    if _is_pandas_blank(value):
        return None
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool):
        return value
    return float(value) if isinstance(value, int | float) else str(value)


def each_input(inputs: Any, text_column: str | None = None) -> Iterable[Input]:
    """A DataFrame's rows or texts, or else the inputs themselves."""
    if text_column is not None and is_pandas_data(inputs):
        texts: list[Input] = _text_cells(inputs, text_column).tolist()
        return texts
    if _is_pandas(inputs, "DataFrame"):
        names = column_names(inputs.columns)
        columns = [_as_list(cells_of(column)) for _, column in inputs.items()]
        rows = zip(*columns, strict=True) if columns else [()] * len(inputs)
        return (dict(zip(names, row, strict=True)) for row in rows)
    if _is_pandas(inputs, "Series") and any(
        isinstance(one, int | float) for one in inputs.dropna()
    ):
        raise InvalidInputError("inputs: got a row; expected a DataFrame. predict takes one row")
    # One path or row must not be taken apart as if it were a batch.
    if isinstance(inputs, str | bytes | os.PathLike | Mapping) or not isinstance(inputs, Iterable):
        raise InvalidInputError(
            f"inputs: got a {type(inputs).__name__}; expected a list of inputs, or a DataFrame"
        )
    if isinstance(inputs, np.ndarray) and inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4):
        raise InvalidInputError(
            f"inputs: got one image, of shape {inputs.shape}; expected several. predict takes one"
        )
    return inputs


def in_batches(inputs: Any, size: int, text_column: str | None = None) -> Iterator[RawInputs]:
    """Reads each batch only when it is asked for. An array or a DataFrame stays in columns."""
    if _is_pandas(inputs, "DataFrame") and text_column is None:
        names = column_names(inputs.columns)
        for start in range(0, len(inputs), size):
            part = inputs.iloc[start : start + size]
            cells = (cells_of(column) for _, column in part.items())
            yield FrameRows(dict(zip(names, cells, strict=True)), len(part))
        return
    each = each_input(inputs, text_column)
    if type(inputs) is np.ndarray and inputs.ndim == 2 and inputs.dtype.kind in "fiu":
        yield from (inputs[start : start + size] for start in range(0, len(inputs), size))
        return
    remaining = (raw_input_or_error(one, text_column) for one in each)
    while batch := list(islice(remaining, size)):
        yield batch


def is_data_frame(inputs: object) -> bool:
    return _is_pandas(inputs, "DataFrame")


def is_pandas_data(value: object) -> bool:
    return _is_pandas(value, "DataFrame") or _is_pandas(value, "Series")


def pandas_index(inputs: Any) -> Any:
    return inputs.index if is_pandas_data(inputs) else None


def name_of_texts(names: Sequence[str], column: str) -> str | None:
    """Which of a table's columns a text model reads. One with no column takes "text"."""
    if column in names:
        return column
    alike = (name for name in names if canonical(name) == canonical(column or "text"))
    return next(alike, names[0] if len(names) == 1 and not column else None)


def _text(value: object, column: str) -> str:
    if is_pandas_data(value):
        (value,) = _text_cells(_one_row(value), column)
    if isinstance(value, str):
        return str.__str__(value)  # protobuf and the tokenizer want no subclass
    if not isinstance(value, os.PathLike):
        raise InvalidInputError(
            f"input: got {quoted(value)}; expected a text as a str, or the Path of a UTF-8 file"
        )
    try:
        return _file_contents(value).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"input: can't read {value}: got the byte {error.object[error.start]:#04x}; expected "
            "UTF-8. Save the file as UTF-8"
        ) from None


def _text_cells(table: Any, column: str) -> Any:
    if table.ndim == 1:
        return table
    if (name := name_of_texts(names := column_names(table.columns), column)) is None:
        raise InvalidInputError(
            f"got the columns {listed(names, column)}; expected a text in "
            f"{quoted(column or 'text')}. Pass the column of texts itself, as frame[name]"
        )
    return table.iloc[:, names.index(name)]


def _row(cells: Mapping[Any, object]) -> Mapping[str, object]:
    if set(map(type, cells)) == {str} and _PLAIN_CELLS.issuperset(map(type, cells.values())):
        return dict(cells)  # a copy, since a generator may reuse its dict
    return {str(name): plain_cell(cell) for name, cell in cells.items()}


def _file_contents(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInputError(f"input: can't read {path}: {reason}") from error


def _pil_input(image: Image.Image) -> RawInput:
    try:
        if file := low_bits_as_png(image):
            return RawInput("image", file)
        return RawInput.of_pixels(np.atleast_3d(np.asarray(shown_upright(image))))
    except Exception as error:  # Pillow reads the file only now, and raises many types
        reason = str(error)[:100] or type(error).__name__
        raise InvalidInputError(f"input: can't read the PIL image: {reason}") from error


def _checked_pixels(array: np.ndarray) -> np.ndarray:
    pixels = np.atleast_3d(array)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise InvalidInputError(
            f"input: got a {array.dtype} array of shape {array.shape}; expected one row of "
            "numbers, or an image as uint8 height × width, with 1, 3 or 4 channels last"
        )
    return pixels


def _is_pandas(value: object, kind: str) -> bool:
    """Doesn't import pandas: a caller who has such a value has imported it already."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind, ()))


def _is_pandas_blank(value: object) -> bool:
    return type(value).__name__ in ("NAType", "NaTType")


def cells_of(column: Any) -> Cells:
    """A pandas column's values. Whole numbers become floats here, and not one at a time later."""
    if column.dtype.kind in "fiu":
        dtype = np.float32 if column.dtype == np.float32 else np.float64
        numbers: np.ndarray = column.to_numpy(dtype, na_value=np.nan)
        return numbers
    cells: list[object] = column.tolist()
    for index in np.flatnonzero(column.isna()).tolist():
        cells[index] = None
    return cells


def _as_list(cells: Cells) -> list[object]:
    if isinstance(cells, list):
        return cells
    values: list[object] = cells.tolist()
    for index in np.flatnonzero(np.isnan(cells)).tolist():
        values[index] = None
    return values


def column_names(labels: Any) -> list[str]:
    if labels.has_duplicates:
        repeated = labels[labels.duplicated()][0]
        raise InvalidInputError(f"got the column {quoted(repeated)} twice; expected each once")
    return list(map(str, labels))


def _one_row(value: Any) -> Any:
    frame = value.to_frame().T if value.ndim == 1 else value
    if len(frame) != 1:
        raise InvalidInputError(
            f"input: got a DataFrame of {len(frame)} rows; expected one. predict_batch takes many"
        )
    return frame
