"""Whether the card beside a version is that version's own, since a number may be used again."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from conceptserve.bundle.reading import Bundle
from conceptserve.bundle.versions import card_path

_HASH = re.compile(rb'<meta name="conceptserve-sha256" content="([^"]*)"')
_HEAD_BYTES = 2**12


def has_card(bundle: Bundle) -> bool:
    """A card that names no bundle is taken on trust. It reads files, so keep it off the loop."""
    path = card_path(bundle.path)
    try:
        if not path.is_file() or path.is_symlink():  # a link could lead to any file
            return False
        with path.open("rb") as file:
            found = _HASH.search(file.read(_HEAD_BYTES))
    except OSError:
        return False
    named = found[1].decode("latin-1") if found else _hash_beside(path)
    return named in (None, bundle.sha256)


def _hash_beside(card: Path) -> object:
    """Older cards have the hash only in their JSON report."""
    with suppress(OSError):
        if (report := card.with_suffix(".json")).is_file():
            status = report.stat()
            return _hash_in(report, (status.st_ino, status.st_size, status.st_mtime_ns))
    return None


@lru_cache(maxsize=1024)
def _hash_in(report: Path, stamp: tuple[int, ...]) -> object:
    """Reports are large and an open page asks often, so each is read once for each `stamp`."""
    try:
        return json.loads(report.read_bytes())["sha256"]
    except (ValueError, KeyError, TypeError):
        return None
