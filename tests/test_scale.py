"""Training that is interrupted, shared among processes, on a GPU, or larger than memory."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import every_family
from benchmarks.faults.ports import reserved_port
from conceptserve import DeviceError, InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import api, train
from conceptserve_training.data import disk_array
from conceptserve_training.evaluation.curves import read_curves
from conceptserve_training.exporting.statistics import DataStatistics
from conceptserve_training.families import linear
from conceptserve_training.families.protopnet import ProtoPNet
from conceptserve_training.inputs import toy_data
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop import devices, resuming
from conceptserve_training.loop.trainer import fit
from conceptserve_training.networks.timm_backbone import TimmBackbone
from every_family import RUNS, prepared
from in_process import Plain, fitted
from shared_work import run_once, shared_folder
from stand_in_gpu import GPU, StandInGpu

# Runs the command, saving at every step. It sends itself a signal after the Nth call of a method.
INTERRUPTED = """
import os, signal, sys
from conceptserve.cli.app import main
from conceptserve_training.loop import resuming
from conceptserve_training.families.protopnet import ProtoPNet
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
resuming._SECONDS = resuming._WORK_PER_SAVE = 0
number, method, calls = int(sys.argv.pop()), sys.argv.pop(), [int(sys.argv.pop())]
original = getattr(ProtoPNet, method)
def counted(*arguments):
    calls[0] -= 1
    result = original(*arguments)
    if not calls[0]:
        os.kill(os.getpid(), number)
    return result
setattr(ProtoPNet, method, counted)
main()
"""


def test_ctrl_c_and_kill_then_resume_give_the_same_model(models, workspace, digit_folders, where):
    settings = {"joint_epochs": 12, "prototypes_per_class": 4}
    command = [sys.executable, "-c", INTERRUPTED, "train", "protopnet", digit_folders, "--resume"]
    command += ["--name=cosine", *(f"--{key}={folder}" for key, folder in where.items())]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    for moment in (("100", "losses", signal.SIGINT), ("1", "prune", signal.SIGKILL)):
        arguments = [*command, *moment[:2], str(int(moment[2]))]
        ended = subprocess.run(arguments, capture_output=True, text=True, check=False)
        assert ended.returncode in (130, -9), ended.stderr
        assert ("command with --resume" in ended.stderr) == (moment[2] == signal.SIGINT)
        assert not list(where["out"].iterdir())
    assert "Resuming from" in ended.stderr

    options = {"name": "cosine", "resume": True} | where
    with pytest.raises(InvalidInputError, match="had joint_epochs=12; use the same settings"):
        train(ProtoPNet, digit_folders, settings=settings | {"joint_epochs": 3}, **options)
    bundle = train(ProtoPNet, digit_folders, settings=settings, **options)
    (checkpoint,) = where["checkpoints"].iterdir()
    uninterrupted = load_file(workspace / "checkpoints" / checkpoint.name)
    torch.testing.assert_close(load_file(checkpoint), uninterrupted, rtol=0, atol=0)
    curves = read_curves(open_bundle(bundle))
    assert curves == read_curves(open_bundle(models / "cosine"))
    assert [one.epoch for one in curves] == list(range(1, 13))
    assert curves[-1].train_loss < curves[0].train_loss


def test_forgetting_to_resume_loses_nothing(penguins_csv, where, monkeypatch):
    class Interrupted(Plain):
        def losses(self, batch):
            if not (steps := left.pop() - 1):
                raise KeyboardInterrupt
            left.append(steps)
            return super().losses(batch)

    monkeypatch.setattr(resuming, "_SECONDS", 0)
    monkeypatch.setattr(resuming, "_WORK_PER_SAVE", 0)
    saved = []
    for left in ([30], [10]):  # noqa: B007 (the family reads it)
        with pytest.raises(KeyboardInterrupt):
            train(Interrupted, penguins_csv, label="species", **where)
        saved += [file.read_bytes() for file in where["checkpoints"].iterdir()]
    assert saved[0] == saved[1]


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    with reserved_port() as port:
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
        ended = subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=900, check=False
        )
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.fixture(scope="module")
def trained_by_ranks(tmp_path_factory):
    folder = shared_folder(tmp_path_factory, "ranks")
    jobs = {
        "two": lambda: torchrun(every_family.__file__, folder),
        "one": lambda: every_family.main(folder),
    }
    run_once(folder, jobs)
    return lambda ranks, kind, name: load_file(folder / ranks / kind / f"{name}.safetensors")


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_train_the_model_that_one_does(trained_by_ranks, name):
    for kind in ("exact", "usual"):
        first, second = (trained_by_ranks(f"{rank}-of-2", kind, name) for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    one, two = (trained_by_ranks(ranks, "exact", name) for ranks in ("0-of-1", "0-of-2"))
    assert (one["logits"] - two["logits"]).abs().max() < 0.01 * one["logits"].std()
    if "sources" in one:  # the patches that the push chose
        assert one["sources"].equal(two["sources"])


def test_under_torchrun_the_command_writes_and_reports_once(penguins_csv, where):
    command = ["-m", "conceptserve", "train", "senn", penguins_csv, "--label=species", "--json"]
    command += ["--set=epochs=10", "--baseline", *(f"--{k}={v}" for k, v in where.items())]
    ended = torchrun(*command)
    assert json.loads(ended.stdout)["metrics"]["test_accuracy"] > 0.9
    assert ended.stderr.count("Training on the CPU, in 2 processes") == 1
    assert [
        len(list(path.iterdir())) for path in (where["out"] / "penguins", where["checkpoints"])
    ] == [1, 1]


@pytest.mark.parametrize("name", RUNS)
def test_no_step_mixes_the_gpus_tensors_with_the_cpus(name, tmp_path):
    model, dataset = prepared(name, tmp_path)
    with StandInGpu():
        feed = Feed(model.to(GPU), dataset, model.recipe)
        fit(model, feed)
        count = len(model.ground(feed))
        model.diagnose(feed)
        DataStatistics(model, feed).named_concepts(model.describe_concepts(count))
        assert {tensor.device for tensor in model.state_dict().values()} == {GPU}
        with pytest.raises(RuntimeError, match="both the CPU and the GPU"):
            model(feed.take("val", torch.arange(2)).cpu())


def test_mixed_precision_applies_only_to_a_backbones_training_steps(tmp_path, monkeypatch):
    model, dataset = prepared("protopnet", tmp_path, joint_epochs=1)
    seen = set()
    for part in ("backbone.layers.0", "add_on"):
        model.get_submodule(part).register_forward_hook(
            lambda module, _, y, part=part: seen.add((part, module.training, y.dtype))
        )
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    fit(model, Feed(model, dataset, model.recipe))
    assert len(seen) == 4
    assert [s[:2] for s in seen if s[2] != torch.float32] == [("backbone.layers.0", True)]


@pytest.mark.parametrize(
    ("gpus", "rank", "message"), [(0, 0, "use --device cpu"), (2, 2, "per-node 2")]
)
def test_a_gpu_that_isnt_there_is_an_error(monkeypatch, gpus, rank, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    with pytest.raises(DeviceError, match=message):
        devices.choose_device("cuda")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(devices.choose_device("auto")) == ("cuda:1" if gpus else "cpu")


def test_a_linear_model_fitted_from_a_sample_matches_a_full_fit(penguins_csv, monkeypatch):
    recipe, data = linear.LinearRecipe(sparsity=0.02), penguins_csv
    whole, _ = fitted(linear.Linear, recipe, data, label="species")
    monkeypatch.setattr(linear.columns, "_SAMPLE", 40)
    monkeypatch.setattr(linear.columns, "_VALUES", 500)
    sampled, _ = fitted(linear.Linear, recipe, data, label="species")
    torch.testing.assert_close(sampled.weights, whole.weights, atol=0.03, rtol=0)
    few, _ = fitted(linear.Linear, linear.LinearRecipe(max_weights=3), data, label="species")
    assert 0 < few.weights.count_nonzero() <= 3


def test_an_array_on_disk_keeps_its_values_after_freeing_pages(monkeypatch):
    monkeypatch.setattr(disk_array, "_RESIDENT", 0)
    monkeypatch.setattr(disk_array, "_BLOCK", 5000)
    values, array = np.arange(30_000).reshape(300, 100), disk_array.DiskArray((300, 100), "int64")
    array[:150], array[np.arange(150, 300)] = values[:150], values[150:]
    assert np.array_equal(np.concatenate(list(array.blocks())), values)


def test_a_model_exports_under_the_gpus_settings(penguins_csv, where, monkeypatch):
    monkeypatch.setattr(api, "deterministic", lambda device: devices.deterministic(GPU))
    bundle = train(Plain, penguins_csv, label="species", **where)
    assert open_bundle(bundle).manifest.metrics["test_accuracy"] > 0.9


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize("name", RUNS)
def test_what_a_real_gpu_trains_passes_the_exports_checks(name, tmp_path, where, monkeypatch):
    family, kind, settings = RUNS[name]
    data = toy_data.write(kind, tmp_path, with_concepts="concepts" in settings)
    monkeypatch.setattr(api, "require_learning", lambda *_: None)  # the runs are very short
    monkeypatch.setattr(TimmBackbone, "load_pretrained", lambda _: None)
    manifest = open_bundle(train(family, data, settings=settings, device="cuda", **where)).manifest
    if manifest.patch_grid and "normal" not in settings:
        assert min(concept.exemplars[0].activation for concept in manifest.concepts) > 0.999
