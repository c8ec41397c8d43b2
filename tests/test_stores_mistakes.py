"""Wrong URLs and credentials get clear errors in each cloud. These need no S3 server."""

# ruff: noqa: F811

import json
import sys
import traceback

import pytest

import conceptserve
from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.stores.address import address_of
from conceptserve.stores.failures import MissingError, StoreError, explained
from conceptserve.stores.store import Store
from object_stores import DENIED, KEY_ID, SECRET, relay  # noqa: F401


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize(
    ("answer", "words"), [(DENIED, "403 AccessDenied"), ("drop", "the connection failed")]
)
def test_each_cloud_uses_its_variables_and_shows_no_credential(relay, scheme, answer, words):
    relay.answer = lambda method, path: answer
    with pytest.raises(StoreError, match=f"list {scheme}://bucket/p: .*{words}") as caught:
        conceptserve.load(f"{scheme}://bucket/p")
    assert all(path.startswith("/bucket") and "prefix=p%2F" in path for _, path in relay.requests)
    assert relay.requests
    shown = "".join(traceback.format_exception(caught.value))
    assert SECRET not in shown
    assert KEY_ID not in shown


@pytest.mark.parametrize(
    ("url", "variables", "words"),
    [
        (f"s3://{KEY_ID}:{SECRET}@bucket/p", {}, "a login"),
        (f"az://bucket/p?sig={SECRET}", {}, "a query"),
        ("s3://", {}, "no valid bucket"),
        ("s3://bucket/a/../b", {}, "between a URL's slashes"),
        ("ftp://127.0.0.1/p", {}, "starts with 'ftp'"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "AWS_ENDPOINT_URL is not a plain"),
        ("s3://bucket", {"AWS_SESSION_TOKEN": f"{SECRET}\n"}, "AWS_SESSION_TOKEN has a line"),
    ],
)
def test_mistakes_are_refused_before_any_request(relay, monkeypatch, url, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInputError, match=words) as caught:
        conceptserve.load(url)
    assert SECRET not in str(caught.value)
    assert not relay.requests


def test_a_malformed_key_file_is_not_quoted(monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps({"disable_oauth": SECRET}))
    with pytest.raises(StoreError, match="can't use gs://bucket") as caught:
        Store(address_of("gs://bucket"))
    assert SECRET not in str(caught.value)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ConceptServeError, match=r"conceptserve\[stores\]"):
        conceptserve.load("s3://bucket/p")


def test_an_object_that_azure_has_already_deleted_counts_as_missing():
    """The words are the library's, against Azurite."""
    words = "Bulk delete request failed for key p: The specified blob does not exist. (code: 404)"
    with pytest.raises(MissingError, match="404"), explained("delete", address_of("az://bucket/p")):
        raise FileNotFoundError(words)
