"""PredictStream, and the clients' `predict_stream`."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice, repeat
from queue import SimpleQueue
from unittest.mock import Mock

import grpc
import pytest

from conceptserve import (
    AsyncClient,
    Client,
    InvalidInputError,
    LimitError,
    NotFoundError,
    Prediction,
    UnauthenticatedError,
    UnavailableError,
)
from conceptserve.protocol.requests import input_message
from conceptserve.server.transports import grpc_streams
from conceptserve.v1 import prediction_pb2 as pb
from servers import eventually, held, metric, serving

TOKEN, OTHER = "0123456789abcdef", "fedcba9876543210"


@contextmanager
def raw_stream(server, *options):
    """Yields a function that sends a message or bytes, and the call, which gives the results."""
    queue = SimpleQueue()
    with grpc.insecure_channel(server.grpc, options) as channel:
        method = channel.stream_stream(
            "/conceptserve.v1.PredictionService/PredictStream",
            lambda one: one if isinstance(one, bytes) else one.SerializeToString(),
            pb.PredictResult.FromString,
        )
        call = method(iter(queue.get, None), metadata=[("x-request-id", "s")], timeout=120)
        try:
            yield queue.put, call
        finally:
            queue.put(None)


def request(model, given, **fields):
    return pb.PredictRequest(model=model, input=input_message(given), **fields)


def test_each_request_is_answered_in_order_and_fails_alone(directory, penguin_rows, garment):
    row, log = penguin_rows[0], directory.with_name("log")
    with serving(directory, decision_log=log) as server:
        with raw_stream(server) as (send, call):
            send(request("fashion", garment))
            send(request("penguins", row, options={"top_k": 1}))
            send(b"\xff\xff")
            send(request("walruses", row))
            send(request("penguins", garment))
            send(request("penguins", row))
            send(None)
            results = list(call)
        assert [one.error.code for one in results] == [0, 0, 3, 5, 3, 0]
        assert results[4].error.message.startswith("input: got 'image'")
        answers = [results[i].prediction for i in (0, 1, 5)]
        assert [(one.model, one.request_id) for one in answers] == [
            ("fashion", "s+0"),
            ("penguins", "s+1"),
            ("penguins", "s+5"),
        ]
        assert [len(one.explanation.terms) for one in answers] == [5, 1, 5]
        assert metric(server, "requests_total", model="penguins", code="OK") == 2
    logged = {json.loads(line)["request_id"] for line in log.read_text().splitlines()}
    assert logged == {"s+0", "s+1", "s+5"}


def test_both_clients_give_what_predict_gives(directory, penguin_rows):
    rows = [*penguin_rows[:300], "no such file", {"year": 2008}, *penguin_rows[300:]]

    async def asynchronously(inputs):
        async with AsyncClient(server.grpc) as client:
            return [one async for one in client.predict_stream("penguins", inputs, top_k=2)]

    async def slowly():
        for row in rows:
            await asyncio.sleep(0)
            yield row

    with serving(directory) as server, Client(server.grpc) as client:
        expected = client.predict_batch("penguins", rows, top_k=2)
        for got in (
            list(client.predict_stream("penguins", rows, top_k=2)),
            asyncio.run(asynchronously(rows)),
            asyncio.run(asynchronously(slowly())),
        ):
            assert list(map(type, got)) == list(map(type, expected))
            assert "can't read no such file" in str(got[300])
            for one, other in zip(got, expected, strict=True):
                if isinstance(one, Prediction):
                    assert one.explanation.logit == pytest.approx(other.explanation.logit, abs=1e-4)
        assert list(client.predict_stream("penguins", [])) == []
        assert type(next(client.predict_stream("walruses", rows))) is NotFoundError
        with pytest.raises(InvalidInputError, match="expected a list of inputs"):
            next(client.predict_stream("penguins", rows[0]))


def test_an_error_in_the_callers_iterator_comes_after_the_answers(directory, garment):
    def inputs():
        yield garment
        raise KeyError("mine")

    with serving(directory) as server, Client(server.grpc) as client:
        outcomes = client.predict_stream("fashion", inputs())
        assert type(next(outcomes)) is Prediction
        with pytest.raises(KeyError, match="mine"):
            next(outcomes)


def test_an_endless_iterator_is_read_only_a_little_ahead(directory, garment):
    taken = count()
    with serving(directory) as server, Client(server.grpc) as client:
        outcomes = client.predict_stream("fashion", (garment for _ in taken))
        assert len(list(islice(outcomes, 10))) == 10
        outcomes.close()
        eventually(lambda: "predict_stream" not in [one.name for one in threading.enumerate()])
    assert next(taken) < 300


def test_a_request_over_the_size_limit_fails_alone(directory, garment):
    with serving(directory, max_request_mb=1) as server, Client(server.grpc) as client:
        got = client.predict_stream("fashion", [garment, bytes(2**21), garment])
        assert list(map(type, got)) == [Prediction, LimitError, Prediction]


def test_the_asynchronous_client_learns_why_a_stream_ended_during_a_write(directory, garment):
    async def outcomes(token):
        async with AsyncClient(server.grpc, token=token) as client:
            inputs = [bytes(2**22), *[garment] * 5]
            return [type(one) async for one in client.predict_stream("fashion", inputs)]

    (tokens := directory.with_name("tokens")).write_text(TOKEN)
    with serving(directory, max_request_mb=1, token_file=tokens) as server:
        for _ in range(5):  # gRPC hides the status only some of the time
            assert asyncio.run(outcomes(TOKEN)) == [LimitError, *[Prediction] * 5]
            with pytest.raises(UnauthenticatedError):
                asyncio.run(outcomes(OTHER))


def test_unread_results_leave_no_request_waiting(directory, garment, monkeypatch):
    """Shutdown waits for every request that has been read."""
    blocked = []

    async def write(_):
        blocked.append(True)
        await asyncio.sleep(3600)

    def start(self, service, receiver, calls, context, *more):
        construct(self, service, receiver, calls, Mock(read=context.read, write=write), *more)

    construct = grpc_streams._Stream.__init__
    monkeypatch.setattr(grpc_streams._Stream, "__init__", start)
    with serving(directory) as server, raw_stream(server) as (send, call):
        send(request("fashion", garment))
        eventually(lambda: blocked)
        send(request("fashion", garment))
        eventually(lambda: metric(server, "requests_total", model="fashion", code="OK") == 2)
        call.cancel()


def test_a_busy_model_slows_a_stream_and_refuses_nothing(directory, garment, monkeypatch):
    begun, start = [], grpc_streams._Stream._start

    def counting(self):
        begun.extend(self._unstarted)
        start(self)

    monkeypatch.setattr(grpc_streams._Stream, "_start", counting)
    with (
        serving(directory, max_batch=1, max_queue_requests=2) as server,
        raw_stream(server) as (send, call),
    ):
        with held(monkeypatch, "fashion"):
            for _ in range(400):
                send(request("fashion", garment))
            eventually(lambda: metric(server, "refusals_total", reason="requests") > 4)
            assert len(begun) <= grpc_streams._MOST_REQUESTS
        send(None)
        assert [one.WhichOneof("outcome") for one in call] == ["prediction"] * 400


def test_a_stream_follows_a_new_version(directory, penguin_rows):
    with serving(directory, poll_seconds=0.02) as server, raw_stream(server) as (send, call):

        def version():
            send(request("penguins", penguin_rows[0]))
            return next(call).prediction.version

        assert version() == 1
        model = directory / "penguins"
        shutil.copytree(model / "1", model / ".draft").rename(model / "2")
        eventually(lambda: version() == 2)


def test_a_withdrawn_token_ends_a_stream(directory, garment, tmp_path):
    (tokens := tmp_path / "tokens").write_text(TOKEN)
    with serving(directory, token_file=tokens) as server:
        with Client(server.grpc) as client, pytest.raises(UnauthenticatedError):
            next(client.predict_stream("fashion", [garment]))
        with Client(server.grpc, token=TOKEN) as client:
            outcomes = client.predict_stream("fashion", repeat(garment))
            assert type(next(outcomes)) is Prediction
            tokens.write_text(OTHER)
            with pytest.raises(UnauthenticatedError):
                eventually(lambda: type(next(outcomes)) is not Prediction)


def test_shutdown_answers_what_was_read_and_ends_idle_streams(directory, garment, monkeypatch):
    running = serving(directory)
    server = running.__enter__()
    with (
        raw_stream(server) as (send, busy),
        raw_stream(server) as (send_once, idle),
        ThreadPoolExecutor(1) as pool,
    ):
        send_once(request("fashion", garment))
        assert next(idle).prediction.label
        with held(monkeypatch, "fashion") as batches:
            send(request("fashion", garment))
            eventually(lambda: batches)
            stopped = pool.submit(running.__exit__, None, None, None)
            eventually(lambda: metric(server, "ready") == 0)
        assert next(busy).prediction.label
        for call in (busy, idle):
            with pytest.raises(grpc.RpcError) as ending:
                next(call)
            assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
            assert ending.value.details() == "the server is stopping"
        stopped.result()


def test_a_client_goes_on_after_a_restart_and_loses_nothing(directory, penguin_rows, free_port):
    port, rows = free_port(), penguin_rows * 3
    with Client(f"127.0.0.1:{port}", retries=20) as client:
        with serving(directory, grpc_port=port):
            expected = [one.label for one in client.predict_batch("penguins", rows)]
            outcomes = client.predict_stream("penguins", rows, request_id="job")
            got = list(islice(outcomes, 20))
        with serving(directory, grpc_port=port):
            got += outcomes
    assert [one.label for one in got] == expected
    positions = [sum(map(int, one.request_id.split("+")[1:])) for one in got]
    assert positions == list(range(len(rows)))
    with Client(f"127.0.0.1:{port}", retries=1) as client, pytest.raises(UnavailableError):
        list(client.predict_stream("penguins", rows))


def test_streams_are_limited_and_one_that_is_not_read_gives_up_its_place(
    directory, garment, monkeypatch
):
    monkeypatch.setattr(grpc_streams, "MAX_STREAMS", 1)
    sent = request("fashion", garment, options={"top_k": 100})

    def status():
        with raw_stream(server) as (send, call):
            send(None)
            return call.code()

    with serving(directory) as server, raw_stream(server, ("grpc.http2.bdp_probe", 0)) as unread:
        send, call = unread
        send(sent)
        next(call)
        assert status() == grpc.StatusCode.RESOURCE_EXHAUSTED
        monkeypatch.setattr(grpc_streams, "_WRITE_SECONDS", 0.2)
        for _ in range(500):
            send(sent)
        eventually(lambda: status() == grpc.StatusCode.OK)
        call.cancel()
