"""Promoting versions, aliases, and candidates on trial."""

import json
import logging
import shutil
import threading

import pytest

import conceptserve
from conceptserve import BundleError, Candidate, InvalidInputError, NotFoundError
from conceptserve.drafts import replacing
from conceptserve.predictor import Predictor
from servers import edit_manifest, eventually, fetch, metric
from test_reloads import add_version, command, wait_for_version, watching


@pytest.fixture
def model(directory):
    return directory / "penguins"


def wait_for_candidate(client, candidate):
    eventually(lambda: client.get_model("penguins").candidate == candidate)


def compared(server, outcome):
    return metric(server, "comparisons_total", model="penguins", outcome=outcome) or 0


def test_a_new_version_waits_once_the_model_has_been_promoted(model, caplog):
    caplog.set_level(logging.INFO, "conceptserve")
    with watching(model) as (server, client):
        add_version(model, 2)
        wait_for_version(client, 2)
        assert "version 2 is the default" in command("promote", model, 2)
        add_version(model, 3), add_version(model, 4)
        eventually(lambda: metric(server, "waiting_versions") == 2)
        assert client.get_model("penguins").version == 2
        assert "penguins version 4 is waiting" in caplog.text
        assert "waiting to be promoted: 4, 3" in command("models", "--server", server.grpc)

        command("promote", model, 4)
        wait_for_version(client, 4)
        assert (model / "pinned-version").read_text() == "4\n"  # all that an older server reads
        assert conceptserve.load(model, device="cpu").get_model().version == 4
        assert "pinned at version 2" in command("rollback", model)  # 3 was never live
        assert "pinned at version 1" in command("rollback", model)
        command("rollback", model, "--release")
        wait_for_version(client, 4)
        assert sorted(path.name for path in model.iterdir() if path.name[0] != "c") == [*"1234"]


@pytest.mark.parametrize("is_repeated", [False, True])
def test_an_interrupted_promotion_can_still_be_rolled_back(model, monkeypatch, is_repeated):
    def interrupt(*_):
        raise InvalidInputError("interrupted")

    for version in range(2, 6):
        add_version(model, version)
    command("promote", model, 1), command("promote", model, 3)
    with monkeypatch.context() as patch:
        patch.setattr("conceptserve.cli.promote.write_promotions", interrupt)
        with pytest.raises(InvalidInputError, match="interrupted"):
            command("promote", model, 5)
    assert (model / "pinned-version").read_text() == "5\n"
    if is_repeated:
        command("promote", model, 5)
    assert "pinned at version 3" in command("rollback", model)
    assert "pinned at version 1" in command("rollback", model)


def test_a_damaged_default_falls_back_only_to_a_version_that_was_live(model):
    add_version(model, 2), add_version(model, 3)
    command("promote", model, 1), command("promote", model, 3)
    (model / "3" / "model.onnx").unlink()
    with watching(model) as (_, client):
        assert client.get_model("penguins").version == 1
    with pytest.raises(BundleError, match=r"can't read model\.onnx"):
        command("promote", model, 3, "--alias", "broken")


@pytest.mark.parametrize("how", [[], ["--alias=audited"], ["--share=0.5"]])
def test_a_new_version_doesnt_take_a_deleted_ones_promotion(model, how):
    command("promote", model, 1), add_version(model, 2), command("promote", model, 2, *how)
    shutil.rmtree(model / "2")
    command("rename", model / "1", 0, "first")
    assert sorted(path.name for path in model.iterdir() if path.is_dir()) == ["1", "3"]


def test_an_alias_works_on_each_transport_and_stays_loaded(model, penguin_rows):
    add_version(model, 2), add_version(model, 3)
    row = penguin_rows[0]
    with watching(model, max_versions=1) as (server, client):
        command("promote", model, 2, "--alias", "old")
        assert client.predict("penguins@old", row).label == "A2"  # with no wait for a scan
        assert client.predict("penguins", row).version == 3
        assert metric(server, "model_info") == metric(server, "alias_version", alias="old") == 2
        assert [one.version for one in client.predict_stream("penguins@old", [row])] == [2]
        reply = fetch(server, "/v1/models/penguins@old:predict", {"input": {"row": row}}).json
        assert (reply["model"], reply["version"]) == ("penguins", 2)
        assert fetch(server, "/v1/models").json["models"][0]["aliases"] == {"old": 2}
        assert fetch(server, "/v2/models/penguins@old/ready").status == 200
        assert metric(server, "requests_total", model="penguins") == metric(
            server, "requests_total"
        )
        for where in (["penguins@old", "--server", server.grpc], [f"{model}@old"]):
            assert '"version": 2' in command("predict", *where, json.dumps(row), "--json")
        command("promote", model, "--remove-alias", "old")
        eventually(lambda: metric(server, "model_info") == 1)
        with pytest.raises(NotFoundError, match="'penguins@old'; 'penguins' has no aliases"):
            client.predict("penguins@old", row)


def test_a_split_batch_stays_on_its_version_when_the_alias_moves(model, penguin_rows):
    add_version(model, 2), command("promote", model, 1, "--alias", "mine")

    def rows():
        yield from [penguin_rows[0]] * 1100
        command("promote", model, 2, "--alias", "mine")
        eventually(lambda: client.get_model("penguins@mine").version == 2)
        yield from [penguin_rows[0]] * 1100

    with watching(model) as (_, client):
        assert {one.version for one in client.predict_batch("penguins@mine", rows())} == {1}


def test_a_damaged_file_changes_nothing_that_is_served(model):
    add_version(model, 2)
    command("promote", model, 1, "--alias", "old")
    with watching(model) as (_, client):
        with replacing(model / "promotions.json") as draft:  # an empty file has another message
            draft.write_text('{"aliases": {"old": "one"}}')
        assert "invalid at aliases" in eventually(client.list_rejections)[0].message
        assert client.get_model("penguins@old").version == 1
        command("rollback", model, "--to", 1)
        wait_for_version(client, 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([7], "VERSION: got 7; expected one of 1"),
        ([1, "--alias", "a@b"], "expected a letter"),
        ([1, "--share", 10], "such as 0.1"),
        ([1, "--shadow"], "the default already"),
        (["--shadow"], "got no VERSION"),
        (["--remove-alias", "x"], "has no aliases"),
    ],
)
def test_a_mistake_changes_no_file(model, arguments, words):
    before = sorted(model.iterdir())
    with pytest.raises(InvalidInputError, match=words):
        command("promote", model, *arguments)
    assert sorted(model.iterdir()) == before


def test_a_rollback_with_nowhere_to_go_says_how_to_end_a_shadow(model):
    add_version(model, 2)
    command("promote", model, 1), command("promote", model, 2, "--shadow")
    with pytest.raises(InvalidInputError, match=r"no valid version before version 1.*--end-trial"):
        command("rollback", model)


def test_a_share_follows_the_request_id_until_a_rollback(model, penguin_rows):
    command("promote", model, 1), add_version(model, 2)

    def taken(**options):
        ids = (f"id{number}" for number in range(100))
        replies = (
            client.predict("penguins", penguin_rows[0], request_id=i, **options) for i in ids
        )
        return {reply.request_id for reply in replies if reply.version == 2}

    with watching(model) as (server, client):
        command("promote", model, 2, "--share", 0.2)
        wait_for_candidate(client, Candidate(version=2, share=0.2, shadow=False))
        few = taken()
        assert 10 < len(few) < 30
        eventually(lambda: compared(server, "disagreed") + compared(server, "dropped") == len(few))
        assert taken() == few
        assert not taken(version=1)
        command("promote", model, 2, "--share", 1)
        wait_for_candidate(client, Candidate(version=2, share=1, shadow=False))
        assert len(taken()) == 100
        assert client.get_model("penguins").version == 1
        assert "trial of version 2 has ended" in command("rollback", model)
        wait_for_candidate(client, None)
        assert not taken()


def test_a_shadow_counts_disagreements_and_leaves_no_other_trace(model, penguin_rows, tmp_path):
    command("promote", model, 1)
    classes = json.loads((model / "1" / "manifest.json").read_text())["classes"]
    edit_manifest(shutil.copytree(model / "1", model / "2"), classes=[*classes[:2], "Other"])
    command("promote", model, 2, "--shadow")
    rows = list(conceptserve.load(model)._predictor.samples)
    with watching(model, decision_log=(log := tmp_path / "log")) as (server, client):
        labels = [one.label for one in client.predict_batch("penguins", rows)]
        client.predict_batch("penguins", [{}, penguin_rows[0]])
        client.predict("penguins", penguin_rows[0], version=1)
        total, differing = len(rows) + 1, labels.count(classes[2])
        eventually(lambda: compared(server, "agreed") == total - differing)
        assert eventually(lambda: compared(server, "disagreed")) == differing
        assert metric(server, "predictions_total") == metric(server, "batch_size_sum") == total + 1
    assert [json.loads(line)["version"] for line in log.open()] == [1] * (total + 1)


def test_a_stuck_or_failing_shadow_holds_up_no_call(model, penguin_rows, monkeypatch):
    command("promote", model, 1), add_version(model, 2), command("promote", model, 2, "--shadow")
    release, predict = threading.Event(), Predictor.predict

    def stuck(self, *arguments):
        if self.bundle.version == 2:
            assert release.wait(120)
            raise RuntimeError
        return predict(self, *arguments)

    with watching(model) as (server, client):
        monkeypatch.setattr(Predictor, "predict", stuck)
        try:
            assert {client.predict("penguins", penguin_rows[0]).version for _ in range(200)} == {1}
            assert compared(server, "dropped") >= 200 - 2 * 64
        finally:
            release.set()
        eventually(lambda: compared(server, "failed") + compared(server, "dropped") == 200)
