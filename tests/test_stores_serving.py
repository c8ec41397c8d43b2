"""A server follows an object store, and outlasts its outages."""

# ruff: noqa: F811

import logging
from contextlib import contextmanager

import pytest
from prometheus_client import CollectorRegistry

import conceptserve
from conceptserve import Client
from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import BundleError
from conceptserve.server.mirroring import mirroring
from conceptserve.server.settings import Settings
from conceptserve.stores.failures import OutageError, StoreError
from object_stores import DENIED, KEY_ID, PENGUINS, SECRET, held, relay, s3_port, store  # noqa: F401
from servers import eventually, metric, serve_command


@contextmanager
def following(url, **settings):
    """Yields the copy's folder, and a function that reads one of the store's metrics."""
    registry = CollectorRegistry()
    with mirroring(Settings(store=url, store_poll_seconds=0.02, **settings), registry) as local:
        yield local.directory, lambda name: registry.get_sample_value(f"conceptserve_store_{name}")


def test_workers_share_one_copy_follow_the_store_and_outlast_an_outage(store, relay, penguin_rows):
    store.copy(PENGUINS, "p/1")
    flags = ("--workers=2", "--store-poll-seconds=0.05", "--poll-seconds=0.05", "--device=cpu")
    with serve_command(store.url, *flags) as (process, server, log), Client(server.grpc) as client:
        row = {key: value for key, value in penguin_rows[0].items() if key != "species"}
        assert client.predict("p", row).version == 1
        store.copy(PENGUINS, "p/2")
        eventually(lambda: metric(server, "default_version") == 2)
        assert sum(path.endswith("model.onnx") for _, path in relay.requests) == 2

        relay.answer = lambda method, path: "drop"
        eventually(lambda: metric(server, "store_errors_total") >= 2)
        assert (metric(server, "store_up"), client.predict("p", row).version) == (0, 2)
        store.put("p/pinned-version", b"1")
        relay.answer = lambda method, path: None
        eventually(lambda: metric(server, "default_version") == 1 == metric(server, "store_up"))
        process.terminate()
        log += process.stderr.read()
        assert process.wait() == 0
    assert log.count("the connection failed") == log.count("followed again") == 1
    assert SECRET not in log
    assert KEY_ID not in log


@pytest.mark.parametrize(("path", "name"), [("/p", "penguins"), ("/p/3/", "penguins"), ("", "p")])
def test_a_url_may_name_a_bundle_a_model_or_a_directory(store, path, name):
    store.copy(PENGUINS, "p/3")
    with serve_command(store.url + path, "--device=cpu") as (process, server, _):
        assert metric(server, "default_version", model=name) == 3
        assert metric(server, "store_up") == 1
        process.terminate()
        assert process.wait() == 0


def test_serving_starts_with_a_few_versions_and_holds_no_more_than_asked(store, relay):
    for version in range(1, 21):
        store.copy(PENGUINS, f"p/{version}")
    store.copy(PENGUINS, "other/1")
    store.put("p/pinned-version", b"9")
    store.put("p/promotions.json", b'{"aliases": {"old": 3}, "history": [6]}')
    store.put("p/card-12.html", b"of a version that isn't held")
    relay.answer = lambda method, path: "/p/18/" in path and DENIED
    with following(store.url, store_versions=4, model_name="p") as (folder, read):
        assert set(held(folder / "p")) - {17} == {2, 3, 6, 9, 19, 20}
        relay.answer = lambda method, path: None
        eventually(lambda: held(folder / "p") == [2, 3, 6, 9, 17, 18, 19, 20] and read("up"))
    assert not [path for _, path in relay.requests if "card-12" in path or "/other/" in path]
    assert not folder.exists()


def test_an_incomplete_version_is_logged_once_and_counted(store, relay, caplog):
    store.copy(PENGUINS, "p/1")
    store.put("p/2/manifest.json", PENGUINS / "manifest.json")
    with caplog.at_level(logging.WARNING), following(store.url) as (folder, read):
        eventually(lambda: len(relay.requests) > 12)
        assert (read("incomplete_versions"), read("up")) == (1, 1)
        assert caplog.text.count("p/2 is incomplete: it has no 'model.onnx'") == 1
        store.copy(PENGUINS, "p/3")
        eventually(lambda: held(folder / "p") == [1, 3])
        relay.requests.clear()
        eventually(lambda: len(relay.requests) > 2)
        assert caplog.text.count("p/2 is incomplete") == 1
        store.copy(PENGUINS, "p/2")
        eventually(lambda: read("incomplete_versions") == 0)


def test_a_start_during_an_outage_needs_a_cache(store, relay, tmp_path):
    store.copy(PENGUINS, "p/1")
    with (
        following(store.url, store_cache=tmp_path) as (first, _),
        following(store.url, store_cache=tmp_path) as (second, _),
    ):
        assert first != second
    relay.requests.clear()
    with following(store.url, store_cache=tmp_path):
        assert not [path for _, path in relay.requests if path.endswith("model.onnx")]

    relay.answer = lambda method, path: (503, b"")
    with following(store.url, store_cache=tmp_path) as (folder, read):
        assert (open_bundle(folder / "p").version, read("up")) == (1, 0)
    with pytest.raises(OutageError, match=f"can't list {store.url}: .*503"), following(store.url):
        pass
    relay.answer = lambda method, path: DENIED
    with pytest.raises(StoreError, match="403"), following(store.url, store_cache=tmp_path):
        pass


def test_an_empty_prefix_and_a_wrong_secret_fail_clearly(store, monkeypatch):
    with pytest.raises(BundleError, match=f"no models in {store.url}:"), following(store.url):
        pass
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    with pytest.raises(StoreError, match="403 SignatureDoesNotMatch; check AWS_ACCESS_KEY_ID"):
        conceptserve.load(store.url)
