"""The Open Inference Protocol over REST, by plain HTTP and by its real clients."""

import base64
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from conceptserve import Client
from conceptserve.bundle.promotions import Promotions, Trial, write_promotions
from conceptserve.bundle.versions import PIN_FILE
from conceptserve.protocol import limits
from conceptserve.server.health import Health
from conceptserve.server.settings import Settings
from conceptserve.server.transports.oip import rest_requests
from conceptserve.server.transports.oip.rest_requests import JSON_LENGTH
from servers import fetch, metric, serve_command, serving
from test_open_inference import ROW, THEIR_PYTHON, assert_both_sums_hold, call, infer, numbers

ROOT = Path(__file__).parents[1]
PENGUINS, FASHION = "/v2/models/penguins/infer", "/v2/models/fashion/infer"


@pytest.fixture(scope="module")
def demo():
    with serving(ROOT / "exported", only=("fashion", "penguins")) as server:
        yield server


def tensor(data=None, datatype="FP32", shape=(1, 7), name="x", **parameters):
    described = {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}
    return described if data is None else described | {"data": data}


def request(*arguments, **more):
    return {"inputs": [tensor(*arguments, **more)]}


def outputs(reply):
    assert reply.status == 200, reply.json
    return {
        one["name"]: np.reshape(one["data"], one["shape"]).tolist() for one in reply.json["outputs"]
    }


def with_binary(server, path, document, raw):
    text = json.dumps(document).encode()
    return fetch(server, path, text + raw, {JSON_LENGTH: str(len(text))})


VALUES = ROW[0].tolist()
ONE_ROW = request(VALUES)


def answers_of_real_client(theirs, server, image, *text):
    script = Path(__file__).with_name("interop") / "http_clients.py"
    command = [THEIR_PYTHON, script, theirs, server.http, image, *text]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.skipif(not THEIR_PYTHON.exists(), reason="`make test` installs the real clients")
@pytest.mark.parametrize("theirs", ["tritonclient", "kserve"])
def test_real_clients_work_unchanged(demo, garment, tmp_path, theirs):
    (tmp_path / "image.png").write_bytes(garment)
    got = answers_of_real_client(theirs, demo, tmp_path / "image.png")
    assert len(got["answers"]) == 8
    with Client(demo.grpc) as client:
        for model, answer in got["answers"]:
            expected = client.predict_batch(
                model, got["sent"] if model == "penguins" else [garment] * 2
            )
            assert answer["label"] == [one.label for one in expected]
            assert_both_sums_hold(answer, expected)


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_metadata_is_that_of_the_grpc_form(demo, version):
    path, theirs = f"/v2/models/penguins{version}", call(demo, "ModelMetadata", name="penguins")
    metadata = fetch(demo, path).json
    assert metadata["inputs"] == [{"name": "features", "datatype": "FP32", "shape": [-1, 7]}]
    assert [one["name"] for one in metadata["outputs"]] == [one.name for one in theirs.outputs]
    assert (metadata["name"], metadata["versions"]) == ("penguins", ["1"])
    config = fetch(demo, f"{path}/config").json
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (0, "TYPE_FP32")
    assert fetch(demo, f"{path}/ready").json == {"name": "penguins", "ready": True}
    assert fetch(demo, f"{path}/infer", ONE_ROW).json["model_version"] == "1"


def test_flat_nested_and_binary_rows_get_the_grpc_forms_answer(demo):
    rows = np.vstack([ROW, ROW + np.float32([1, 9, -3, 30, 1900, 1, 0])])
    expected = numbers(infer(demo, "penguins", rows))
    binary = request(shape=[2, 7], binary_data_size=rows.nbytes)
    for reply in (
        fetch(demo, PENGUINS, request(rows.ravel().tolist(), shape=[2, 7])),
        fetch(demo, PENGUINS, request(rows.tolist(), shape=[2, 7])),
        with_binary(demo, PENGUINS, binary, rows.tobytes()),
    ):
        got = outputs(reply)
        assert all(got[name] == values.tolist() for name, values in expected.items())
        assert reply.json["id"] == reply.headers["x-request-id"]


def test_a_table_may_come_as_columns_or_as_mixed_rows(demo):
    row = {"island": "Biscoe", "bill_length_mm": 40.5, "bill_depth_mm": 18}
    row |= {"flipper_length_mm": 190, "body_mass_g": 3700, "sex": "female", "year": 2008}
    columns = [
        tensor([cell], "BYTES" if isinstance(cell, str) else "FP64", [1], name)
        for name, cell in reversed(row.items())
    ]
    asked = {"parameters": {"top_k": 2, "against": "Gentoo", "theirs": [1]}}
    with Client(demo.grpc) as client:
        expected = client.predict("penguins", row, top_k=2, against="Gentoo").explanation
    for body in ({"inputs": columns}, request([[*row.values()]], "BYTES")):
        got = outputs(fetch(demo, PENGUINS, body | asked))
        assert got["explained_logit"] == pytest.approx([expected.logit])
        assert got["term_names"] == [[term.concept_name for term in expected.terms]]


def test_a_picture_may_come_in_base64_or_as_pixels(demo, garment):
    text, pixels = base64.b64encode(garment).decode(), np.full((1, 300, 300, 3), 200, np.uint8)
    spellings = [text, {"b64": text}, base64.encodebytes(garment).decode()]
    spellings.append(base64.urlsafe_b64encode(garment).decode().rstrip("="))
    got = outputs(fetch(demo, FASHION, request(spellings, "BYTES", [4], content_type="base64")))
    with Client(demo.grpc) as client:
        expected = client.predict_batch("fashion", [garment] * 4)
        assert_both_sums_hold(got, expected)
        for data in (pixels.tolist(), pixels.ravel().tolist()):
            got = outputs(fetch(demo, FASHION, request(data, "UINT8", pixels.shape)))
            assert_both_sums_hold(got, client.predict_batch("fashion", pixels))


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v2/models/absent/infer", ONE_ROW, 404, "expected one of 'fashion', 'penguins'"),
        ("/v2/models/absent/ready", None, 404, "expected one of"),
        ("/v2/models/%ff%00", None, 404, "expected one of"),
        ("/v2/models/penguins/versions/latest", None, 404, "a version's number"),
        ("/v2/models/penguins/versions/7/infer", ONE_ROW, 404, "version: got 7"),
        ("/v2/repository/index", b"", 404, "/v2/models/NAME"),
        (PENGUINS, None, 405, "expects POST"),
        (PENGUINS, b"", 400, "not valid JSON"),
        (PENGUINS, b"[" * 5000, 400, "not valid JSON"),
        (PENGUINS, b'{"id": "\\ud800", "inputs": []}', 400, "not valid JSON"),
        (PENGUINS, b"[1]", 400, "the body: got [1]; expected the form"),
        (PENGUINS, {"instances": [VALUES]}, 400, "inputs: got none; expected the form"),
        (PENGUINS, {"inputs": []}, 400, "inputs: got none"),
        (PENGUINS, {"inputs": [], "outputs": [{"name": "a"}] * 65_537}, 400, "at most 65536"),
        (PENGUINS, request(VALUES, shape=[1, "7"]), 400, "inputs[0].shape[1]: got '7'"),
        (PENGUINS, request(VALUES, shape=[2**70]), 400, "inputs[0].shape[0]"),
        (PENGUINS, request(VALUES, shape=[2**40, 7]), 400, "got 7 values"),
        (PENGUINS, request([], shape=[0, 7]), 400, "sizes of 1 or more"),
        (PENGUINS, request(VALUES, "FLOAT"), 400, "'FP32'"),
        (PENGUINS, request(["1"] * 7), 400, "got '1' in its data; expected FP32"),
        (PENGUINS, request([0.5] * 7, "INT32"), 400, "got 0.5 in its data"),
        (PENGUINS, request([300] * 7, "UINT8"), 400, "UINT8 can't hold"),
        (PENGUINS, request([1e300] * 7), 400, "FP32 can't hold"),
        (PENGUINS, request([10**400] * 7), 400, "FP32 can't hold"),
        (PENGUINS, request([VALUES, [1]], shape=[2, 7]), 400, "rows of different lengths"),
        (PENGUINS, request([[1, 2]] * 7, shape=[2, 7]), 400, "nested as [7, 2]"),
        (PENGUINS, request([VALUES, [None] * 7], shape=[2, 7]), 400, "inputs[1]"),
        (PENGUINS, request([VALUES] * 4097, shape=[4097, 7]), 400, "at most 4096"),
        (PENGUINS, request(), 400, "expected data, or the parameter binary_data_size"),
        (PENGUINS, request(binary_data_size=28), 400, JSON_LENGTH),
        (PENGUINS, ONE_ROW | {"outputs": [{"name": "logit"}]}, 400, "'logits'"),
        (PENGUINS, ONE_ROW | {"parameters": {"top_k": -1}}, 400, "a count"),
        (PENGUINS, ONE_ROW | {"parameters": {"binary_data_output": "no"}}, 400, "true or false"),
        (FASHION, request(["shoe.png"], "BYTES", [1]), 400, "got 'shoe.png'; expected a file's"),
        (FASHION, request(["data:image/png;base64,AA"], "BYTES", [1]), 400, "a data URL"),
        (FASHION, request([7], "BYTES", [1]), 400, "strings of base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_the_protocols_form(demo, path, body, status, words):
    reply = fetch(demo, path, body)
    assert (reply.status, list(reply.json)) == (status, ["error"])
    assert words in reply.json["error"]


def test_binary_data_must_match_its_sizes(demo):
    for size, raw, words in [
        (28, bytes(20), "up to the 20 that are left"),
        (-1, bytes(28), "binary_data_size -1"),
        (28, bytes(30), "2 bytes after the last tensor"),
        (24, bytes(24), "got 6 values; expected 7"),
    ]:
        reply = with_binary(demo, PENGUINS, request(binary_data_size=size), raw)
        assert words in reply.json["error"]
    for length in ("0", "x", "9999"):
        assert JSON_LENGTH in fetch(demo, PENGUINS, ONE_ROW, {JSON_LENGTH: length}).json["error"]


def test_json_is_counted_before_it_is_parsed(demo, monkeypatch):
    monkeypatch.delattr(rest_requests, "from_json")
    for item, count, words in [
        (b"0,", limits.MAX_TENSOR_CELLS, "JSON values; expected at most 4194304"),
        (b"[],", limits.MAX_JSON_CONTAINERS, "objects and arrays; expected at most 262144"),
    ]:
        body = b'{"inputs": [{"data": [' + item * count + b"0]}]}"
        assert words in fetch(demo, PENGUINS, body).json["error"]


def test_tokens_limits_metrics_and_the_decision_log_apply(directory, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text(token := "0123456789abcdef")
    allowed = {"Authorization": f"Bearer {token}"}
    settings = {"token_file": tmp_path / "tokens", "decision_log": tmp_path / "log"}
    with serving(directory, max_request_mb=1, **settings) as server:
        assert fetch(server, "/v2/health/live").json == {"live": True}
        assert fetch(server, "/v2/health/ready").json == {"ready": True}
        for path, body in (("/v2", None), ("/v2/models/penguins/ready", None), (PENGUINS, ONE_ROW)):
            assert fetch(server, path, body).status == 401
        assert fetch(server, PENGUINS, ONE_ROW | {"id": "answered"}, allowed).status == 200
        assert metric(server, "requests_total", model="penguins", code="OK") == 1
        large = allowed | {"Content-Length": str(2 * limits.MB)}
        assert "--max-request-mb" in fetch(server, PENGUINS, b"", large).json["error"]
        monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 10_000)
        reply = fetch(server, PENGUINS, request([VALUES] * 99, shape=[99, 7]), allowed)
        assert (reply.status, "name the outputs" in reply.json["error"]) == (413, True)
    (record,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert record["request_id"] == "answered"


def test_an_alias_and_a_requests_id_choose_the_version_in_both_forms(directory):
    shutil.copytree(directory / "penguins/1", directory / "penguins/2")
    (directory / "penguins" / PIN_FILE).write_text("1")
    promotions = Promotions(aliases={"next": 2}, candidate=Trial(version=2, share=0.5))
    write_promotions(directory / "penguins", promotions)
    with serving(directory, only=("penguins",)) as server:
        for name in ("penguins@next", "penguins%40next"):
            assert fetch(server, f"/v2/models/{name}/ready").status == 200
            assert fetch(server, f"/v2/models/{name}").json["versions"] == ["1", "2"]
            assert fetch(server, f"/v2/models/{name}/infer", ONE_ROW).json["model_version"] == "2"
        assert "'next'" in fetch(server, "/v2/models/penguins@nxt/infer", ONE_ROW).json["error"]
        ids = list(map(str, range(30)))
        rest = [fetch(server, PENGUINS, ONE_ROW | {"id": one}).json["model_version"] for one in ids]
        assert rest == [infer(server, "penguins", ROW, id=one).model_version for one in ids]
        assert set(rest) == {"1", "2"}


def test_a_server_that_is_not_ready_says_so_by_its_status(demo, monkeypatch):
    monkeypatch.setattr(Health, "ready", lambda self: False)
    for path in ("/v2/health/ready", "/v2/models/penguins/ready"):
        reply = fetch(demo, path)
        assert (reply.status, reply.json["ready"]) == (503, False)
    assert fetch(demo, "/v2/health/live").status == 200


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("deploy/kserve/serving-runtime*.yaml")), ids=lambda file: file.name
)
def test_each_kserve_runtime_serves_its_protocol_on_its_one_port(file):
    spec = yaml.safe_load(file.read_text())["spec"]
    (protocol, *_), (container,) = spec["protocolVersions"], spec["containers"]
    ((port,), probe) = container["ports"], container["readinessProbe"]
    _, *arguments = (
        one.replace("{{.Name}}", "birds").replace("/mnt/models", str(ROOT / "exported/penguins"))
        for one in container["args"]
    )
    with serve_command(*arguments, "--device=cpu") as (_, server, _):
        if protocol == "v2":
            assert port["containerPort"] == probe["httpGet"]["port"] == Settings.http_port
            assert fetch(server, probe["httpGet"]["path"]).status == 200
            assert fetch(server, "/v2/models/birds/infer", ONE_ROW).json["model_name"] == "birds"
        else:
            assert (protocol, port["name"]) == ("grpc-v2", "h2c")
            assert port["containerPort"] == probe["grpc"]["port"] == Settings.grpc_port
            assert infer(server, "birds", ROW).model_name == "birds"
