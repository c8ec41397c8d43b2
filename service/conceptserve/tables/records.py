"""A table file as records of cells, before the header has been identified."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

Decimal = Literal["point", "comma"]


class Record(NamedTuple):
    line: int
    cells: list[str]  # without surrounding spaces
    problem: str = ""


class Exact(str):
    """A cell that was stored as a number, so its point can't be a thousands separator."""

    __slots__ = ()


class Trimmed(str):
    """A cell that differs from what was `written`, which a column of texts takes instead."""

    __slots__ = ("written",)
    written: str


def trimmed(written: str, cell: str | None = None) -> str:
    """By default, the `cell` is what was written without the spaces around it."""
    if (cell := written.strip() if cell is None else cell) == written:
        return written
    own = Trimmed(cell)
    own.written = written
    return own


class RecordFile(Protocol):
    unit: str  # what a record's number counts: "line" or "row"
    notes: list[str]  # what the reader assumed, for the user
    usual_decimal: Decimal | None  # in files of its kind
    states_names: bool  # whether its first record is certain to be the header

    def records(self) -> Iterator[Record]:
        """Yields the non-empty records from the start of the file, in constant memory."""
