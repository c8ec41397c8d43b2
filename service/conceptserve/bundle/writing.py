"""Writing a model's next version."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import EXEMPLARS_FILE, MANIFEST_FILE, Manifest
from conceptserve.bundle.promotions import free_numbers
from conceptserve.bundle.reading import file_sha256
from conceptserve.bundle.versions import version_folders
from conceptserve.drafts import draft_in, remove_abandoned


class Draft:
    """A hidden folder that becomes a model's next version when it is published."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write_arrays(self, file: str, arrays: Mapping[str, np.ndarray]) -> None:
        np.savez_compressed(self.path / file, allow_pickle=False, **arrays)

    def write_exemplars(self, images: Mapping[str, bytes]) -> None:
        with zipfile.ZipFile(self.path / EXEMPLARS_FILE, "w") as archive:
            for member, data in sorted(images.items()):
                archive.writestr(zipfile.ZipInfo(member), data)

    def write_manifest(self, manifest: Manifest) -> None:
        """Writes the manifest, with the checksum of every other file written so far."""
        spec = manifest.input
        for field, file in spec.fields_in_files.items():
            (self.path / file).write_text(getattr(spec, field), encoding="utf-8")
        spec = spec.model_copy(update=dict.fromkeys(spec.fields_in_files, ""))
        others = sorted(path for path in self.path.iterdir() if path.name != MANIFEST_FILE)
        files = {path.name: file_sha256(path) for path in others}
        complete = manifest.model_copy(
            update={"input": spec, "files": files, "format_version": manifest.oldest_format()}
        )
        text = complete.model_dump_json(indent=1, exclude_none=True)
        (self.path / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")

    def publish(self) -> Path:
        model = self.path.parent

        def read(name: str) -> bytes:
            with suppress(OSError):
                return (model / name).read_bytes()
            return b""

        while True:
            versions = version_folders(model)
            target = model / str(next(free_numbers(int(versions[0].name) if versions else 0, read)))
            try:
                return self.path.rename(target)
            except OSError:
                # If the folder exists, another export has just taken this number.
                if not target.is_dir():
                    raise


@contextmanager
def draft_bundle(model: Path) -> Iterator[Draft]:
    """Creates a draft in a model's folder, and deletes it afterwards unless it was published."""
    remove_abandoned(model)
    try:
        with draft_in(model) as path:
            path.mkdir(parents=True)
            yield Draft(path)
    finally:
        with suppress(OSError):
            model.rmdir()  # succeeds only if the model has no versions
