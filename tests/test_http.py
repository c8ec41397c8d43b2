"""JSON over HTTP: the same answers, limits and guards as gRPC."""

import base64
import http.client
import json
import math
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from google.protobuf import json_format
from openapi_spec_validator import validate

from conceptserve import InvalidInputError
from conceptserve.protocol.json_form import as_document, to_bytes
from conceptserve.protocol.json_requests import parse_request
from conceptserve.protocol.reading import read_prediction
from conceptserve.protocol.requests import input_message
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from servers import eventually, fetch, held, metric, serve_command, serving

PREDICT = "/v1/models/{}:predict"
TOKEN = "0123456789abcdef"


def message_of(reply):
    assert reply.headers["Content-Type"] == "application/json"
    assert reply.json["error"]["code"] == reply.status
    return reply.json["error"]["message"]


def test_every_route_gives_the_grpc_answer_as_protobuf_json(server, name, inputs):
    one, *others = map(input_message, inputs[:3])
    options = pb.ExplainOptions(top_k=3, suggestions=2, counterfactual=True)
    single = pb.PredictRequest(model=name, input=one, options=options)
    batch = pb.PredictBatchRequest(model=name, inputs=[*others, pb.Input()])
    calls = [
        ("Predict", PREDICT.format(name), single),
        ("PredictBatch", f"/v1/models/{name}:predictBatch", batch),
        ("GetModel", f"/v1/models/{name}?version=1", pb.GetModelRequest(model=name)),
        (
            "GetConcept",
            f"/v1/models/{name}/concepts/1",
            pb.GetConceptRequest(model=name, concept_id=1),
        ),
        ("ListModels", "/v1/models", pb.ListModelsRequest()),
    ]
    with grpc.insecure_channel(server.grpc) as channel:
        for method, path, request in calls:
            stub = getattr(PredictionServiceStub(channel), method)
            expected = stub(request, metadata=[("x-request-id", "same")])
            body = json_format.MessageToJson(request).encode() if "Predict" in method else None
            reply = fetch(server, path, body, {"x-request-id": "same"})
            assert (reply.status, reply.headers["x-request-id"]) == (200, "same")
            assert_same(reply.json, expected)


def assert_same(document, message):
    """The library prints a float32 in fewer digits, and two batches may round differently."""

    def rounded(tree):
        return json.loads(
            json.dumps(tree), parse_float=lambda text: pytest.approx(float(text), abs=1e-4)
        )

    expected = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
    assert document == rounded(expected)


def test_numbers_that_json_lacks_are_spelled_as_protobuf_does():
    score = pb.ClassScore(label='"é\n', probability=math.nan, logit=-math.inf)
    assert json.loads(to_bytes(as_document(score))) == json_format.MessageToDict(score)


@pytest.mark.parametrize(
    "value",
    [
        {"row": {"a": 1, "b": 2.5, "c": None, "d": True, "e": "é", "f": 0, "": ""}},
        {"row": {}},
        {"features": {"values": [1, 2.5, 0]}},
        {"features": {"values": ["1.5", "NaN"]}},
        {"features": {}},
        {"pixels": {"height": 1, "width": "1", "channels": 1, "data": "AA=="}},
    ],
)
def test_inputs_are_read_as_protobuf_reads_them(value):
    text = json.dumps({"input": value, "options": {"top_k": 2, "omitSimilarityMaps": True}})
    parse_request(text.encode(), request := pb.PredictRequest())
    assert str(request) == str(json_format.Parse(text, pb.PredictRequest()))


@pytest.mark.parametrize("digits", ["1e999", "9" * 400])
@pytest.mark.parametrize("form", ['{"row": {"a": %s}}', '{"features": {"values": [%s]}}'])
def test_a_number_too_large_for_a_float_doesnt_crash(digits, form):
    request = pb.PredictRequest()
    try:
        parse_request(b'{"input": %s}' % (form % digits).encode(), request)
    except InvalidInputError:
        return
    assert "inf" in str(request)  # which the row's own check refuses


@pytest.mark.parametrize("kind", ["image/png", "application/x-www-form-urlencoded", None])
def test_an_image_file_is_a_body_and_the_query_holds_the_options(server, client, digit_files, kind):
    path = PREDICT.format("cosine") + "?top_k=2&against=3&omitSimilarityMaps=true&version=1"
    reply = fetch(server, path, digit_files[0].read_bytes(), {"Content-Type": kind} if kind else {})
    expected = client.predict(
        "cosine", digit_files[0], top_k=2, against="3", omit_similarity_maps=True
    )
    assert read_prediction(json_format.ParseDict(reply.json, pb.PredictResponse())) == expected


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/v1/models/tabel:predict", b"{}", {}, 404, "expected one of .*'table'"),
        ("/v1/models/table:predict?version=9", b"{}", {}, 404, "version: got 9"),
        ("/v1/models/table:predict?version=-1", b"{}", {}, 400, "whole number"),
        ("/v1/models/table:predict?topk=1", b"{}", {}, 400, "got 'topk'.*'top_k'"),
        ("/v1/models/table:predict?counterfactual=2", b"{}", {}, 400, "true or false"),
        ("/v1/models/table:predict", b"", {}, 400, "got nothing"),
        ("/v1/models/table:predict", b"island,bill_length_mm", {}, 400, "got text.*such as"),
        ("/v1/models/cosine:predict", b'{"input": {"image": "data:,"}}', {}, 400, "data URL"),
        ("/v1/models/table?verison=1", None, {}, 400, "only 'version'"),
        ("/v1/models/table:predict", b"{", {}, 400, "not valid JSON"),
        ("/v1/models/table:predict", b"[" * 9999, {}, 400, "not valid JSON"),
        ("/v1/models/table:predict", b"[1]", {}, 400, "expected a JSON object"),
        ("/v1/models/table:predict", b'{"row": {}}', {}, 400, 'no field named "row"'),
        ("/v1/models/table:predict", b'{"input": [1]}', {}, 400, "input: got .*JSON object"),
        ("/v1/models/table:predict", b'{"options": 3}', {}, 400, "the body"),
        ("/v1/models/table:predict", b'{"model": "tree"}', {}, 400, "as in the path"),
        ("/v1/models/table:predict", b'{"input": {"row": {}}}', {}, 400, "no value for"),
        ("/v1/models/cosine:predict", b"GIF89a", {}, 400, "expected a JPEG"),
        ("/v1/models/cosine:predict", b"--", {"Content-Type": "multipart/form-data"}, 400, "curl"),
        ("/v1/models/cosine:predict", b"x", {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        ("/v1/models/cosine:predict", b"x", {"x-timeout-seconds": "nan"}, 400, "positive"),
        ("/v1/models/table:predictBatch", b'{"inputs": [%s{}]}' % (b"{}," * 4096), {}, 400, "4096"),
        ("/v1/models/table:predict", None, {}, 405, "expects POST"),
        ("/v1/models/table/concepts/99", None, {}, 404, "concepts 0 to"),
        ("/v1/models/table/concepts/x", None, {}, 400, "whole number"),
        ("/explorer/../__init__.py", None, {}, 404, "openapi.json"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_are_json_with_the_right_status(server, path, body, headers, status, words):
    reply = fetch(server, path, body, headers)
    assert reply.status == status
    assert re.search(words, message_of(reply))


def test_a_deadline_that_no_run_could_meet_is_not_worth_a_retry(directory, garment):
    path = PREDICT.format("fashion")
    with serving(directory) as server:
        assert fetch(server, path, garment).status == 200  # so that it knows how long a run takes
        reply = fetch(server, path, b"x", {"x-timeout-seconds": "1e-9"})
    assert (reply.status, "allow more time" in message_of(reply)) == (413, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_sites_pages_are_refused(server, penguin_rows, headers, status):
    body = {"input": {"row": penguin_rows[0]}}
    for reply in (
        fetch(server, PREDICT.format("table"), body, headers | {"Content-Type": "text/plain"}),
        fetch(server, "/v1/models/table/concepts/0", None, headers),
    ):
        assert reply.status == status
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_cross_site_links_and_allowed_hosts_are_accepted(directory):
    with serving(directory, allowed_hosts="Models.example:443, other") as server:
        assert fetch(server, "/", None, {"Sec-Fetch-Site": "cross-site"}).status == 200
        assert fetch(server, "/v1/models", None, {"Host": "models.example"}).status == 200
        assert fetch(server, "/v1/models", None, {"Host": "third.example"}).status == 403


def test_limits_refusals_and_metrics_are_the_same_as_over_grpc(directory, garment, monkeypatch):
    path = PREDICT.format("fashion")
    with (
        serving(directory, max_request_mb=1, max_queue_requests=1) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        for body in (bytes(2**21), iter([bytes(2**19)] * 4)):  # with a length, and in chunks
            reply = fetch(server, path, body)
            assert (reply.status, "--max-request-mb" in message_of(reply)) == (413, True)
        with held(monkeypatch, "fashion") as batches:
            first = pool.submit(fetch, server, path, garment)
            eventually(lambda: batches)
            refused = fetch(server, path, garment)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert first.result().status == 200
        assert metric(server, "requests_total", model="fashion", code="OK") == 1
        assert metric(server, "requests_total", code="RESOURCE_EXHAUSTED") == 3


def test_a_disconnect_cancels_the_call_and_expect_100_continue_works(directory, garment):
    with serving(directory) as server:
        head = f"POST {PREDICT.format('fashion')} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(garment)}\r\nExpect: 100-continue\r\n\r\n"
        for finishes in (False, True):
            with socket.create_connection(("127.0.0.1", urlsplit(server.http).port), 30) as caller:
                caller.sendall(head.encode())
                assert caller.recv(99).startswith(b"HTTP/1.1 100")
                if finishes:
                    caller.sendall(garment)
                    assert caller.recv(99).startswith(b"HTTP/1.1 200")
        eventually(lambda: metric(server, "requests_total") == 2)


def test_everything_but_the_static_files_needs_a_token(directory, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN)
    with serving(directory, token_file=tmp_path / "tokens") as server:
        for path in ("/v1/models", "/explorer/models/fashion", "/explorer/models/fashion/card"):
            reply = fetch(server, path, None, {"Authorization": "Bearer café"})
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert fetch(server, "/v1/models", None, {"Authorization": f"Bearer {TOKEN}"}).status == 200
        assert fetch(server, "/").status == fetch(server, "/openapi.json").status == 200


def test_tls_requires_a_client_certificate_and_reloads_changed_files(directory, tmp_path):
    files = {name: tmp_path / name for name in ("tls_cert", "tls_key", "tls_client_ca")}

    def issue():
        authority, mutual = trustme.CA(), ssl.create_default_context()
        own = authority.issue_cert("127.0.0.1")
        own.cert_chain_pems[0].write_to_path(files["tls_cert"])
        own.private_key_pem.write_to_path(files["tls_key"])
        authority.cert_pem.write_to_path(files["tls_client_ca"])
        authority.configure_trust(mutual)
        authority.configure_trust(anonymous := ssl.create_default_context())
        authority.issue_cert("caller").configure_cert(mutual)
        return mutual, anonymous

    def passes(context):
        try:
            return fetch(server, "/v1/models", tls=context).status == 200
        except (OSError, http.client.HTTPException):
            return False

    old, anonymous = issue()
    with serving(directory, **files) as server:
        assert (passes(old), passes(anonymous)) == (True, False)
        new, anonymous = issue()
        eventually(lambda: passes(new))
        old.check_hostname, old.verify_mode = False, ssl.CERT_NONE
        assert (passes(old), passes(anonymous)) == (False, False)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_call_is_logged_without_its_input_and_sigterm_waits_for_it(directory, garment, workers):
    with serve_command(directory, "--workers", workers) as (process, server, _):
        secret = {"input": {"image": base64.b64encode(garment).decode()}, "secret-field": 1}
        assert fetch(server, PREDICT.format("fashion"), secret).status == 400
        with socket.create_connection(("127.0.0.1", urlsplit(server.http).port), 30) as caller:
            caller.sendall(b"secret-line\r\n\r\n")
            assert b" 400 " in caller.recv(99)
        with socket.create_connection(("127.0.0.1", urlsplit(server.http).port), 30) as caller:
            head = f"POST {PREDICT.format('fashion')} HTTP/1.1\r\nHost: localhost\r\n"
            caller.sendall(
                f"{head}Content-Length: {len(garment)}\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            assert caller.recv(99).startswith(b"HTTP/1.1 100")
            process.terminate()
            eventually(lambda: metric(server, "ready") == 0)
            caller.sendall(garment)
            assert caller.recv(99).startswith(b"HTTP/1.1 200")
        log = process.stderr.read()
        assert process.wait(60) == 0
    calls = [line for line in map(json.loads, log.splitlines()) if line.get("protocol") == "http"]
    assert sorted(line["code"] for line in calls) == ["INVALID_ARGUMENT", "OK"]
    assert "secret" not in log


def test_the_openapi_document_is_valid_and_its_routes_answer(server):
    document = fetch(server, "/openapi.json").json
    validate(document)
    for path, verbs in document["paths"].items():
        body = {} if "post" in verbs else None
        reply = fetch(server, path.format(name="table", id=0), body)
        assert reply.status == (400 if path.endswith((":predict", ":feedback")) else 200)
    fields = document["components"]["schemas"]["Term"]["properties"]
    assert list(fields) == [field.json_name for field in pb.Term.DESCRIPTOR.fields]
