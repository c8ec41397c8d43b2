"""Downloading one version, only if all of it is there and matches its manifest."""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from conceptserve.bundle.manifest import MANIFEST_FILE
from conceptserve.bundle.reading import file_sha256
from conceptserve.stores.address import Address
from conceptserve.stores.failures import MissingError, StoreError
from conceptserve.stores.layout import MAX_SMALL_BYTES, Files
from conceptserve.stores.store import Store


class IncompleteError(StoreError):
    """A version is still being uploaded, or is damaged."""


@dataclass(frozen=True)
class Download:
    """A whole version, waiting in a hidden folder. It lacks the files that `target` already has."""

    draft: Path
    target: Path
    names: frozenset[str]

    def install(self) -> None:
        if not self.target.exists():
            self.target.parent.mkdir(parents=True, exist_ok=True)
            self.draft.rename(self.target)
            return
        # Swapping folders would leave a moment with no such version, and a server would switch to
        # another. This way, a server that looks meanwhile keeps the copy that it has loaded.
        for file in sorted(self.draft.iterdir(), key=lambda file: file.name == MANIFEST_FILE):
            file.replace(self.target / file.name)
        for file in self.target.iterdir():
            if file.name not in self.names and file.is_file():
                file.unlink()


def download(
    store: Store, source: Address, files: Files, draft: Path, target: Path, stop: threading.Event
) -> Download:
    def incomplete(reason: str) -> IncompleteError:
        return IncompleteError(f"{source} is incomplete: {reason}")

    if files[MANIFEST_FILE].size > MAX_SMALL_BYTES:
        raise incomplete(f"{MANIFEST_FILE} is over {MAX_SMALL_BYTES >> 20} MiB")
    try:
        manifest = store.read(source / MANIFEST_FILE).data
        if not (checksums := _checksums(manifest)):
            raise incomplete(f"{MANIFEST_FILE} doesn't list its files")
        # The listing has only plain names, so this also refuses a path in the manifest.
        if missing := checksums.keys() - files.keys():
            raise incomplete(f"it has no {min(missing)[:64]!r}")
        draft.mkdir(parents=True)
        for name, expected in checksums.items():
            if (target / name).is_file() and file_sha256(target / name) == expected:
                continue
            if _save(store, source / name, draft / name, stop) != expected:
                raise incomplete(f"{name} doesn't match its SHA-256 in the manifest")
    except MissingError:
        raise incomplete("a file has just been deleted") from None
    held = target / MANIFEST_FILE
    if not held.is_file() or held.read_bytes() != manifest:
        (draft / MANIFEST_FILE).write_bytes(manifest)
    return Download(draft, target, frozenset({*checksums, MANIFEST_FILE}))


def _checksums(manifest: bytes) -> dict[str, object]:
    """Reads nothing else, so that a server can explain why it rejects a later format."""
    try:
        files = from_json(manifest)["files"]
    except (ValueError, TypeError, KeyError):
        return {}
    return files if isinstance(files, dict) else {}


def _save(store: Store, source: Address, path: Path, stop: threading.Event) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in store.chunks(source):
            if stop.is_set():
                raise InterruptedError(f"stopped while reading {source}")
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()
