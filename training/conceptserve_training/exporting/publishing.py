"""Writing results: checking that a folder is writable, and publishing a finished bundle."""

import tempfile
from contextlib import suppress
from pathlib import Path

from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.versions import read_pin
from conceptserve.bundle.writing import Draft
from conceptserve.errors import BundleError, InvalidInputError
from conceptserve.predictor import Predictor
from conceptserve.stores.address import address_of
from conceptserve.stores.copies import as_given
from conceptserve_training import progress


def publish(draft: Draft, manifest: Manifest) -> Path:
    """Raises BundleError, and publishes nothing, if a server couldn't load the bundle."""
    draft.write_manifest(manifest)
    Predictor(open_bundle(draft.path), "cpu", max_batch=1)
    with suppress(BundleError):  # a damaged pin file is no reason to lose the new version
        if pin := read_pin(folder := draft.path.parent):
            command = f"conceptserve promote {as_given(folder)} VERSION"
            progress.say(f"Version {pin} stays the default until `{command}`.")
    return draft.publish()


def require_writable(folder: Path, flag: str) -> None:
    """Creates the folder. Call it before any slow work, so that a mistake costs no time."""
    if address := address_of(folder):
        raise InvalidInputError(f"{flag}: got {address}; expected a local folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInputError(
            f"can't write to {folder}: {error.strerror}; choose another place with {flag}"
        ) from error
