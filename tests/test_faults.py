"""What happens when a model, a bundle or the server's surroundings are not as they should be."""

import asyncio
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import conceptserve
from conceptserve import BundleError, Client, ConceptServeError, SumMismatchError, UnavailableError
from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.writing import Draft, draft_bundle
from conceptserve.explain.explainer import Explainer
from conceptserve.predictor import Predictor
from conceptserve.runtime.sessions import CpuSession
from conceptserve.server.models.repository import Repository
from conceptserve.server.transports import grpc_server as grpc_transport
from servers import edit_manifest, eventually, held, metric, probe, serving


def link_outside(bundle):
    (bundle / "model.onnx").symlink_to((bundle / "model.onnx").rename(bundle.parent / "elsewhere"))


def test_a_reply_that_doesnt_add_up_is_withheld_and_counted(
    client, server, penguin_rows, monkeypatch
):
    compute = Predictor.compute

    def first_logits_off(self, *arguments):
        outputs = compute(self, *arguments)
        outputs["logits"][0] += 1e-3
        return outputs

    monkeypatch.setattr(Predictor, "compute", first_logits_off)
    before = metric(server, "sum_failures_total", model="table")
    with pytest.raises(ConceptServeError, match="adds up to") as raised:
        client.predict("table", penguin_rows[0])
    assert raised.value.code == grpc.StatusCode.INTERNAL
    wrong, right = client.predict_batch("table", penguin_rows[:2])
    assert (wrong.code, right.label) == (grpc.StatusCode.INTERNAL, "Adelie")
    assert metric(server, "sum_failures_total", model="table") == before + 2


def test_the_client_checks_the_sum_for_itself(client, penguin_rows, monkeypatch):
    explain = Explainer.explain

    def tampered(self, *arguments):
        result = explain(self, *arguments)
        result.column("explanation", "remainder")[:] += 1e-3
        return result

    monkeypatch.setattr(Explainer, "explain", tampered)
    with pytest.raises(SumMismatchError):
        client.predict("table", penguin_rows[0])
    assert isinstance(client.predict_batch("table", penguin_rows[:1])[0], SumMismatchError)


def test_a_crash_is_logged_and_its_text_stays_on_the_server(
    client, penguin_rows, monkeypatch, caplog
):
    def crash(*_):
        raise RuntimeError("/srv/secret")

    monkeypatch.setattr(Predictor, "compute", crash)
    with pytest.raises(ConceptServeError, match=r"^internal error") as raised:
        client.predict("table", penguin_rows[0])
    assert "secret" not in f"{raised.value}{client.predict_batch('table', penguin_rows[:1])}"
    assert "/srv/secret" in caplog.text


def test_an_input_that_crashes_its_batch_fails_alone(directory, penguin_rows, monkeypatch):
    compute, heavy = Predictor.compute, penguin_rows[0] | {"body_mass_g": 12345}

    def crash(self, tensors, *wanted):
        if (tensors == 12345).any():
            raise RuntimeError
        return compute(self, tensors, *wanted)

    with (
        serving(directory) as server,
        Client(server.grpc) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        monkeypatch.setattr(Predictor, "compute", crash)
        with held(monkeypatch, "penguins") as batches:
            pool.submit(client.predict_batch, "penguins", penguin_rows[:2])
            eventually(lambda: batches)
            guilty = pool.submit(client.predict_batch, "penguins", [penguin_rows[1], heavy])
            innocent = pool.submit(client.predict_batch, "penguins", penguin_rows[:2])
            eventually(lambda: metric(server, "queue_depth") == 4)
        outcomes = [*guilty.result(), *innocent.result()]
    assert batches[:2] == [2, 4]
    assert [isinstance(one, Exception) for one in outcomes] == [False, True, False, False]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / "model.onnx").write_bytes(b"half"), "doesn't match its SHA-256"),
        (lambda b: (b / "replay.npz").unlink(), "can't read .*replay.npz"),
        (lambda b: (b / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda b: (b / "manifest.json").unlink(), "is not a bundle"),
        (lambda b: edit_manifest(b, format_version=99), "upgrade conceptserve"),
        (lambda b: edit_manifest(b, files={}), "no checksum for model.onnx"),
        (lambda b: edit_manifest(b, files={"../1/model.onnx": ""}), "invalid at files"),
        (link_outside, "model.onnx is not a file inside the bundle"),
        (lambda b: edit_manifest(b, classes=["a", "a", "b"]), "class names must be unique"),
        (lambda b: edit_manifest(b, classes=["a", "b"]), "shape of logits"),
        (lambda b: edit_manifest(b, fixed_relevances=True), "adds up to"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle_copy, damage, message):
    bundle = bundle_copy("table")
    damage(bundle)
    with pytest.raises(BundleError, match=message):
        conceptserve.load(bundle, device="cpu")


def test_a_bundle_must_reproduce_its_stored_answers(bundle_copy):
    draft = Draft(bundle_copy("table"))
    stored = dict(np.load(draft.path / "replay.npz"))
    draft.write_arrays("replay.npz", stored | {"logits": stored["logits"] + 0.1})
    draft.write_manifest(Manifest.model_validate_json((draft.path / "manifest.json").read_text()))
    with pytest.raises(BundleError, match=r"logits is off by 0\.1"):
        conceptserve.load(draft.path, device="cpu")


def test_the_newest_valid_version_is_served(bundle_copy, caplog):
    bundle_copy("table", 2), bundle_copy("table", 10)
    broken = bundle_copy("table", 11)
    (broken / "model.onnx").write_bytes(b"")
    with serving(broken.parents[1]) as server, Client(server.grpc) as client:
        assert [(model.name, model.version) for model in client.list_models()] == [("table", 10)]
    assert f"not serving {broken}" in caplog.text


@pytest.mark.parametrize("path", ["table", "table/1"])
def test_one_model_or_one_bundle_can_be_served(models, path):
    with serving(models / path) as server, Client(server.grpc) as client:
        assert [model.name for model in client.list_models()] == ["table"]


def test_drafts_published_together_get_different_versions(tmp_path):
    def publish(number):
        with draft_bundle(tmp_path / "model") as draft:
            (draft.path / "number").write_text(str(number))
            return draft.publish()

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(publish, range(32)))
    assert [int((path / "number").read_text()) for path in paths] == list(range(32))
    assert len(list((tmp_path / "model").iterdir())) == 32


def test_a_port_in_use_is_an_error(models, server):
    for setting, address in (("grpc_port", server.grpc), ("metrics_port", server.metrics)):
        port = {setting: int(address.rpartition(":")[2])}
        with pytest.raises(ConceptServeError, match="can't listen on"), serving(models, **port):
            pass


def test_the_server_is_alive_but_unready_until_its_models_are_warm(models, monkeypatch, free_port):
    loading, proceed = threading.Event(), threading.Event()
    load_models = Repository.__init__

    def slow(*arguments):
        loading.set()
        assert proceed.wait(60)
        return load_models(*arguments)

    ports = {"grpc_port": free_port(), "metrics_port": free_port()}
    address, url = f"127.0.0.1:{ports['grpc_port']}", f"http://127.0.0.1:{ports['metrics_port']}"

    def look():
        try:
            assert loading.wait(60)
            urllib.request.urlopen(f"{url}/healthz").close()
            with pytest.raises(urllib.error.HTTPError, match="503"):
                urllib.request.urlopen(f"{url}/readyz")
            with (
                Client(address, retries=0) as client,
                pytest.raises(UnavailableError, match="still loading"),
            ):
                client.list_models()
            with grpc.insecure_channel(address) as channel:
                return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        finally:
            proceed.set()

    monkeypatch.setattr(Repository, "__init__", slow)
    with ThreadPoolExecutor(1) as pool:
        looked = pool.submit(look)
        with serving(models / "table", **ports):
            assert looked.result().status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_stopping_finishes_accepted_calls_and_doesnt_wait_for_watchers(
    models, penguin_rows, monkeypatch
):
    computing, unready = threading.Event(), threading.Event()
    compute = Predictor.compute

    def slow(self, *arguments):
        computing.set()
        assert unready.wait(60)
        time.sleep(0.5)
        return compute(self, *arguments)

    def watch(channel):
        for reply in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()):
            (watching if reply.status == reply.SERVING else unready).set()

    watching = threading.Event()
    monkeypatch.setattr(
        grpc_transport, "_FLUSH_SECONDS", 3600
    )  # `serving` fails if shutdown takes this long
    with ExitStack() as clients:
        pool = clients.enter_context(ThreadPoolExecutor(2))
        with serving(models / "table") as server:
            monkeypatch.setattr(Predictor, "compute", slow)
            client = clients.enter_context(Client(server.grpc))
            pool.submit(watch, clients.enter_context(grpc.insecure_channel(server.grpc)))
            answer = pool.submit(client.predict_batch, "table", penguin_rows[:2])
            assert computing.wait(60)
            assert watching.wait(60)
        assert answer.result()[0].label == "Adelie"


def test_calls_are_accepted_while_draining_and_refused_after(
    directory, penguin_rows, garment, monkeypatch
):
    drained, sleep = threading.Event(), asyncio.sleep

    def until_drained(seconds):
        """The test ends the drain, since a slow machine could outlast any short one."""
        return asyncio.to_thread(drained.wait, 50) if seconds == 3600 else sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", until_drained)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        server = stack.enter_context(serving(directory, drain_seconds=3600))
        with Client(server.grpc, retries=0) as client:
            with held(monkeypatch, "fashion") as batches:
                accepted = pool.submit(client.predict, "fashion", garment)
                eventually(lambda: batches)
                stopped = pool.submit(stack.close)
                eventually(lambda: probe(server, "readyz") == 503)
                assert client.predict("penguins", penguin_rows[0]).label == "Adelie"
                drained.set()
                with pytest.raises(UnavailableError, match="stopping"):
                    eventually(lambda: not client.list_models())
                assert probe(server, "healthz") == 200
            assert accepted.result().model == "fashion"
        stopped.result()


def test_a_stalled_run_fails_liveness_until_it_ends(directory, garment, monkeypatch, caplog):
    with (
        serving(directory, stall_seconds=1) as server,
        Client(server.grpc) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        with held(monkeypatch, "fashion"):
            answer = pool.submit(client.predict, "fashion", garment)
            # A pause of the event loop fails liveness too, but only for a moment.
            eventually(lambda: "'fashion' has been on one batch" in caplog.text)
            assert probe(server, "healthz") == 503
            assert (probe(server, "readyz"), metric(server, "alive")) == (503, 0)
        answer.result()
        eventually(lambda: probe(server, "healthz") == probe(server, "readyz") == 200)


def test_a_lost_device_fails_liveness(directory, penguin_rows, monkeypatch):
    def fatal(*_):
        raise RuntimeError("CUDA failure 700: an illegal memory access; file=/src/cuda_call.cc")

    with serving(directory) as server, Client(server.grpc, retries=0) as client:
        monkeypatch.setattr(CpuSession, "run", fatal)
        with pytest.raises(UnavailableError, match=r"device has failed\)$"):
            client.predict("penguins", penguin_rows[0])
        with pytest.raises(UnavailableError):
            client.predict_batch("penguins", penguin_rows[:2])
        assert probe(server, "healthz") == 503
        with grpc.insecure_channel(server.grpc) as channel:
            check, request = (
                health_pb2_grpc.HealthStub(channel).Check,
                health_pb2.HealthCheckRequest(),
            )
            eventually(lambda: check(request).status == health_pb2.HealthCheckResponse.NOT_SERVING)


def test_a_graph_cant_read_weights_from_outside_its_bundle(directory):
    import onnx

    draft = Draft(directory / "penguins" / "1")
    model = onnx.load(draft.path / "model.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (directory / "penguins" / "weights").write_bytes(weights.raw_data)
    weights.ClearField("raw_data")
    weights.data_location = weights.EXTERNAL
    weights.external_data.add(key="location", value="../weights")
    (draft.path / "model.onnx").write_bytes(model.SerializeToString())
    draft.write_manifest(Manifest.model_validate_json((draft.path / "manifest.json").read_text()))
    with pytest.raises(BundleError, match="can't be run") as raised:
        conceptserve.load(draft.path, device="cpu")
    assert "/" not in raised.value.summary
