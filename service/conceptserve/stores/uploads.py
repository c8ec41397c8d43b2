"""Adding a model's next version to a store, while others may be doing the same."""

import uuid
from contextlib import suppress
from itertools import islice
from pathlib import Path

from conceptserve.bundle.manifest import MANIFEST_FILE
from conceptserve.bundle.promotions import free_numbers
from conceptserve.bundle.versions import version_number
from conceptserve.stores.address import Address
from conceptserve.stores.failures import ConflictError, StoreError
from conceptserve.stores.store import Store

# Whoever creates this object in a version's folder owns the number. It stays, since a writer with
# an older listing could otherwise create it again.
CLAIM_FILE = ".claim"
_MAX_CLAIMS = 1000


def require_access(store: Store, model: Address) -> None:
    """Tries what an upload needs. Call it before any slow work."""
    probe = model / f".access-{uuid.uuid4().hex}"
    store.write(probe, b"1", "create")
    try:
        store.write(probe, b"2", "create")
    except ConflictError:
        return
    finally:
        with suppress(StoreError):  # a writer need not be allowed to delete
            store.delete([probe])
    raise StoreError(
        f"{model} ignores conditional writes, so two writers could take one version's number; "
        "upgrade the store, or write to a folder and copy that"
    )


def upload(store: Store, bundle: Path, model: Address) -> Address:
    """Returns the new version. The manifest goes last, so no reader sees a part of it."""
    version = _claim(store, model)
    for file in sorted(bundle.iterdir(), key=lambda file: (file.name == MANIFEST_FILE, file.name)):
        store.write(version / file.name, file)
    return version


def _claim(store: Store, model: Address) -> Address:
    """The number is above that of any folder, even one that is still being uploaded."""
    entries = store.entries(model)
    last = max((version_number(parts[0]) for parts in entries), default=0)
    free = free_numbers(last, lambda f: store.read(model / f).data if (f,) in entries else b"")
    for number in filter(lambda number: number < 2**32, islice(free, _MAX_CLAIMS)):
        with suppress(ConflictError):
            store.write(model / number / CLAIM_FILE, uuid.uuid4().hex.encode(), "create")
            return model / number
    raise StoreError(f"can't write {model}: no number after {last} is free")
