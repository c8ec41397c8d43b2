"""The files that a user means by a folder."""

from collections.abc import Iterator
from pathlib import Path

_LITTER = (".", "__macosx", "thumbs.db", "desktop.ini", "~$", "@eadir")


def visible(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.lower().startswith(_LITTER))


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in a circle."""
    above = (*above, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from files_under(path, above)
