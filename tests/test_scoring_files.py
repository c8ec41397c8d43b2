"""`conceptserve predict --out`: whole files and folders, whatever is wrong with some inputs."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from conceptserve import InvalidInputError, load
from conceptserve.cli.app import app
from conceptserve.tables.cells import as_texts


def predict(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_bad_rows_are_reported_and_the_rest_scored(directory, penguin_rows, tmp_path):
    rows = [{"ID": f"p{i}"} | dict(reversed(row.items())) for i, row in enumerate(penguin_rows)]
    rows[0]["ID"], rows[1]["year"], rows[2]["body_mass_g"] = "=cmd|' /C calc'!A0", "soon", "inf"
    rows[3]["island"], rows[4]["year"] = "@Atlantis", "-"
    lines = [";".join(cells).replace(".", ",") for cells in [rows[0], *map(dict.values, rows)]]
    lines.insert(300, "too;few")
    (tmp_path / "in.csv").write_text("\n".join(lines))
    model, out = directory / "penguins", tmp_path / "out.csv"
    result = predict(model, tmp_path / "in.csv", "--out", out, "--keep", "id")

    scores = read(out)
    assert (result.exit_code, result.stdout, len(scores)) == (1, "", len(rows) + 1)
    assert [i for i, score in enumerate(scores) if score["error"]] == [1, 2, 299]
    assert "in.csv, line 3: 'year' is 'soon'" in result.stderr
    assert "in.csv, line 301: got 2 values" in result.stderr
    assert [score["id"] for score in scores[:2]] == ["'" + rows[0]["ID"], "p1"]
    assert "not one of" in scores[3]["warnings"]
    assert "'year' is missing" in scores[4]["warnings"]
    last, expected = scores[-1], load(model).predict(penguin_rows[-1])
    assert last["label"] == expected.label
    assert float(last["probability"]) == pytest.approx(expected.probability)
    parts = ["bias", "remainder", *(f"contribution_{rank}" for rank in range(1, 6))]
    assert sum(float(last[part]) for part in parts) == pytest.approx(float(last["logit"]), abs=1e-4)


def test_parquet_has_the_csv_files_columns_with_their_types(directory, penguin_rows, tmp_path):
    rows = [{"id": "=1"}] * 1024 + [row | {"id": 7} for row in penguin_rows[:3]]  # a failed batch
    (tmp_path / "in.json").write_text(json.dumps(rows))
    for name in ("out.csv", "out.parquet"):
        predict(directory / "penguins", tmp_path / "in.json", "--keep=id", "--out", tmp_path / name)
    texts = read(tmp_path / "out.csv")
    typed = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [list(row) for row in typed] == [list(row) for row in texts]
    assert (typed[0]["id"], typed[0]["probability"]) == ("=1", None)
    assert typed[0]["error"] == texts[0]["error"]
    last = typed[-1]
    assert (last["label"], last["error"]) == (texts[-1]["label"], None)
    assert last["contribution_1"] == float(texts[-1]["contribution_1"])
    assert last["unfamiliar"] is (texts[-1]["unfamiliar"] == "true")


def test_a_folder_of_images_is_scored_through_a_server(server, digit_files, tmp_path):
    for name in ("a/один.PNG", "a/b/2.png", "a/._1.png", "__MACOSX/3.png", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(digit_files[0].read_bytes())
    (tmp_path / "a" / "cut.png").write_bytes(digit_files[0].read_bytes()[:50])
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    predict("cosine", tmp_path, "--server", server.grpc, "--out", tmp_path / "out.jsonl")
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    labels = {record["input"].rpartition("/")[2]: record.get("label") for record in records}
    assert labels == {"2.png": "0", "cut.png": None, "один.PNG": "0"}


@pytest.mark.parametrize(("name", "content"), [("in.jsonl", "\n"), ("in.json", "[]")])
def test_a_file_with_no_rows_is_an_error(directory, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    result = predict(directory / "penguins", tmp_path / name)
    assert result.exit_code == 1
    assert "it has no rows" in result.stderr


def test_a_run_that_scores_nothing_keeps_the_previous_file(directory, tmp_path):
    (tmp_path / "in.csv").write_text("island,yr\nDream,2008\n")
    (tmp_path / "out.csv").write_text("earlier")
    for out, message in (("out.csv", "no input could be scored"), ("in.csv", "is an input")):
        with pytest.raises(InvalidInputError, match=message):
            predict(directory / "penguins", tmp_path / "in.csv", "--out", tmp_path / out)
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert predict(directory / "penguins", tmp_path / "in.csv").stderr.count("has no column") == 1


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        *((formula, f"'{formula}") for formula in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1")),
        ("a;=1", "a;'=1"),
        *((plain, str(plain)) for plain in (-1.5e-7, "-3", "<=50K", "a-b")),
    ],
)
def test_text_cant_become_a_formula(directory, penguin_rows, tmp_path, cell, text):
    row, out = json.dumps(penguin_rows[0] | {"note": cell}), tmp_path / "out.csv"
    predict(directory / "penguins", row, "--keep", "note", "--out", out)
    assert read(out)[0]["note"] == text


def test_numbers_are_written_as_python_writes_them():
    random = np.random.default_rng(0)
    numbers = (random.normal(size=2000) * 10.0 ** random.integers(-20, 20, 2000)).tolist()
    numbers += [0.0, -0.0, 1e-4, 1e-5, 1e15, 1e16, float("nan"), float("inf")]
    assert as_texts(numbers) == list(map(repr, numbers))
    assert [text for number in numbers for text in as_texts([number])] == list(map(repr, numbers))
