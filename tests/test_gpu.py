"""Run with `pytest -m gpu`. With `-k demo` they need neither torch nor data."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.demo import demo_directory
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.predictor import Predictor
from conceptserve.runtime import devices
from conceptserve.runtime.gpu.options import GpuOptions
from conftest import IMAGE_MODELS, TABLE_MODELS, TEXT_MODELS
from servers import eventually, metric, serving

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _gpu():
    """Skips only where there is no GPU. A GPU that ONNX Runtime can't use is a failure."""
    try:
        devices.require_gpu()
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


def assert_same_explanation(actual, expected, tolerance):
    """Within `tolerance` of the largest term, or of 1."""

    def by_concept(prediction):
        return {term.concept_id: term for term in prediction.explanation.terms}

    got, wanted = by_concept(actual), by_concept(expected)
    gap = tolerance * max(
        1, abs(expected.explanation.logit), *(abs(t.contribution) for t in wanted.values())
    )
    assert actual.explanation.logit == pytest.approx(expected.explanation.logit, abs=gap)
    for concept in got | wanted:  # a term of zero isn't listed
        shares = [terms[concept].contribution if concept in terms else 0 for terms in (got, wanted)]
        assert shares[0] == pytest.approx(shares[1], abs=gap)
        if concept in got and concept in wanted and (heat := wanted[concept].similarity_map):
            assert got[concept].similarity_map.values == pytest.approx(
                heat.values, abs=tolerance * max(1, *heat.values)
            )


@pytest.mark.parametrize(("options", "tolerance"), [("none", 1e-3), ("all", 2e-2)])
def test_explanations_match_the_cpus_as_batch_sizes_change(bundle, samples, options, tolerance):
    predictor = Predictor(bundle, "cuda", 64, gpu_options=GpuOptions.parse(options))
    assert ("graphs" in predictor.gpu_options) == (options == "all")  # so it didn't fall back
    gpu, cpu = conceptserve.LocalModel(predictor), conceptserve.load(bundle.path, device="cpu")
    asked = {"top_k": 10**6, "label": bundle.manifest.classes[1]}
    expected = cpu.predict_batch(samples, **asked)
    for count in (1, 70, 2, 17, 1, 64, 3, 5, 16):
        batch = gpu.predict_batch(samples[-count:], **asked)
        for actual, wanted in zip(batch, expected[-count:], strict=True):
            assert_same_explanation(actual, wanted, tolerance)


def test_the_graphs_own_top_terms_match_the_cpus(bundle, samples):
    gpu = conceptserve.LocalModel(Predictor(bundle, "cuda", gpu_options=GpuOptions.parse("all")))
    cpu = conceptserve.load(bundle.path, device="cpu")
    for sample, actual in zip(samples, gpu.predict_batch(samples), strict=True):
        wanted = cpu.predict(sample, label=actual.label).explanation
        sizes = [[abs(t.contribution) for t in one.terms] for one in (actual.explanation, wanted)]
        assert sizes[0] == pytest.approx(sizes[1], abs=2e-2 * max(1, *sizes[1]))


def test_concurrent_callers_get_their_own_answers(bundle, samples):
    options = {"top_k": 10**6, "label": bundle.manifest.classes[0]}
    expected = conceptserve.load(bundle.path, device="cpu").predict_batch(samples, **options)
    with (
        serving(bundle.path, device="cuda") as server,
        conceptserve.Client(server.grpc) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        assert metric(server, "gpu_options", option="graphs") == 1
        answers = pool.map(lambda value: client.predict(bundle.name, value, **options), samples)
        for actual, wanted in zip(answers, expected, strict=True):
            assert_same_explanation(actual, wanted, 2e-2)


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_texts_of_any_length_match_the_cpus(text_models, family):
    gpu, cpu = (conceptserve.load(text_models / family, device=one) for one in ("cuda", "cpu"))
    texts = ["Our waiter was rude. " + "We sat down. " * count for count in (0, 3, 90, 1, 20)]
    asked = {"top_k": 10**6, "label": "happy"}
    for actual, text in zip(gpu.predict_batch(texts, **asked), texts, strict=True):
        assert_same_explanation(actual, cpu.predict(text, **asked), 1e-3)


def test_a_demo_model_reloads_under_load_and_keeps_its_graphs(directory, garment):
    with (
        serving(directory, device="auto", poll_seconds=0.05) as server,
        conceptserve.Client(server.grpc, retries=0) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        expected = client.predict("fashion", garment).label
        shutil.copytree(directory / "fashion/1", directory / "fashion/.new").rename(
            directory / "fashion/2"
        )

        def until_the_new_version(_):
            return eventually(
                lambda: (one := client.predict("fashion", garment)).version == 2 and one
            )

        assert {one.label for one in pool.map(until_the_new_version, range(4))} == {expected}
        assert metric(server, "gpu_options", version="2", option="graphs") == 1
