"""Models and versions that come and go while the server runs."""

import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

import conceptserve
from conceptserve import Client, InvalidInputError, NotFoundError
from conceptserve.cli.app import app
from conceptserve.predictor import Predictor
from conceptserve.server.models import versions as loading
from servers import edit_manifest, eventually, held, metric, probe, serving


@contextmanager
def watching(directory, **settings):
    with (
        serving(directory, poll_seconds=0.02, **settings) as server,
        Client(server.grpc, retries=0) as client,
    ):
        yield server, client


def add_version(model, version, damage=lambda bundle: None):
    """Its classes are A, B and C, with the version after each."""
    draft = shutil.copytree(model / "1", model / ".draft")
    edit_manifest(draft, classes=[f"{name}{version}" for name in "ABC"])
    damage(draft)
    return draft.rename(model / str(version))


def wait_for_version(client, version, model="penguins"):
    eventually(lambda: (model, version) in [(m.name, m.version) for m in client.list_models()])


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_a_call_finishes_on_its_old_version_which_is_then_freed(
    directory, penguin_rows, monkeypatch
):
    alive, construct = weakref.WeakSet(), Predictor.__init__
    monkeypatch.setattr(
        Predictor, "__init__", lambda s, *a, **k: alive.add(s) or construct(s, *a, **k)
    )
    with watching(directory / "penguins") as (server, client), ThreadPoolExecutor(1) as pool:
        with held(monkeypatch, "penguins") as batches:
            begun = pool.submit(client.predict_batch, "penguins", penguin_rows * 3)
            eventually(lambda: batches)
            add_version(directory / "penguins", 2)
            wait_for_version(client, 2)
        assert {(p.version, p.label in "Adelie Gentoo Chinstrap") for p in begun.result()} == {
            (1, True)
        }
        eventually(lambda: [predictor.bundle.version for predictor in alive] == [2])
        assert client.predict("penguins", penguin_rows[0]).label == "A2"
        assert metric(server, "model_info") == metric(server, "model_info", version="2") == 1


@pytest.mark.parametrize(
    ("reason", "damage"),
    [
        ("incomplete", lambda b: (b / "manifest.json").unlink()),
        ("checksum", lambda b: (b / "model.onnx").write_bytes(b"half")),
        ("format", lambda b: edit_manifest(b, format_version=99)),
        ("manifest", lambda b: edit_manifest(b, files={"/etc/name": ""})),
        ("replay", lambda b: edit_manifest(b, fixed_relevances=True)),
    ],
)
def test_a_broken_version_is_reported_and_goes_live_once_it_is_fixed(
    directory, caplog, reason, damage
):
    model = directory / "penguins"
    with watching(directory) as (server, client):
        broken = add_version(model, 2, damage)
        (rejection,) = eventually(client.list_rejections)
        assert (rejection.model, rejection.version, rejection.reason) == ("penguins", 2, reason)
        assert "/" not in rejection.message
        assert metric(server, "rejected_versions", version="2", reason=reason) == 1
        assert (client.get_model("penguins").version, probe(server, "readyz")) == (1, 200)
        assert rejection.message in command("models", "--server", server.grpc)
        with pytest.raises(NotFoundError, match="version 2 of 'penguins' is not served"):
            client.get_model("penguins", version=2)
        assert caplog.text.count(f"not serving {broken}") == 1

        shutil.copytree(model / "1", broken, dirs_exist_ok=True)
        wait_for_version(client, 2)
        # It may go live before the copy ends, and a file that is half copied is then reported.
        eventually(
            lambda: (client.list_rejections(), metric(server, "rejected_versions")) == ([], None)
        )


def test_any_version_on_disk_can_be_named_and_few_stay_in_memory(
    directory, penguin_rows, monkeypatch
):
    for version in range(2, 6):
        add_version(directory / "penguins", version)
    with watching(directory / "penguins", max_versions=2) as (server, client):
        assert client.get_model("penguins").versions == (1, 2, 3, 4, 5)
        for version in (2, 3, 4, 2, 5):
            assert (
                client.predict("penguins", penguin_rows[0], version=version).label == f"A{version}"
            )
            assert metric(server, "model_info") == 2
        with pytest.raises(NotFoundError, match="got 6; 'penguins' has 5, 4, 3, 2, 1"):
            client.get_model("penguins", version=6)
        monkeypatch.setattr(loading, "_IDLE_SECONDS", 0)
        eventually(lambda: metric(server, "model_info") == 1)


def test_a_rollback_holds_until_it_is_released(directory):
    model = directory / "penguins"
    add_version(model, 2), add_version(model, 4)
    add_version(model, 3, lambda bundle: (bundle / "model.onnx").unlink())
    with watching(directory) as (server, client):
        assert "pinned at version 2" in command("rollback", model)
        wait_for_version(client, 2)
        add_version(model, 5)
        eventually(lambda: 5 in client.get_model("penguins").versions)
        listing = json.loads(command("models", "--server", server.grpc, "--json"))
        assert [(m["version"], m["pinned_version"]) for m in listing["models"]] == [(1, 0), (2, 2)]
        assert conceptserve.load(model, device="cpu").get_model().version == 2

        command("rollback", model)
        wait_for_version(client, 1)
        with pytest.raises(InvalidInputError, match="no valid version before version 1"):
            command("rollback", model)
        with pytest.raises(conceptserve.BundleError, match=r"can't read model\.onnx"):
            command("rollback", model, "--to", 3)

        (model / "pinned-version").write_text("one")
        assert eventually(client.list_rejections)[0].reason == "pin"
        assert client.get_model("penguins").version == 1
        command("rollback", model, "--release")
        wait_for_version(client, 5)


def test_models_are_added_and_removed_but_a_lost_volume_unloads_none(directory, garment, caplog):
    with watching(directory) as (server, client):
        shutil.copytree(directory / "penguins", directory / "birds")
        wait_for_version(client, 1, "birds")
        shutil.rmtree(directory / "penguins")
        eventually(lambda: [m.name for m in client.list_models()] == ["birds", "fashion"])
        eventually(lambda: metric(server, "requests_total", model="penguins") is None)

        exemplars = client.get_concept("fashion", 0)
        directory.rename(directory.with_name("gone"))
        eventually(lambda: "keeping the models that are loaded" in caplog.text)
        assert client.predict("fashion", garment).version == 1
        assert client.get_concept("fashion", 0) == exemplars


@pytest.mark.parametrize("within", ["", "penguins", "penguins/1"])
def test_a_swapped_link_is_followed_even_to_the_same_version(
    directory, tmp_path, penguin_rows, within
):
    """Kubernetes and git-sync update a volume by replacing one link."""
    other = shutil.copytree(directory, tmp_path / "other")
    edit_manifest(other / "penguins" / "1", classes=["A", "B", "C"])
    (tmp_path / "current").symlink_to(directory / within)
    with watching(tmp_path / "current") as (_, client):
        assert client.predict("penguins", penguin_rows[0]).label == "Adelie"
        (tmp_path / "next").symlink_to(other / within)
        (tmp_path / "next").replace(tmp_path / "current")
        eventually(lambda: client.predict("penguins", penguin_rows[0]).label == "A")


def test_the_server_writes_nothing_in_its_directory(directory, garment):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}

    before = listing()
    with watching(directory) as (_, client):
        client.predict("fashion", garment), client.get_concept("fashion", 0)
    assert listing() == before


def test_a_staging_copy_beside_the_versions_of_one_model_does_not_unload_it(directory):
    model = directory / "penguins"
    shutil.copytree(model / "1", model / "2.tmp")
    (model / "latest").symlink_to("1")
    with watching(model) as (_, client):
        assert [(m.name, m.version) for m in client.list_models()] == [("penguins", 1)]
        (model / "2.tmp").rename(model / "2")
        wait_for_version(client, 2)


def test_exemplars_outlast_their_file_being_overwritten(directory):
    model = conceptserve.load(directory / "fashion")
    before = model.get_concept(0)
    (directory / "fashion" / "1" / "exemplars.zip").write_bytes(b"other")
    assert model.get_concept(0) == before
