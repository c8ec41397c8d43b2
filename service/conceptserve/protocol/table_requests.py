"""A DataFrame to a PredictTableRequest's columns on a client, and those to inputs on a server."""

from typing import Any

import numpy as np

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.raw import Cells, FrameRows, cells_of, plain_cell
from conceptserve.protocol.limits import MAX_TABLE_ROWS
from conceptserve.protocol.packed import as_array, fill
from conceptserve.protocol.requests import Request, read_cell, read_options
from conceptserve.v1 import prediction_pb2 as pb


def column_message(name: str, column: Any) -> pb.TableColumn:
    """From a pandas column. Raises ValueError if a text is not valid Unicode."""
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
    columns: dict[str, Cells] = {}
    count = _length(message.columns[0]) if message.columns else 0
    if count > MAX_TABLE_ROWS:
        raise InvalidInputError(
            f"columns: got {count} rows; expected at most {MAX_TABLE_ROWS} in one call"
        )
    for column in message.columns:
        if column.name in columns:
            raise InvalidInputError(f"columns: got {quoted(column.name)} twice; expected each once")
        if (length := _length(column)) != count:
            raise InvalidInputError(
                f"columns: got {length} values in {quoted(column.name)}; expected {count}, as in "
                f"{quoted(message.columns[0].name)}"
            )
        columns[column.name] = _cells(column)
    inputs = FrameRows(columns, count)
    return Request(message.model, message.version, inputs, options, True, 0, MAX_TABLE_ROWS)


def _length(column: pb.TableColumn) -> int:
    if not (form := column.WhichOneof("values")):
        return 0
    is_indexed = form == "texts" and column.texts.HasField("indices")
    return len((column.texts.indices if is_indexed else getattr(column, form)).values)


def _cells(column: pb.TableColumn) -> Cells:
    form = column.WhichOneof("values")
    if form in ("doubles", "floats", "integers", "booleans"):
        return as_array(getattr(column, form))
    if form == "cells":
        return list(map(read_cell, column.cells.values))
    if not (texts := column.texts).HasField("indices"):
        return list(texts.values[:])
    indices, choices = as_array(texts.indices), len(texts.values)
    if choices > MAX_TABLE_ROWS:
        raise InvalidInputError(
            f"columns: got {choices} texts to choose from in {quoted(column.name)}; expected at "
            f"most {MAX_TABLE_ROWS}"
        )
    if len(indices) and indices.max() >= choices:
        raise InvalidInputError(
            f"columns: got the index {indices.max()} in {quoted(column.name)}; expected one below "
            f"{choices}, the number of its texts"
        )
    cells: list[object] = np.array(texts.values[:], object).take(indices).tolist()
    return cells
