"""A store's URL, such as s3://bucket/prefix."""

import os
import re
from dataclasses import dataclass, replace
from typing import Self

from conceptserve.errors import InvalidInputError, quoted

Place = str | os.PathLike[str]  # a local path, or a store's URL

_SCHEMES = ("s3", "gs", "az")
_EXPECTED = "expected a path, or s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX"
# Path("s3://b") has lost a slash, and must not become a local folder named "s3:".
_URL = re.compile(r"(?:(s3|gs|az):[/\\]/?|([a-z][a-z0-9+.-]+)://)(.*)", re.I | re.S)


@dataclass(frozen=True)
class Address:
    scheme: str
    bucket: str
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join((f"{self.scheme}://{self.bucket}", *self.parts))

    def __truediv__(self, name: object) -> Self:
        return replace(self, parts=(*self.parts, str(name)))

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1])

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.bucket


def address_of(place: Place) -> Address | None:
    """None for a local path. An error doesn't repeat the URL, which may hold a credential."""
    text = os.fspath(place)
    if not (found := _URL.fullmatch(text if isinstance(place, str) else text.replace(os.sep, "/"))):
        return None
    scheme, (bucket, *parts) = (found[1] or found[2]).lower(), found[3].rstrip("/").split("/")
    if scheme not in _SCHEMES:
        raise InvalidInputError(f"got a URL that starts with {quoted(scheme)}; {_EXPECTED}")
    if "?" in text or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.A):
        raise InvalidInputError(
            f"got a URL with a query, a login or no valid bucket; {_EXPECTED}. "
            "Credentials and endpoints go in the cloud's own variables"
        )
    if odd := [part for part in parts if not is_plain(part)]:
        raise InvalidInputError(f"got {quoted(odd[0])} between a URL's slashes; expected a name")
    return Address(scheme, bucket, tuple(parts))


def is_plain(name: str) -> bool:
    """Whether a file with this name would lie directly in its folder."""
    if name in ("", ".", "..") or not name.isprintable() or len(name.encode()) > 255:
        return False
    return not any(mark in name for mark in ("/\\:" if os.name == "nt" else "/\\"))
