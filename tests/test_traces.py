"""OpenTelemetry traces, as a collector receives them."""

import json
import logging
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import grpc
import pytest

from collectors import collecting
from conceptserve import Client
from conceptserve.predictor import Predictor
from conceptserve.server.telemetry import spans
from conceptserve.server.telemetry.stages import Stages
from conceptserve.server.telemetry.tracing import requested_exporters
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from servers import eventually, fetch, held, metric, serve_command, serving
from test_open_inference import ROW, infer
from test_open_inference_rest import ONE_ROW, PENGUINS, VALUES

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
STAGES = {"decode", "queue", "run", "explain", "encode"}
PREDICT, FEATURES = "/v1/models/penguins:predict", {"features": {"values": VALUES}}


@pytest.fixture(autouse=True)
def no_inherited_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def traced(directory, monkeypatch):
    """The collector has every span once the block has ended."""
    monkeypatch.setattr(spans, "_CLOSE_SECONDS", 50)

    @contextmanager
    def start(protocol="http/protobuf", variables=None, **settings):
        with collecting(protocol) as collector:
            for name, value in (collector.variables | (variables or {})).items():
                monkeypatch.setenv(name, value)
            with serving(directory, **settings) as server:
                yield server, collector

    return start


def headers(request_id, traceparent=TRACEPARENT):
    return {"x-request-id": request_id, "traceparent": traceparent}


def stages(call):
    return {span.name: span for span in call.stages}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_every_transport_gives_a_server_span_with_its_stages(traced, caplog, protocol):
    caplog.set_level(logging.INFO, "conceptserve")
    request = pb.PredictRequest(model="penguins", input=FEATURES)
    with traced(protocol) as (server, collector), grpc.insecure_channel(server.grpc) as channel:
        stub = PredictionServiceStub(channel)
        stub.Predict(request, metadata=[*headers("grpc").items()])
        list(stub.PredictStream(iter([request] * 2), metadata=[*headers("stream").items()]))
        infer(server, "penguins", ROW, metadata=[*headers("oip").items()])
        fetch(server, PREDICT, {"input": FEATURES}, headers("json"))
        fetch(server, PENGUINS, ONE_ROW | {"id": "rest"}, headers("replaced"))
        fetch(server, "/v2/health/ready")
    calls = collector.calls()
    assert {key: call.name for key, call in calls.items()} == {
        "grpc": "conceptserve.v1.PredictionService/Predict",
        "stream+0": "conceptserve.v1.PredictionService/PredictStream",
        "stream+1": "conceptserve.v1.PredictionService/PredictStream",
        "oip": "inference.GRPCInferenceService/ModelInfer",
        "json": "POST /v1/models/{name}:predict",
        "rest": "POST /v2/models/{name}/infer",
    }
    logged = {one.request_id: one.trace_id for one in caplog.records if hasattr(one, "trace_id")}
    assert logged == {key: call.trace for key, call in calls.items()}
    for call in calls.values():
        assert (call.trace, call.parent) == (TRACE, PARENT)
        assert sorted(span.name for span in call.stages) == sorted(STAGES)
        assert call.start <= call.stages[0].start < call.stages[-1].end <= call.end
        assert all(first.end <= second.start for first, second in pairwise(call.stages))
        assert call.attributes["conceptserve.model"] == "penguins"
        assert call.attributes["conceptserve.version"] == 1
        assert call.resource["service.name"] == "conceptserve"
        assert not call.failed
    assert calls["grpc"].attributes["rpc.status_code"] == "OK"
    assert calls["json"].attributes["http.response.status_code"] == 200


def test_only_the_servers_faults_are_errors_and_no_input_is_exported(traced, monkeypatch):
    def crash(*_):
        raise ValueError("private")

    with traced() as (server, collector):
        bad = {"input": {"row": {"private": "private"}}}
        assert fetch(server, f"{PREDICT}?top_k=3", bad, headers("bad")).status == 400
        monkeypatch.setattr(Predictor, "predict", crash)
        assert fetch(server, PREDICT, {"input": FEATURES}, headers("crash")).status == 500
        with pytest.raises(grpc.RpcError):
            infer(server, "penguins", ROW, id="grpc")
    calls = collector.calls()
    assert not calls["bad"].failed
    assert calls["bad"].attributes["conceptserve.code"] == "INVALID_ARGUMENT"
    assert set(stages(calls["bad"])) == {"queue", "decode"}
    assert (calls["crash"].failed, calls["crash"].attributes["error.type"]) == (True, "500")
    assert (calls["grpc"].failed, calls["grpc"].attributes["error.type"]) == (True, "INTERNAL")
    assert b"private" not in b"".join(collector.bodies)


def test_calls_that_share_a_batch_each_get_its_run(traced, monkeypatch, garment):
    with traced(threads=1) as (server, collector), ThreadPoolExecutor(4) as pool:

        def send(name):
            return pool.submit(fetch, server, "/v1/models/fashion:predict", garment, headers(name))

        with held(monkeypatch, "fashion") as batches:
            sent = [send("first")]
            eventually(lambda: batches)
            sent += map(send, "abc")
            eventually(lambda: metric(server, "queue_depth", model="fashion") == 3)
        assert [one.result().status for one in sent] == [200] * 4
    calls = collector.calls()
    first = stages(calls["first"])["run"]
    assert first.attributes == {"conceptserve.batch_size": 1}
    for own in (stages(calls[name]) for name in "abc"):
        assert own["run"].attributes == {"conceptserve.batch_size": 3}
        assert own["queue"].start < own["queue"].end == own["run"].start


def test_a_call_of_many_jobs_has_one_span_for_each_stage(traced, garment):
    with traced(max_batch=2) as (server, collector), Client(server.grpc) as client:
        client.predict_batch("fashion", [garment] * 40)
    (call,) = [one for one in collector.calls().values() if one.name.endswith("PredictBatch")]
    assert sorted(span.name for span in call.stages) == sorted(STAGES)
    run = stages(call)["run"]
    assert run.attributes["conceptserve.jobs"] >= 20
    assert 0 < run.attributes["conceptserve.busy_seconds"] <= (run.end - run.start + 2) / 1e9
    assert call.attributes["conceptserve.inputs"] == 40


def test_overlapping_jobs_count_once_and_an_open_stage_ends_with_the_call():
    record = Stages()
    for job, name, now in [(0, "run", 1), (1, "run", 2), (0, None, 3), (1, "queue", 4)]:
        record.enter(job, name, now)
    record.enter(2, "run", 6)
    record.enter(2, None, 7)
    assert {name: (s.start, s.end, s.seconds) for name, s in record.until(9).items()} == {
        "run": (1, 7, 4),
        "queue": (4, 9, 5),
    }


@pytest.mark.parametrize(
    ("propagators", "followed"),
    [
        ("", {"w3c"}),
        ("b3multi", {"b3"}),
        ("tracecontext, xray, B3", {"w3c", "b3"}),
        ("none", set()),
    ],
)
def test_the_propagators_say_which_headers_name_a_trace(traced, caplog, propagators, followed):
    sent = {
        "w3c": {"Traceparent": TRACEPARENT},
        "b3": {"X-B3-TraceId": TRACE, "X-B3-SpanId": PARENT, "X-B3-Sampled": "1"},
    }
    with traced(variables={"OTEL_PROPAGATORS": propagators}) as (server, collector):
        for name, own in sent.items():
            fetch(server, PREDICT, {"input": FEATURES}, own | {"x-request-id": name})
            infer(server, "penguins", ROW, id=name * 2, metadata=[(k.lower(), own[k]) for k in own])
    calls = collector.calls()
    assert len(calls) == 4
    joined = {name for name, call in calls.items() if (call.trace, call.parent) == (TRACE, PARENT)}
    assert joined == followed | {name * 2 for name in followed}
    assert ("ignoring 'xray'" in caplog.text) == ("xray" in propagators)


def test_the_sampler_and_the_resource_follow_the_variables(traced):
    variables = {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0",
        "OTEL_SERVICE_NAME": "scoring",
        "OTEL_RESOURCE_ATTRIBUTES": "team=risk,service.version=7",
    }
    parents = {"yes": TRACEPARENT, "no": TRACEPARENT[:-1] + "0", "malformed": "00-zz"}
    with traced(variables=variables) as (server, collector):
        for name, parent in parents.items():
            assert fetch(server, PREDICT, {"input": FEATURES}, headers(name, parent)).status == 200
    assert list(collector.calls()) == ["yes"]
    expected = {"service.name": "scoring", "team": "risk", "service.version": "7"}
    assert expected.items() <= collector.spans[0].resource.items()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, []),
        ({"SERVICE_NAME": "scoring", "EXPORTER_OTLP_METRICS_ENDPOINT": "http://a"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "http://a:4318"}, ["http/protobuf"]),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://a:4317"}, ["grpc"]),
        ({"EXPORTER_OTLP_ENDPOINT": "http://a", "SDK_DISABLED": "TRUE"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "http://a", "TRACES_EXPORTER": "none"}, []),
        (
            {"TRACES_EXPORTER": "console, otlp", "EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"},
            ["console", "grpc"],
        ),
    ],
)
def test_which_variables_turn_traces_on(monkeypatch, variables, expected):
    """This only reads the variables, so nothing is sent anywhere."""
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert requested_exporters() == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "pip install 'conceptserve[traces]'"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "got 'zipkin'; expected one of 'otlp'"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "expected one of 'grpc', 'http/protobuf'"),
    ],
)
def test_a_server_that_cant_trace_says_why_and_serves(
    traced, monkeypatch, caplog, variables, words
):
    monkeypatch.delitem(sys.modules, spans.__name__)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with traced(variables=variables) as (server, _):
        assert fetch(server, PENGUINS, ONE_ROW).status == 200
    assert words in caplog.text


def test_nothing_is_imported_while_traces_are_off(directory):
    script = (
        "import pathlib, sys, servers\n"
        "with servers.serving(pathlib.Path(sys.argv[1]), only=('penguins',)) as server:\n"
        "    assert servers.fetch(server, '/v2', None, {'traceparent': sys.argv[2]}).json\n"
        "assert 'opentelemetry' not in sys.modules"
    )
    command = [sys.executable, "-c", script, directory, TRACEPARENT]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


def test_workers_export_their_spans(directory):
    with collecting("grpc") as collector:
        env = os.environ | collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": "20"}
        arguments = directory / "penguins", "--workers=2", "--device=cpu"
        with serve_command(*arguments, env=env) as (process, server, _):
            for index in range(8):
                fetch(server, PENGUINS, ONE_ROW, headers(str(index)))
            eventually(lambda: len(collector.spans) == 8 * 6)
            process.terminate()
            lines = map(json.loads, process.communicate(timeout=60)[1].splitlines())
    assert [line["trace_id"] for line in lines if "request_id" in line] == [TRACE] * 8
    assert process.pid not in {span.resource["process.pid"] for span in collector.spans}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_holds_up_neither_calls_nor_the_exit(directory, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        with serve_command(directory / "penguins", "--device=cpu", env=env) as (process, server, _):
            assert {fetch(server, PENGUINS, ONE_ROW).status for _ in range(20)} == {200}
            process.terminate()
            log = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert "dropped the last spans" in log
