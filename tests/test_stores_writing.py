"""Commands add a model's next version to an object store."""

# ruff: noqa: F811

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import conceptserve
import conceptserve_training
from conceptserve.bundle.reading import open_bundle
from conceptserve.stores.address import address_of
from conceptserve.stores.failures import StoreError
from conceptserve.stores.store import Store
from conceptserve.stores.uploads import upload
from conceptserve_training.estimators import ConceptClassifier
from object_stores import DENIED, PENGUINS, relay, run, s3_port, store  # noqa: F401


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
