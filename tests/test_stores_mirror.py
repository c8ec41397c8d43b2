"""A local folder keeps in step with a store, and never holds part of a version."""

# ruff: noqa: F811

import itertools
import shutil

import pytest

import conceptserve
from conceptserve.bundle.reading import open_bundle, open_version
from conceptserve.stores.address import address_of
from conceptserve.stores.failures import StoreError
from conceptserve.stores.layout import find_stored_models
from conceptserve.stores.mirror import Mirror, Wanted
from conceptserve.stores.store import Entry, Store
from object_stores import DENIED, FASHION, PENGUINS, held, relay, s3_port, store  # noqa: F401
from servers import edit_manifest


@pytest.fixture
def mirror(store, tmp_path):
    address = address_of(store.url)
    return Mirror(Store(address), address, tmp_path / "cache" / "copy")


@pytest.mark.parametrize("first", range(4))
def test_a_version_appears_only_when_whole_in_any_order_of_upload(store, mirror, first):
    store.copy(PENGUINS, "p/1")
    files = sorted(PENGUINS.iterdir())
    for file in files[first:] + files[:first]:
        mirror.update(Wanted())
        assert held(mirror.folder / "p") == [1]
        store.put(f"p/2/{file.name}", file)
    assert not mirror.update(Wanted()).incomplete
    assert held(mirror.folder / "p") == [2]
    assert open_version(mirror.folder / "p" / "2").name == "penguins"


def test_a_replaced_version_stays_as_it_was_until_the_new_one_is_whole(store, mirror):
    store.copy(FASHION, "p/1")
    mirror.update(Wanted())
    for file in sorted(PENGUINS.iterdir()):
        mirror.update(Wanted())
        assert open_bundle(mirror.folder / "p").name == "fashion"
        store.put(f"p/1/{file.name}", file)
    mirror.update(Wanted())
    assert open_bundle(mirror.folder / "p").name == "penguins"
    assert not (mirror.folder / "p" / "1" / "exemplars.zip").exists()


def test_side_files_and_deletions_are_followed(store, mirror):
    for key in ("p/1", "p/2", "q/1"):
        store.copy(PENGUINS, key)
    names = ("pinned-version", "card-1.html", "promotions.json", "notes.txt")
    for text, name in itertools.product((b"2", b"1"), names):
        store.put(f"p/{name}", text)
        mirror.update(Wanted(5))
        assert (mirror.folder / "p" / name).read_bytes() == text
    store.delete(*store.names("p/2"), *store.names("q"), *(f"p/{name}" for name in names))
    mirror.update(Wanted(5))
    left = [path.relative_to(mirror.folder) for path in mirror.folder.rglob("*")]
    assert {path.parts[:2] for path in left} == {("p",), ("p", "1")}
    assert list(mirror.folder.parent.iterdir()) == [mirror.folder]


def test_a_poll_is_one_request_even_with_a_damaged_version(store, mirror, relay):
    store.copy(PENGUINS, "p/1")
    store.copy(PENGUINS, "p/2")
    store.put("p/2/model.onnx", b"damaged")
    store.put("p/card-1.html", b"card")
    mirror.update(Wanted())
    relay.requests.clear()
    (problem,) = mirror.update(Wanted()).incomplete.values()
    assert "model.onnx doesn't match" in str(problem)
    assert len(relay.requests) == 1


def test_a_copy_that_was_cleaned_away_is_made_again(store, mirror):
    store.copy(PENGUINS, "p/1")
    store.put("p/pinned-version", b"1")
    mirror.update(Wanted())
    shutil.rmtree(mirror.folder.parent)
    mirror.update(Wanted())
    assert open_bundle(mirror.folder / "p").version == 1
    assert (mirror.folder / "p" / "pinned-version").exists()


def test_a_download_that_fails_holds_up_no_rollback_and_evicts_nothing(store, mirror, relay):
    for version in (1, 2):
        store.copy(PENGUINS, f"p/{version}")
    mirror.update(Wanted())
    store.copy(PENGUINS, "p/3")
    store.put("p/pinned-version", b"1")
    relay.answer = lambda method, path: "/p/3/" in path and DENIED
    assert len(mirror.update(Wanted()).failures) == 1
    assert (open_bundle(mirror.folder / "p").version, held(mirror.folder / "p")) == (1, [1, 2])


def test_keys_and_manifests_cant_name_a_file_outside_the_copy(store, mirror, tmp_path):
    store.copy(PENGUINS, "p/1")
    shutil.copytree(PENGUINS, odd := tmp_path / "odd")
    edit_manifest(odd, files={"../../../escaped": "0"})
    store.copy(odd, "p/2")
    assert list(mirror.update(Wanted()).incomplete) == [("p", "2")]
    assert not list(tmp_path.rglob("escaped"))

    entry = Entry(1, None, None)
    keys = ["../1/manifest.json", "/1/manifest.json", "p/1/manifest.json", "p/..", "p/a\\..\\b"]
    models = find_stored_models({tuple(key.split("/")): entry for key in [*keys, "p/1", "p/7"]})
    assert [(name, model.side_files) for name, model in models.items()] == [(("p",), {})]


def test_a_key_that_the_library_cant_list_is_named(relay):
    one = "<Key>a/../b</Key><Size>1</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
    listing = f"<ListBucketResult><Contents>{one}</Contents></ListBucketResult>"
    relay.answer = lambda method, path: (200, listing.encode())
    with pytest.raises(StoreError, match=r'"a/\.\./b".*delete or rename'):
        conceptserve.load("s3://bucket/a")
