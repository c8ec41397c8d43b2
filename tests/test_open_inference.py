"""The Open Inference Protocol, by our own messages and by its real clients."""

import json
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from conceptserve import Client
from conceptserve.bundle.reading import open_bundle
from conceptserve.protocol import limits
from conceptserve.server.transports.oip.messages import SERVICE, message
from servers import metric, serving

THEIR_PYTHON = Path(__file__).parents[1] / ".venv/interop/bin/python"
LAYOUTS = {"FP32": "<f4", "FP64": "<f8", "INT64": "<i8", "BOOL": "?"}


def call(server, method, metadata=None, **fields):
    with grpc.insecure_channel(server.grpc) as channel:
        send = channel.unary_unary(f"/{SERVICE.full_name}/{method}")
        body = send(message(f"{method}Request")(**fields).SerializeToString(), metadata=metadata)
    return message(f"{method}Response").FromString(body)


def infer(server, model, array, **fields):
    datatype = "UINT8" if array.dtype == np.uint8 else "FP32"
    inputs = [{"name": "x", "datatype": datatype, "shape": array.shape}]
    raw = {"inputs": inputs, "raw_input_contents": [array.tobytes()]}
    return call(server, "ModelInfer", model_name=model, **raw | fields)


def numbers(response):
    return {
        output.name: np.frombuffer(raw, LAYOUTS[output.datatype]).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
        if output.datatype in LAYOUTS
    }


def assert_both_sums_hold(outputs, expected):
    got = {name: np.array(values) for name, values in outputs.items()}
    terms = (got["relevances"] * got["concept_activations"][:, None]).sum(2)
    assert got["bias"] + terms == pytest.approx(got["logits"], abs=1e-3)
    total = got["explained_bias"] + got["term_contributions"].sum(1) + got["remainder"]
    assert (np.abs(total - got["explained_logit"]) <= got["tolerance"]).all()
    assert got["logits"].max(1) == pytest.approx([p.explanation.logit for p in expected], abs=1e-3)
    for ids, prediction in zip(got["term_ids"], expected, strict=True):
        assert ids[ids >= 0].tolist() == [term.concept_id for term in prediction.explanation.terms]


def test_every_family_gives_the_tensors_that_it_describes(server, client, models, name):
    bundle = open_bundle(models / name)
    stored = bundle.replay()[bundle.manifest.input.tensor_name]
    batch = stored[np.arange(70) % 3]  # several runs of the model, for images
    response = infer(server, name, batch, id="an id")
    assert (response.id, response.model_name, response.model_version) == ("an id", name, "1")
    assert_both_sums_hold(numbers(response), client.predict_batch(name, batch))
    described = call(server, "ModelMetadata", name=name).outputs
    for output, promised in zip(response.outputs, described, strict=True):
        assert (output.name, output.datatype) == (promised.name, promised.datatype)
        assert all(p in (-1, n) for n, p in zip(output.shape, promised.shape, strict=True))


def test_a_table_may_come_as_named_columns(server, client, penguin_rows):
    rows = [penguin_rows[0], penguin_rows[-1]]
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [2, 1], "contents": {"bytes_contents": cells}}
        for name in reversed(rows[0])
        for cells in [[row[name].encode() for row in rows]]
    ]
    asked = {
        "outputs": [{"name": "explained_logit"}],
        "parameters": {"against": {"string_param": "Gentoo"}},
    }
    response = call(server, "ModelInfer", model_name="table", inputs=inputs, **asked)
    expected = [
        one.explanation.logit for one in client.predict_batch("table", rows, against="Gentoo")
    ]
    assert list(numbers(response)) == ["explained_logit"]
    assert numbers(response)["explained_logit"] == pytest.approx(expected)


ROW = np.array([[0, 40, 18, 190, 3700, 0, 2008]], np.float32)


def tensor(datatype, *shape):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape}]}


@pytest.mark.parametrize(
    ("model", "array", "fields", "code", "words"),
    [
        ("absent", ROW, {}, "NOT_FOUND", "expected one of"),
        ("table", ROW, {"model_version": "latest"}, "NOT_FOUND", "a version's number"),
        ("table", ROW[:, :3], {}, "INVALID_ARGUMENT", "N × 7 values"),
        ("table", np.vstack([ROW, ROW * np.nan]), {}, "INVALID_ARGUMENT", r"inputs\[1\]"),
        ("table", ROW, {"outputs": [{"name": "logit"}]}, "INVALID_ARGUMENT", "'logits'"),
        ("table", ROW, {"parameters": {"top_k": {"int64_param": -1}}}, "INVALID_ARGUMENT", "count"),
        ("table", ROW, {"raw_input_contents": [b"abc"]}, "INVALID_ARGUMENT", "not FP32 values"),
        ("table", ROW, {"raw_input_contents": [b"", b""]}, "INVALID_ARGUMENT", "one for each"),
        ("table", ROW, tensor("FP32", 2**40, 7), "INVALID_ARGUMENT", "got 7 values"),
        ("table", ROW, tensor("FP32", -1, 7), "INVALID_ARGUMENT", "sizes of 1 or more"),
        ("table", ROW, tensor("FLOAT", 1, 7), "INVALID_ARGUMENT", "'FP32'"),
        ("table", ROW, {"inputs": [], "raw_input_contents": []}, "INVALID_ARGUMENT", "got none"),
        ("table", ROW.repeat(4097, 0), {}, "INVALID_ARGUMENT", "at most 4096"),
        ("cosine", ROW, {}, "INVALID_ARGUMENT", "UINT8 pixels"),
        ("cosine", ROW[:, 1:], tensor("BYTES", 1), "INVALID_ARGUMENT", "not BYTES values"),
    ],
)
def test_bad_tensors_say_what_was_expected(server, model, array, fields, code, words):
    with pytest.raises(grpc.RpcError, match=words.replace("×", ".+").replace("'", ".+")) as raised:
        infer(server, model, array, **fields)
    assert raised.value.code().name == code


def test_tokens_limits_and_metrics_apply_to_model_infer(directory, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text(token := "0123456789abcdef")
    allowed = {"metadata": [("authorization", f"Bearer {token}")]}
    with serving(directory, token_file=tmp_path / "tokens") as server:
        assert call(server, "ServerLive").live
        assert call(server, "ServerReady").ready
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            infer(server, "penguins", ROW)
        infer(server, "penguins", ROW, **allowed)
        assert metric(server, "requests_total", model="penguins", code="OK") == 1
        monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 1000)
        with pytest.raises(grpc.RpcError, match="name the outputs"):
            infer(server, "penguins", ROW.repeat(99, 0), **allowed)
        with grpc.insecure_channel(server.grpc) as channel:
            reflection = ProtoReflectionDescriptorDatabase(channel)
            for name in reflection.get_services():
                assert reflection.FindFileContainingSymbol(name).service
            assert SERVICE.full_name in reflection.get_services()
            asked = health_pb2.HealthCheckRequest(service=SERVICE.full_name)
            health = health_pb2_grpc.HealthStub(channel).Check(asked)
            assert health.status == health.SERVING


@pytest.mark.skipif(not THEIR_PYTHON.exists(), reason="`make test` installs the real clients")
@pytest.mark.parametrize("theirs", ["tritonclient", "kserve"])
def test_real_clients_work_unchanged(directory, garment, tmp_path, theirs):
    (tmp_path / "image.png").write_bytes(garment)
    script = Path(__file__).with_name("interop") / "real_clients.py"
    with serving(directory) as server, Client(server.grpc) as client:
        command = [THEIR_PYTHON, script, theirs, server.grpc, tmp_path / "image.png"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        got = json.loads(done.stdout.splitlines()[-1])
        for model, inputs in (("penguins", got["sent"]), ("fashion", [garment] * 2)):
            expected = client.predict_batch(model, inputs)
            assert got[model]["label"] == [one.label for one in expected]
            assert got[model]["term_names"][1] == [
                t.concept_name for t in expected[1].explanation.terms
            ]
            assert_both_sums_hold(got[model], expected)
    box = expected[0].explanation.terms[0].box
    assert got["fashion"]["term_boxes"][0][0] == [box.x, box.y, box.width, box.height]


def test_a_call_that_fails_leaves_no_decisions(directory, tmp_path):
    rows = ROW.repeat(3, 0)
    with serving(directory, decision_log=tmp_path / "log") as server:
        infer(server, "penguins", rows, id="answered")
        rows[2, 1] = np.nan
        with pytest.raises(grpc.RpcError, match=r"INVALID_ARGUMENT(.|\n)*inputs\[2\]"):
            infer(server, "penguins", rows, id="failed")
    records = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(one["request_id"], one["index"]) for one in records] == [
        ("answered", index) for index in range(3)
    ]
