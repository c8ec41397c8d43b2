"""Temporary copies of a store's models, for the commands that work on folders."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conceptserve.bundle.manifest import MANIFEST_FILE
from conceptserve.bundle.reading import file_sha256
from conceptserve.bundle.versions import version_number
from conceptserve.errors import BundleError, ConceptServeError, listed
from conceptserve.stores.address import Address, Place, address_of
from conceptserve.stores.failures import ConflictError, MissingError
from conceptserve.stores.layout import number_of
from conceptserve.stores.mirror import Mirror, Wanted
from conceptserve.stores.store import Store

_ORIGINS: dict[Path, Address] = {}  # of the copies in use


@contextmanager
def local_copy(
    place: Place,
    *,
    versions: Collection[int] = (),
    if_stored: Collection[int] = (),
    earlier: int = 0,
    write_back: bool = False,
) -> Iterator[Path]:
    """A local path for a bundle or a model's folder. A local `place` is yielded as it is.

    A model's copy has its side files and some versions: the newest, those that a pin or an alias
    names, the given `versions`, those of `if_stored` that exist, and the `earlier` ones below each.

    With `write_back`, the side files that the block changed, added or deleted are changed in the
    store too, unless the block raises. ConflictError says that someone else changed one meanwhile.
    The other versions are then empty folders, so that a command can list them all.
    """
    if not (address := address_of(place)):
        yield Path(place)
        return
    wanted, inner = Wanted(1 + earlier, {*versions, *if_stored}, earlier), ""
    if (write_back or earlier) and address.parts and (number := version_number(address.name)):
        # A bundle's card and its earlier versions are in the folder above it.
        address, inner, versions = address.parent, address.name, [number]
        wanted = Wanted(0, versions, earlier)
    with mirrored_once(address) as mirror:
        outcome = mirror.update(wanted)
        if outcome.failures:
            raise outcome.failures[0]
        if not mirror.models:
            raise BundleError(
                f"no models in {address}: expected a bundle or a model's folder, such as "
                f"{address.scheme}://{address.bucket}/PREFIX/NAME"
            )
        for version, error in outcome.incomplete.items():
            if number_of(version) in versions or not any(mirror.folder.rglob(MANIFEST_FILE)):
                raise error
        stored = [number_of(one) for model in mirror.models.values() for one in model.versions]
        if absent := set(versions) - set(stored):
            raise BundleError(f"{address} has no version {min(absent)}; it has {listed(stored)}")
        before = _side_files(mirror.folder) if write_back else {}
        if write_back and () in mirror.models:
            for version in mirror.models[()].versions:
                mirror.folder.joinpath(*version).mkdir(parents=True, exist_ok=True)
        yield mirror.folder / inner
        if write_back:
            _write_back(mirror, before)


@contextmanager
def mirrored_once(address: Address) -> Iterator[Mirror]:
    """A mirror in a temporary folder. An error from the block names the URL, not that folder."""
    store = Store(address)
    with tempfile.TemporaryDirectory(prefix="conceptserve-") as private:
        folder = Path(private, address.name).resolve()
        _ORIGINS[folder] = address
        try:
            yield Mirror(store, address, folder)
        except ConceptServeError as error:
            error.args = (as_given(error), *error.args[1:])
            raise
        finally:
            del _ORIGINS[folder]


def as_given(text: object) -> str:
    """A path or a message, with the URL in place of the path of any copy that is in use."""
    shown = str(text)
    for folder, address in _ORIGINS.copy().items():
        if isinstance(text, Path) and text.resolve().is_relative_to(folder):
            return "/".join((str(address), *text.resolve().relative_to(folder).parts))
        shown = shown.replace(str(folder), str(address))
    return shown


def _side_files(folder: Path) -> dict[str, str]:
    return {path.name: file_sha256(path) for path in folder.glob("[!.]*") if path.is_file()}


def _write_back(mirror: Mirror, before: dict[str, str]) -> None:
    """In order of name, which sends the pin before the promotions, as `promote` writes them."""
    store, after = mirror.store, _side_files(mirror.folder)
    stamps = {file[-1]: content.stamp for file, (_, content) in mirror.side_files.items()}
    for name in sorted(name for name in after if after[name] != before.get(name)):
        file, data = mirror.source / name, (mirror.folder / name).read_bytes()
        try:
            store.write(file, data, stamps.get(name) or "create")
        except ConflictError:
            # A repeated request conflicts with its own first attempt.
            with suppress(MissingError):
                if store.read(file).data == data:
                    continue
            raise
    for name in sorted(before.keys() - after.keys()):
        file = mirror.source / name
        with suppress(MissingError):
            if store.read(file).stamp != stamps[name]:  # there is no conditional delete
                raise ConflictError(f"someone else has just changed {file}; run the command again")
            store.delete([file])
