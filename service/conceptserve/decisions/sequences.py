"""Finding missing and repeated records by their writers' sequence numbers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from conceptserve.decisions.consistency import MismatchError


@dataclass
class _Span:
    """One writer's records in one file."""

    where: str  # of the first
    first: int
    last: int


class Sequences:
    """Joins files by their numbers alone, since neither names nor clocks give a reliable order."""

    def __init__(self) -> None:
        self._in_this_file: dict[str, _Span] = {}
        self._by_writer: dict[str, list[_Span]] = defaultdict(list)

    def add(self, writer: str, sequence: int, where: str) -> Iterator[MismatchError]:
        if span := self._in_this_file.get(writer):
            last, span.last = span.last, sequence
            return _gap(last, sequence)
        self._in_this_file[writer] = _Span(where, sequence, sequence)
        return iter(())

    def end_file(self) -> None:
        for writer, span in self._in_this_file.items():
            self._by_writer[writer].append(span)
        self._in_this_file.clear()

    def between_files(self) -> Iterator[tuple[str, MismatchError]]:
        for spans in self._by_writer.values():
            earliest, *later = sorted(spans, key=lambda span: span.first)
            last = earliest.last
            for span in later:
                yield from ((span.where, mismatch) for mismatch in _gap(last, span.first))
                last = max(last, span.last)


def _gap(last: int, sequence: int) -> Iterator[MismatchError]:
    if sequence > last + 1:
        yield MismatchError("gap", f"{sequence - last - 1} records are missing")
    elif sequence <= last:
        yield MismatchError("gap", "the record is repeated or out of order")
