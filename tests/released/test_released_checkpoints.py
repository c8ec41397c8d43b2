"""Every family's checkpoint still exports, and its unfinished run still resumes.

Real files would take megabytes, so the record has each file's header and the names and shapes of
its tensors. A test puts the files together again with weights from a short run of the current code.
The runs also cover every data layout, since the header has the hash of the data.
"""

import json
from contextlib import contextmanager, suppress
from unittest import mock

import timm
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from conceptserve_training import export, train
from conceptserve_training.families import FAMILIES
from released.additive_family import Additive
from released.records import assert_kept, each_entry

_NAMED = {"concepts": ["across", "down"], "epochs": 1}
_PATCHES = {"warm_epochs": 0, "joint_epochs": 1, "prototypes_per_class": 2, "prune": False}
_PRETRAINED = {"backbone": "test_vit", "image_size": 16}
# By name: the family, its data, its settings, and any other arguments of `train`.
RUNS = {
    "linear": ("linear", "table.csv", {}, {}),
    "linear-parquet": ("linear", "table.parquet", {"sparsity": 0.01}, {}),
    "linear-workbook": ("linear", "table.xlsx", {"sparsity": 0.01, "without": ["colour"]}, {}),
    "linear-no-header": (
        "linear",
        "no-header.csv",
        {"sparsity": 0.01, "seed": 3, "test_fraction": 0},
        {"columns": ["a", "b", "c", "kind"], "decimal": "comma", "label": "kind"},
    ),
    "tree": ("tree", "split.csv", {"epochs": 1}, {}),
    "senn": ("senn", "split-files", {"epochs": 1}, {}),
    "senn-images": ("senn", "idx", {"epochs": 1, "learned_concepts": 2}, {}),
    "senn-with-cbm": ("senn", "concepts.csv", {"epochs": 1}, {"concepts_from": "cbm"}),
    "cbm": ("cbm", "concepts.csv", _NAMED, {}),
    "cbm-by-class": ("cbm", "folders", {"epochs": 1}, {"class_concepts": "by-class.csv"}),
    "cbm-pretrained": ("cbm", "images.csv", _NAMED | _PRETRAINED, {}),
    "whitening": ("whitening", "images.csv", _NAMED | {"axes": 8, "min_auc": 0.5}, {}),
    "pcn": ("pcn", "split-folders", {"epochs": 1}, {}),
    "protonet": ("protonet", "colour", {"episodes": 1, "image_size": 12}, {}),
    "protonet-pretrained": ("protonet", "folders", {"episodes": 1} | _PRETRAINED, {}),
    "protopnet": ("protopnet", "folders", _PATCHES, {}),
    "protopnet-paper": ("protopnet", "folders", _PATCHES | {"similarity": "paper"}, {}),
    "protopnet-pretrained": ("protopnet", "folders", _PATCHES | _PRETRAINED, {}),
    "additive": (Additive, "table.csv", {}, {}),
}
# Training decides these sizes, so another CPU may give other ones.
_SIZED_BY_TRAINING = {
    "tree": {"feature", "threshold", "above", "ancestry", "steps"},
    "whitening": {"named"},
}
_CHECKPOINT, _UNFINISHED = "conceptserve", "conceptserve-unfinished"
_EPOCH = {"stage": "stored", "epoch": 1, "train_loss": 1.0, "val_loss": 1.0, "val_accuracy": 0.5}


@contextmanager
def stopping_before_onnx():
    """Interrupts a run as Ctrl-C would, at its slowest step. No weights are downloaded."""
    create_model = timm.create_model

    def untrained(name, pretrained=False, pretrained_cfg_overlay=None, **options):
        return create_model(name, **options)

    with (
        mock.patch("timm.create_model", untrained),
        mock.patch("torch.onnx.export", side_effect=KeyboardInterrupt) as onnx_export,
        suppress(KeyboardInterrupt),
    ):
        yield
    assert onnx_export.called


def _train(name, data, folder, lender=None, resume=False):
    """Returns the paths of the run's checkpoint and its unfinished file."""
    family, source, settings, more = RUNS[name]
    more = more | {key: data / more[key] for key in more.keys() & {"class_concepts"}}
    if "concepts_from" in more:  # its header is a part of this run's hash, so it is the stored one
        weights = load_file(_train(more["concepts_from"], data, folder / "lender")[0])
        more["concepts_from"] = folder / "lender" / "stored.safetensors"
        save_file(weights, more["concepts_from"], {_CHECKPOINT: json.dumps(lender)})
    where = {"out": folder / "exported", "checkpoints": folder, "device": "cpu"}
    with stopping_before_onnx():
        train(family, data / source, name=name, settings=settings, resume=resume, **where, **more)
    return next(folder.glob("*.safetensors")), next(folder.glob("*.unfinished"))


def _header(path, key):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()[key])


def _describe(name, checkpoint, unfinished):
    varying = _SIZED_BY_TRAINING.get(RUNS[name][0], ())
    tensors = {
        key: f"{tensor.dtype} {['any'] * tensor.ndim if key in varying else [*tensor.shape]}"
        for key, tensor in sorted(load_file(checkpoint).items())
    }
    progress = _header(unfinished, _UNFINISHED)
    return {
        "header": _header(checkpoint, _CHECKPOINT) | {"data": RUNS[name][1], "curves": []},
        "tensors": {key: text.removeprefix("torch.") for key, text in tensors.items()},
        "unfinished": {
            "name": unfinished.name,
            "format_version": progress["format_version"],
            "position": progress["position"] | {"curves": [_EPOCH]},
            "other tensors": sorted(k for k in load_file(unfinished) if not k.startswith("model/")),
        },
    }


def observe_runs(data, folder):
    runs = {}
    for name in sorted(RUNS):  # a cbm comes before the senn that takes its concepts
        lender = runs.get(RUNS[name][3].get("concepts_from"), {}).get("header")
        runs[name] = _describe(name, *_train(name, data, folder / name, lender))
    return runs


@each_entry("checkpoints")
def test_a_familys_files_still_export_and_resume(name, expected, released_data, tmp_path):
    family, source, *_ = RUNS[name]
    header, stored = expected["header"], expected["unfinished"]
    lender = header["concept_model"]
    # Only this run, which lends its weights, goes without the defaults that changed since.
    recipe_type = (family if isinstance(family, type) else FAMILIES[family]).recipe_type
    with mock.patch.object(recipe_type, "for_new_runs", {}):
        checkpoint, unfinished = _train(name, released_data, tmp_path / "fresh", lender)
    # The header has each setting's name and default, and the hash of the data.
    written = {key: expected[key] for key in ("header", "tensors")}
    assert_kept(written, _describe(name, checkpoint, unfinished))

    # Only the tensors that the release stored go in, so the code must do without any newer ones.
    weights = {k: v for k, v in load_file(checkpoint).items() if k in expected["tensors"]}
    save_file(weights, old := tmp_path / "old.safetensors", {_CHECKPOINT: json.dumps(header)})
    own = {"family": family} if isinstance(family, type) else {}
    with stopping_before_onnx():
        export(old, data=released_data / source, out=tmp_path / "exported", device="cpu", **own)

    (folder := tmp_path / "resumed").mkdir()
    state = load_file(unfinished)
    state = {k: state[k] for k in [*(f"model/{k}" for k in weights), *stored["other tensors"]]}
    progress = {key: stored[key] for key in ("format_version", "position")} | {"run": header}
    save_file(state, folder / stored["name"], {_UNFINISHED: json.dumps(progress)})
    resumed, _ = _train(name, released_data, folder, lender, resume=True)
    assert_kept([_EPOCH], _header(resumed, _CHECKPOINT)["curves"])  # a new run would not have it
