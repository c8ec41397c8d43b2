"""True outcomes: storing them, the accuracy that they give, and the table to retrain on."""

import asyncio
import csv
import json
import math
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest

from conceptserve import AsyncClient, Client, InvalidInputError, NotFoundError
from conceptserve.bundle.reading import open_bundle
from conceptserve.decisions import ledger
from conceptserve.decisions.ledger import Ledger
from conceptserve.decisions.outcomes import Answerer
from conceptserve.inputs.registry import stored_examples
from conceptserve.tables.table import Table
from servers import eventually, fetch, metric, serve_command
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
    flags = ["--workers=2", f"--decision-log={log}", "--device=cpu"]
    with serve_command(directory / "penguins", *flags) as (process, server, _):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        with Client(server.grpc, connections=8) as client:
            for label in ["Adelie"] * 6 + ["Gentoo"] * 2:
                reply = client.predict("penguins", penguin_rows[0])
                for _ in range(2):
                    client.feedback("penguins", reply.request_id, label=label)
        assert score(server) == [6, 8]
        process.terminate()
        assert process.wait(60) == 0


def answerer(task, classes, positive="", rest=()):
    return Answerer("m", 1, "hash", task, classes, positive, rest)


@pytest.fixture
def book(tmp_path):
    with closing(Ledger(tmp_path / "ledger")) as opened:
        yield opened


def test_correcting_a_wild_number_restores_the_errors(book):
    book.add({answerer("regression", ("price",)): [(name, 0, name, [10.0]) for name in "ab"]})
    assert book.record("m", "a", None, "value", 13.0).error == -3
    book.record("m", "b", None, "value", 1e30)
    book.record("m", "b", None, "value", 6.0)
    assert book.totals()[0][2:] == (True, 2, 0, 7, 25)
    with pytest.raises(InvalidInputError, match="value: got nan"):
        book.record("m", "a", None, "value", math.nan)


def test_labels_are_right_as_a_set(book):
    book.add({answerer("multilabel", ("x", "y")): [("a", 0, "", [("y", "x")]), ("b", 0, "", [()])]})
    assert book.record("m", "a", None, "labels", ["X", "y", "y"]).correct
    assert not book.record("m", "a", None, "labels", ["x"]).correct
    assert book.record("m", "b", None, "labels", []).correct


def test_any_class_but_the_positive_one_counts_as_the_other(book):
    model = answerer("classification", ("not x", "x"), "x", ("y", "z"))
    book.add({model: [("a", 0, "", ["not x"])]})
    assert book.record("m", "a", None, "label", "z").correct
    assert book.outcomes()[0].outcome == "z"


def test_only_old_decisions_without_an_outcome_are_forgotten(book, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_AWAITED", 2)
    model = answerer("classification", ("x", "y"))
    book.add({model: [(name, 0, "", ["x"]) for name in "ab"]})
    book.record("m", "a", None, "label", "x")
    book.add({model: [(name, 0, "", ["x"]) for name in "cd"]})
    assert all(book.record("m", name, None, "label", "x").correct for name in "acd")
    with pytest.raises(NotFoundError):
        book.record("m", "b", None, "label", "x")


def test_outcomes_are_joined_with_their_inputs(directory, log, penguin_rows, garment, tmp_path):
    rows = [penguin_rows[0] | {"body_mass_g": 3000 + i, "id": f"=A{i}"} for i in range(4)]
    (sent := tmp_path / "sent.jsonl").write_text("\n".join(map(json.dumps, rows[:0:-1])))
    (tmp_path / "uploads").mkdir()
    (tmp_path / "uploads" / "one.png").write_bytes(garment)
    with watching(directory, decision_log=log) as (_, client):
        client.predict_batch("penguins", rows, request_id="job")
        for index, label in [(0, "Adelie"), (1, "Adelie"), (1, "Gentoo"), (3, "Chinstrap")]:
            client.feedback("penguins", "job", index=index, label=label)
        client.feedback("fashion", client.predict("fashion", garment).request_id, label="Bag")

    def table(model, inputs, out, *more):
        arguments = directory / model, log, "--inputs", inputs, "--out", tmp_path / out, *more
        return command("outcomes", *arguments), (tmp_path / out).read_text().splitlines()

    said, lines = table("penguins", sent, "new.csv")
    assert "Wrote 2 of the 3 outcomes" in said
    written = {row["body_mass_g"]: row["species"] for row in csv.DictReader(lines)}
    assert written == {"3001": "Gentoo", "3003": "Chinstrap"}
    with pytest.raises(InvalidInputError, match="would run '=A3' as a formula"):
        table("penguins", sent, "new.csv", "--keep", "id")
    assert json.loads(table("penguins", sent, "new.jsonl", "--keep", "id")[1][0])["id"] == "=A3"
    assert table("fashion", tmp_path / "uploads", "a.csv")[1] == [
        "image,label",
        "uploads/one.png,Bag",
    ]


@pytest.mark.parametrize("name", ["labels", "aspects", "decision", "words"])
def test_each_kind_of_answer_is_shadowed_judged_and_tabled(name, log, tmp_path):
    model = shutil.copytree(Path(__file__).parent / "formats/2/models" / name, tmp_path / name)
    shutil.copytree(model / "1", model / "2")
    command("promote", model, 1), command("promote", model, 2, "--shadow")
    with watching(model, decision_log=log) as (server, client):
        info = client.get_model(name)
        inputs = [one.value for one in stored_examples(open_bundle(model))]
        for reply in (client.predict(name, one) for one in inputs):
            field = "labels" if info.task == "multilabel" else "label"
            outcome = {field: getattr(reply, field)}
            assert client.feedback(name, reply.request_id, **outcome).correct
        eventually(lambda: metric(server, "comparisons_total") == len(inputs))
        assert metric(server, "comparisons_total", outcome="agreed")
        assert not metric(server, "comparisons_total", outcome="disagreed")
    rows = [{info.text.column or "text": one} for one in inputs] if info.text else inputs
    (sent := tmp_path / "sent.json").write_text(json.dumps(rows))
    command("outcomes", model, log, "--inputs", sent, "--out", out := tmp_path / "new.jsonl")
    written = [row for _, row in Table(out).good_rows()]
    assert len(written) == len(rows)
    assert written[0].keys() > rows[0].keys()
