"""Run with `pytest -m gpu`. With `-k demo` they need neither torch nor data."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.demo import demo_directory
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.runtime import devices, sessions
from conftest import IMAGE_MODELS, TABLE_MODELS
from servers import metric, serving

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _gpu():
    """Skips only where there is no GPU. A GPU that ONNX Runtime can't use is a failure."""
    try:
        devices.require_cuda_driver()
    except conceptserve.DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["demo-penguins", "demo-fashion", *TABLE_MODELS, *IMAGE_MODELS])
def bundle(request):
    if request.param.startswith("demo-"):
        return open_bundle(demo_directory() / request.param.removeprefix("demo-"))
    return open_bundle(request.getfixturevalue("models") / request.param)


@pytest.fixture
def samples(bundle):
    """Seventy different inputs: the stored examples, with noise."""
    spec, random = bundle.manifest.input, np.random.default_rng(0)
    stored = bundle.replay()[spec.tensor_name]
    picked = stored[random.integers(len(stored), size=70)]
    if spec.kind == "table":
        scales = [0 if column.categories else column.scale for column in spec.columns]
        return list(picked + random.normal(size=picked.shape) * scales)
    noisy = (picked + random.normal(0, 20, picked.shape)).clip(0, 255).astype(np.uint8)
    return [encode_image(image_from_pixels(pixels)) for pixels in noisy]


def assert_same_explanation(actual, expected):
    def by_concept(prediction):
        return {term.concept_id: term.contribution for term in prediction.explanation.terms}

    assert actual.explanation.logit == pytest.approx(expected.explanation.logit, abs=1e-3)
    assert by_concept(actual) == pytest.approx(by_concept(expected), abs=1e-3)
    maps = {term.concept_id: term.similarity_map for term in expected.explanation.terms}
    for term in actual.explanation.terms:
        if term.similarity_map:
            assert term.similarity_map.values == pytest.approx(
                maps[term.concept_id].values, abs=1e-3
            )


def test_the_arithmetic_runs_on_the_gpu(bundle, monkeypatch, tmp_path):
    options = sessions.session_options

    def profiled(threads):
        result = options(threads)
        result.enable_profiling, result.profile_file_prefix = True, str(tmp_path / "profile")
        return result

    monkeypatch.setattr(sessions, "session_options", profiled)
    slot = sessions._Slot(bundle.path / "model.onnx", bundle.manifest.input, size=4)
    events = json.loads((tmp_path / slot._session.end_profiling()).read_text())
    kernels = [event["args"] for event in events if "provider" in event.get("args", {})]
    heavy = [k for k in kernels if any(op in k["op_name"] for op in ("Conv", "MatMul", "Gemm"))]
    assert {kernel["provider"] for kernel in heavy} == {"CUDAExecutionProvider"}


def test_explanations_match_the_cpus_as_batch_sizes_change(bundle, samples):
    gpu, cpu = (conceptserve.load(bundle.path, device=device) for device in ("cuda", "cpu"))
    for label in bundle.manifest.classes[:2]:
        options = {"top_k": 10**6, "label": label}
        expected = cpu.predict_batch(samples, **options)
        for count in (1, 70, 2, 17, 1, 64, 3, 5, 16):
            batch = gpu.predict_batch(samples[-count:], **options)
            for actual, wanted in zip(batch, expected[-count:], strict=True):
                assert_same_explanation(actual, wanted)


def test_auto_takes_the_gpu_and_serves_concurrent_callers(bundle, samples):
    options = {"top_k": 10**6, "label": bundle.manifest.classes[0]}
    expected = conceptserve.load(bundle.path, device="cpu").predict_batch(samples, **options)
    with (
        serving(bundle.path, device="auto") as server,
        conceptserve.Client(server.grpc) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        assert metric(server, "model_info", device="cuda") == 1
        answers = pool.map(lambda value: client.predict(bundle.name, value, **options), samples)
        for actual, wanted in zip(answers, expected, strict=True):
            assert_same_explanation(actual, wanted)
