"""Text models in Python, and over gRPC, JSON and the Open Inference Protocol."""

import asyncio
import hashlib
import json
import shutil
import subprocess
import unicodedata
from pathlib import Path

import grpc
import numpy as np
import pandas
import pytest
from typer.testing import CliRunner

from conceptserve import AsyncClient, Client, InvalidInputError, NotFoundError, load
from conceptserve.cli.app import app
from conceptserve.protocol.table_reading import read_table
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from conftest import TEXT_MODELS
from servers import eventually, fetch, metric, serving
from test_open_inference import THEIR_PYTHON, call, numbers

REVIEW = "We sat down. The soup was stale. Our waiter was rude."
TEXTS = [REVIEW, "A tasty pasta! Attentive staff.", "The bread was mouldy."]
BEFORE = {
    "composed": "Café crème. ",
    "decomposed": unicodedata.normalize("NFD", "Café crème. "),
    "emoji": "👩‍👩‍👧 🇫🇷 👍🏽 ",
    "CJK": "這家餐廳𠮷。 ",
    "Windows line ends": "\r\n\r\nWe sat down.\r\n",
    "several windows": "We came on Sunday. " * 30,
}


@pytest.fixture(scope="module")
def text_server(text_models):
    with serving(text_models) as addresses:
        yield addresses


@pytest.fixture(scope="module")
def text_client(text_server):
    with Client(text_server.grpc) as connected:
        yield connected


def spans(prediction):
    return [term.span and (term.span.start, term.span.end) for term in prediction.explanation.terms]


def over_json(server, model, text, **options):
    body = {"input": {"text": text}, "options": options}
    return fetch(server, f"/v1/models/{model}:predict", body)


def assert_same(got, expected):
    assert [one.label for one in got] == [one.label for one in expected]
    assert list(map(spans, got)) == list(map(spans, expected))
    logits = [one.explanation.logit for one in expected]
    assert [one.explanation.logit for one in got] == pytest.approx(logits, abs=1e-4)


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_word_is_found_where_it_was_sent(text_server, text_client, before, form):
    word = unicodedata.normalize(form, "brûlée")
    text = f"{BEFORE[before]}The soup was stale.\r\nThe {word} was superb."
    terms = text_client.predict("linear", text, top_k=200).explanation.terms
    found = {term.concept_name: text[term.span.start : term.span.end] for term in terms}
    assert (found["stale"], found["was superb"]) == ("stale", "was superb")
    assert word in found.values()
    sent = over_json(text_server, "linear", text, topK=200).json["explanation"]["terms"]
    assert [text[t["span"].get("start", 0) : t["span"]["end"]] for t in sent] == [*found.values()]


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("model", ["cbm", "protopnet"])
def test_passages_are_whole_words_on_every_transport(text_server, text_client, model, before):
    text = f"{BEFORE[before]}The soup was stale."
    found = list(filter(None, spans(text_client.predict(model, text, top_k=50))))
    assert any(end > len(BEFORE[before]) for _, end in found)
    for start, end in found:
        assert text[start:end] == text[start:end].strip() != ""
        assert not any(unicodedata.combining(text[at]) for at in (start, end % len(text)))
    sent = over_json(text_server, model, text, topK=50).json["explanation"]["terms"]
    assert [(t["span"].get("start", 0), t["span"]["end"]) for t in sent if "span" in t] == found


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_an_answer_is_the_same_alone_and_in_a_mixed_batch(text_models, text_client, model):
    texts, local = [*TEXTS, BEFORE["CJK"] + REVIEW, "Stale"], load(text_models / model)
    alone = list(map(local.predict, texts))
    mixed = [BEFORE["several windows"], "", *texts]
    for batch in (
        local.predict_batch(mixed),
        text_client.predict_batch(model, mixed),
        list(text_client.predict_stream(model, iter(mixed))),
    ):
        assert isinstance(batch[1], InvalidInputError)
        assert_same(batch[2:], alone)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "got an empty text"),
        (" \r\n\t", "has nothing to read"),
        ("a" * 100_001, "100,001 characters; expected at most 100,000"),
        ("a " * 20_000, "20,000 tokens"),
    ],
    ids=["empty", "blank", "characters", "tokens"],
)
def test_a_text_that_cannot_be_read_is_refused(
    text_models, text_server, text_client, text, problem
):
    with pytest.raises(InvalidInputError, match=problem):
        load(text_models / "cbm").predict(text)
    with pytest.raises(InvalidInputError, match=problem):
        text_client.predict("cbm", text)
    reply = over_json(text_server, "cbm", text)
    assert reply.status == 400
    assert problem in json.dumps(reply.json)


def test_a_str_is_never_a_file_and_a_path_always_is(
    text_models, text_client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text, local = "We sat down.\r\n\r\nThe crème brûlée was superb.", load(text_models / "linear")
    Path("stale").write_bytes(text.encode("utf-8-sig"))
    Path("old.txt").write_bytes(text.encode("latin-1"))
    for predict in (local.predict, lambda one: text_client.predict("linear", one)):
        assert spans(predict("stale")) == spans(predict(np.str_("stale"))) == [(0, 5)]
        assert_same([predict(Path("stale"))], [predict(text)])
        with pytest.raises(InvalidInputError, match="got the byte 0xe8; expected UTF-8"):
            predict(Path("old.txt"))
        with pytest.raises(InvalidInputError, match=r"surrogate|valid Unicode"):
            predict("soup \ud83d")


def test_pandas_data_gives_its_texts(text_models, text_server, text_client):
    frame = pandas.DataFrame({"id": [7, 8, 9, 10], "Review": [*TEXTS, None]}, list("abcd"))
    local = load(text_models / "protopnet")
    expected = local.predict_batch(TEXTS)

    async def with_asyncio(inputs):
        async with AsyncClient(text_server.grpc) as client:
            assert_same([await client.predict("protopnet", REVIEW)], expected[:1])
            streamed = [one async for one in client.predict_stream("protopnet", inputs)]
            return await client.predict_batch("protopnet", inputs), streamed

    for inputs in (frame, frame["Review"]):
        batches = [local.predict_batch(inputs), text_client.predict_batch("protopnet", inputs)]
        assert all(list(one.to_dataframe().index) == list("abcd") for one in batches)
        batches += [list(text_client.predict_stream("protopnet", inputs))]
        for batch in (*batches, *asyncio.run(with_asyncio(inputs))):
            assert_same(batch[:3], expected)
            assert "expected a text as a str" in str(batch[3])
    for row in (frame.iloc[0], frame[:1]):
        assert_same([local.predict(row), text_client.predict("protopnet", row)], expected[:1] * 2)
    with pytest.raises(InvalidInputError, match="'id'; expected a text in 'review'"):
        text_client.predict_batch("protopnet", frame[["id"]])


def test_a_model_is_looked_up_once(text_server, monkeypatch):
    calls, call_once = [], Client._call
    monkeypatch.setattr(Client, "_call", lambda *a: calls.append(a[1]) or call_once(*a))
    with Client(text_server.grpc) as client:
        client.predict("linear", REVIEW)
        client.predict_batch("linear", ["", REVIEW])
        client.predict("linear", REVIEW)
        assert calls == ["GetModel", "Predict", "PredictBatch", "Predict"]
        assert list(map(type, client.predict_stream("absent", TEXTS))) == [NotFoundError] * 3


def test_a_client_follows_a_model_that_changes_its_kind(text_models, directory, garment, tmp_path):
    (image := tmp_path / "shirt.png").write_bytes(garment)
    shutil.copytree(directory / "fashion/1", directory / "own/1")
    with serving(directory, poll_seconds=0.02) as server, Client(server.grpc) as client:

        def publish(bundle, version):
            shutil.copytree(bundle, tmp_path / "next").rename(directory / "own" / str(version))
            eventually(lambda: client.get_model("own").version == version)

        assert client.predict("own", str(image)).explanation.terms[0].box
        publish(text_models / "linear/1", 2)
        assert client.predict("own", REVIEW).label == "unhappy"
        publish(directory / "fashion/1", 3)
        assert client.predict_batch("own", [str(image)])[0].explanation.terms[0].box
        with pytest.raises(InvalidInputError, match="can't read absent"):
            client.predict("own", "absent.png")


@pytest.mark.parametrize("body", ["Hi", "Crème brûlée, très bien", "我的银行卡还没有寄到" * 5])
def test_a_bare_text_is_refused_with_the_form_to_send(text_server, body):
    plain = {"Content-Type": "text/plain"}
    error = fetch(text_server, "/v1/models/linear:predict", body.encode(), plain).json["error"]
    assert "got text that starts with" in error["message"]
    assert '{"input": {"text": ' in error["message"]


def test_a_row_or_a_table_is_refused_with_the_form_to_send(text_server):
    row = fetch(text_server, "/v1/models/linear:predict", {"input": {"row": {"review": REVIEW}}})
    assert "got 'row'; this model expects 'text'" in json.dumps(row.json)
    column = pb.TableColumn(name="review", texts=pb.Texts(values=TEXTS))
    with grpc.insecure_channel(text_server.grpc) as channel:
        request = pb.PredictTableRequest(model="linear", columns=[column])
        errors = read_table(PredictionServiceStub(channel).PredictTable(request))
    assert ["this model expects 'text'" in str(one) for one in errors] == [True] * 3


def infer(server, model, texts):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(texts)]}
    inputs = [tensor | {"contents": {"bytes_contents": texts}}]
    return call(server, "ModelInfer", model_name=model, inputs=inputs)


@pytest.mark.parametrize("model", TEXT_MODELS)
def test_open_inference_takes_bytes_and_gives_spans(text_server, text_client, model):
    texts = [BEFORE["emoji"] + REVIEW, "Stale", "zzz"]
    described = call(text_server, "ModelMetadata", name=model)
    assert [(one.name, one.datatype, one.shape) for one in described.inputs] == [
        ("text", "BYTES", [-1])
    ]
    response = infer(text_server, model, [text.encode() for text in texts])
    assert [one.name for one in response.outputs] == [one.name for one in described.outputs]
    outputs, expected = numbers(response), text_client.predict_batch(model, texts)
    assert outputs["explained_logit"] == pytest.approx([one.explanation.logit for one in expected])
    assert ("term_spans" in outputs) == (model != "protonet")
    for found, one in zip(outputs.get("term_spans", ()), expected, strict=False):
        own = [span or (-1, -1) for span in spans(one)]
        assert list(map(tuple, found)) == own + [(-1, -1)] * (len(found) - len(own))
    with pytest.raises(grpc.RpcError, match="expected UTF-8"):
        infer(text_server, model, [b"cr\xe8me"])


@pytest.mark.skipif(not THEIR_PYTHON.exists(), reason="`make test` installs the real clients")
@pytest.mark.parametrize("theirs", ["tritonclient", "kserve"])
def test_real_clients_send_texts(text_server, text_client, theirs):
    texts = [BEFORE["emoji"] + REVIEW, REVIEW]
    script = Path(__file__).with_name("interop") / "text_clients.py"
    command = [THEIR_PYTHON, script, theirs, text_server.grpc, "linear", *texts]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    expected = [list(map(list, spans(one))) for one in text_client.predict_batch("linear", texts)]
    assert json.loads(done.stdout.splitlines()[-1]) == expected


def test_drift_is_reported_for_only_a_few_words(text_server, text_client):
    text_client.predict_batch("linear", TEXTS * 70)
    names = [one.name for one in text_client.get_model("linear").concepts]
    drifts = [metric(text_server, "concept_drift", model="linear", concept=one) for one in names]
    assert len(drifts) - drifts.count(None) == 5


def test_the_decision_log_has_spans_and_hashes_but_no_text(text_models, tmp_path):
    texts, log = [f"Zebediah\r\n{text}" for text in TEXTS], tmp_path / "log"
    with serving(text_models, decision_log=log) as server, Client(server.grpc) as client:
        answers = [one for model in TEXT_MODELS for one in client.predict_batch(model, texts)]
    records = list(map(json.loads, log.read_text().splitlines()))
    assert "zebediah" not in log.read_text().lower()
    assert records[0]["input_sha256"] == hashlib.sha256(texts[0].encode()).hexdigest()
    span = records[0]["explanation"]["terms"][0]["span"]
    assert (span["start"], span["end"]) == spans(answers[0])[0]

    (folder := tmp_path / "inputs").mkdir()
    (folder / "one.txt").write_bytes(texts[0].encode("utf-8-sig"))
    (folder / "upload").write_bytes(texts[1].encode())
    pandas.DataFrame({"review": texts[2:]}).to_csv(folder / "rest.csv", index=False)

    def verify():
        command = ["verify", str(log), "--models", str(text_models), "--inputs", str(folder)]
        return json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)

    assert verify() == {"records": 12, "rerun": 12, "problems": {}, "first_problems": []}
    span["start"] -= 4
    records[1]["explanation"]["terms"][0]["span"]["end"] = 0
    log.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    moved, reversed_span = (one["message"] for one in verify()["first_problems"])
    assert moved.endswith("shows another passage of the text")
    assert reversed_span == "a term's span is not a passage"
