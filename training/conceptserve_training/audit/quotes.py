"""The card's excerpts of texts, cut into pieces so that the template escapes every one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from conceptserve_training.audit.deletion import Deleted, Span
from conceptserve_training.audit.gallery import Entry
from conceptserve_training.audit.subject import Subject
from conceptserve_training.inputs.texts.excerpts import end_of, start_of

_CONTEXT = 100  # characters on either side of a passage


class Piece(NamedTuple):
    text: str
    mark: str = ""  # "highlighted" or "random", if it is a passage


@dataclass(frozen=True)
class Quote:
    caption: str
    pieces: list[Piece]


class Quotes:
    """Gives nothing for a model that doesn't read texts."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def exemplars(self, entry: Entry) -> Iterator[Quote]:
        for exemplar in self._subject.manifest.concepts[entry.id].exemplars:
            if exemplar.text is not None:
                yield Quote(exemplar.label, _pieces(exemplar.text, {"highlighted": exemplar.span}))

    def nearest(self, entry: Entry) -> Iterator[Quote]:
        for match in entry.nearest:
            if isinstance(text := self._subject.data.examples[match.example].content, str):
                span = self._subject.passage(match.example, entry.id)
                yield Quote(match.label, _pieces(text, {"highlighted": span}))

    def deleted(self, one: Deleted) -> list[Piece]:
        text = self._subject.data.examples[one.example].content
        assert isinstance(text, str)
        return _pieces(text, {"highlighted": one.highlighted, "random": one.random})


def _pieces(text: str, passages: Mapping[str, Span | None]) -> list[Piece]:
    """The passages must not overlap. Text that is far from all of them becomes an ellipsis."""
    marked = sorted((span, mark) for mark, span in passages.items() if span)
    if not marked:
        return [Piece(_shortened(text, 2 * _CONTEXT, 0))]
    pieces, done = list[Piece](), 0
    for (start, end), mark in marked:
        pieces.append(Piece(_shortened(text[done:start], _CONTEXT if pieces else 0, _CONTEXT)))
        pieces.append(Piece(text[start:end], mark))
        done = end
    return [*pieces, Piece(_shortened(text[done:], _CONTEXT, 0))]


def _shortened(text: str, head: int, tail: int) -> str:
    return f"{start_of(text, head)}…{end_of(text, tail)}" if len(text) > head + tail + 1 else text
