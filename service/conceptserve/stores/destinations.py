"""Where a command writes a new version: a local folder, or a store by way of a copy."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.writing import draft_bundle
from conceptserve.errors import InvalidInputError
from conceptserve.stores.address import Address, Place, address_of
from conceptserve.stores.copies import local_copy, mirrored_once
from conceptserve.stores.failures import StoreError
from conceptserve.stores.mirror import Wanted
from conceptserve.stores.store import Store
from conceptserve.stores.uploads import require_access, upload

_UNSENT = "unsent"


@dataclass(frozen=True)
class Destination:
    """Write the version under `out`/NAME, as for any folder, and then call `deliver`."""

    out: Path
    model: Address | None = None

    def deliver(self, bundle: Path, fallback: Path = Path()) -> Path | str:
        """Returns the version's path or URL. If the upload fails, it is kept under `fallback`."""
        if not self.model:
            return bundle
        try:
            return str(upload(Store(self.model, patient=True), bundle, self.model))
        except StoreError as error:
            kept = _keep(bundle, fallback / _UNSENT / self.model.name)
            raise type(error)(
                f"{error}. The new version is kept in {kept}; copy that folder to the next free "
                f"number under {self.model}"
            ) from None


@contextmanager
def destination(out: Place, name: str) -> Iterator[Destination]:
    """Checks a store's access at once. The copy has the default version, to compare with."""
    if not (address := address_of(out)):
        yield Destination(Path(out))
        return
    with _in_store(address / name) as place:
        yield place


@contextmanager
def revising(bundle: Place, out: Place | None) -> Iterator[tuple[Path, Path | None, Destination]]:
    """Yields the local bundle and the local `out` to give a revision, and its destination."""
    with ExitStack() as stack:
        path, source = stack.enter_context(local_copy(bundle)), address_of(bundle)
        if out is not None and address_of(out):
            place = stack.enter_context(destination(out, open_bundle(path).name))
            yield path, place.out, place
        elif out is not None or not source:
            yield path, None if out is None else Path(out), Destination(Path())
        else:
            old = open_bundle(path)
            if old.path.name != str(old.version) or (old.path == path and not source.parts):
                raise InvalidInputError(
                    f"{source} is not in a folder of versions; "
                    "say where the new one goes with --out"
                )
            model = source.parent if old.path == path else source
            place = stack.enter_context(_in_store(model, old.name))
            yield path, place.out, place


@contextmanager
def _in_store(model: Address, written_as: str = "") -> Iterator[Destination]:
    """A revision is written under its manifest's name, which the store's folder may not have."""
    with mirrored_once(model) as mirror:
        require_access(mirror.store, model)
        if written_as in ("", model.name) and (failures := mirror.update(Wanted()).failures):
            raise failures[0]
        yield Destination(mirror.folder.parent, model)


def _keep(bundle: Path, model: Path) -> Path:
    try:
        with draft_bundle(model) as draft:
            shutil.copytree(bundle, draft.path, dirs_exist_ok=True)
            return draft.publish()
    except OSError:  # as in a read-only working directory
        return Path(shutil.move(bundle, tempfile.mkdtemp(prefix=f"conceptserve-{_UNSENT}-")))
