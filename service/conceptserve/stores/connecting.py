"""Making the library's client for a bucket. It reads each cloud's own variables."""

import os
import re
from datetime import timedelta
from typing import TYPE_CHECKING

from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.stores.address import Address
from conceptserve.stores.failures import explained

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_SENT_AS_HEADERS = re.compile(r".*_(ACCESS_KEY_ID|ACCESS_KEY|TOKEN|REGION|ACCOUNT_NAME)")


def connect(address: Address, patient: bool) -> "ObjectStore":
    """A `patient` client retries for a minute, which suits an upload. Others fail in seconds."""
    try:
        from obstore.store import from_url
    except ModuleNotFoundError as error:
        raise ConceptServeError(
            f"{address} needs {error.name}, which isn't installed; "
            "run `pip install 'conceptserve[stores]'`"
        ) from error
    _check_variables(address.scheme)
    allowed = os.environ.get(f"{_PREFIXES[address.scheme]}ALLOW_HTTP", "").lower() in ("true", "1")
    with explained("use", address):
        return from_url(
            f"{address.scheme}://{address.bucket}",
            client_options={
                "allow_http": allowed or endpoint(address.scheme).startswith("http://"),
                "connect_timeout": timedelta(seconds=5),
                "read_timeout": timedelta(seconds=120 if patient else 20),
                "timeout": timedelta(hours=6),  # the default of 30 s would cut a large file short
            },
            retry_config={
                "max_retries": 10 if patient else 3,
                "retry_timeout": timedelta(seconds=60 if patient else 10),
            },
        )


def endpoint(scheme: str) -> str:
    """Empty for the cloud's own."""
    return next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), "")


def _check_variables(scheme: str) -> None:
    """The library panics at these mistakes. The values are not shown, as they may be secret."""
    for name, value in os.environ.items():
        if name in _ENDPOINTS[scheme] and not re.fullmatch(r"https?://[^\s@?/]+[^\s@?]*", value):
            raise InvalidInputError(
                f"{name} is not a plain URL; expected one such as http://127.0.0.1:9000"
            )
        is_header = name.startswith(_PREFIXES[scheme]) and _SENT_AS_HEADERS.fullmatch(name)
        if is_header and not (value.isascii() and value.isprintable()):
            raise InvalidInputError(
                f"{name} has a line break or another odd character; expected the value alone"
            )
