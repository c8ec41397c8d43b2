"""True outcomes: storing them, and the accuracy that they give."""

import asyncio
import json
import math
import os
import shutil
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial

import pytest

from conceptserve import AsyncClient, Client, InvalidInputError, NotFoundError, UnavailableError
from conceptserve.decisions import indexing, ledger
from conceptserve.decisions.ledger import Ledger
from conceptserve.decisions.outcomes import Answerer
from conceptserve.protocol.feedback_requests import parse_feedback
from conceptserve.v1 import prediction_pb2 as pb
from servers import edit_manifest, eventually, fetch, metric, serve_command
from test_reloads import add_version, command, wait_for_version, watching


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "decisions.jsonl"


def score(server):
    return [metric(server, f"feedback_{name}", version="1") for name in ("correct", "outcomes")]


def test_an_outcome_counts_once_after_a_restart_and_can_be_corrected(directory, log, penguin_rows):
    model = directory / "penguins"
    with watching(model, decision_log=log) as (server, client):
        first, second = (client.predict("penguins", penguin_rows[0]) for _ in range(2))
        assert client.feedback("penguins", first.request_id, label=" adelie").correct
    log.rename(rotated := log.with_suffix(".1"))
    add_version(model, 2)
    with watching(model, decision_log=log) as (server, client):
        assert score(server) == [1, 1]
        body = {"requestId": second.request_id, "label": "Gentoo"}
        for _ in range(2):
            reply = fetch(server, "/v1/models/penguins:feedback", body).json
            assert reply == {"model": "penguins", "version": 1, "correct": False, "replaced": False}
        assert score(server) == [1, 2]
        assert metric(server, "feedback_accuracy") == 0.5

        async def correct():
            async with AsyncClient(server.grpc) as other:
                return await other.feedback("penguins", second.request_id, label="Adelie")

        assert asyncio.run(correct()).replaced
        assert score(server) == [2, 2]
        assert "Problems: none" in command("verify", *log.parent.iterdir(), "--models", model)
    assert len(rotated.read_text().splitlines()) == 2
    assert ledger.ledger_path(log).stat().st_mode & 0o077 == 0


def test_a_version_may_be_deleted_before_its_outcome_arrives(directory, log, penguin_rows):
    with watching(model := directory / "penguins", decision_log=log) as (_, client):
        client.predict("penguins", penguin_rows[0], request_id="early")
        add_version(model, 2), shutil.rmtree(model / "1")
        wait_for_version(client, 2)
        assert client.feedback("penguins", "early", label="Adelie").version == 1


def test_an_index_is_the_position_in_the_whole_batch_or_stream(directory, log, penguin_rows):
    with watching(directory / "penguins", decision_log=log) as (server, client):
        rows = [penguin_rows[0]] * 1100
        rows[1050] = {}
        batch = client.predict_batch("penguins", rows)
        for index in (0, 1023, 1024, 1099):
            for request_id in (batch[0].request_id, batch[index].request_id):
                client.feedback("penguins", request_id, index=index, label="Adelie")
        assert score(server) == [4, 4]
        with pytest.raises(NotFoundError, match="index: got 1050"):
            client.feedback("penguins", batch[0].request_id, index=1050, label="Adelie")
        with pytest.raises(InvalidInputError, match="index: got none"):
            client.feedback("penguins", batch[0].request_id, label="Adelie")
        list(client.predict_stream("penguins", rows[:3], request_id="s"))
        client.feedback("penguins", "s+2", label="Adelie")
        assert client.feedback("penguins", "s", index=2, label="Gentoo").replaced
        assert client.feedback("penguins", "s+2", index=2, label="Adelie").replaced


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ({"label": 6}, {"label": "6"}),
        ({"label": 6.0}, {"label": "6"}),
        ({"label": True}, {"label": "True"}),
        ({"labels": ["dear", 2]}, {"labels": {"values": ["dear", "2"]}}),
        ({"labels": {"values": ["dear"]}}, {"labels": {"values": ["dear"]}}),
        ({"labels": []}, {"labels": {}}),
        ({"value": 0, "label": None}, {"value": 0}),
    ],
)
def test_json_takes_an_outcome_as_a_client_does(outcome, expected):
    body = json.dumps({"requestId": "a", **outcome}).encode()
    assert parse_feedback(body) == pb.FeedbackRequest(request_id="a", **expected)


@pytest.mark.parametrize(
    "outcome", [{"label": ["a"]}, {"labels": [None]}, {"labels": "a"}, {"label": "a", "value": 1}]
)
def test_json_refuses_an_outcome_of_another_shape(outcome):
    with pytest.raises(InvalidInputError, match=r"the body: .*expected JSON like"):
        parse_feedback(json.dumps({"requestId": "a", **outcome}).encode())


def test_mistakes_get_clear_errors(directory, log, penguin_rows):
    row = penguin_rows[0]
    with watching(directory / "penguins") as (_, client):
        reply = client.predict("penguins", row)
        with pytest.raises(InvalidInputError, match=r"no decision log.*--decision-log"):
            client.feedback("penguins", reply.request_id, label="Adelie")
    with watching(directory / "penguins", decision_log=log) as (server, client):
        for request_id, mass in (("a", 1), ("a", 1), ("reused", 1), ("reused", 2)):
            client.predict("penguins", row | {"body_mass_g": mass}, request_id=request_id)
        for request_id, outcome, words in [
            ("a", {"label": "Emperor"}, "got 'Emperor'; expected a class.*'Gentoo'"),
            ("a", {"value": 1}, "got 'value'; expected 'label'"),
            ("a", {}, "got no outcome"),
            ("a", {"label": "Adelie", "index": -1}, "an index from 0 up"),
            ("", {"label": "Adelie"}, "request_id: got ''"),
            ("my id", {"label": "Adelie"}, "with no spaces.*x-request-id"),
            ("reused", {"label": "Adelie"}, "used for different inputs"),
        ]:
            with pytest.raises(InvalidInputError, match=words):
                client.feedback("penguins", request_id, **outcome)
        with pytest.raises(NotFoundError, match="got 'b', and this server has no such decision"):
            client.feedback("penguins", "b", label="Adelie")
        for body in (b"[]", b"\xff", b'{"label": 1}', b'{"requestId": "a"}', b"{" * 300_000):
            assert fetch(server, "/v1/models/penguins:feedback", body).status == 400
        client.feedback("penguins", "a", label="Adelie")  # a retried request is one decision
        assert score(server)[1] == 1


def test_any_worker_takes_an_outcome_and_they_report_one_total(directory, log, penguin_rows):
    def is_indexed(reply):
        """Another worker waits only a second for that, and a busy machine may take longer."""
        with suppress(sqlite3.OperationalError):  # until the first decision, there is no table
            return path.exists() and reply.request_id in awaited(path)

    flags = ["--workers=2", f"--decision-log={log}", "--device=cpu"]
    path = ledger.ledger_path(log)
    with serve_command(directory / "penguins", *flags) as (process, server, _):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        with Client(server.grpc, connections=8) as client:
            for label in ["Adelie"] * 6 + ["Gentoo"] * 2:
                reply = client.predict("penguins", penguin_rows[0])
                eventually(partial(is_indexed, reply))
                for _ in range(2):
                    client.feedback("penguins", reply.request_id, label=label)
        eventually(lambda: score(server) == [6, 8])  # a slow worker's gauges come in a later scrape
        process.terminate()
        assert process.wait(60) == 0


def test_an_outcome_waits_for_another_worker_to_index_its_decision(
    directory, log, penguin_rows, monkeypatch
):
    model, record, other = directory / "penguins", Ledger.record, ExitStack()

    def too_early(*arguments):
        with other:  # which then stops, and so writes its index
            return record(*arguments)

    monkeypatch.setattr(indexing, "_FLUSH_SECONDS", 3600)
    monkeypatch.setattr(Ledger, "record", too_early)
    with watching(model, decision_log=log) as (_, client), other:
        _, answering = other.enter_context(watching(model, decision_log=log))
        reply = answering.predict("penguins", penguin_rows[0])
        assert client.feedback("penguins", reply.request_id, label="Adelie").correct


def answerer(task, classes, positive="", rest=()):
    return Answerer("m", 1, "hash", task, classes, positive, rest)


@pytest.fixture
def book(tmp_path):
    with closing(Ledger(tmp_path / "ledger")) as opened:
        yield opened


def test_correcting_a_wild_number_restores_the_errors(book):
    book.add({answerer("regression", ("price",)): [(name, 0, name, [10.0]) for name in "ab"]}, 100)
    assert book.record("m", "a", None, "value", 13.0).error == -3
    book.record("m", "b", None, "value", 1e30)
    book.record("m", "b", None, "value", 6.0)
    assert book.totals()[0][3:] == (True, 2, 0, 7, 25)
    with pytest.raises(InvalidInputError, match="value: got nan"):
        book.record("m", "a", None, "value", math.nan)


def test_a_later_call_of_a_batch_is_found_without_its_first(book):
    """The first may have gone to another replica, or have been forgotten."""
    entries = [(name, i, "", ["xy"[i]]) for name in ("job+64", "mine+1") for i in range(2)]
    book.add({answerer("classification", ("x", "y")): entries}, 100)
    assert book.record("m", "job+64", 65, "label", "y").correct
    assert book.record("m", "mine+1", 1, "label", "y").correct  # a caller's own id
    with pytest.raises(NotFoundError, match="index: got 66"):
        book.record("m", "job+64", 66, "label", "y")


def test_labels_are_right_as_a_set(book):
    entries = [("a", 0, "", [("y", "x")]), ("b", 0, "", [()])]
    book.add({answerer("multilabel", ("x", "y")): entries}, 100)
    assert book.record("m", "a", None, "labels", ["X", "y", "y"]).correct
    assert not book.record("m", "a", None, "labels", ["x"]).correct
    assert book.record("m", "b", None, "labels", []).correct


def test_any_class_but_the_positive_one_counts_as_the_other(book):
    model = answerer("classification", ("not x", "x"), "x", ("y", "z"))
    book.add({model: [("a", 0, "", ["not x"])]}, 100)
    assert book.record("m", "a", None, "label", "z").correct
    assert ledger.read_outcomes(book.path)[0].outcome == "z"


def test_only_old_decisions_without_an_outcome_are_forgotten(book):
    model = answerer("classification", ("x", "y"))
    book.add({model: [(name, 0, "", ["x"]) for name in "ab"]}, 100)
    book.record("m", "a", None, "label", "x")
    book.add({model: [(name, 0, "", ["x"]) for name in "cd"]}, 2)
    assert all(book.record("m", name, None, "label", "x").correct for name in "acd")
    with pytest.raises(NotFoundError):
        book.record("m", "b", None, "label", "x")


def awaited(path):
    with closing(sqlite3.connect(path)) as database:
        return [
            name for (name,) in database.execute("SELECT request_id FROM decisions ORDER BY id")
        ]


def test_a_smaller_window_forgets_the_backlog(book):
    model = answerer("classification", ("x", "y"))
    book.add({model: [(name, 0, "", ["x"]) for name in "abcdef"]}, 100)
    book.add({model: [("g", 0, "", ["x"])]}, 2)
    assert awaited(book.path) == ["f", "g"]


def test_the_index_stops_growing_before_it_fills_the_disk(log, monkeypatch, caplog):
    model, usage = answerer("classification", ("x", "y")), shutil.disk_usage(log.parent)
    with closing(indexing.Index(log, None, lambda *_: None)) as index:
        for name in "abcde":
            if name == "d":
                monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
            index.add({"request_id": name, "index": 0, "input_sha256": "", "label": "x"}, model)
            index.flush()
    assert awaited(index.path) == ["c", "d", "e"]
    assert caplog.text.count("the disk is filling") == 1


@pytest.mark.parametrize("case", ["--feedback-window 0", "isn't a file", "network folder"])
def test_the_log_works_without_an_index(case, directory, log, penguin_rows, monkeypatch, tmp_path):
    settings = {"feedback_window": 0} if "window" in case else {}
    if "network" in case:
        device = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
        (mounts := tmp_path / "mounts").write_text(f"9 1 {device} / /logs rw - nfs4 host:/ rw")
        monkeypatch.setattr(indexing, "_MOUNTS", mounts)
        log.touch()
        assert not indexing.why_no_index(log, 1000)
    elif "file" in case:
        os.mkfifo(log)
    with (
        os.fdopen(os.open(log, os.O_CREAT | os.O_RDWR), "rb", buffering=0) as file,
        watching(directory / "penguins", decision_log=log, **settings) as (_, client),
    ):
        reply = client.predict("penguins", penguin_rows[0])
        assert json.loads(eventually(file.readline))["request_id"] == reply.request_id
        with pytest.raises(InvalidInputError, match=case):
            client.feedback("penguins", reply.request_id, label="Adelie")
    assert list(log.parent.iterdir()) == [log]


def test_a_stuck_or_unwritable_index_holds_up_no_record(directory, log, penguin_rows, monkeypatch):
    entered, release, add = threading.Event(), threading.Event(), Ledger.add

    def stuck(*arguments, **options):
        entered.set()
        assert release.wait(120)
        add(*arguments, **options)

    monkeypatch.setattr(Ledger, "add", stuck)
    ledger.ledger_path(log).mkdir()
    with watching(directory / "penguins", decision_log=log) as (server, client):
        try:
            for _ in range(2):
                reply = client.predict("penguins", penguin_rows[0])
                assert entered.wait(60)
            eventually(lambda: len(log.read_text().splitlines()) == 2)
        finally:
            release.set()
        eventually(lambda: metric(server, "decision_log_records_total", outcome="unindexed") == 2)
        with pytest.raises(UnavailableError, match="can't be stored"):
            client.feedback("penguins", reply.request_id, label="Adelie")


@pytest.mark.parametrize("pattern", ["*", "*.sqlite"])
def test_outcomes_go_to_a_new_ledger_if_it_is_deleted(pattern, directory, log, penguin_rows):
    with watching(directory / "penguins", decision_log=log) as (server, client):
        for label in ("Adelie", "Gentoo"):
            for file in list(log.parent.glob(pattern)):
                file.unlink()
            reply = client.predict("penguins", penguin_rows[0])
            client.feedback("penguins", reply.request_id, label=label)
            assert score(server) == [label == "Adelie", 1]
    assert [one.outcome for one in ledger.read_outcomes(ledger.ledger_path(log))] == ["Gentoo"]


def test_a_reused_number_starts_a_new_score(directory, log, penguin_rows):
    with watching(model := directory / "penguins", decision_log=log) as (server, client):
        client.predict("penguins", penguin_rows[0], request_id="old")
        client.feedback("penguins", "old", label="Adelie")
        edit_manifest(model / "1", classes=["A", "B", "C"])
        eventually(lambda: score(server) == [None, None])
        client.predict("penguins", penguin_rows[0], request_id="new")
        client.feedback("penguins", "new", label="B")
        assert score(server) == [0, 1]
