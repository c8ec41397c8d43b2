import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import conceptserve
from conceptserve import BundleError, InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve.inputs.images import decode_image
from conceptserve_training import export, train
from conceptserve_training.families.protopnet import ProtoPNet
from in_process import HidesATerm, Plain
from json_reports import run


class DiffersWhenExported(Plain):
    def evidence(self, x):
        return super().evidence(x * 1.01 if torch.compiler.is_exporting() else x)


def test_every_model_learns_and_reports_what_its_onnx_file_scores(models, name, digit_folders):
    metrics = open_bundle(models / name).manifest.metrics
    assert metrics["test_accuracy"] > 0.9
    assert metrics["test_probe_accuracy"] > 0.9
    if open_bundle(models / name).manifest.input.kind == "image":
        result = run("evaluate", models / name, digit_folders, "--device=cpu")
        assert (result["split"], result["accuracy"]) == ("test", metrics["test_accuracy"])


def test_bundles_hold_no_local_paths(models, name, workspace):
    for file in (models / name / "1").iterdir():
        for path in (workspace.parent, sys.prefix, Path(__file__).parents[1]):
            assert str(path).encode() not in file.read_bytes()


def test_the_cosine_head_is_sparse_and_never_negative(models, digit_files):
    model = conceptserve.load(models / "cosine")
    for label in "0123":
        terms = model.predict(digit_files[0], label=label, top_k=10**6).explanation.terms
        assert 0 < len(terms) < len(model.get_model().concepts)
        assert all(term.relevance > 0 for term in terms)


def test_a_users_family_is_served_with_its_temperature_folded_in(where, penguins_csv, penguin_rows):
    from safetensors.torch import load_file

    bundle = train(Plain, penguins_csv, label="species", **where)
    weights = load_file(where["checkpoints"] / "penguins-1.safetensors")
    assert abs(weights["temperature"] - 1) > 1e-3  # or the comparison below would prove nothing
    prediction = conceptserve.load(bundle).predict(penguin_rows[0])
    term = prediction.explanation.terms[0]
    assert prediction.label == "Adelie"
    assert term.relevance == pytest.approx(
        weights["head.weight"][0, term.concept_id] / weights["temperature"]
    )


@pytest.mark.parametrize(
    ("family", "message"),
    [(DiffersWhenExported, "ONNX and PyTorch differ"), (HidesATerm, "the terms miss the logit")],
)
def test_an_unfaithful_export_writes_no_bundle_but_keeps_the_checkpoint(
    where, penguins_csv, family, message
):
    with pytest.raises(BundleError, match=message):
        train(family, penguins_csv, label="species", **where)
    assert not list(where["out"].iterdir())
    assert len(list(where["checkpoints"].iterdir())) == 1


def test_an_export_that_is_wrong_only_at_the_prototypes_is_caught(models, workspace, tmp_path):
    class WrongAtZeroDistance(ProtoPNet):
        def _closeness(self, *features):
            exact = super()._closeness(*features)
            return exact.clamp(max=-1e-5) if torch.compiler.is_exporting() else exact

    checkpoint = workspace / "checkpoints" / "paper-1.safetensors"
    with pytest.raises(BundleError, match="ONNX and PyTorch differ"):
        export(checkpoint, out=tmp_path, family=WrongAtZeroDistance)


def test_a_checkpoint_exports_the_same_model_without_training_data_in_it(
    models, workspace, bundle_copy, digit_folders, digit_files
):
    first = bundle_copy("cosine")
    checkpoint = workspace / "checkpoints" / "cosine-1.safetensors"
    second = export(checkpoint, out=first.parents[1], exemplars=False)
    assert second == first.with_name("2")
    assert (second / "model.onnx").read_bytes() == (first / "model.onnx").read_bytes()
    old, new = conceptserve.load(first), conceptserve.load(first.parent)
    assert new.predict(digit_files[0]) == dataclasses.replace(
        old.predict(digit_files[0]), version=2
    )

    assert sorted(file.name for file in second.iterdir()) == [
        "curves.json",
        "manifest.json",
        "model.onnx",
        "profile.npz",
        "replay.npz",
    ]
    assert new.get_concept(0).exemplars == ()
    spec = open_bundle(second).manifest.input
    real = {decode_image(f.read_bytes(), spec)[0].tobytes() for f in digit_folders.glob("*/*/*")}
    for bundle, expected in ((first, True), (second, False)):
        assert {image.tobytes() in real for image in open_bundle(bundle).replay()["image"]} == {
            expected
        }


@pytest.mark.parametrize("model", ["lent", "whitening", "protonet", "tree"])
def test_a_checkpoint_exports_to_the_same_onnx_file_again(models, workspace, tmp_path, model):
    again = export(workspace / "checkpoints" / f"{model}-1.safetensors", out=tmp_path)
    first, second = (open_bundle(path) for path in (models / model, again))
    assert second.manifest.concepts == first.manifest.concepts
    np.testing.assert_array_equal(second.replay()["logits"], first.replay()["logits"])
    assert (again / "model.onnx").read_bytes() == (first.path / "model.onnx").read_bytes()


def test_the_baseline_is_reported_and_leaves_the_model_as_it_was(where, penguins_csv):
    options = {"label": "species", "settings": {"epochs": 10}, **where}
    plain, compared = (
        open_bundle(train("senn", penguins_csv, baseline=flag, **options)) for flag in (False, True)
    )
    np.testing.assert_array_equal(plain.replay()["logits"], compared.replay()["logits"])
    assert "test_baseline_accuracy" not in plain.manifest.metrics
    assert compared.manifest.metrics["test_baseline_accuracy"] > 0.9


def test_a_checkpoint_needs_the_data_it_was_trained_on(models, workspace, digit_folders, tmp_path):
    changed = shutil.copytree(digit_folders, tmp_path / "digits")
    next(changed.glob("train/0/*")).unlink()
    with pytest.raises(InvalidInputError, match="is not the data that"):
        export(workspace / "checkpoints" / "cosine-1.safetensors", data=changed, out=tmp_path)
    with pytest.raises(InvalidInputError, match="is not a checkpoint"):
        export(models / "table" / "1" / "model.onnx", out=tmp_path)


def test_test_labels_have_no_effect_on_the_model(where, penguin_rows, tmp_path):
    def bundle_with(test_label):
        rows = [
            row
            | (
                {"split": "test", "species": test_label or row["species"]}
                if i % 4 == 0
                else {"split": "train"}
            )
            for i, row in enumerate(penguin_rows)
        ]
        lines = [rows[0].keys(), *(row.values() for row in rows)]
        (tmp_path / "t.csv").write_text("\n".join(map(",".join, lines)))
        return train("senn", tmp_path / "t.csv", label="species", settings={"epochs": 10}, **where)

    original, relabelled = bundle_with(None), bundle_with("Gentoo")
    np.testing.assert_array_equal(
        *(open_bundle(b).replay()["logits"] for b in (original, relabelled))
    )
    manifests = [json.loads((b / "manifest.json").read_text()) for b in (original, relabelled)]
    assert manifests[0]["metrics"]["test_accuracy"] > 0.9 > manifests[1]["metrics"]["test_accuracy"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "protopnet",
            {},
            "can't learn from table data. .* suits 'gam', 'linear', 'rules', 'senn', 'tree'$",
        ),
        (
            "cbm",
            {},
            "cbm needs concept labels: .*'island'.* suits 'gam', 'linear', .*'senn', 'tree'$",
        ),
        ("tree", {"settings": {"concepts": ["sex"]}}, "takes no concept .* suits 'cbm', 'senn'$"),
        ("linear", {"concepts_from": "x"}, "can't take its concepts .* suits 'senn'$"),
        ("cbm", {"settings": {"concepts": ["y*"]}}, "matches 'year', the last column.* --label"),
        (
            "cbm",
            {"label": "species", "settings": {"concepts": ["sexe"]}},
            "concepts: got 'sexe'; .*'sex'",
        ),
        ("cbm", {"settings": {"concepts": ["sex"], "backbone": "resnet18"}}, "data is a table"),
        ("senn", {"recipe": "wbcat"}, "recipe: got 'wbcat'; .*'wbcatt'"),
        ("sen", {}, "family: got 'sen'"),
        ("senn", {"label": "specie"}, "no label column 'specie'"),
        ("senn", {"name": "../up"}, "name: got '../up'"),
        ("senn", {"settings": {"epoch": 3}}, "got the setting 'epoch'; did you mean 'epochs'"),
        ("senn", {"settings": {"epochs": 0}}, "epochs: got 0; expected greater than or equal to 1"),
    ],
)
def test_mistakes_are_caught_before_any_work(where, penguins_csv, family, options, message):
    with pytest.raises(InvalidInputError, match=message):
        train(family, penguins_csv, **options, **where)
    assert not where["out"].exists()
