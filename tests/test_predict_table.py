"""PredictTable, and the clients' use of it for a DataFrame."""

import asyncio
import json

import grpc
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import conceptserve
import loan_models
from conceptserve import AsyncClient, Client, InvalidInputError, Prediction, SumMismatchError
from conceptserve.explain import explainer
from conceptserve.protocol import limits, table_requests
from conceptserve.protocol.packed import as_array, fill, varint
from conceptserve.protocol.table_reading import read_table
from conceptserve.protocol.table_requests import column_message
from conceptserve.server.transports.grpc_server import GrpcTransport
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from conftest import TABLE_MODELS
from servers import metric, serving


@pytest.fixture
def penguins(penguins_csv):
    return pd.read_csv(penguins_csv)


@pytest.fixture
def demo(directory):
    # Small batches, so that a reply is joined from several runs.
    with serving(directory, max_batch=50) as server, Client(server.grpc, retries=0) as client:
        yield server, client


def call(server, columns, **fields):
    if isinstance(columns, pd.DataFrame):
        columns = [column_message(name, cells) for name, cells in columns.items()]
    request = pb.PredictTableRequest(model="penguins", columns=columns, **fields)
    with grpc.insecure_channel(server.grpc) as channel:
        return PredictionServiceStub(channel).PredictTable(request)


def comparable(outcomes):
    return [one if isinstance(one, Prediction) else (type(one), str(one)) for one in outcomes]


def assert_same_as_rows(client, model, frame, **options):
    rows = [
        {name: None if pd.isna(cell) else cell for name, cell in row.items()}
        for row in frame.to_dict("records")
    ]
    got = client.predict_batch(model, frame, **options)
    assert comparable(got) == comparable(client.predict_batch(model, rows, **options))
    return got


@pytest.mark.parametrize("model", TABLE_MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2, "against": "Adelie"}, {"interventions": {"island": "Dream"}}]
)
def test_a_table_gets_the_answers_that_its_rows_would(client, model, penguins, options):
    frame = penguins.astype({"body_mass_g": object})
    frame.loc[[5, 300], "body_mass_g"] = ["heavy", "4000"]
    frame.loc[7, "island"] = "Atlantis"
    got = assert_same_as_rows(client, model, frame, **options)
    assert [i for i, one in enumerate(got) if isinstance(one, Exception)] == [5]
    assert got[7].warnings or options.get("interventions")


def test_every_target_has_its_fields(tmp_path_factory):
    exported, data = loan_models.trained(tmp_path_factory)
    frame = pd.read_csv(data)[:120]
    with serving(exported, max_batch=50) as server, Client(server.grpc) as client:
        got = {name: assert_same_as_rows(client, name, frame) for name in loan_models.MODELS}
    assert any(one.reasons for one in got["curves"])
    assert any(len(one.labels) == 2 for one in got["labels"])
    assert got["number"][0].interval.low < got["number"][0].value


def test_a_frame_goes_by_column_whatever_its_types(demo, penguins):
    server, client = demo
    frame = penguins.convert_dtypes().astype({"island": "category", "bill_depth_mm": "float32"})
    frame = frame.assign(checked=True, seen=pd.Timestamp("2020-01-01"), empty=None)
    frame = pd.concat([frame.rename(columns=str.upper)] * 4, ignore_index=True)
    got = assert_same_as_rows(client, "penguins", frame, request_id="job")
    assert [got[i].request_id for i in (0, 1023, 1024)] == ["job", "job", "job+1024"]
    assert got.to_dataframe().label.notna().all()
    assert metric(server, "predictions_total", model="penguins") == 2 * len(frame)

    async def asynchronously():
        async with AsyncClient(server.grpc) as other:
            return await other.predict_batch("penguins", frame)

    assert asyncio.run(asynchronously()) == got


def test_a_reply_can_be_read_and_checked_without_our_client(demo, penguins):
    frame = penguins[:80].astype({"year": object})
    frame.loc[60, "year"] = "soon"
    reply = call(demo[0], frame)
    columns = {one.name: one for one in reply.columns}
    assert list(reply.rows) == [*range(60), *range(61, 80)]
    assert [(one.row, one.error.code) for one in reply.errors] == [(60, 3)]
    assert "'year' is 'soon'" in reply.errors[0].error.message
    labels = columns["label"].texts
    assert {labels.values[i] for i in labels.indices.values} == {"Adelie"}
    contributions = iter(columns["explanation.terms.contribution"].doubles.values)
    for row, length in enumerate(columns["explanation.terms"].lengths.values):
        bias, remainder, logit, tolerance = (
            columns[f"explanation.{name}"].doubles.values[row]
            for name in ("bias", "remainder", "logit", "tolerance")
        )
        total = bias + sum(next(contributions) for _ in range(length)) + remainder
        assert abs(total - logit) <= tolerance < 1e-3
    assert next(contributions, None) is None


@pytest.mark.parametrize("name", ["explanation.remainder", "explanation.terms.relevance"])
@pytest.mark.parametrize("change", [0.01, float("nan")])
def test_the_client_checks_each_row(demo, penguins, name, change):
    reply = call(demo[0], penguins[:3])
    values = next(one for one in reply.columns if one.name == name).doubles.values
    values[-1] += change
    assert list(map(type, read_table(reply))) == [Prediction, Prediction, SumMismatchError]


def test_a_row_whose_sum_fails_on_the_server_is_left_out(demo, penguins, monkeypatch):
    expected, decompose = demo[1].predict_batch("penguins", penguins[:9]), explainer.decompose

    def failing(*arguments, **options):
        mismatches = dict.fromkeys([0, 4, 5], SumMismatchError("wrong"))
        return decompose(*arguments, **options)._replace(mismatches=mismatches)

    monkeypatch.setattr(explainer, "decompose", failing)
    reply = call(demo[0], penguins[:9])
    assert list(reply.rows) == [1, 2, 3, 6, 7, 8]
    assert [read_table(reply)[row] for row in reply.rows] == [expected[row] for row in reply.rows]


def numbers(name, count):
    return {"name": name, "doubles": {"values": [1.0] * count}}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([numbers("a", 2), numbers("b", 3)], {}, "got 3 values in 'b'; expected 2, as in 'a'"),
        ([numbers("a", 2), numbers("a", 2)], {}, "got 'a' twice"),
        ([numbers("a", limits.MAX_TABLE_ROWS + 1)], {}, "expected at most 65"),
        ([{"name": "a", "texts": {"values": ["x"], "indices": {"values": [1]}}}], {}, "index 1"),
        ([numbers("a", 2)], {"counterfactual": True}, "use PredictBatch"),
    ],
)
def test_a_malformed_table_is_refused(demo, columns, options, message):
    with pytest.raises(grpc.RpcError) as failure:
        call(demo[0], columns, options=options)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in failure.value.details()


@pytest.mark.parametrize(
    "columns",
    [
        [{"name": "year", "texts": {"values": ["9" * 10**5], "indices": {"values": [0] * 1024}}}],
        [{"name": f"{i}", "texts": {"values": ["no"] * 60}} for i in range(20)],
    ],
)
def test_too_much_text_is_refused_before_it_is_unpacked(demo, columns, monkeypatch):
    monkeypatch.setattr(table_requests, "MAX_TABLE_TEXTS", 1100)
    with pytest.raises(grpc.RpcError, match="too much text") as failure:
        call(demo[0], columns)
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_wide_table_of_short_texts_is_answered(demo, penguins):
    frame = pd.concat([penguins.dropna()] * 4)[:1020]
    flags = [{"name": f"{i}", "texts": {"values": ["Y", "N", ""] * 340}} for i in range(220)]
    columns = [column_message(name, cells) for name, cells in frame.items()]
    assert len(call(demo[0], [*columns, *flags]).rows) == 1020


def test_unusual_frames(demo, penguins):
    _, client = demo
    few = penguins[:3]
    assert client.predict_batch("penguins", few[:0]) == []
    for frame, message in [
        (few.drop(columns="year"), "no value for 'year'"),
        (few.assign(YEAR=1999), "expected one value for each column"),
        (few[[]], "no value for"),
    ]:
        assert [message in str(one) for one in client.predict_batch("penguins", frame)] == [
            True
        ] * 3
    broken = few.assign(island=pd.Series(["Dream", "\ud800", "Dream"], dtype=object))
    assert list(map(type, client.predict_batch("penguins", broken)))[:2] == [
        Prediction,
        InvalidInputError,
    ]
    huge = few.assign(year=pd.Series([2008, 10**400, 2007], dtype=object))
    assert [type(one) is Prediction for one in client.predict_batch("penguins", huge)] == [1, 0, 1]
    extras = few.join(pd.DataFrame({1: [0] * 3, "1": [0] * 3}))
    assert client.predict_batch("penguins", extras) == client.predict_batch("penguins", few)
    assert "expects 'image'" in str(client.predict_batch("fashion", few)[2])
    assert client.predict_batch("penguins", few, counterfactual=True)[0].counterfactual


def test_more_rows_than_a_batch_may_have(demo, penguins):
    assert len(call(demo[0], pd.concat([penguins.dropna()] * 15)).rows) > limits.MAX_BATCH_INPUTS


def test_a_table_too_large_for_one_reply_is_split(demo, penguins, monkeypatch):
    expected = demo[1].predict_batch("penguins", penguins)
    monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 60_000)
    assert demo[1].predict_batch("penguins", penguins) == expected
    assert metric(demo[0], "requests_total", code="RESOURCE_EXHAUSTED")


def test_a_server_without_the_call_gets_rows(directory, penguins, monkeypatch):
    handlers = GrpcTransport._handlers

    def older(self, service, **answers):
        answers.pop("PredictTable", None)
        return handlers(self, service, **answers)

    monkeypatch.setattr(GrpcTransport, "_handlers", older)
    frame = pd.concat([penguins] * 4)
    with serving(directory) as server, Client(server.grpc) as client:
        got = client.predict_batch("penguins", frame)
    expected = conceptserve.load(directory / "penguins").predict_batch(frame)
    assert [one.label for one in got] == [one.label for one in expected]


def test_each_row_is_logged_as_it_would_be_in_a_batch(directory, penguins, tmp_path):
    log, frame = tmp_path / "log", penguins.dropna()[:20]
    with serving(directory, decision_log=log) as server, Client(server.grpc) as client:
        assert_same_as_rows(client, "penguins", frame)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    kept = [(one["index"], one["input_sha256"], one["explanation"]) for one in records]
    assert kept[:20] == kept[20:]
    assert len(kept) == 40


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data())
def test_packed_arrays_agree_with_the_library(data):
    kinds = [(pb.Doubles, "f8"), (pb.Floats, "f4"), (pb.Integers, "u4"), (pb.Booleans, "?")]
    kind, dtype = data.draw(st.sampled_from(kinds))
    values = data.draw(arrays(dtype, st.sampled_from([0, 1, 15, 16, 31, 32, 127, 128, 5000])))
    fill(message := kind(), values)
    np.testing.assert_array_equal(np.array(message.values[:], dtype), values)
    # A sender may split an array, and add fields that this version doesn't know.
    unknown, halves = b"\x78\x01", (kind(values=one.tolist()) for one in np.array_split(values, 2))
    sent = unknown + b"".join(half.SerializeToString() for half in halves)
    np.testing.assert_array_equal(as_array(kind.FromString(sent)), values)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2**32 - 1))
def test_varints_agree_with_the_library(number):
    assert pb.RowError(row=number).SerializeToString() == b"\x08" + varint(number)
