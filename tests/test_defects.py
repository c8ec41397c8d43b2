"""`--normal` and `--masks`, on striped surfaces with a small spot of one colour or another."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import conceptserve
from conceptserve import InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import export, train
from conceptserve_training.data.sources import read_source
from conceptserve_training.families.protopnet import ProtoPNet, ProtoPNetRecipe
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop.baseline import baseline_metrics
from conceptserve_training.loop.preparation import prepare
from conceptserve_training.loop.trainer import fit
from conceptserve_training.loop.validation import _cross_validate
from conceptserve_training.networks.timm_backbone import TimmBackbone
from conceptserve_training.revise.disabling import disable

WIDTH, HEIGHT, SPOT = 256, 96, 12
COLOURS = {"rust": (200, 60, 20), "ink": (20, 40, 220), "good": None}
COUNTS = {"rust": 24, "ink": 12, "good": 40}


def surface(kind, random):
    """A picture, and its mask."""
    stripes = 20 * np.sin(np.arange(WIDTH) / 3 + random.uniform(0, 7))[:, None]
    pixels = random.normal(random.uniform(110, 140) + stripes, 6, (HEIGHT, WIDTH, 3))
    mask = np.zeros((HEIGHT, WIDTH), bool)
    if COLOURS[kind]:
        y, x = (16 * random.integers(side // 16) + 2 for side in (HEIGHT, WIDTH))
        mask[y : y + SPOT, x : x + SPOT] = True
        pixels[mask] = random.normal(COLOURS[kind], 12)
    return pixels.clip(0, 255).astype(np.uint8), mask


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("plant"), np.random.default_rng(0)
    (folder / "masks").mkdir()
    for kind, count in COUNTS.items():
        (folder / "photos" / kind).mkdir(parents=True)
        for index in range(count):
            pixels, mask = surface(kind, random)
            Image.fromarray(pixels).save(folder / "photos" / kind / f"{kind}{index}.png")
            if mask.any():
                Image.fromarray(mask).save(folder / "masks" / f"{kind}{index}.png")
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), folder / "weights.safetensors")
    return folder


def settings_for(plant, **more):
    return {
        "backbone": "test_vit",
        "backbone_weights": str(plant / "weights.safetensors"),
        "image_size": [WIDTH, HEIGHT],
        "prototypes_per_class": 3,
        "group_similar": False,
    } | more


def trained(plant, photos="photos", **more):
    recipe = ProtoPNetRecipe.from_settings(
        ProtoPNetRecipe.for_new_runs | settings_for(plant, **more)
    )
    model, dataset = prepare(ProtoPNet, recipe, read_source(plant / photos))
    model.load_pretrained()
    fit(model, feed := Feed(model, dataset, recipe))
    return model, feed


@pytest.fixture(scope="module")
def bundle(plant):
    where = {"out": plant / "exported", "checkpoints": plant / "checkpoints"}
    settings = settings_for(plant, tile_size=112)
    return train("protopnet", plant / "photos", normal="Good", settings=settings, **where)


def test_a_defect_is_named_and_its_box_is_on_it(bundle):
    model, random = conceptserve.load(bundle), np.random.default_rng(1)
    for kind in ["rust", "ink"] * 5:
        pixels, mask = surface(kind, random)
        reply = model.predict(Image.fromarray(pixels))
        top = reply.explanation.terms[0]
        x, y, width, height = (
            round(v) for v in (top.box.x, top.box.y, top.box.width, top.box.height)
        )
        assert (reply.label, top.concept_name.split()[0]) == (kind, kind)
        assert mask[y : y + height, x : x + width].sum() == SPOT**2


def test_the_evidence_for_the_normal_class_is_that_no_defect_matches(bundle):
    assert {concept.group for concept in open_bundle(bundle).manifest.concepts} == {"rust", "ink"}
    pixels, _ = surface("good", np.random.default_rng(2))
    reply = conceptserve.load(bundle).predict(Image.fromarray(pixels))
    assert reply.label == "good"
    assert {term.concept_name.split()[0] for term in reply.explanation.terms} == {"rust", "ink"}
    assert all(term.activation < 0 < term.contribution for term in reply.explanation.terms)


def test_the_checkpoint_exports_the_same_graph(bundle, plant, tmp_path):
    again = export(plant / "checkpoints" / "photos-1.safetensors", out=tmp_path)
    assert (again / "model.onnx").read_bytes() == (bundle / "model.onnx").read_bytes()


def test_disabling_a_prototype_keeps_what_each_can_count_for(bundle, plant, tmp_path):
    result = disable(bundle, plant / "photos", ["rust #1"], tmp_path)
    assert result.accuracy["test"] == 1
    pixels, _ = surface("ink", np.random.default_rng(3))
    assert conceptserve.load(result.bundle).predict(Image.fromarray(pixels)).label == "ink"


@pytest.mark.parametrize(("positive", "owner"), [("rust", "rust"), ("good", "not good")])
def test_a_decision_about_one_class_has_prototypes_only_of_defects(plant, positive, owner):
    model, feed = trained(plant, normal="good", positive=positive)
    assert {model.task.classes[label] for label in model.owners} == {owner}
    assert model.target.validate(feed.collect("test", model), feed.labels("test"))[0] > 0.95


@pytest.mark.parametrize("more", [{"normal": "good"}, {"warm_epochs": 1}])
def test_masks_choose_between_two_signs_of_a_class(plant, tmp_path, more):
    """Every defective picture also has a brighter stamp, which the masks leave out."""
    for file in (plant / "photos").glob("*/*.png"):
        pixels = np.array(Image.open(file))
        if stamp := {"rust": (255, 255, 0), "ink": (0, 255, 255)}.get(file.parent.name):
            pixels[:16, :16] = stamp
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / file.parent.name / file.name)

    def share_on_the_spot(**masks):
        model, feed = trained(plant, tmp_path, **more, **masks)
        examples, hits = feed.dataset.splits["train"].examples, []
        for image, cell in model.sources.tolist():
            if (file := plant / "masks" / examples[image].content.name).exists():
                cells = np.array(Image.open(file)).reshape(HEIGHT // 16, 16, -1, 16).any((1, 3))
                hits.append(cells.flat[cell])
        return np.mean(hits)

    assert share_on_the_spot() < 0.9
    assert share_on_the_spot(masks=str(plant / "masks")) == 1


def test_the_black_box_reads_the_features_that_the_model_computed(plant, monkeypatch):
    tokens, seen = TimmBackbone._tokens, []
    monkeypatch.setattr(TimmBackbone, "_tokens", lambda s, x: seen.append(len(x)) or tokens(s, x))
    model, feed = trained(plant, normal="good")
    feed.collect("test", model)
    seen.clear()
    assert "test_baseline_accuracy" in baseline_metrics(model, feed.dataset)
    assert sum(seen) == 1  # the blank image that identifies the cache


@pytest.mark.parametrize("more", [{"normal": "good"}, {"warm_epochs": 1}])
def test_a_fold_may_lack_a_rare_class_and_the_only_mask(plant, tmp_path, more):
    shutil.copytree(plant / "photos", tmp_path / "photos")
    for file in sorted((tmp_path / "photos" / "ink").iterdir())[1:]:
        file.unlink()
    (tmp_path / "masks").mkdir()
    shutil.copy(plant / "masks" / "ink0.png", tmp_path / "masks")
    model, feed = trained(plant, tmp_path / "photos", masks=str(tmp_path / "masks"), **more)
    held_out = _cross_validate(model, feed, 2)
    is_ink = held_out.labels == model.task.classes.index("ink")
    assert np.isfinite(held_out.logits).all()
    assert held_out.logits[is_ink].argmax(1) != held_out.labels[is_ink]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"normal": "god"}, "normal: got 'god'; expected one of 'good'"),
        ({"normal": "good", "tuned_blocks": 1}, "expected a frozen, pretrained backbone"),
        ({"normal": "good", "masks": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_mistakes_are_named(plant, more, message):
    with pytest.raises(InvalidInputError, match=message):
        trained(plant, **more)
