"""An unfinished run on disk, from which it goes on as if nothing had happened."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from conceptserve.errors import InvalidInputError
from conceptserve_training import progress
from conceptserve_training.checkpoint import Checkpoint, write_tensors
from conceptserve_training.curves import Epoch

_FORMAT_VERSION = 1
_HEADER_KEY = "conceptserve-unfinished"
_SECONDS = 5.0  # between saves, at least
_WORK_PER_SAVE = 30  # so that saving takes at most a thirtieth of the time


class Position(BaseModel):
    stage: int = 0
    step: int = 0  # within the stage; at 0 its hook is still to run
    loss: float = 0.0  # summed over this epoch's steps
    best: tuple[float, float] | None = None  # the best epoch's accuracy, and minus its loss
    curves: list[Epoch] = []


class Entry(NamedTuple):
    position: Position
    tensors: dict[str, dict[str, Tensor]]  # on the CPU when read: by part, then by name


class _Header(BaseModel):
    format_version: int = _FORMAT_VERSION
    run: Checkpoint
    position: Position


class Journal:
    """One file, named after the run's settings and data, which each save replaces whole."""

    def __init__(self, folder: Path, run: Checkpoint, resume: bool) -> None:
        self._run, self._resume = run, resume
        key = hashlib.sha256(json.dumps(_settings(run), sort_keys=True).encode()).hexdigest()
        self.path = folder / f"{run.name}.{key[:8]}.unfinished"
        self._due = time.monotonic() + _SECONDS
        self._reached = (0, 0)

    def require_no_other_run(self) -> None:
        """To start afresh would be wrong if the user has only mistyped a setting."""
        others = sorted(self.path.parent.glob(f"{self._run.name}.{'?' * 8}.unfinished"))
        theirs = {path: _settings(_read_header(path).run) for path in others if self._resume}
        ours = _settings(self._run)
        if theirs and self.path not in theirs:
            gaps = {
                path: [k for k in ours if ours[k] != run.get(k)] for path, run in theirs.items()
            }
            path = min(gaps, key=lambda path: len(gaps[path]))
            had = ", ".join(
                "other data"
                if key in ("data_sha256", "concept_model")
                else f"{key}={theirs[path].get(key)}"
                for key in gaps[path]
            )
            raise InvalidInputError(
                f"--resume: the unfinished run in {path} had {had}; give the same again, or leave "
                "--resume out to start afresh"
            )

    def read(self) -> Entry | None:
        if not self.path.exists():
            if self._resume:
                progress.say(f"No unfinished {self._run.family} to resume; starting one.")
            return None
        if not self._resume:
            try:
                position = _read_header(self.path).position
            except InvalidInputError:
                return None
            self._reached = (position.stage, position.step)
            progress.say(f"Starting afresh. With --resume it would go on from {self.path}.")
            return None
        position = _read_header(self.path).position
        tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(self.path).items():
            part, _, name = key.partition("/")
            tensors[part][name] = tensor.clone()  # not mapped, since the file is replaced
        progress.say(f"Resuming from {self.path}.")
        return Entry(position, tensors)

    def keep(self, entry: Callable[[], Entry], now: bool = False) -> None:
        """Saves if it is time, but never over an earlier run that got further."""
        if (start := time.monotonic()) < self._due and not now:
            return
        position, parts = entry()
        if (position.stage, position.step) >= self._reached:
            header = _Header(run=self._run, position=position).model_dump_json()
            tensors = {f"{part}/{k}": t for part, own in parts.items() for k, t in own.items()}
            write_tensors(
                self.path.parent,
                tensors,
                {_HEADER_KEY: header},
                lambda aside: aside.replace(self.path),
            )
        end = time.monotonic()
        self._due = end + max(_SECONDS, _WORK_PER_SAVE * (end - start))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def _settings(run: Checkpoint) -> dict[str, Any]:
    """What decides the model. Where the data lies doesn't."""
    own = run.model_dump(mode="json", include={"family", "data_sha256", "concept_model"})
    return own | run.recipe


def _read_header(path: Path) -> _Header:
    try:
        with safe_open(path, "pt") as file:
            header = _Header.model_validate_json((file.metadata() or {})[_HEADER_KEY])
    except (OSError, SafetensorError, KeyError, ValidationError) as error:
        raise InvalidInputError(f"{path} is damaged; delete it to train afresh") from error
    if header.format_version != _FORMAT_VERSION:
        raise InvalidInputError(f"{path} is from a newer release; resume it with that one")
    return header
