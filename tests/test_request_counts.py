"""Requests with too much in them are refused before their values are built."""

import json
import tracemalloc

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from conceptserve import InvalidInputError
from conceptserve.protocol import json_counts, json_requests, limits, protobuf_requests
from conceptserve.protocol.json_requests import parse_request
from conceptserve.protocol.protobuf_requests import parse
from conceptserve.server.transports.oip import service as oip_service
from conceptserve.server.transports.oip.messages import message
from conceptserve.v1 import prediction_pb2 as pb
from servers import fetch, serving

MANY = 1_000_000
INFER = message("ModelInferRequest")

TEXTS = st.text('a"\\,:[]{}\n é', max_size=6)
DOCUMENTS = st.recursive(
    st.none() | st.integers(-9, 999) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def field(number, content=b""):
    size, length = len(content), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


class Unparsed:
    """A type of message that fails the test if the library is asked to parse it."""

    def __init__(self, kind):
        self.DESCRIPTOR = kind.DESCRIPTOR


@pytest.mark.parametrize(
    ("start", "item", "end", "expected"),
    [
        ('{"inputs":[', "{}", "]}", "got 1000002 objects and arrays; .* 4096 inputs"),
        ('{"interventions":[', "{}", "]}", "got 1000002 objects and arrays"),
        ('{"inputs":[', "0.5", "]}", "got over 65536"),
        ('{"inputs":[{"features":{"values":[', "0.5", "]}}]}", "got over 65536"),
        ('{"inputs":[{"row":{', '"a,\\"":1', "}}]}", "a row's cells .* got over 65536"),
        ('{"inputs":[{"row":{"a":[', "[]", "]}}]}", "objects and arrays"),
    ],
)
def test_json_is_counted_in_a_few_times_its_size(start, item, end, expected):
    body = (start + ",".join([item] * MANY) + end).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match=expected):
            parse_request(body, pb.PredictBatchRequest())
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


@given(DOCUMENTS, st.booleans())
def test_only_brackets_and_commas_outside_strings_count(document, ascii_only):
    def structure(value):
        if isinstance(value, dict):
            return "{" + ",".join(map(structure, value.values())) + "}"
        return "[" + ",".join(map(structure, value)) + "]" if isinstance(value, list) else ""

    body = json.dumps(document, ensure_ascii=ascii_only).encode()
    assert json_counts.structure(body).decode() == structure(document)


def in_a_cell(values):
    return field(2, field(1, field(1, b"a") + field(2, field(6, values))))


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        (pb.PredictBatchRequest, lambda: field(3) * MANY, "inputs: got over 4096"),
        (pb.PredictBatchRequest, lambda: b"\x9a\0\0" * MANY, "inputs: got over 4096"),
        (pb.PredictRequest, lambda: field(5) * MANY, "interventions: got over 4096"),
        (pb.PredictTableRequest, lambda: field(3) * MANY, "columns: got over 65536"),
        (pb.PredictTableRequest, lambda: field(3, field(6, field(1, b"ab") * MANY)), "a column's"),
        (pb.PredictRequest, lambda: field(3, field(2, field(1) * MANY)), "a row's cells: got over"),
        (pb.PredictRequest, lambda: field(3, in_a_cell(field(1) * MANY)), "a list's values"),
        (pb.PredictBatchRequest, lambda: field(3, in_a_cell(field(1) * 999)) * 999, "most of them"),
        (INFER, lambda: field(5) * MANY, "inputs: got over 65536"),
        (INFER, lambda: field(7) * MANY, "raw_input_contents: got over 65536"),
        (INFER, lambda: field(5, field(5, field(8) * MANY)), "most of them empty"),
        (pb.PredictRequest, lambda: field(3, bytes(MANY))[:-1], "not a PredictRequest"),
    ],
)
def test_protobuf_is_counted_before_it_is_parsed(kind, body, expected):
    with pytest.raises(InvalidInputError, match=expected):
        parse(Unparsed(kind), body())


def test_a_small_body_has_the_same_limit_on_interventions():
    expected = "interventions: got 4097; expected at most 4096"
    with pytest.raises(InvalidInputError, match=expected):
        parse(pb.PredictRequest, field(5) * 4097)
    with pytest.raises(InvalidInputError, match=expected):
        parse_request(json.dumps({"interventions": [{}] * 4097}).encode(), pb.PredictRequest())


def test_requests_at_the_limits_pass():
    wide = {f"c{index}": 1 for index in range(limits.MAX_LIST_ITEMS)}
    row = {f"c{index}": ["", None, 10, "a\n,\n{", True][index % 5] for index in range(60)}
    for rows in ([wide], [row] * limits.MAX_BATCH_INPUTS):
        body = json.dumps({"inputs": [{"row": one} for one in rows]}).encode()
        parse_request(body, request := pb.PredictBatchRequest())
        assert request.ByteSize() > limits.UNCOUNTED_BYTES < len(body)
        assert len(parse(type(request), request.SerializeToString()).inputs) == len(rows)
    column = {"texts": {"values": ["two\nmore\nlines"] * limits.MAX_TABLE_ROWS}}
    for request in (
        pb.PredictTableRequest(columns=[column] * 5),
        pb.PredictRequest(input={"pixels": {"data": b"\n" * MANY}}),
    ):
        assert parse(type(request), request.SerializeToString()) == request


@given(st.dictionaries(TEXTS, DOCUMENTS, max_size=4), st.data())
def test_counting_refuses_only_the_bytes_that_the_library_does(row, data):
    request = pb.PredictBatchRequest(model="m", version=300, inputs=[{"row": row}, {"image": b"x"}])
    body = bytearray(request.SerializeToString(deterministic=True))
    for _ in range(data.draw(st.integers(0, 2))):
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        protobuf_requests._check_counts(request.DESCRIPTOR, bytes(body))
    except InvalidInputError:
        with pytest.raises(DecodeError):
            request.FromString(bytes(body))


def test_tensors_are_counted_before_they_are_unpacked(directory, monkeypatch):
    def tensor(name, shape, count=0):
        contents = {"int_contents": [0] * count}
        return {"name": name, "datatype": "INT8", "shape": shape, "contents": contents}

    columns = [tensor(f"c{index}", [4096]) for index in range(1025)]
    monkeypatch.delattr(oip_service, "read_inputs")
    with serving(directory) as server, grpc.insecure_channel(server.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for inputs, expected in [
            ([tensor("x", [1, 7], 70_000)], "got 70000 values; expected 7"),
            ([tensor("x", [10_000, 7], 70_000)], "inputs: got 10000; expected at most 4096"),
            (columns, "got 4198400; expected at most 4194304"),
        ]:
            with pytest.raises(grpc.RpcError, match=expected) as raised:
                infer(INFER(model_name="penguins", inputs=inputs).SerializeToString())
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("colon", [":", " : ", "\n:"])
def test_a_json_row_may_not_give_one_key_two_values(colon):
    def text(*pairs):
        return '{"row":{' + ",".join(f'"{key}"{colon}{value}' for key, value in pairs) + "}}"

    twice = text(("a", 1), ("at", '"12:30"'), ("\\u0061", 2))
    with pytest.raises(InvalidInputError, match=r"input\.row: got 'a' as 1 and as 2; expected one"):
        parse_request(f'{{"input":{twice},"options":{{"topK":1}}}}'.encode(), pb.PredictRequest())
    with pytest.raises(InvalidInputError, match=r"inputs\[2\]\.row: got 'a' as 1 and as 2"):
        parse_request(f'{{"inputs":[null,{{}},{twice}]}}'.encode(), pb.PredictBatchRequest())
    body = f'\ufeff{{"input":{text(("a", 1), ("a", 1.0))}}}'.encode()
    parse_request(body, request := pb.PredictRequest())
    assert dict(request.input.row) == {"a": 1}


def test_an_ordinary_row_is_parsed_only_once(monkeypatch):
    document = {"input": {"row": {"at": "12:30", "b": 1}}, "options": {"topK": 1}, "version": 1}
    body = json.dumps(document | {"interventions": [{"conceptName": "b", "value": 2}]}).encode()
    monkeypatch.delattr(json_requests, "json")
    parse_request(body, request := pb.PredictRequest())
    assert request.input.row["at"] == "12:30"


def test_the_limit_on_a_reply_is_on_the_form_that_is_sent(directory, penguin_rows, monkeypatch):
    path, body = "/v1/models/penguins:predictBatch", {"inputs": [{"row": penguin_rows[0]}] * 50}
    with serving(directory) as server:
        size = int(fetch(server, path, body).headers["Content-Length"])
        monkeypatch.setattr(limits, "MAX_REPLY_BYTES", size - 100)
        reply = fetch(server, path, body)
    assert (reply.status, "reply would be" in reply.json["error"]["message"]) == (413, True)


def test_the_schema_allows_one_field_of_each_oneof(directory):
    with serving(directory) as server:
        document = fetch(server, "/openapi.json").json
    for name, value, is_valid in [
        ("Input", {"row": {}}, True),
        ("Input", {"row": {}, "image": ""}, False),
        ("Intervention", {"conceptId": 1, "activation": 1}, True),
        ("Intervention", {"conceptId": 1, "conceptName": "a"}, False),
        ("Intervention", {"value": 1, "activation": 1}, False),
        ("PredictResponse", {"threshold": 0.5, "value": 1}, True),
    ]:
        schema = document | {"$ref": f"#/components/schemas/{name}"}
        assert Draft202012Validator(schema).is_valid(value) == is_valid, value
