"""Opening a bundle and verifying it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from conceptserve.bundle.manifest import (
    EXEMPLARS_FILE,
    FORMAT_VERSIONS,
    MANIFEST_FILE,
    MODEL_FILE,
    REPLAY_FILE,
    Manifest,
)
from conceptserve.bundle.versions import (
    default_version,
    is_bundle,
    is_unfinished,
    real_path,
    version_of,
)
from conceptserve.errors import BundleError, quoted


@dataclass(frozen=True)
class Bundle:
    """A bundle whose files matched their checksums when it was opened."""

    path: Path
    name: str
    version: int
    manifest: Manifest
    sha256: str  # of manifest.json, which holds the checksum of every other file

    def replay(self) -> dict[str, np.ndarray]:
        """Stored inputs, and the outputs that PyTorch gave for them, by tensor name."""
        return self.arrays(REPLAY_FILE)

    def arrays(self, file: str) -> dict[str, np.ndarray]:
        with np.load(self.path / file, allow_pickle=False) as arrays:
            return dict(arrays)


def open_bundle(path: Path) -> Bundle:
    """Opens a bundle, or the default version under a model's folder."""
    found = path if is_bundle(path) else default_version(path)
    if found is None and is_unfinished(path):
        raise BundleError(
            f"{path} has no bundle yet; expected a model whose training has finished. Wait for it, "
            "or train again with --resume. For a served model of that name, give --server"
        )
    if found is None:
        raise BundleError(
            f"{path} is not a bundle: expected a folder with {MANIFEST_FILE}, "
            "such as exported/NAME/1, or the folder above it"
        )
    return open_version(found)


def open_version(path: Path) -> Bundle:
    try:
        text = _file_inside(path, MANIFEST_FILE).read_bytes()
        manifest = _parse_manifest(path, text)
        _verify_files(path, manifest)
        manifest = _with_stored_fields(path, manifest)
    except OSError as error:
        name = Path(error.filename).name if error.filename else "a file"
        raise BundleError.at(
            path, "incomplete", f"can't read {name}: {error.strerror}; copy the whole bundle again"
        ) from error
    return Bundle(path, manifest.name, version_of(path), manifest, hashlib.sha256(text).hexdigest())


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_inside(bundle: Path, name: str) -> Path:
    """Rejects a symlink that leads out of the bundle. The schema already forbids paths as names."""
    (bundle / name).stat()  # raises if it is missing
    file = real_path(bundle / name)
    if not (file.is_relative_to(real_path(bundle)) and file.is_file()):
        raise BundleError.at(
            bundle,
            "manifest",
            f"{name} is not a file inside the bundle; if it is a link, copy the file itself",
        )
    return file


def _parse_manifest(bundle: Path, text: bytes) -> Manifest:
    try:
        document = from_json(text)  # unlike json.loads, this rejects an unpaired surrogate
    except ValueError as error:
        summary = f"{MANIFEST_FILE} is not valid JSON: {error}"
        raise BundleError.at(bundle, "manifest", summary) from error
    found = document.get("format_version") if isinstance(document, dict) else None
    if found not in FORMAT_VERSIONS:
        raise BundleError.at(
            bundle,
            "format",
            f"its format_version is {quoted(found)}, and this release reads up to "
            f"{FORMAT_VERSIONS[-1]}; upgrade conceptserve, or export the model again",
        )
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        # A key under `files` may be a path, and the summary goes to clients, so leave the key out.
        where = first["loc"][:1] if first["loc"][:1] == ("files",) else first["loc"]
        field = ".".join(map(str, where)) or "its top level"
        summary = f"{MANIFEST_FILE} is invalid at {field}: {first['msg']}"
        raise BundleError.at(bundle, "manifest", summary) from error


def _with_stored_fields(bundle: Path, manifest: Manifest) -> Manifest:
    files = manifest.input.fields_in_files.items()
    stored = {field: (bundle / file).read_text("utf-8", "replace") for field, file in files}
    return manifest.model_copy(update={"input": manifest.input.model_copy(update=stored)})


def _verify_files(bundle: Path, manifest: Manifest) -> None:
    needed = {MODEL_FILE, REPLAY_FILE, *manifest.input.fields_in_files.values()}
    if any(exemplar.image for concept in manifest.concepts for exemplar in concept.exemplars):
        needed.add(EXEMPLARS_FILE)
    if unlisted := needed - manifest.files.keys():
        summary = f"{MANIFEST_FILE} has no checksum for {min(unlisted)}"
        raise BundleError.at(bundle, "manifest", summary)
    for name, expected in manifest.files.items():
        if file_sha256(_file_inside(bundle, name)) != expected:
            summary = f"{name} doesn't match its SHA-256 in the manifest; copy the bundle again"
            raise BundleError.at(bundle, "checksum", summary)
