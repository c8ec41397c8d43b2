"""Users' texts and their passages, made fit for one line of a terminal or a table."""

import re
from collections.abc import Callable

from conceptserve.results import Concept, Span, Term

# Control characters, and the marks that change the direction of what follows them.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LONGEST = 160  # characters


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(text: str) -> str:
    """On one line, in quotation marks, and with an ellipsis if it is too long."""
    line = " ".join(text.split())
    return f'"{printable(line[:_LONGEST])}{"…" * (len(line) > _LONGEST)}"'


def passage(text: str, span: Span) -> str:
    return text[span.start : span.end]


def passage_lines(term: Term, text: str, get_concept: Callable[[int], Concept]) -> list[str]:
    """The term's passage, and the training text that the model compared it with, if any."""
    words = passage(text, term.span) if term.span else ""
    lines = [excerpt(words)] if words and words.lower() != term.concept_name else []  # not twice
    if term.nearest_exemplar is not None:
        nearest = get_concept(term.concept_id).exemplars[term.nearest_exemplar]
        lines += [excerpt(nearest.text)] if nearest.text else []
    elif term.span and term.value.startswith("similarity"):
        # A prototype's first exemplar is the passage that it was taken from.
        for source in get_concept(term.concept_id).exemplars[:1]:
            if source.text and source.span:
                lines.append(f"is like {excerpt(passage(source.text, source.span))}")
    return lines
