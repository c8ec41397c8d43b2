"""A DataFrame to a PredictTableRequest's columns on a client, and those to inputs on a server."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conceptserve.errors import InvalidInputError, LimitError, quoted
from conceptserve.inputs.raw import Cells, FrameRows, cells_of, plain_cell
from conceptserve.protocol.limits import MAX_TABLE_CHARACTERS, MAX_TABLE_ROWS, MAX_TABLE_TEXTS
from conceptserve.protocol.packed import as_array, fill
from conceptserve.protocol.requests import Request, read_cell, read_options
from conceptserve.v1 import prediction_pb2 as pb


def column_message(name: str, column: Any) -> pb.TableColumn:
    """From a pandas column. It raises on invalid Unicode, or an integer beyond any float."""
    message, cells = pb.TableColumn(name=name), cells_of(column)
    if isinstance(cells, np.ndarray) and cells.dtype == np.float32:
        fill(message.floats, cells)
    elif isinstance(cells, np.ndarray):
        fill(message.doubles, cells)
    elif (types := set(map(type, cells))) == {bool}:
        fill(message.booleans, np.array(cells))
    elif types <= {str, type(None)} and "" not in cells:
        indices = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
        message.texts.values.extend([str(cell or "") for cell in indices])
        fill(message.texts.indices, np.fromiter(map(indices.__getitem__, cells), np.uint32))
    else:
        message.cells.extend(map(plain_cell, cells))
    return message


def read_table_request(message: pb.PredictTableRequest) -> Request:
    options = read_options(message.options, message.interventions)
    if options.get("suggestions") or options.get("counterfactual"):
        raise InvalidInputError(
            "options: got suggestions or counterfactual; PredictTable has neither, so use "
            "PredictBatch"
        )
    inputs = _Columns(message.columns)
    return Request(message.model, message.version, inputs, options, True, 0, MAX_TABLE_ROWS)


class _Columns:
    """Checks a request's columns. Texts become objects only when a decoder takes its rows."""

    def __init__(self, columns: Sequence[pb.TableColumn]) -> None:
        self._count = _length(columns[0]) if columns else 0
        self._readers: dict[str, Callable[[slice], Cells]] = {}
        self._texts = self._characters = 0
        if self._count > MAX_TABLE_ROWS:
            raise InvalidInputError(
                f"columns: got {self._count} rows; expected at most {MAX_TABLE_ROWS} in one call"
            )
        for column in columns:
            if (name := column.name) in self._readers:
                raise InvalidInputError(f"columns: got {quoted(name)} twice; expected each once")
            if (length := _length(column)) != self._count:
                raise InvalidInputError(
                    f"columns: got {length} values in {quoted(name)}; expected {self._count}, as "
                    f"in {quoted(columns[0].name)}"
                )
            self._readers[name] = self._reader(column)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> FrameRows:
        columns = {name: read(part) for name, read in self._readers.items()}
        return FrameRows(columns, len(range(self._count)[part]))

    def _reader(self, column: pb.TableColumn) -> Callable[[slice], Cells]:
        form = column.WhichOneof("values")
        if form in ("doubles", "floats", "integers", "booleans"):
            return as_array(getattr(column, form)).__getitem__
        texts = column.texts.values
        self._count_texts(max(self._count, len(texts)), 0)
        if form == "cells":
            return lambda part: list(map(read_cell, column.cells.values[part]))
        if not column.texts.HasField("indices"):
            return lambda part: list(texts[part])
        indices = as_array(column.texts.indices)
        if len(indices) and indices.max() >= len(texts):
            raise InvalidInputError(
                f"columns: got the index {indices.max()} in {quoted(column.name)}; expected one "
                f"below {len(texts)}, the number of its texts"
            )
        # Indices let a small request repeat a long text, which each row would then pay for.
        self._count_texts(0, int(np.fromiter(map(len, texts), np.int64).take(indices).sum()))

        def read(part: slice) -> Cells:
            used, places = np.unique(indices[part], return_inverse=True)
            found = [texts[index] for index in used.tolist()]
            return list(map(found.__getitem__, places.tolist()))

        return read

    def _count_texts(self, texts: int, characters: int) -> None:
        self._texts += texts
        self._characters += characters
        if self._texts > MAX_TABLE_TEXTS or self._characters > MAX_TABLE_CHARACTERS:
            raise LimitError(
                f"columns: got too much text; expected at most {MAX_TABLE_TEXTS} cells of it, and "
                f"{MAX_TABLE_CHARACTERS} characters once indices are replaced. Send fewer rows"
            )


def _length(column: pb.TableColumn) -> int:
    if not (form := column.WhichOneof("values")):
        return 0
    is_indexed = form == "texts" and column.texts.HasField("indices")
    return len((column.texts.indices if is_indexed else getattr(column, form)).values)
