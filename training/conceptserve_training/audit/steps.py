"""Progress through a slow step, which also shows in a log file."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from conceptserve_training import progress

Item = TypeVar("Item")


def counted(title: str, items: Sequence[Item]) -> Iterator[Item]:
    with progress.bar(title, len(items)) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.advance()
            bar.note(f"{done} of {len(items)}")
