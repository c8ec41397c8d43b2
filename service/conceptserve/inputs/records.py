"""A table's file as lines of cells, before any of them is taken for a header."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol


class Record(NamedTuple):
    line: int
    cells: list[str]  # without surrounding spaces
    problem: str = ""


class Exact(str):
    """A number that was stored as one, so that its point can't be a thousands separator."""

    __slots__ = ()


class RecordFile(Protocol):
    unit: str  # what a record's number counts: "line" or "row"
    notes: list[str]  # on what was assumed
    usually_has_points: bool  # whether 1.234 may be taken for a decimal, if nothing says otherwise

    def records(self) -> Iterator[Record]:
        """From the start, in constant memory, without the empty ones."""
