"""Finding bundles on disk and verifying them."""

import hashlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from conceptserve.bundle.manifest import (
    EXEMPLARS_FILE,
    FORMAT_VERSION,
    MANIFEST_FILE,
    MODEL_FILE,
    REPLAY_FILE,
    Manifest,
)
from conceptserve.errors import BundleError


@dataclass(frozen=True)
class Bundle:
    """A bundle whose files matched their checksums when it was opened."""

    path: Path
    name: str
    version: int
    manifest: Manifest

    def replay(self) -> dict[str, np.ndarray]:
        """Stored inputs, and the outputs that PyTorch gave for them, by tensor name."""
        return self.arrays(REPLAY_FILE)

    def arrays(self, file: str) -> dict[str, np.ndarray]:
        with np.load(self.path / file, allow_pickle=False) as arrays:
            return dict(arrays)

    def exemplar_image(self, member: str) -> bytes:
        with zipfile.ZipFile(self.path / EXEMPLARS_FILE) as archive:
            return archive.read(member)


def version_folders(model: Path) -> list[Path]:
    """The numbered folders under a model's folder, newest first."""
    folders = [path for path in model.glob("*") if _version(path) and path.is_dir()]
    return sorted(folders, key=_version, reverse=True)


def candidates(path: Path) -> list[Path]:
    """The bundles that `path` can stand for, best first: itself, or else its versions."""
    return [path] if (path / MANIFEST_FILE).is_file() else version_folders(path)


def open_bundle(path: Path, name: str | None = None) -> Bundle:
    """Opens a bundle, or the newest version under a model's folder."""
    found = candidates(path)
    if not found:
        raise BundleError(
            f"{path} is not a bundle: expected a folder with {MANIFEST_FILE}, "
            "such as exported/NAME/1, or the folder above it"
        )
    path = found[0]
    try:
        manifest = _read_manifest(path / MANIFEST_FILE)
        _verify_files(path, manifest)
    except OSError as error:
        raise BundleError(
            f"can't read {error.filename}: {error.strerror}; copy the whole bundle again"
        ) from error
    return Bundle(path, name or manifest.name, _version(path.absolute()) or 1, manifest)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(path: Path) -> int:
    """The version that a folder's name states, or 0. It must fit the wire's uint32."""
    name = path.name
    return int(name) if name.isascii() and name.isdigit() and int(name) < 2**32 else 0


def _read_manifest(path: Path) -> Manifest:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise BundleError(f"{path} is not valid JSON: {error}") from error
    found = document.get("format_version") if isinstance(document, dict) else None
    if found != FORMAT_VERSION:
        raise BundleError(
            f"{path} has format_version {found}, and this release reads {FORMAT_VERSION}; "
            "upgrade conceptserve, or export the model again"
        )
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "manifest"
        raise BundleError(f"{path} is invalid at {field}: {first['msg']}") from error


def _verify_files(path: Path, manifest: Manifest) -> None:
    needed = {MODEL_FILE, REPLAY_FILE}
    if any(exemplar.image for concept in manifest.concepts for exemplar in concept.exemplars):
        needed.add(EXEMPLARS_FILE)
    if unlisted := needed - manifest.files.keys():
        raise BundleError(f"{path / MANIFEST_FILE} has no checksum for {min(unlisted)}")
    for name, expected in manifest.files.items():
        if file_sha256(path / name) != expected:
            raise BundleError(
                f"{path / name} doesn't match its SHA-256 in the manifest; copy the bundle again"
            )
