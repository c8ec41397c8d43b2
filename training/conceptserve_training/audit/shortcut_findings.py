"""Putting a likely shortcut into words."""

from collections.abc import Iterator, Sequence

from conceptserve.errors import listed
from conceptserve_training.audit.report import Finding
from conceptserve_training.audit.shortcuts import Shortcut

_WORDS = {"tag": "a tag", "border": "a border", "ruler": "a ruler", "text": "text"}


def check_shortcuts(shortcuts: Sequence[Shortcut]) -> Iterator[Finding]:
    for one in shortcuts:
        is_used = one.misleads or bool(one.prototypes)
        if one.ignored and not is_used:
            continue
        parts = [
            f"What looks like {_WORDS[one.kind]} is on at least {one.share:.0%} of the pictures of "
            f"{one.label!r}, and {one.share_elsewhere:.0%} of the others.",
            f"Pasted on {one.pasted} of those, it turns {one.misled} to {one.label!r}"
            + (f", and a plain cover turns {one.misled_by_cover}." if one.misled else "."),
        ]
        if one.prototypes:
            parts.append(f"These prototypes lie on it: {listed(one.prototypes)}.")
        if not is_used:
            parts.append("This model doesn't seem to lean on it, but the next one may.")
        parts.append(
            f"To ignore it, run:  {one.command}"
            if one.command
            else "Take it off the pictures, or put it on every class, and train again."
        )
        yield Finding("problem" if is_used else "caution", "shortcut", " ".join(parts))
