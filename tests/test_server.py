import asyncio
import hashlib
import io
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from PIL import Image

import conceptserve
from conceptserve import AsyncClient, InvalidInputError, NotFoundError
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from conceptserve_training.families import FAMILIES
from conftest import IMAGE_MODELS, TABLE_MODELS
from servers import metric

ALL = 10**6
SERVICE = "conceptserve.v1.PredictionService"


def logit(prediction):
    return pytest.approx(prediction.explanation.logit, abs=1e-3)


def test_every_class_is_explained_in_full(client, name, inputs):
    prediction = client.predict(name, inputs[0])
    assert prediction.explanation.label == prediction.label == prediction.classes[0].label
    assert sum(score.probability for score in prediction.classes) == pytest.approx(1)
    for score in prediction.classes:
        reply = client.predict(name, inputs[0], label=score.label, top_k=ALL)
        explanation = reply.explanation
        products = [term.activation * term.relevance for term in explanation.terms]
        assert (reply.label, explanation.label) == (prediction.label, score.label)
        assert explanation.remainder == 0
        assert explanation.bias + sum(products) == pytest.approx(score.logit, abs=1e-4)
        assert explanation.is_rule or products == sorted(products, key=abs, reverse=True)


def test_the_remainder_is_the_terms_left_out(client, name, inputs):
    full = client.predict(name, inputs[0], top_k=ALL).explanation
    short = client.predict(name, inputs[0], top_k=1).explanation
    uncut = [t for t in full.terms[1:] if full.is_rule or t.concept_name == "unnamed axes"]
    assert short.terms == (full.terms[0], *uncut)
    left_out = [term.contribution for term in full.terms if term not in short.terms]
    assert short.remainder == pytest.approx(sum(left_out), abs=1e-12)


def test_a_margin_is_the_difference_of_two_logits(client, name, inputs):
    best, second = client.predict(name, inputs[0]).classes[:2]
    margin = client.predict(name, inputs[0], against=second.label).explanation
    assert (margin.label, margin.against) == (best.label, second.label)
    assert margin.logit == pytest.approx(best.logit - second.logit)
    assert "margin over itself" in client.predict(name, inputs[0], against=best.label).warnings[0]


def test_answers_agree_alone_in_a_batch_and_in_process(client, models, name, inputs):
    local = conceptserve.load(models / name, device="cpu")
    alone = [client.predict(name, value) for value in inputs]
    assert alone == [local.predict(value) for value in inputs]
    for batch in (client.predict_batch(name, inputs), local.predict_batch(inputs)):
        assert [p.explanation.logit for p in batch] == [logit(p) for p in alone]
    assert local.get_model() == client.get_model(name)
    assert local.get_concept(0) == client.get_concept(name, 0)


def test_concurrent_callers_each_get_their_own_answer(client, server, name, inputs):
    expected = [logit(client.predict(name, value)) for value in inputs]

    def call(value):
        try:
            return client.predict(name, value).explanation.logit
        except InvalidInputError:
            return None

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(call, [*inputs, b"junk"] * 5))
    assert answers == [*expected, None] * 5


def test_bad_inputs_in_a_batch_fail_alone(client, server, name, inputs, tmp_path):
    before = metric(server, "failed_batch_inputs_total", model=name) or 0
    batch = [inputs[0], b"junk", tmp_path / "absent.png", inputs[1]]
    first, junk, absent, last = client.predict_batch(name, batch)
    assert first.explanation.logit == logit(client.predict(name, inputs[0]))
    assert last.explanation.logit == logit(client.predict(name, inputs[1]))
    assert isinstance(junk, InvalidInputError)
    assert str(junk).startswith("inputs[1]")
    assert "absent.png" in str(absent)
    assert metric(server, "failed_batch_inputs_total", model=name) == before + 2


def test_the_async_client_gives_the_same_answers(client, server, penguin_rows):
    row = penguin_rows[0]

    async def calls():
        async with AsyncClient(server.grpc) as other:
            with pytest.raises(NotFoundError):
                await other.predict("absent", row)
            return [
                await other.predict("table", row, top_k=2),
                await other.predict_batch("table", [row]),
                await other.list_models(),
                await other.get_model("table"),
                await other.get_concept("table", 1),
            ]

    assert asyncio.run(calls()) == [
        client.predict("table", row, top_k=2),
        client.predict_batch("table", [row]),
        client.list_models(),
        client.get_model("table"),
        client.get_concept("table", 1),
    ]


def test_table_terms_read_in_the_tables_own_units(client, penguin_rows):
    changes = {"body_mass_g": None, "bill_length_mm": Decimal("39.1"), "seen": date(2007, 11, 11)}
    row = penguin_rows[0] | changes
    prediction = client.predict("table", row, top_k=ALL)
    terms = {term.concept_name: term for term in prediction.explanation.terms}
    assert terms["bill_length_mm"].value == "39.1"
    assert terms["flipper_length_mm"].value == "181"
    assert (terms["island=Torgersen"].value, terms["island=Torgersen"].group) == (
        "Torgersen",
        "island",
    )
    assert not {"island=Dream", "body_mass_g"} & terms.keys()
    assert ["body_mass_g" in warning for warning in prediction.warnings] == [True]


def test_packed_features_mean_the_same_as_a_row(client, penguin_rows):
    row = penguin_rows[0]
    packed = [
        column.categories.index(row[column.name]) if column.categories else float(row[column.name])
        for column in client.get_model("table").columns
    ]
    assert client.predict("table", np.array(packed)) == client.predict("table", row)


def test_boxes_are_in_the_callers_pixels_and_sit_on_the_maps_peak(client, digit_files):
    buffer = io.BytesIO()
    Image.open(digit_files[0]).resize((400, 120)).save(buffer, "PNG")
    terms = client.predict("cosine", buffer.getvalue()).explanation.terms
    for term in terms:
        heat = term.similarity_map
        row, column = divmod(int(np.argmax(heat.values)), heat.width)
        assert (heat.height, heat.width, heat.extent.width, heat.extent.height) == (4, 4, 400, 120)
        box = term.box  # the peak's cell and its neighbours
        assert (box.x, box.x + box.width) == (100 * max(column - 1, 0), 100 * min(column + 2, 4))
        assert (box.y, box.y + box.height) == (30 * max(row - 1, 0), 30 * min(row + 2, 4))
        assert term.activation == max(heat.values)
    brief = client.predict("cosine", buffer.getvalue(), omit_similarity_maps=True).explanation.terms
    assert [(t.box, t.similarity_map) for t in brief] == [(t.box, None) for t in terms]


def test_a_file_over_grpcs_default_limit_is_accepted(client):
    buffer = io.BytesIO()
    Image.new("RGB", (1500, 1200)).save(buffer, "BMP")
    assert len(buffer.getvalue()) > 4 * 2**20
    assert client.predict("learned", buffer.getvalue()).label in "0123"


@pytest.mark.parametrize(("model", "perfect"), [("cosine", 1), ("paper", np.log(1e4))])
def test_each_prototype_is_a_distinct_real_patch(client, digit_folders, model, perfect):
    files = {hashlib.sha256(f.read_bytes()).hexdigest(): f for f in digit_folders.glob("train/*/*")}
    concepts, seen = client.get_model(model).concepts, set()
    for concept in concepts:
        source = client.get_concept(model, concept.id).exemplars[0]
        assert files[source.source_sha256].parent.name == source.label == concept.group
        explanation = client.predict(
            model, source.image, label=concept.group, top_k=ALL
        ).explanation
        (term,) = (term for term in explanation.terms if term.concept_id == concept.id)
        assert term.activation == pytest.approx(perfect, abs=1e-4)
        assert term.box == source.box
        seen.add(source.source_sha256)
    assert len(seen) == len(concepts)


def test_learned_concepts_have_real_and_synthetic_exemplars(client):
    *real, synthetic = client.get_concept("learned", 0).exemplars
    assert [e.synthetic for e in real] == [False] * 3
    assert real[0].activation >= real[1].activation >= real[2].activation
    assert (synthetic.synthetic, synthetic.source_sha256) == (True, "")
    for exemplar in (real[0], synthetic):
        terms = client.predict("learned", exemplar.image, top_k=ALL).explanation.terms
        (term,) = (term for term in terms if term.concept_id == 0)
        assert term.activation == pytest.approx(exemplar.activation, abs=1e-3)


def test_models_are_listed(client):
    listed = client.list_models()
    assert [model.name for model in listed] == sorted(TABLE_MODELS + IMAGE_MODELS)
    assert {(model.version, model.device) for model in listed} == {(1, "cpu")}
    assert {model.family for model in listed} == set(FAMILIES)
    assert client.get_model("learned").image_shape == (16, 16, 1)


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"model": "tabel"}, "NOT_FOUND", "model: got 'tabel'; expected one of 'table'"),
        ({"model": "x" * 50_000}, "NOT_FOUND", "model: got 'xxx"),
        ({}, "INVALID_ARGUMENT", "model: got ''"),
        ({"model": "table", "version": 7}, "NOT_FOUND", "version: got 7"),
        ({"model": "table"}, "INVALID_ARGUMENT", "input: got nothing"),
        ({"model": "table", "input": {"image": b"x"}}, "INVALID_ARGUMENT", "input: got 'image'"),
        ({"model": "paper", "input": {"row": {}}}, "INVALID_ARGUMENT", "input: got 'row'"),
        ({"model": "paper", "input": {"image": b"x"}}, "INVALID_ARGUMENT", "input.image: got 1 "),
        ({"model": "table", "input": {"row": {}}}, "INVALID_ARGUMENT", "input.row: no value for"),
        (
            {"model": "table", "input": {"features": {}}},
            "INVALID_ARGUMENT",
            "input.features: got 0",
        ),
        (
            {"model": "paper", "options": {"label": "9"}},
            "INVALID_ARGUMENT",
            "options.label: got '9'",
        ),
        (
            {"model": "paper", "options": {"label": "1", "against": "1"}},
            "INVALID_ARGUMENT",
            "options.against",
        ),
    ],
)
def test_bad_requests_name_their_field(server, fields, code, message):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as raised:
        PredictionServiceStub(channel).Predict(pb.PredictRequest(**fields))
    assert raised.value.code().name == code
    assert raised.value.details().startswith(message)


def test_the_client_refuses_what_it_cant_send(client, penguin_rows):
    with pytest.raises(NotFoundError, match="concept_id: got 99"):
        client.get_concept("table", 99)
    with pytest.raises(InvalidInputError, match="expected a list of inputs"):
        client.predict_batch("table", penguin_rows[0])
    with pytest.raises(InvalidInputError, match="one row of numbers"):
        client.predict("table", np.zeros((2, 7)))
    with pytest.raises(InvalidInputError, match="options: got"):
        client.predict("table", penguin_rows[0], top_k=-1)
    with pytest.raises(InvalidInputError, match="flat list of numbers"):
        client.predict("table", [[0, 1]])


def test_health_and_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        for service in ("", SERVICE):
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert len(database.FindFileContainingSymbol(SERVICE).service[0].method) == 8
    for path in ("healthz", "readyz"):
        with urllib.request.urlopen(f"{server.metrics}/{path}") as reply:
            assert reply.status == 200


def test_metrics_follow_requests(client, server, penguin_rows):
    series = [
        ("requests_total", {"model": "table", "code": "OK"}, 2),
        ("requests_total", {"model": "_unknown", "code": "NOT_FOUND"}, 1),
        ("predictions_total", {"model": "table", "label": "Adelie"}, 4),
        ("batch_size_count", {"model": "table"}, 2),
        ("batch_size_sum", {"model": "table"}, 4),
        ("stage_duration_seconds_count", {"model": "table", "stage": "compute"}, 2),
        *(
            ("stage_duration_seconds_count", {"model": "table", "stage": stage}, 4)
            for stage in ("decode", "queue", "explain")
        ),
    ]
    before = [metric(server, key, **labels) or 0 for key, labels, _ in series]
    client.predict("table", penguin_rows[0])
    client.predict_batch("table", penguin_rows[:3])
    with pytest.raises(NotFoundError):
        client.predict("made-up", penguin_rows[0])
    for (key, labels, rise), old in zip(series, before, strict=True):
        assert metric(server, key, **labels) == old + rise, (key, labels)
    assert metric(server, "requests_total", model="made-up") is None
    assert metric(server, "queue_depth", model="table") == 0
    assert metric(server, "model_info", model="table", version="1", device="cpu") == 1
