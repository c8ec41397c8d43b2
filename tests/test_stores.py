"""Serving from an object store and writing to one, against a real S3 server on loopback."""

import gc
import itertools
import json
import logging
import os
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pandas as pd
import pytest
from prometheus_client import CollectorRegistry
from typer.testing import CliRunner

import conceptserve
import conceptserve_training
from conceptserve import Client
from conceptserve.bundle.reading import open_bundle, open_version
from conceptserve.bundle.versions import version_folders, write_pin
from conceptserve.cli.app import app
from conceptserve.cli.demo import demo_directory
from conceptserve.errors import BundleError, ConceptServeError, InvalidInputError
from conceptserve.server.mirroring import mirroring
from conceptserve.server.settings import Settings
from conceptserve.stores.address import address_of
from conceptserve.stores.copies import as_given, local_copy
from conceptserve.stores.failures import ConflictError, OutageError, StoreError
from conceptserve.stores.layout import find_stored_models
from conceptserve.stores.mirror import Mirror, Wanted
from conceptserve.stores.store import Entry, Store
from conceptserve.stores.uploads import upload
from conceptserve_training.estimators import ConceptClassifier
from object_stores import KEY_ID, SECRET, Prefix, Relay, point_at, s3_server
from servers import edit_manifest, eventually, metric, serve_command

PENGUINS, FASHION = demo_directory() / "penguins" / "1", demo_directory() / "fashion" / "1"
DENIED = 403, f"<Error><Code>AccessDenied</Code><Key>{KEY_ID} {SECRET}</Key></Error>".encode()


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(autouse=True)
def relay(monkeypatch):
    with closing(Relay()) as relay:
        point_at(relay, monkeypatch)
        yield relay


@pytest.fixture
def store(s3_port, relay):
    relay.port = s3_port
    return Prefix(s3_port, relay)


@pytest.fixture
def mirror(store, tmp_path):
    address = address_of(store.url)
    return Mirror(Store(address), address, tmp_path / "cache" / "copy")


def held(model):
    return sorted(int(path.name) for path in version_folders(model))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@contextmanager
def following(url, **settings):
    """Yields the copy's folder, and a function that reads one of the store's metrics."""
    registry = CollectorRegistry()
    with mirroring(Settings(store=url, store_poll_seconds=0.02, **settings), registry) as local:
        yield local.directory, lambda name: registry.get_sample_value(f"conceptserve_store_{name}")


# The mirror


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


# Serving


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
    store.put("p/promotions.json", b'{"aliases": {"old": 3}, "former": [6]}')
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
    with caplog.at_level(logging.WARNING), following(store.url) as (_, read):
        eventually(lambda: len(relay.requests) > 12)
        assert (read("incomplete_versions"), read("up")) == (1, 1)
        assert caplog.text.count("p/2 is incomplete: it has no 'model.onnx'") == 1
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


# Writing


def test_concurrent_writers_take_different_numbers_and_send_the_manifest_last(store, relay):
    store.put("p/4/model.onnx", b"another tool is uploading this")
    model = address_of(store.url) / "p"
    with ThreadPoolExecutor(8) as pool:
        written = list(pool.map(lambda _: upload(Store(model), PENGUINS, model), range(8)))
    assert sorted(int(version.name) for version in written) == list(range(5, 13))
    for version in written:
        sent = [path for _, path in relay.requests if f"/p/{version.name}/" in path]
        assert [path for path in sent if ".claim" not in path][-1].endswith("manifest.json")


def test_train_export_and_revise_in_a_store(store, penguins_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = ("train", "linear", penguins_csv, "--label=species", "--name=p", "--out", store.url)
    report = run(*train)
    assert f"Wrote {store.url}/p/1," in report
    assert report.endswith(f"conceptserve serve {store.url}\n")

    model = f"{store.url}/p"
    assert run("rename", model, "0", "first") == f"Wrote {model}/2.\n"
    export = ("export", "checkpoints/p-1.safetensors", "--out", store.url, "--json")
    report = json.loads(run(*export, "--from", model))
    assert (report["bundle"], report["version"]) == (f"{model}/3", 3)
    assert report["previous"]["version"] == 2
    assert conceptserve.load(model).get_concept(0).name == "first"
    assert json.loads(run("disable", f"{model}/3", penguins_csv, "first", "--json"))["bundle"] == (
        f"{model}/4"
    )
    assert run("rename", f"{model}/1", "0", "local", "--out=here") == "Wrote here/p/1.\n"
    assert run("rename", "here/p", "0", "sent", "--out", store.url) == f"Wrote {model}/5.\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "here"]
    assert not [key for key in store.names() if ".access" in key]


def test_an_estimator_exports_to_a_store_where_its_versions_are_measured(
    store, penguins_csv, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    table, model = pd.read_csv(penguins_csv), f"{store.url}/p"
    fitted = ConceptClassifier("linear").fit(table.drop(columns="species"), table["species"])
    assert [fitted.export(store.url, "p") for _ in range(2)] == [f"{model}/1", f"{model}/2"]
    run("promote", model, 1)
    for place, version in ((model, 1), (f"{model}/2", 2)):
        assert json.loads(run("evaluate", place, penguins_csv, "--json"))["version"] == version
        said = run("audit", place, penguins_csv, "--effort=0.01")
        assert f"Wrote {model}/card-{version}.html" in said
        assert b"<html" in store.get(f"p/card-{version}.html")
    assert not list(tmp_path.iterdir())
    run("audit", f"{model}/2", penguins_csv, "--effort=0.01", "--out=here.html")
    assert (tmp_path / "here.html").is_file()
    said = run("compare", model, f"{model}/2", penguins_csv, "--split=all", "--json")
    assert json.loads(said)["flips"]["total"] == 0
    assert f"{tempfile.gettempdir()}/conceptserve-" not in said


def test_an_upload_doesnt_take_a_deleted_versions_alias(store):
    store.copy(PENGUINS, "p/1")
    store.put("p/promotions.json", b'{"aliases": {"audited": 2}}')
    model = address_of(f"{store.url}/p")
    assert upload(Store(model), PENGUINS, model) == model / 3


def test_a_revision_goes_beside_a_model_whose_folder_has_another_name(store):
    store.copy(PENGUINS, "birds/7")
    assert run("rename", f"{store.url}/birds", "0", "x") == f"Wrote {store.url}/birds/8.\n"


def test_access_is_checked_before_training(store, relay, penguins_csv, tmp_path):
    relay.answer = lambda method, path: method == "PUT" and DENIED
    with pytest.raises(StoreError, match=r"can't write .* 403 AccessDenied"):
        conceptserve_training.train("linear", penguins_csv, out=store.url, checkpoints=tmp_path)
    relay.answer = lambda method, path: method == "PUT" and (200, b"", ("ETag", '"1"'))
    with pytest.raises(StoreError, match="ignores conditional writes"):
        conceptserve_training.train("linear", penguins_csv, out=store.url, checkpoints=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failed_upload_keeps_the_version(store, relay, penguins_csv, tmp_path):
    relay.answer = lambda method, path: path.endswith("replay.npz") and DENIED
    where = {"out": store.url, "checkpoints": tmp_path}
    with pytest.raises(StoreError, match=f"kept in {tmp_path}/unsent/p/1; copy"):
        conceptserve_training.train("linear", penguins_csv, name="p", label="species", **where)
    assert open_bundle(tmp_path / "unsent" / "p").name == "p"
    assert "p/1/manifest.json" not in store.names()
    relay.answer = lambda method, path: None
    written = conceptserve_training.export(tmp_path / "p-1.safetensors", out=store.url)
    assert written == f"{store.url}/p/2"


def test_a_large_file_goes_up_in_parts_and_comes_back_whole(store, tmp_path):
    (file := tmp_path / "large").write_bytes(os.urandom(12 * 2**20))
    address = address_of(store.url) / "large"
    Store(address).write(address, file)
    assert b"".join(Store(address).chunks(address)) == file.read_bytes()


# Local copies


def test_side_files_are_written_back(store):
    for version in range(1, 7):
        store.copy(PENGUINS, f"p/{version}")
    store.put("p/card-1.html", b"isn't copied, and must stay")
    url = f"{store.url}/p"
    for pin in (4, 3):
        with local_copy(url, versions=[pin], earlier=1, write_back=True) as model:
            assert held(model) == [1, 2, 3, 4, 5, 6]
            assert open_version(model / str(pin - 1)).version == pin - 1
            assert as_given(model / "4") == f"{url}/4"
            write_pin(model, pin)
        assert store.get("p/pinned-version") == b"%d\n" % pin
        assert conceptserve.load(url).get_model().version == pin
    with local_copy(url, write_back=True) as model:
        write_pin(model, 0)
    with local_copy(f"{url}/5", write_back=True) as bundle:
        (bundle.parent / "card-5.html").write_text("new")
    assert [key for key in store.names() if key.count("/") == 1] == [
        "p/card-1.html",
        "p/card-5.html",
    ]


def test_promote_and_rollback_work_on_a_store(store):
    for version in range(1, 10):
        store.copy(PENGUINS, f"p/{version}")
    url = f"{store.url}/p"
    for arguments, default in [
        (("promote", url, 2), 2),
        (("promote", url, 4, "--alias=audited"), 2),
        (("promote", url, 8), 8),
        (("rollback", url), 2),
        (("rollback", url, "--to=5"), 5),
        (("rollback", url, "--release"), 9),
    ]:
        assert url in run(*arguments)
        assert conceptserve.load(url).get_model().version == default
    assert json.loads(store.get("p/promotions.json"))["aliases"] == {"audited": 4}


@pytest.mark.parametrize(("before", "ours"), [(b"", 1), (b"2", 1), (b"2", 0)])
def test_a_change_made_meanwhile_is_not_overwritten(store, before, ours):
    store.copy(PENGUINS, "p/1")
    if before:
        store.put("p/pinned-version", before)

    def pin():
        with local_copy(f"{store.url}/p", write_back=True) as model:
            write_pin(model, ours)
            store.put("p/pinned-version", b"3")

    with pytest.raises(ConflictError, match="run the command again"):
        pin()
    assert store.get("p/pinned-version") == b"3"


def test_an_error_in_a_copy_names_the_url_and_writes_nothing(store):
    store.copy(PENGUINS, "p/1")
    url = f"{store.url}/p"

    def pin_a_missing_version():
        with local_copy(url, write_back=True) as model:
            write_pin(model, 5)
            open_bundle(model)

    with pytest.raises(BundleError, match=f"^{url}: pinned-version"):
        pin_a_missing_version()
    assert "p/pinned-version" not in store.names()
    with pytest.raises(BundleError, match="no version 5; it has 1"), local_copy(url, versions=[5]):
        pass


def test_a_loaded_models_copy_goes_with_it(store, tmp_path, monkeypatch):
    store.copy(PENGUINS, "p/1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = conceptserve.load(Path(store.url, "p"), device="cpu")  # a Path has lost a slash
    assert list(tmp_path.iterdir())
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


# Mistakes, and the other clouds. These need no S3 server.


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
