"""The start or the end of a text, cut between words where the script has spaces."""

import re

_LONGEST_WORD = 20
_CUT_WORD = re.compile(rf"\s+\S{{0,{_LONGEST_WORD}}}\Z")


def start_of(text: str, length: int) -> str:
    """At most this many characters."""
    if len(text) <= length:
        return text
    return _CUT_WORD.sub("", text[: length + 1])[:length]


def end_of(text: str, length: int) -> str:
    return start_of(text[::-1], length)[::-1]
