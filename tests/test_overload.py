"""Admission and limits. The model is paused, so that no test depends on the machine's speed."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from PIL import Image

from conceptserve import (
    Client,
    DeadlineExceededError,
    InvalidInputError,
    LimitError,
    OverloadedError,
)
from conceptserve.client import splitting
from conceptserve.explain.explainer import Explainer
from conceptserve.protocol import limits
from conceptserve.server.execution.latency import LatencyEstimate
from conceptserve.server.transports.receiver import Receiver
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from servers import eventually, held, metric, probe, queued_jobs, serving

PREDICT = "/conceptserve.v1.PredictionService/Predict"


@contextmanager
def small_server(directory, **settings):
    with (
        serving(directory, threads=1, **settings) as server,  # one run at a time
        Client(server.grpc, retries=0) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        yield server, client, pool


def pretend_each_input_takes(monkeypatch, seconds):
    record = LatencyEstimate.record

    def pretended(self, inputs, searches, *_):
        record(self, inputs, searches, inputs * seconds, inputs * seconds)

    monkeypatch.setattr(LatencyEstimate, "record", pretended)


@pytest.mark.parametrize(
    ("reason", "settings", "timeout"),
    [
        ("requests", {"max_queue_requests": 3}, None),
        ("bytes", {"max_queue_mb": 1}, None),
        ("wait", {"max_queue_seconds": 12}, None),
        ("deadline", {}, 25),
    ],
)
def test_a_full_queue_refuses_with_a_retry_hint_and_other_models_still_answer(
    directory, garment, penguin_rows, monkeypatch, reason, settings, timeout
):
    pretend_each_input_takes(monkeypatch, 5)
    image = garment + bytes(300_000)
    with small_server(directory, **{"max_queue_seconds": 99} | settings) as (server, client, pool):
        client.predict("fashion", image)
        with held(monkeypatch, "fashion"):
            accepted = [pool.submit(client.predict, "fashion", image) for _ in range(3)]
            eventually(lambda: metric(server, "admitted_requests", model="fashion") == 3)
            with (
                Client(server.grpc, timeout=timeout, retries=0) as late,
                pytest.raises(OverloadedError, match="'fashion' is overloaded") as raised,
            ):
                late.predict("fashion", bytes(300_000))  # refused before it is found to be no image
            assert raised.value.retry_after == 7.5
            assert (
                metric(server, "refusals_total")
                == metric(server, "refusals_total", reason=reason)
                == 1
            )
            assert client.predict("penguins", penguin_rows[0]).label == "Adelie"
            assert probe(server, "readyz") == 200
        assert len({answer.result().label for answer in accepted}) == 1
        client.predict("fashion", image)
        assert metric(server, "admitted_bytes") == metric(server, "admitted_requests") == 0


def test_a_deadline_that_an_idle_server_would_miss_is_not_worth_a_retry(
    directory, garment, monkeypatch
):
    pretend_each_input_takes(monkeypatch, 10)
    with small_server(directory) as (server, client, _), Client(server.grpc, timeout=9) as hasty:
        client.predict("fashion", garment)
        with pytest.raises(LimitError, match=r"1 of this model's inputs take at least 10 s"):
            hasty.predict("fashion", garment)


@pytest.mark.parametrize("options", [{"counterfactual": True}, {"top_k": 999}, {}])
def test_one_slow_call_doesnt_get_a_later_batch_refused(
    directory, penguin_rows, monkeypatch, options
):
    explain = Explainer.explain
    with small_server(directory) as (server, client, _), Client(server.grpc, timeout=60) as later:
        with monkeypatch.context() as patch:
            patch.setattr(Explainer, "explain", lambda *a: time.sleep(0.2) or explain(*a))
            client.predict("penguins", penguin_rows[0], **options)
        outcomes = later.predict_batch("penguins", penguin_rows[:1] * 1000)  # 200 s at that rate
        assert {one.label for one in outcomes} == {"Adelie"}
        assert metric(server, "refusals_total") == 0


def test_searches_and_ordinary_inputs_have_separate_estimates():
    latency = LatencyEstimate(guess=1, max_batch=100)
    latency.record(inputs=1, searches=0, graph_seconds=0.5, seconds=2)
    latency.record(inputs=1, searches=1, graph_seconds=0.5, seconds=1000)
    assert (latency.expected(10, 0), latency.expected(10, 1)) == (20, 1018)
    assert latency.at_least(400) == 0.5  # one input's time doesn't predict a batch's
    latency.record(inputs=100, searches=0, graph_seconds=1, seconds=3)
    assert latency.at_least(400) == 4


def test_the_client_retries_after_the_servers_hint(directory, garment, monkeypatch):
    with (
        small_server(directory, max_queue_requests=1) as (server, client, pool),
        Client(server.grpc, retries=99) as patient,
    ):
        with held(monkeypatch, "fashion") as batches:
            first = pool.submit(client.predict, "fashion", garment)
            eventually(lambda: batches)
            second = pool.submit(patient.predict, "fashion", garment)
            eventually(lambda: metric(server, "refusals_total") >= 2)
        assert first.result() == second.result()


def test_expired_and_cancelled_work_is_never_run(directory, garment, monkeypatch):
    with (
        small_server(directory) as (server, client, pool),
        grpc.insecure_channel(server.grpc) as channel,
    ):
        with held(monkeypatch, "fashion") as batches:
            first = pool.submit(client.predict, "fashion", garment)
            eventually(lambda: batches)
            request = pb.PredictBatchRequest(model="fashion", inputs=[pb.Input(image=garment)] * 99)
            call = PredictionServiceStub(channel).PredictBatch.future(request)
            eventually(lambda: metric(server, "queue_depth", model="fashion") > 0)
            call.cancel()
            with Client(server.grpc, timeout=1) as hasty, pytest.raises(DeadlineExceededError):
                hasty.predict("fashion", garment)
            eventually(lambda: metric(server, "admitted_requests", model="fashion") == 1)
        first.result(), client.predict("fashion", garment)
        assert batches == [1, 1]


def test_a_single_call_overtakes_a_long_batch(directory, garment, monkeypatch):
    order, explain, jobs = [], Explainer.explain, queued_jobs(monkeypatch)
    monkeypatch.setattr(splitting, "_MAX_IMAGES", 600)

    def noted(self, outputs, batch, options, rerun):
        order.extend([options.top_k] * len(batch.tensor))
        return explain(self, outputs, batch, options, rerun)

    with small_server(directory) as (_, client, pool):
        monkeypatch.setattr(Explainer, "explain", noted)
        with held(monkeypatch, "fashion") as batches:
            long = pool.submit(client.predict_batch, "fashion", [garment] * 600, top_k=1)
            eventually(lambda: batches)
            single = pool.submit(client.predict, "fashion", garment, top_k=2)
            eventually(lambda: any(job.options.top_k == 2 for job in jobs))
        single.result()
        assert len(long.result()) == 600
    assert order.index(2) < 300


def test_a_large_photo_is_accepted(directory):
    noise = np.random.default_rng(0).integers(256, size=(6124, 8165), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", quality=80)
    assert file.tell() > 27e6
    with small_server(directory) as (_, client, _):
        extent = (
            client.predict("fashion", file.getvalue()).explanation.terms[0].similarity_map.extent
        )
    assert (extent.width, extent.height) == (8165, 6124)


def test_each_limit_is_named(directory, garment, monkeypatch):
    def throw(error):
        raise error

    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    with small_server(directory, max_request_mb=2) as (server, client, _):
        with pytest.raises(LimitError, match=r"3\.0 MiB, over the limit of 2;.*--max-request-mb"):
            client.predict("fashion", bytes(3 * 2**20))
        with pytest.raises(InvalidInputError, match="more than 80 megapixels"):
            client.predict("fashion", huge.getvalue())
        monkeypatch.setattr(splitting, "_MAX_IMAGES", 5000)  # or the client would split these calls
        monkeypatch.setattr(splitting.SplitBatch, "failed", lambda self, part, error: throw(error))
        with pytest.raises(InvalidInputError, match="got 4097; expected at most 4096"):
            client.predict_batch("fashion", [b""] * 4097)

        monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 2**17)
        with pytest.raises(LimitError, match=r"reply would be about .* limit of 0\.125"):
            client.predict_batch("fashion", [garment] * 4096)
        assert metric(server, "predictions_total", model="fashion") < 2000  # it gave up early


def test_a_plain_grpc_client_gets_the_same_refusals(directory):
    with serving(directory, max_request_mb=1) as server, grpc.insecure_channel(server.grpc) as ch:
        for body, code, message in [
            (bytes(2**21), grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max .*1048576"),
            (b"\xff" * 20, grpc.StatusCode.INVALID_ARGUMENT, "not a PredictRequest"),
        ]:
            with pytest.raises(grpc.RpcError, match=message) as raised:
                ch.unary_unary(PREDICT)(body)
            assert raised.value.code() == code
        assert "x-request-id" in dict(raised.value.trailing_metadata())


def test_senders_that_never_finish_dont_hold_up_the_rest(directory, penguin_rows, monkeypatch):
    done, arrived, receive = threading.Event(), [], Receiver.receive
    monkeypatch.setattr(Receiver, "receive", lambda *a: arrived.append(True) or receive(*a))

    def nothing():
        done.wait(60)
        yield from ()

    with (
        small_server(directory) as (server, client, _),
        grpc.insecure_channel(server.grpc) as channel,
    ):
        stuck = [channel.stream_unary(PREDICT).future(nothing()) for _ in range(12)]
        eventually(lambda: len(arrived) == 12)
        assert client.predict("penguins", penguin_rows[0]).label == "Adelie"
        assert not any(call.done() for call in stuck)
        done.set()
