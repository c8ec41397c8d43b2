"""A store's errors, in our own words.

The library's messages quote signed URLs and the store's replies, which can hold credentials.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from conceptserve.errors import ConceptServeError
from conceptserve.stores.address import Address

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION (~/.aws isn't read)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN|SAS|STRING).*", re.I)


class StoreError(ConceptServeError):
    """An object store couldn't be reached, or refused a request."""


class OutageError(StoreError):
    """The store gave no answer, or a server's error. The settings may well be right."""


class MissingError(StoreError):
    """The object is not there."""


class ConflictError(StoreError):
    """A conditional write found that someone else had written first."""


@contextmanager
def explained(verb: str, address: Address) -> Iterator[None]:
    """Put only calls to the library in the block."""
    try:
        yield
    except BaseException as error:
        # A panic in the library's Rust code is not an Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        kind, reason = _reason(error, address.scheme)
        raise kind(f"can't {verb} {address}: {reason}") from None


def _reason(error: BaseException, scheme: str) -> tuple[type[StoreError], str]:
    text, kind = str(error), type(error).__name__
    check = f"check {_CREDENTIALS[scheme]}"
    if kind in ("AlreadyExistsError", "PreconditionError"):
        return ConflictError, "someone else has just changed it; run the command again"
    if kind == "InvalidPathError":
        key = re.search(r'path: (".*"),', text)
        return StoreError, (
            f"the key {key[1][:200] if key else 'of an object'} has an empty part, a part of dots "
            "or a control character; delete or rename that object"
        )
    # Azure's deletions are sent as a batch, whose errors have the second form.
    if found := re.search(r"(?:status code|\(code): (\d{3})", text):
        status, code = int(found[1]), re.search(r"<Code>([A-Za-z]{1,64})</Code>", text)
        answer = f"the store answered {status}" + (f" {code[1]}" if code else "")
        if status in (408, 429) or (status >= 500 and status != 501):
            return OutageError, answer
        if status == 404:
            missing = MissingError if isinstance(error, FileNotFoundError) else StoreError
            return missing, f"{answer}; check the name, and that the bucket exists"
        return StoreError, f"{answer}; {check}, and what they are allowed to do"
    if "redirect" in text.lower():
        return StoreError, "the bucket is in another region; set AWS_REGION"
    if "HTTP error" in text and "builder error" not in text:
        if re.search(r"169\.254\.|metadata\.google", text):
            return StoreError, f"no credentials were found; {check}"
        if "certificate" in text.lower():
            return StoreError, "its certificate isn't trusted; name the authority in SSL_CERT_FILE"
        how = "it didn't answer in time" if "Timeout" in text else "the connection failed"
        return OutageError, f"{how}; check the endpoint and the network"
    return StoreError, f"{_redacted(text.partition(chr(10))[0])[:200]}; {check}"


def _redacted(text: str) -> str:
    for name, value in os.environ.items():
        if value and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "...")
    return re.sub(r'\w+://\S+|".*"', "...", text)
