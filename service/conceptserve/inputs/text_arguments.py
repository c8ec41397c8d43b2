"""Telling a text from a mistyped file name, where a command takes either."""

import re
from pathlib import Path

from conceptserve.files import IMAGE_SUFFIXES, JSON_LINES_SUFFIXES, TABLE_SUFFIXES

# One word with a slash or a suffix. Anything else needs a known suffix to be taken for a file.
_FILE_NAME = re.compile(r"\S*[/\\]\S*|\S+\.[A-Za-z][A-Za-z0-9]{0,7}")
_SUFFIXES = IMAGE_SUFFIXES | JSON_LINES_SUFFIXES | TABLE_SUFFIXES | {".json"}


def looks_like_a_file(argument: str) -> bool:
    return Path(argument).suffix.lower() in _SUFFIXES or bool(_FILE_NAME.fullmatch(argument))
