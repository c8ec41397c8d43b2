"""Text models on the command line and in notebooks."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pandas
import pytest
from typer.testing import CliRunner

from conceptserve import InvalidInputError, load
from conceptserve.cli.app import app
from servers import serving
from test_scoring_files import predict, read

REVIEW = "We sat down. The soup was stale. Our waiter was rude."


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "400")


def lines(result):
    return list(map(json.loads, result.stdout.splitlines()))


def words(text, span):
    return text[span.start : span.end]


def test_the_terminal_shows_this_phrase_beside_that_phrase(text_models):
    model = load(text_models / "protopnet")
    shown = predict(text_models / "protopnet", REVIEW).stdout
    for term in model.predict(REVIEW, top_k=5).explanation.terms:
        source = model.get_concept(term.concept_id).exemplars[0]
        assert f'"{words(REVIEW, term.span)}"' in shown
        assert f'is like "{words(source.text, source.span)}"' in shown


def test_the_opposite_of_not_mentioned_is_mentioned(text_models):
    shown = predict(text_models / "cbm", REVIEW, "--set", "service=bad", "--top-k=20").stdout
    assert "service is mentioned" in shown
    assert "service is not good" in shown


def test_the_terminal_shows_the_nearest_example(text_models):
    model = load(text_models / "protonet")
    term = model.predict(REVIEW).explanation.terms[0]
    nearest = model.get_concept(term.concept_id).exemplars[term.nearest_exemplar]
    assert f'"{nearest.text[:100]}' in predict(text_models / "protonet", REVIEW).stdout


def test_a_text_stays_text_in_the_terminal(text_models):
    Path("note.txt").write_text(text := "The [bold]soup \x1b[2Jwas \u202estale.")
    shown = predict(text_models / "cbm", text, "note.txt").stdout
    assert shown.count('"The [bold]soup \\x1b[2Jwas \\u202estale."') >= 2
    assert not {"\x1b", "\u202e"} & set(shown)


def test_texts_files_folders_and_rows_may_be_mixed(text_models):
    Path("notes/deeper").mkdir(parents=True)
    Path("notes/a.txt").write_bytes("Café,\r\n\r\nStale".encode("utf-8-sig"))
    Path("notes/deeper/b.txt").write_bytes("crème".encode("latin-1"))
    Path("notes/photo.png").write_bytes(b"")
    given = ["Stale", "notes", '{"review": "stale.csv"}', "zzz " * 2000 + "stale", ""]
    result = predict(text_models / "linear", *given, "--json")
    literal, file, undecodable, row, long, empty = lines(result)
    found = [
        (term["passage"], term["span"]["start"])
        for one in (literal, file, row, long)
        for term in one["explanation"]["terms"]
        if term["concept_name"] == "stale"
    ]
    assert found == [("Stale", 0), ("Stale", 9), ("stale", 0), ("stale", 8000)]
    assert (literal["input"], file["input"], result.exit_code) == ("Stale", "notes/a.txt", 1)
    assert "expected UTF-8" in undecodable["error"]["message"]
    assert "an empty text" in empty["error"]["message"]


@pytest.mark.parametrize(
    "given",
    [["reviews.csv"], ["my reviews.XLSX"], ["reviews.cvs"], ["data/notes"], ["nots", "--keep=id"]],
)
def test_a_mistyped_file_name_is_not_classified(text_models, given):
    result = predict(text_models / "linear", *given)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no such file or folder" in result.stderr


def test_a_text_may_begin_with_a_brace_but_a_mistyped_row_is_refused(text_models):
    given = ["{name} was rude.", "{review: rude}", '{"review": "rude']
    text, *rows = lines(predict(text_models / "linear", *given, "--json"))
    assert (text["input"], "error" in text) == (given[0], False)
    assert ["not valid JSON" in row["error"]["message"] for row in rows] == [True, True]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_a_table_is_scored_with_its_passages(text_models, suffix):
    texts = ["  The soup, \r\nwas stale.", "", "=We sat down"]
    frame, path = pandas.DataFrame({"id": list("abc"), "body": texts}), Path(f"in{suffix}")
    {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".parquet": lambda: frame.to_parquet(path),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
    }[suffix]()
    model = text_models / "protopnet"
    assert "Name the column of texts with --text" in predict(model, path).stderr
    for out in ("out.csv", "out.parquet"):
        result = predict(model, path, "--text=body", "--keep=id,body", "--top-k=20", "--out", out)
        assert "2 scored, 1 failed" in result.stderr
    scores, cells = pandas.read_parquet("out.parquet"), read(Path("out.csv"))
    assert (scores["id"].tolist(), scores["body"].tolist()) == (list("abc"), texts)
    for row in (0, 2):
        span = load(model).predict(texts[row]).explanation.terms[0].span
        first = scores.loc[row, ["passage_1", "span_start_1", "span_end_1"]].tolist()
        assert first == [words(texts[row], span), span.start, span.end]
    assert "an empty text" in cells[1]["error"]
    assert not any(cell.startswith("=") for cell in cells[2].values())
    assert any(cell.startswith("'=") for name, cell in cells[2].items() if "passage" in name)


def test_flags_for_another_kind_of_model_are_refused(text_models, directory):
    with pytest.raises(InvalidInputError, match="--picture: 'linear' reads texts"):
        predict(text_models / "linear", REVIEW * 9, "--picture", "why.png")
    with pytest.raises(InvalidInputError, match="--text: 'penguins' doesn't read texts"):
        predict(directory / "penguins", "rows.csv", "--text", "review")


def test_a_served_model_is_asked_and_measured(text_models, reviews):
    with serving(text_models) as server:
        served = predict("protopnet", REVIEW, "--server", server.grpc)
        assert served.stdout == predict(text_models / "protopnet", REVIEW).stdout
        for inputs in ([], [str(reviews)]):
            flags = ["--server", server.grpc, "--concurrency=2", "--seconds=0.1", "--json"]
            result = CliRunner().invoke(app, ["bench", "cbm", *inputs, *flags])
            assert (result.exit_code, json.loads(result.stdout)["sweep"][0]["failed"]) == (0, 0)


def marked(html):
    """The text that is shown, and its marked parts."""
    shown = ElementTree.fromstring(html.replace("&nbsp;", "")).find(".//bdi")
    for tag in shown.iter("sup"):
        tag.text = ""
    return "".join(shown.itertext()), [mark.text for mark in shown.iter("mark")]


def test_a_notebook_marks_the_passages_and_escapes_the_text(text_models):
    text = "👍🏽 <img src=x> & the soup was stale."
    prediction = load(text_models / "linear").predict(text)
    shown, marks = marked(prediction.highlight(text)._repr_html_())
    spans = [term.span for term in prediction.explanation.terms]
    covered = sorted({at for span in spans for at in range(span.start, span.end)})
    assert (shown, "".join(marks)) == (text, "".join(text[at] for at in covered))
    assert 'stale: "stale"' in repr(prediction.highlight(text))
    with pytest.raises(InvalidInputError, match="expected the text that was classified"):
        prediction.highlight("Another")


def test_a_notebook_shows_a_concept_s_passages_and_a_large_model_briefly(text_models):
    model = load(text_models / "protopnet")
    concept, info = model.get_concept(0), model.get_model()
    source = concept.exemplars[0]
    assert marked(concept._repr_html_()) == (source.text, [words(source.text, source.span)])
    large = replace(info, concepts=info.concepts[:1] * 4000)
    assert "<4,000 concepts>" in repr(large)
    assert "and 3,980 more concepts" in large._repr_html_()


def test_data_frames_have_the_spans(text_models):
    outcomes = load(text_models / "linear").predict_batch([REVIEW, ""])
    span = outcomes[0].explanation.terms[0].span
    terms, rows = outcomes[0].to_dataframe(), outcomes.to_dataframe()
    assert terms.loc[1, ["span_start", "span_end"]].tolist() == [span.start, span.end]
    assert REVIEW[rows.span_start_1[0] : rows.span_end_1[0]] == words(REVIEW, span)
    assert rows.span_start_1.isna().tolist() == [False, True]
