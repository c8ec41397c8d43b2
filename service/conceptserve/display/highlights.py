"""A text as HTML, with its passages marked."""

from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from conceptserve.display.steps import BLUE, ORANGE
from conceptserve.results import Span


class Mark(NamedTuple):
    span: Span
    weight: float = 1  # negative if it speaks against the class
    tag: str = ""  # shown after the passage


def marked_html(text: str, marks: Sequence[Mark]) -> str:
    """Where passages overlap, their weights add up. The largest weight gets the deepest colour."""
    edges = {0, len(text), *(at for one in marks for at in (one.span.start, one.span.end))}
    parts = [
        (start, end, [one.weight for one in marks if one.span.start <= start < one.span.end])
        for start, end in pairwise(sorted(edges))
    ]
    largest = max((abs(sum(weights)) for *_, weights in parts), default=0) or 1
    pieces = []
    for start, end, weights in parts:
        piece, weight = escape(text[start:end]), sum(weights)
        if weights:
            opacity = round(255 * (0.15 + 0.35 * abs(weight) / largest))
            colour = f"{ORANGE if weight < 0 else BLUE}{opacity:02x}"
            piece = f'<mark style="background:{colour};color:inherit;padding:0">{piece}</mark>'
        if tags := [one.tag for one in marks if one.tag and one.span.end == end]:
            piece += f'<sup style="opacity:0.7">{escape(",".join(tags))}</sup>'
        pieces.append(piece)
    style = "white-space:pre-wrap;overflow-wrap:anywhere"
    return f'<bdi style="{style}">{"".join(pieces)}</bdi>'
