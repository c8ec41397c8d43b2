"""Commands work on a temporary copy of a store's model, and send their changes back."""

# ruff: noqa: F811

import gc
import json
import shutil
from pathlib import Path

import pytest

import conceptserve
from conceptserve.bundle.reading import open_bundle, open_version
from conceptserve.bundle.versions import write_pin
from conceptserve.errors import BundleError
from conceptserve.stores.copies import as_given, local_copy
from conceptserve.stores.failures import ConflictError
from object_stores import PENGUINS, held, relay, run, s3_port, store  # noqa: F401
from servers import fetch, serving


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


def test_a_log_is_verified_against_the_versions_that_it_names(store, tmp_path, penguin_rows):
    for version in range(1, 5):
        store.copy(PENGUINS, f"p/{version}")
    log, rows = tmp_path / "log", tmp_path / "rows.json"
    shutil.copytree(PENGUINS, tmp_path / "models" / "p" / "2")
    with serving(tmp_path / "models", decision_log=log) as server:
        assert fetch(server, "/v1/models/p:predict", {"input": {"row": penguin_rows[0]}}).json
    rows.write_text(json.dumps(penguin_rows[0]))
    report = run("verify", log, "--models", store.url, "--inputs", rows)
    assert "1 records checked, and 1 of them run again from their inputs. Problems: none" in report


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
