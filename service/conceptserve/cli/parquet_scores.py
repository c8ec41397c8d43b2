"""Columns of scores as a Parquet file, written a batch at a time."""

import re
from collections.abc import Sequence
from typing import Any, BinaryIO

from conceptserve.errors import ConceptServeError

FLAGS = ("unfamiliar", "model_labelled")  # the columns of true and false
_NUMBERS = re.compile(
    r"probability(_.*)?|value|low|high|logit|bias|contribution_\d+|remainder", re.S
)


class ParquetScores:
    """A column's type comes from its name, since a whole batch may have failed and hold nulls."""

    def __init__(self, file: BinaryIO, copied: Sequence[str], own: Sequence[str]) -> None:
        """The `copied` columns come first, and hold the input's text."""
        try:
            import pyarrow.parquet
        except ModuleNotFoundError as error:
            raise ConceptServeError(
                "writing a Parquet file needs pyarrow; in the checkout, run "
                "`pip install '.[tables]'`"
            ) from error
        types = {name: "float64" for name in own if _NUMBERS.fullmatch(name)}
        types |= {name: "int64" for name in own if name.startswith("span_")}
        types |= dict.fromkeys(FLAGS, "bool") | ({"original": "float64"} if "value" in own else {})
        self._types = ["string"] * len(copied) + [types.get(name, "string") for name in own]
        self._schema = pyarrow.schema(list(zip([*copied, *own], self._types, strict=True)))
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema)

    def write(self, columns: Sequence[list[Any]]) -> None:
        import pyarrow

        arrays = [
            pyarrow.array(list(map(_text, cells)) if kind == "string" else cells, kind)
            for cells, kind in zip(columns, self._types, strict=True)
        ]
        self._writer.write_table(pyarrow.table(arrays, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


def _text(cell: object) -> str | None:
    """A file's name may hold bytes that are not UTF-8, which Parquet refuses."""
    return None if cell is None else str(cell).encode(errors="backslashreplace").decode()
