"""The CUDA path's logic, with the CPU standing in for the device. test_gpu.py needs a real one."""

import json
import logging

import numpy as np
import onnxruntime as ort
import pytest

import conceptserve
from conceptserve import BundleError, DeviceError
from conceptserve.runtime import devices, sessions


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(devices, "require_cuda_driver", lambda: None)
    monkeypatch.setattr(sessions, "_preload_cuda_libraries", lambda: None)


@pytest.fixture
def runs(driver, monkeypatch):
    """Each run's padded batch size and the outputs that it copied back."""
    recorded = []

    class Recording(ort.InferenceSession):
        def run_with_iobinding(self, binding):
            super().run_with_iobinding(binding)
            shapes = [tuple(output.shape()) for output in binding.get_outputs()]
            recorded.append((self.get_inputs()[0].shape[0], shapes))

    def on_cpu(model, options):
        return Recording(model, options, ["CPUExecutionProvider"]), "cpu"

    monkeypatch.setattr(sessions, "_cuda_session", on_cpu)
    return recorded


@pytest.mark.parametrize(
    ("max_batch", "sizes"), [(1, [1]), (2, [1, 2]), (4, [1, 4]), (48, [1, 4, 16, 48])]
)
def test_padded_sizes(max_batch, sizes):
    assert sessions.padded_sizes(max_batch) == sizes


def test_padding_changes_no_answer(runs, models, name, inputs):
    padded, plain = (conceptserve.load(models / name, device=d) for d in ("cuda", "cpu"))
    for count, size in [(5, 16), (1, 1), (3, 4), (2, 4), (9, 16)]:
        batch = inputs[-count:]
        logits = [[p.explanation.logit for p in m.predict_batch(batch)] for m in (padded, plain)]
        np.testing.assert_allclose(*logits, atol=1e-3)
        assert runs[-1][0] == size


def test_only_the_needed_outputs_are_copied_back(runs, models, digit_files):
    model = conceptserve.load(models / "cosine", device="cuda")
    assert {size for size, _ in runs} == {1, 4, 16, 64}  # all warmed up
    concepts = len(model.get_model().concepts)
    top = min(concepts, 10)
    model.predict(digit_files[0])
    assert runs[-1][1] == [(1, 4), (1, concepts), (1,), (1, top), (1, top, 4, 4)]
    model.predict(digit_files[0], label="1")
    assert runs[-1][1] == [(1, 4), (1, concepts), (1,), (1, concepts, 4, 4)]


def test_a_silent_fallback_to_the_cpu_is_noticed(driver, models, monkeypatch, caplog):
    session = ort.InferenceSession
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        ort,
        "InferenceSession",
        lambda model, options, _, **__: session(model, options, ["CPUExecutionProvider"]),
    )
    with pytest.raises(DeviceError, match="CUDA provider didn't start"):
        conceptserve.load(models / "table", device="cuda")
    with caplog.at_level(logging.INFO):
        assert conceptserve.load(models / "table").get_model().device == "cpu"
    assert "device: cpu, since ONNX Runtime's CUDA provider didn't start" in caplog.text


def test_a_broken_bundle_is_not_blamed_on_the_gpu(runs, bundle_copy):
    manifest = bundle_copy("table") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"fixed_relevances": True}))
    with pytest.raises(BundleError, match="adds up to"):
        conceptserve.load(manifest.parent, device="cuda")


def test_a_gpu_that_computes_wrongly_is_not_used(runs, models, monkeypatch):
    run = sessions._Slot.run
    monkeypatch.setattr(sessions._Slot, "run", lambda *arguments: [o + 1 for o in run(*arguments)])
    with pytest.raises(DeviceError, match="runs on the CPU but not the GPU: logits is off by 1"):
        conceptserve.load(models / "table", device="cuda")
