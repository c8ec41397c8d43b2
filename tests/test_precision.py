"""Exports whose backbone computes in int8 or fp16."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx.numpy_helper import from_array, to_array
from torch import nn

import conceptserve
from conceptserve import BundleError, InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve.runtime import sessions
from conceptserve_training import export, train
from conceptserve_training.exporting.onnx_export import to_onnx
from conceptserve_training.exporting.precision import conversion
from conceptserve_training.exporting.precision.equalising import equalise_convolutions
from conceptserve_training.exporting.precision.int8 import to_int8
from conceptserve_training.exporting.precision.probing import channel_maxima
from conceptserve_training.exporting.precision.rounding import LEVELS, round_weights
from json_reports import run

KINDS = {"int8": onnx.TensorProto.INT8, "fp16": onnx.TensorProto.FLOAT16}


@pytest.fixture
def converted(models, tmp_path):
    def make(name, precision="int8", **options):
        checkpoint = models.parent / "checkpoints" / f"{name}-1.safetensors"
        return export(checkpoint, out=tmp_path, precision=precision, **{"max_loss": 5} | options)

    return make


def assert_has_small_weights(graph):
    weights = [to_array(one) for one in graph.graph.initializer if one.data_type == KINDS["int8"]]
    assert max(np.abs(one.astype(int)).max() for one in weights) == 64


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
    if precision == "int8":
        assert_has_small_weights(graph)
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
    assert_has_small_weights(onnx.load(bundle.with_name("3") / "model.onnx"))


def test_a_model_for_defects_is_converted_with_its_tiles(digit_folders, where, monkeypatch):
    from conceptserve_training.networks.timm_backbone import TimmBackbone

    monkeypatch.setattr(TimmBackbone, "load_pretrained", lambda self: None)
    monkeypatch.setattr("conceptserve_training.api.require_learning", lambda *_: None)
    settings = {
        "backbone": "test_vit",
        "image_size": 64,
        "tile_size": 48,
        "prototypes_per_class": 2,
    }
    train("protopnet", digit_folders, name="tiled", normal="1", settings=settings, **where)
    checkpoint = where["checkpoints"] / "tiled-1.safetensors"
    bundle = export(checkpoint, out=where["out"], precision="int8", max_loss=100)
    assert open_bundle(bundle).manifest.metrics["label_agreement"] > 0.8
    assert_has_small_weights(onnx.load(bundle / "model.onnx"))


def test_a_loss_of_accuracy_is_refused_unless_it_is_allowed(converted, tmp_path, monkeypatch):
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


def outputs(graph, x, options=None):
    session = ort.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"input": x})[0]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def graph_of(network, x):
    return to_onnx(network.eval(), x[:2], "input", ["features"], 20)


def nodes_of(graph, kind):
    return [node for node in graph.graph.node if node.op_type == kind]


def smooth_images(channels):
    """Their neighbouring pixels are correlated, as a photo's are."""
    torch.manual_seed(0)
    return nn.functional.interpolate(torch.randn(32, channels, 3, 3), 12, mode="bicubic").numpy()


class Residual(nn.Module):
    """Its channels are uneven. Those before the sigmoid can't be rescaled."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.gate, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        for values in (*self.stem.parameters(), *self.grouped.parameters()):
            values.data[::3] *= 8

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.gate(nn.functional.max_pool2d((x + self.grouped(x)).relu(), 2)).relu()
        return self.last(x) + x.sigmoid()


def test_equalising_evens_out_channels_and_changes_no_output():
    x = smooth_images(4)
    graph = graph_of(Residual(), x)
    convolutions = nodes_of(graph, "Conv")

    def spread():
        (maxima,) = channel_maxima(graph, convolutions[1].input[:1], x, axis=1).values()
        return maxima.max() / np.median(maxima)

    expected, before = outputs(graph, x), spread()
    equalise_convolutions(graph, convolutions, x)
    assert error(outputs(graph, x), expected) < 1e-5
    assert spread() < 0.6 * before


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 8, 3, stride=2, padding=1, bias=False),
        lambda: nn.Conv2d(4, 16, (5, 3), groups=4, dilation=(1, 2), bias=False),
        lambda: nn.Linear(12, 32, bias=False),
    ],
    ids=["strided", "grouped", "linear"],
)
def test_rounding_beats_the_nearest_level_on_unseen_inputs(layer):
    seen, unseen = np.split(smooth_images(4), 2)
    graph = graph_of(layer(), seen)
    (stored,), layers = graph.graph.initializer, nodes_of(graph, "Conv") + nodes_of(graph, "MatMul")
    weights, expected = to_array(stored), outputs(graph, unseen)
    within_filter = (1, 2, 3) if weights.ndim == 4 else 0
    steps = np.abs(weights).max(within_filter, keepdims=True) / LEVELS

    round_weights(graph, layers, seen)
    levels, ours = to_array(stored) / steps, error(outputs(graph, unseen), expected)
    assert np.allclose(levels, levels.round(), atol=1e-3)
    assert np.allclose(np.abs(levels).max(within_filter), LEVELS)
    stored.CopyFrom(from_array((weights / steps).round() * steps, stored.name))
    assert ours < 0.7 * error(outputs(graph, unseen), expected)


def test_values_that_a_relu_discards_use_none_of_a_summands_range():
    class Block(nn.Conv2d):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    x, block = smooth_images(4), Block(4, 4, 1)
    block.bias.data[0] = -1000
    graph = graph_of(block, x)
    expected = outputs(graph, x)
    assert error(outputs(to_int8(graph, x), x), expected) < 0.05


@pytest.mark.parametrize("kind", ["Conv", "MatMul"])
def test_only_8_bit_weights_take_the_slow_products_and_both_kinds_are_exact(
    kind, tmp_path, monkeypatch
):
    x = np.ones((2, 32, 4, 32), np.float32)  # so that every product is the largest possible
    layer = nn.Conv2d(32, 32, 3, bias=False) if kind == "Conv" else nn.Linear(32, 32, bias=False)
    nn.init.ones_(layer.weight)
    graph = graph_of(layer, x)
    expected, graph = pytest.approx(outputs(graph, x), rel=1e-4), to_int8(graph, x)
    assert outputs(graph, x) == expected  # with ONNX Runtime's defaults, as another server has

    monkeypatch.setattr(sessions, "has_vnni", lambda: False)
    options = sessions.session_options(1)
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    assert outputs(graph, x, options) == expected
    assert_has_small_weights(onnx.load(tmp_path / "as_run.onnx"))  # the slow products take uint8

    for suffix, factor in (("quantized", 127 / 64), ("scale", 64 / 127)):  # as in older bundles
        (stored,) = (t for t in graph.graph.initializer if t.name.endswith(suffix) and t.dims)
        values = to_array(stored)
        stored.CopyFrom(from_array((values * factor).astype(values.dtype), stored.name))
    assert outputs(graph, x, options) == expected
