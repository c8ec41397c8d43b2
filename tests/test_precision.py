"""Exports whose backbone computes in int8 or fp16."""

import numpy as np
import onnx
import pytest

import conceptserve
from conceptserve import BundleError, InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import export, train
from conceptserve_training.exporting.precision import conversion
from conceptserve_training.exporting.precision.int8 import round_keeping_sums
from json_reports import run

KINDS = {"int8": onnx.TensorProto.INT8, "fp16": onnx.TensorProto.FLOAT16}


@pytest.fixture
def converted(models, tmp_path):
    def make(name, precision="int8", **options):
        checkpoint = models.parent / "checkpoints" / f"{name}-1.safetensors"
        return export(checkpoint, out=tmp_path, precision=precision, **{"max_loss": 5} | options)

    return make


def assert_prototypes_are_their_sources(bundle):
    model = conceptserve.load(bundle)
    info = model.get_model()
    for concept in info.concepts:
        source = model.get_concept(concept.id).exemplars[0]
        terms = model.predict(source.image, label=concept.group, top_k=999).explanation.terms
        own = next((term for term in terms if term.concept_id == concept.id), None)
        highest = open_bundle(bundle).manifest.concepts[concept.id].highest
        assert own is None or own.activation == pytest.approx(highest, abs=1e-3)
        assert source.activation == pytest.approx(highest, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "precision"),
    [("paper", "int8"), ("cosine", "fp16"), ("learned", "int8"), ("protonet", "int8")],
)
def test_a_converted_model_agrees_and_adds_up(models, converted, digit_files, model, precision):
    bundle = converted(model, precision)
    manifest, graph = open_bundle(bundle).manifest, onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(graph)
    assert KINDS[precision] in {tensor.data_type for tensor in graph.graph.initializer}
    assert manifest.precision == precision
    assert manifest.metrics["label_agreement"] > 0.95
    assert manifest.metrics["top_five_agreement"] > 0.8
    exact = open_bundle(models / model).manifest.metrics["test_accuracy"]
    assert manifest.metrics["test_float32_accuracy"] == pytest.approx(exact)

    served = conceptserve.load(bundle)
    for file, together in zip(digit_files, served.predict_batch(digit_files), strict=True):
        alone = served.predict(file).explanation
        assert together.explanation.logit == pytest.approx(alone.logit, abs=1e-4)
        assert alone.tolerance < 1e-3 * max(1, abs(alone.logit))
    if manifest.patch_grid:
        assert_prototypes_are_their_sources(bundle)


def test_a_transformer_is_converted_and_can_still_be_revised(digit_folders, where, monkeypatch):
    from conceptserve_training.networks.timm_backbone import TimmBackbone

    monkeypatch.setattr(TimmBackbone, "load_pretrained", lambda self: None)
    settings = {"backbone": "test_vit", "image_size": 64, "prototypes_per_class": 2}
    settings |= {"warm_epochs": 1, "augmentation": "none"}
    train("protopnet", digit_folders, name="vit", settings=settings, **where)
    checkpoint = where["checkpoints"] / "vit-1.safetensors"
    bundle = export(checkpoint, out=where["out"], precision="int8", max_loss=100)
    assert open_bundle(bundle).manifest.metrics["label_agreement"] > 0.8
    assert_prototypes_are_their_sources(bundle)
    run("disable", bundle, digit_folders, "0")
    assert open_bundle(bundle.with_name("3")).manifest.precision == "int8"


def test_a_loss_of_accuracy_is_refused_unless_it_is_allowed(converted, tmp_path, monkeypatch):
    to_int8 = conversion.to_int8
    # Ranges taken from blank images, so that every real one saturates.
    monkeypatch.setattr(conversion, "to_int8", lambda graph, x: to_int8(graph, 0 * x + 1e-3))
    with pytest.raises(BundleError, match=r"int8 loses \d+\.\d+ points.*--max-loss"):
        converted("pcn", max_loss=1)
    assert not (tmp_path / "pcn").exists()
    assert open_bundle(converted("pcn", max_loss=100)).manifest.metrics["label_agreement"] < 0.9


@pytest.mark.parametrize(
    ("model", "precision", "message"),
    [("table", "int8", "no image backbone"), ("cosine", "int4", "expected one of 'float32'")],
)
def test_an_impossible_conversion_says_why(converted, model, precision, message):
    with pytest.raises(InvalidInputError, match=message):
        converted(model, precision)


def test_rounding_keeps_each_kernels_sum():
    weights = np.random.default_rng(0).normal(size=(8, 16, 3, 3)).astype(np.float32)
    step = np.abs(weights).max((1, 2, 3), keepdims=True) / 127
    levels = round_keeping_sums(weights) / step
    assert np.allclose(levels, levels.round(), atol=1e-3)
    assert np.abs(levels - weights / step).max() < 1
    assert np.abs((levels - weights / step).sum((2, 3))).max() <= 0.501
