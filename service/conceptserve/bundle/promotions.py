"""The file in which `promote` keeps a model's aliases and its candidate.

The default version is not in it. That stays in the pin file, which every release obeys.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conceptserve.bundle.versions import PIN_FILE, version_number
from conceptserve.drafts import replacing
from conceptserve.errors import BundleError

if sys.platform != "win32":
    import fcntl

PROMOTIONS_FILE = "promotions.json"
POINTER_FILES = (PIN_FILE, PROMOTIONS_FILE)
ALIAS_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
MAX_ALIASES = 32

_MAX_HISTORY = 20
_Version = Annotated[int, Field(ge=1, lt=2**32)]
_Alias = Annotated[str, Field(pattern=f"^{ALIAS_PATTERN.pattern}$")]


class Trial(BaseModel):
    """A candidate version, and its part in the requests that name no version or alias."""

    model_config = ConfigDict(frozen=True)

    version: _Version
    share: float = Field(default=0, ge=0, le=1)  # of the requests, which it answers
    shadow: bool = False  # whether it is also run on the others, for comparison


class Promotions(BaseModel):
    aliases: dict[_Alias, _Version] = Field(default={}, max_length=MAX_ALIASES)
    candidate: Trial | None = None
    # The versions that have been the default, oldest first. It includes the present one, so that
    # nothing is lost if the next promotion is interrupted between its two files.
    history: list[_Version] = []

    def was_skipped(self, version: int) -> bool:
        """Whether a promotion passed over this earlier version. Nothing falls back to those."""
        return bool(self.history) and version > min(self.history) and version not in self.history

    def note_default(self, old_pin: int, new_pin: int) -> None:
        """Without a pin, each version was the default in its turn, so none was skipped."""
        # An interrupted rollback leaves later versions behind, which no longer count.
        earlier = {one for one in (*self.history, old_pin) if one <= min(old_pin, new_pin)}
        self.history = sorted({*earlier, new_pin} - {0})[-_MAX_HISTORY:]


def part_in_traffic(share: float, shadow: bool) -> str:
    """What a candidate does, in words."""
    if not share:
        return "shadows the default"
    return f"answers {100 * share:g}% of requests" + " and shadows the rest" * shadow


def read_promotions(model: Path) -> Promotions:
    try:
        text = (model / PROMOTIONS_FILE).read_text("utf-8-sig", errors="replace")
        return Promotions.model_validate_json(text)
    except (FileNotFoundError, NotADirectoryError):
        return Promotions()
    except OSError as error:
        summary = f"can't read {PROMOTIONS_FILE}: {error.strerror}"
        raise BundleError.at(model, "pin", summary) from error
    except ValidationError as error:
        first = error.errors()[0]
        where = f" at {first['loc'][0]}" if first["loc"] else ""
        summary = (
            f"{PROMOTIONS_FILE} is invalid{where}: {first['msg']}; correct it, or delete it and "
            "run `conceptserve promote` again"
        )
        raise BundleError.at(model, "pin", summary) from error


def pointed_at(pin: bytes, promotions: bytes) -> tuple[set[int], Promotions]:
    """The versions that the POINTER_FILES name, and the second file as it was read."""
    named = {version_number(pin.decode("utf-8-sig", "replace").strip())}
    try:
        found = Promotions.model_validate_json(promotions.decode("utf-8-sig", "replace"))
    except ValidationError:  # there is none, or `read_promotions` will say what is wrong
        found = Promotions()
    named |= {*found.aliases.values(), found.candidate.version if found.candidate else 0}
    return named - {0}, found


def free_numbers(last: int, read: Callable[[str], bytes]) -> Iterator[int]:
    """The numbers that a new version may take. `read` gives a model's file, or nothing.

    With a deleted version's number, it would get that one's pin, alias or trial unpromoted.
    """
    named, _ = pointed_at(*map(read, POINTER_FILES))
    return (number for number in count(last + 1) if number not in named)


def write_promotions(model: Path, promotions: Promotions) -> None:
    """The write is atomic. With nothing to keep, it removes the file."""
    if not (promotions.aliases or promotions.candidate or promotions.history):
        (model / PROMOTIONS_FILE).unlink(missing_ok=True)
        return
    with replacing(model / PROMOTIONS_FILE) as draft:
        draft.write_text(promotions.model_dump_json(indent=1, exclude_defaults=True) + "\n")


@contextmanager
def one_change_at_a_time(model: Path) -> Iterator[None]:
    """Keeps two commands from overwriting each other's change, where the file system has locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):
                stack.callback(os.close, folder := os.open(model, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield
