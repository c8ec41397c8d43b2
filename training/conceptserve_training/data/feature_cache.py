"""A frozen backbone's features on disk, one file for each picture, shared by every run."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from conceptserve_training.family import Family

_MAX_BYTES = 20 * 10**9  # beyond it, what was used least recently goes


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CONCEPTSERVE_CACHE") or home / "conceptserve") / "features"


class FeatureCache:
    """Keyed by a picture's pixels and by all that `encode` does. Runs may use it at the same time.

    It is only a cache: a file that can't be read or written is computed again.
    """

    def __init__(self, model: "Family") -> None:
        self._model = model
        with torch.no_grad(), _Fingerprint(model) as fingerprint:
            blank = torch.zeros(1, *model.task.spec.shape, dtype=torch.uint8)
            model.encode(blank.to(model.device))
        self._folder = cache_folder() / fingerprint.digest.hexdigest()[:32]
        self._trim()

    @torch.no_grad()
    def encode(self, images: Tensor) -> np.ndarray:
        pixels = images.cpu().contiguous().numpy()
        files = [self._folder / f"{hashlib.sha256(p.data).hexdigest()[:32]}.npy" for p in pixels]
        found = {i: row for i, file in enumerate(files) if (row := _read(file)) is not None}
        if missing := [index for index in range(len(files)) if index not in found]:
            computed = self._model.encode(images[missing]).cpu().numpy()
            for index, row in zip(missing, computed, strict=True):
                found[index] = row
                _write(files[index], row)
        return np.stack([found[index] for index in range(len(files))])

    def _trim(self) -> None:
        with suppress(OSError):
            files = [(file.stat(), file) for file in self._folder.parent.glob("*/*")]
            excess = sum(status.st_size for status, _ in files) - _MAX_BYTES
            for status, file in sorted(files, key=lambda pair: pair[0].st_mtime):
                if excess <= 0:
                    break
                file.unlink()
                excess -= status.st_size


class _Fingerprint(TorchFunctionMode):
    """Hashes each operation with its arguments, and the weights that it reads."""

    def __init__(self, model: "Family") -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._unread = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._add([func.__name__, args, list((kwargs or {}).items())])
        return func(*args, **(kwargs or {}))

    def _add(self, value: object) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._add(item)
        elif isinstance(value, Tensor):
            self.digest.update(repr(value.shape).encode())
            if id(value) in self._unread:
                self._unread.remove(id(value))
                self.digest.update(value.detach().cpu().numpy().tobytes())
        elif isinstance(value, str | int | float | slice):
            self.digest.update(repr(value).encode())


def _read(file: Path) -> np.ndarray | None:
    try:
        features: np.ndarray = np.load(file, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
    with suppress(OSError):
        file.touch()
    return features


def _write(file: Path, features: np.ndarray) -> None:
    aside = file.with_name(f".{uuid.uuid4().hex}.npy")
    with suppress(OSError):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(aside, features, allow_pickle=False)
            aside.replace(file)
        finally:
            aside.unlink(missing_ok=True)
