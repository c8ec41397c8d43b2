"""ONNX Runtime's real CUDA provider, over libraries that do no arithmetic.

They show what is placed, copied, launched and allocated. They can't show that an answer is right
or fast; test_gpu.py does that on a real device.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch

import null_cuda
from conceptserve import Client, UnavailableError
from conceptserve.bundle.reading import open_bundle
from conceptserve.server.spawning import FREE_PORTS
from conceptserve_training import export, train
from conceptserve_training.audit.torch_graph import TorchGraph
from conceptserve_training.networks.timm_backbone import TimmBackbone
from conftest import IMAGE_MODELS, TABLE_MODELS, TEXT_MODELS
from servers import eventually, metric, serve_command
from shared_work import run_once, shared_folder
from test_cli import run

pytestmark = pytest.mark.skipif(not null_cuda.can_build(), reason="needs gcc and CUDA's headers")

VARIANTS = ["cosine-fp16", "cosine-int8", "vit", "vit-fp16"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = shared_folder(tmp_path_factory, "null-cuda")
    run_once(folder, {"build": lambda: null_cuda.build(folder)})
    return folder


@pytest.fixture(scope="module")
def variants(tmp_path_factory, models, digit_folders):
    """Lower precisions, and a transformer with random weights."""
    out = shared_folder(tmp_path_factory, "variants")

    def lower(checkpoint, name, precision):
        export(checkpoint, name=f"{name}-{precision}", out=out, precision=precision, max_loss=100)

    def transformer():
        settings = {"backbone": "test_vit", "image_size": 32, "prototypes_per_class": 2}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TimmBackbone, "load_pretrained", lambda _: None)
            patch.setattr("conceptserve_training.api.require_learning", lambda *_: None)
            train(
                "protopnet",
                digit_folders,
                name="vit",
                settings=settings | {"joint_epochs": 1},
                out=out,
                checkpoints=out,
            )
            lower(out / "vit-1.safetensors", "vit", "fp16")

    def convolutions():
        for precision in ("fp16", "int8"):
            lower(models.parent / "checkpoints/cosine-1.safetensors", "cosine", precision)

    run_once(out, {"transformer": transformer, "convolutions": convolutions})
    return out


def measured(libraries, options, *bundles):
    command = [sys.executable, null_cuda.HERE / "measure.py", options, *bundles]
    done = subprocess.run(
        command, env=null_cuda.environment(libraries), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")  # a fallback would have been logged
    return {Path(path).name: report for path, report in json.loads(done.stdout).items()}


@pytest.mark.parametrize("options", ["all", "none"])
def test_every_family_and_precision_stays_on_the_device(libraries, models, variants, options):
    bundles = [models / name for name in TABLE_MODELS + IMAGE_MODELS]
    reports = measured(libraries, options, *bundles, *(variants / name for name in VARIANTS))
    assert len(reports) == 17
    for name, report in reports.items():
        three, mixed = report["three"], report["mixed"]
        assert (mixed["allocations"], report["left_bytes"]) == (0, 0), name
        if options == "all":
            # ONNX Runtime refuses to capture a graph if the CPU computes anything but shapes.
            stages = 1 if name in TABLE_MODELS else 2
            assert (three["launches"], three["graph_launches"]) == (0, stages), name
            assert (three["bytes_to_host"], mixed["pageable_bytes"]) == (report["needed"], 0), name
        else:
            # A node on the CPU would add the copy of its input. The batch is padded to four.
            assert three["bytes_to_host"] == report["needed"] * 4 // 3, name
            assert 0 < three["launches"] < 200, name
            assert mixed["tf32_products"] == 0, name


def test_text_models_run_on_the_device_in_float32(libraries, text_models):
    reports = measured(libraries, "all", *(text_models / name for name in TEXT_MODELS))
    assert len(reports) == 4
    for name, report in reports.items():
        three = report["three"]
        assert (report["options"], report["left_bytes"]) == ([], 0), name
        # A node on the CPU would add the copy of its input. The batch is padded to four.
        assert three["bytes_to_host"] == report["needed"] * 4 // 3, name
        assert (three["launches"] > 0, three["tf32_products"]) == (True, 0), name


def test_a_transformers_attention_is_fused_and_the_audit_can_differentiate_it(variants):
    for name in ("vit", "vit-fp16"):
        nodes = onnx.load(variants / name / "1/model.onnx").graph.node
        assert sum(node.op_type == "Attention" for node in nodes) == 6
    stored = open_bundle(variants / "vit").replay()
    logits = TorchGraph(variants / "vit/1/model.onnx")(torch.from_numpy(stored["image"]).float())
    assert logits.numpy() == pytest.approx(stored["logits"], abs=1e-3)


def test_the_backbone_gets_tf32_and_the_head_does_not(libraries, variants):
    (plain,), (split,) = (
        measured(libraries, options, variants / "vit").values()
        for options in ("none", "tensor-cores")
    )
    products = split["three"]["tf32_products"], split["three"]["exact_products"]
    assert min(products) > 0
    assert sum(products) == plain["three"]["exact_products"]


def test_auto_chooses_for_each_model_and_says_why(libraries, directory, variants):
    shutil.copytree(variants / "cosine-int8", directory / "int8")
    with serve_command(directory, env=null_cuda.environment(libraries)) as (_, server, log):
        with Client(server.grpc) as client:
            devices = {model.name: model.device for model in client.list_models()}
        assert metric(server, "gpu_options", model="fashion") == 5
    assert devices == {"fashion": "cuda", "penguins": "cpu", "int8": "cpu"}
    assert "penguins: device: cpu, since the model is too small" in log
    assert "int8: device: cpu, since the model is int8" in log
    assert "compute capability" not in log


def test_what_a_gpu_cant_do_is_said_once_and_it_still_serves(
    libraries, directory, variants, garment
):
    shutil.copytree(variants / "cosine-int8", directory / "int8")
    environment = null_cuda.environment(
        libraries, NULL_CUDA_SM="100", NULL_CUDA_REFUSES_CAPTURE="1"
    )
    flags = ["--device=tensorrt", f"--engine-cache={directory.parent}/engines"]
    with serve_command(directory, *flags, env=environment) as (_, server, log):
        with Client(server.grpc) as client:
            client.predict("fashion", garment)
            assert {model.device for model in client.list_models()} == {"cuda"}
        assert metric(server, "gpu_options", option="graphs") is None
        assert metric(server, "gpu_options", model="fashion") == 4
    assert log.count("this GPU has compute capability 10.0, but") == 1
    assert "int8 is int8, which a GPU computes in float" in log
    assert "install the `tensorrt` extra" in log


def test_wrong_answers_stop_a_cuda_server_and_move_an_auto_one_to_the_cpu(libraries, directory):
    environment = null_cuda.environment(libraries, NULL_CUDA_CHECKS_ANSWERS="1")
    done = run("serve", directory, "--device=cuda", *FREE_PORTS, env=environment, status=1)
    assert "runs on the CPU but not the GPU: logits is off by" in done.stderr.splitlines()[-1]
    with serve_command(directory, env=environment) as (_, server, log):
        assert metric(server, "model_info", device="cpu") == 2
    (line,) = (line for line in log.splitlines() if "fashion: device: cpu" in line)
    assert json.loads(line)["level"] == "warning"


def test_a_device_lost_at_load_is_reported_and_doesnt_abort(libraries, directory):
    environment = null_cuda.environment(libraries, NULL_CUDA_LOST_AT_LOAD="1")
    done = run("serve", directory, "--device=cuda", *FREE_PORTS, env=environment, status=1)
    assert "start again with --gpu-options none" in done.stderr.splitlines()[-1]


def test_new_versions_capture_their_graphs_while_calls_go_on(libraries, directory, garment):
    model, environment = directory / "fashion", null_cuda.environment(libraries)
    with (
        serve_command(model, "--poll-seconds=0.01", env=environment) as (process, server, _),
        Client(server.grpc, retries=0) as client,
        ThreadPoolExecutor(5) as pool,
    ):
        log = pool.submit(process.stderr.read)

        def call_until_version(last):
            return any(client.predict("fashion", garment).version == last for _ in range(100000))

        try:
            callers = [pool.submit(call_until_version, 5) for _ in range(4)]
            for version in range(2, 6):
                shutil.copytree(model / "1", model / ".new").rename(model / str(version))
                eventually(lambda v=str(version): metric(server, "gpu_options", version=v))
            assert all(caller.result() for caller in callers)
        finally:
            process.terminate()
    assert "failed on the GPU" not in log.result()
    assert process.returncode == 0


@pytest.mark.parametrize("options", ["all", "none"])
def test_the_server_exits_when_it_loses_its_device(libraries, directory, garment, options):
    flags = [f"--gpu-options={options}"]
    with serve_command(directory, *flags, env=null_cuda.environment(libraries)) as (
        process,
        server,
        _,
    ):
        with Client(server.grpc, retries=0) as client:
            client.predict("fashion", garment)
            process.send_signal(signal.SIGUSR1)
            with pytest.raises(UnavailableError, match="device has failed"):
                eventually(lambda: not client.predict("fashion", garment))
        log = process.stderr.read()
        assert process.wait() == 1
    assert "failing liveness" in log
    assert log.endswith("error: stopped, since the device failed while running 'fashion'\n")


@pytest.mark.parametrize(("visible", "expected"), [(None, "0 0 1"), ("GPU-b,3", "3 GPU-b GPU-b")])
def test_workers_are_spread_over_the_gpus(libraries, directory, visible, expected):
    environment = null_cuda.environment(libraries, NULL_CUDA_GPUS="2")
    environment |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}

    def gpus(supervisor):
        found = {}
        for pid in Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split():
            variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
            found[int(pid)] = dict(one.split("=", 1) for one in variables if one)[
                "CUDA_VISIBLE_DEVICES"
            ]
        return found

    with serve_command(directory / "penguins", "--workers=3", env=environment) as (
        process,
        server,
        _,
    ):
        before = gpus(process.pid)
        assert sorted(before.values()) == expected.split()
        os.kill(list(before)[1], signal.SIGKILL)  # the only one on its GPU
        eventually(
            lambda: metric(server, "worker_restarts_total") and metric(server, "workers") == 3
        )
        assert sorted(gpus(process.pid).values()) == expected.split()
        process.terminate()
        process.wait()
