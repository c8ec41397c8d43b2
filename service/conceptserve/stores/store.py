"""The few requests that we make of a store. Each raises StoreError if it fails."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from conceptserve.stores.address import Address
from conceptserve.stores.connecting import connect
from conceptserve.stores.failures import explained

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion


class Entry(NamedTuple):
    """What a listing says of an object. It differs after any write."""

    size: int
    e_tag: str | None
    modified: object


class Content(NamedTuple):
    data: bytes
    stamp: "UpdateVersion"  # lets a write succeed only if the object hasn't changed since


class Store:
    """One bucket. Any thread may use it."""

    def __init__(self, address: Address, patient: bool = False) -> None:
        self._client = connect(address, patient)

    def entries(self, folder: Address) -> dict[tuple[str, ...], Entry]:
        """Every object below the folder, by its path from there. A request lists a thousand."""
        with explained("list", folder):
            found = self._client.list(_key(folder) or None).collect()
        depth = len(folder.parts)
        return {
            parts[depth:]: Entry(one["size"], one["e_tag"], one["last_modified"])
            for one in found
            if (parts := tuple(one["path"].split("/")))[:depth] == folder.parts and parts[depth:]
        }

    def read(self, file: Address) -> Content:
        with explained("read", file):
            reply = self._client.get(_key(file))
            stamp: UpdateVersion = {"e_tag": reply.meta["e_tag"]}
            if version := reply.meta["version"]:  # the library refuses a write with None here
                stamp["version"] = version
            return Content(bytes(reply.bytes()), stamp)

    def chunks(self, file: Address) -> Iterator[bytes]:
        with explained("read", file):
            stream = iter(self._client.get(_key(file)).stream(min_chunk_size=2**20))
        while True:
            with explained("read", file):
                chunk = next(stream, None)
            if chunk is None:
                return
            yield bytes(chunk)

    def write(self, file: Address, data: bytes | Path, mode: "PutMode" = "overwrite") -> None:
        """With "create" or a Content's stamp, it raises ConflictError if another wrote first."""
        with explained("write", file):
            # With more parts at once, each would time out on a slow link.
            self._client.put(_key(file), data, mode=mode, max_concurrency=4)

    def delete(self, files: Sequence[Address]) -> None:
        for file in files:
            with explained("delete", file):
                self._client.delete(_key(file))


def _key(address: Address) -> str:
    return "/".join(address.parts)
