"""`outcomes` joins true outcomes with their inputs, in a table to retrain on."""

# ruff: noqa: F811

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest

from conceptserve import InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve.inputs.registry import stored_examples
from conceptserve.tables.table import Table
from servers import eventually, metric
from test_feedback import log  # noqa: F401
from test_reloads import command, watching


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


@pytest.mark.parametrize(
    ("name", "has_groups"), [("words", True), ("words", False), ("labels", False)]
)
def test_the_suggested_command_trains_on_the_outcomes(
    name, has_groups, log, penguin_rows, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    formats = Path(__file__).parent / "formats/2"
    model = shutil.copytree(formats / "models" / name, tmp_path / name)
    rows = inputs = penguin_rows[::4]
    if name == "words":
        rows = [row for _, row in Table(formats / "reviews.csv").good_rows()][:80]
        inputs = [row["review"] for row in rows]
        rows = rows if has_groups else [{"review": text} for text in inputs]
    Path("sent.json").write_text(json.dumps(rows))
    with watching(model, decision_log=log) as (_, client):
        for index, reply in enumerate(client.predict_batch(name, inputs, request_id="job")):
            if not isinstance(reply, Exception):
                outcome = {"label": reply.label} if name == "words" else {"labels": reply.labels}
                client.feedback(name, "job", index=index, **outcome)
    said = command("outcomes", model, log, "--inputs=sent.json", "--out=new.csv")
    assert ("original" in Path("new.csv").read_text().partition("\n")[0]) == has_groups
    assert "Wrote exported/" in command(*shlex.split(said.partition(": conceptserve ")[2]))
