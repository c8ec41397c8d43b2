"""The audit against masks and a probe, and its quick default, on a detector of coloured spots."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from conceptserve import InvalidInputError, load
from conceptserve.bundle.manifest import ConceptSpec, PatchGrid
from conceptserve.cli.app import app
from conceptserve.cli.demo import demo_directory
from conceptserve.predictor import Predictor
from conceptserve_training import Evidence, Family, train
from conceptserve_training.audit.mask_findings import check_masks
from conceptserve_training.audit.masks import MaskFigures, Placement, place, summarise
from json_reports import run
from test_audit import Page, problems

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}
EACH = 16  # test pictures of a class


class Spots(Family):
    """Like a model with a normal class: "free" has no terms, and maps are zero off a spot."""

    name = "spots"
    input_kinds = ("image",)
    patch_window = 3
    relevance = (20.0, 20.0)

    def __init__(self, task, recipe):
        super().__init__(task, recipe)
        green, red = self.relevance
        self.head = nn.Parameter(torch.tensor([[0, 0], [green, 0], [0, red]]))
        self.bias = nn.Parameter(torch.tensor([2.0, 0, 0]))

    def maps(self, x):
        return F.relu(F.avg_pool2d(torch.cat([x[:, 1:2], x[:, :1]], 1) - x[:, 2:], 6) - 0.2)

    def evidence(self, x):
        maps = self.maps(x)
        return Evidence(
            activations=maps.amax((2, 3)),
            relevances=self.head[None],
            bias=self.bias,
            patch_similarities=maps,
        )

    def stages(self):
        return []

    def probe_features(self, x):
        return self.maps(x).amax((2, 3))

    def describe_concepts(self, count):
        return [ConceptSpec(name=f"{name} #1", group=name) for name in ("green", "red")]


class Absences(Spots):
    """Its maps are below zero off a spot, and that counts for "free"."""

    def __init__(self, task, recipe):
        super().__init__(task, recipe)
        self.head.data[0] = -5

    def maps(self, x):
        return super().maps(x) - 0.1 - 0.05 * F.avg_pool2d(x[:, :2], 6)


class BlindToGreen(Spots):
    relevance = (0.0, 20.0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Pictures of 200 × 100, masks of their spots, and masks of another place."""
    root, random = tmp_path_factory.mktemp("spots"), np.random.default_rng(0)

    def save(pixels, *path):
        (file := root.joinpath(*path)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)

    for split, count in (("train", 8), ("test", EACH)):
        for label in ("free", *COLOURS):
            for index in range(count):
                pixels = random.integers(90, 160, (10, 20, 1), np.uint8).repeat(3, 2)
                pixels, region = pixels.repeat(10, 0).repeat(10, 1), np.zeros((100, 200), bool)
                if label in COLOURS:
                    y, x = random.integers(10, (80, 180))
                    region[y : y + 7, x : x + 7] = True
                    pixels[region] = COLOURS[label]
                path, moved = (split, label, f"{index}.png"), np.roll(region, 100, 1)
                save(pixels, "photos", *path)
                save(region, "true", *path)
                save(moved, "moved", *path)
                save(moved if label == "red" else region, "red moved", *path)
                save(~region, "inverted", *path)
    return root


def trained(root, family=Spots, size=(288, 192), name="spots"):
    where = {"out": root / "exported", "checkpoints": root / "checkpoints"}
    settings = {"image_size": size, "augmentation": "none"}
    return train(family, root / "photos", name=name, settings=settings, **where)


@pytest.fixture(scope="module")
def spots(root):
    return trained(root)


@pytest.fixture
def audit(root, spots, tmp_path):
    return partial(run, "audit", spots, root / "photos", "--out", tmp_path / "card.html")


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_a_model_that_finds_the_spots_passes(root, audit, tmp_path):
    report = audit("--masks", root / "true", "--require", "masks.classes.red.box.low>=0.8")
    assert problems(report) == []
    assert not {"location", "masking", "faithfulness", "border", "duplicates", "dead"} & {
        finding["check"] for finding in report["findings"]
    }
    masks, overall = report["masks"], report["masks"]["overall"]
    assert (masks["masked"], masks["wrong"], masks["empty"]) == (3 * EACH, 0, EACH)
    assert list(masks["classes"]) == ["green", "red"]
    assert (overall["examples"], overall["box"]["value"]) == (2 * EACH, 1)
    assert overall["box_share"] == pytest.approx(9 / (32 * 48))
    assert overall["region_share"] == pytest.approx(49 / 20_000)
    assert overall["box_chance"] < 0.03 < 0.7 < overall["map"]["low"]
    assert report["location"]["checked"]
    assert "not checked" not in Page(tmp_path / "card.html").text
    for entry in report["gallery"]["entries"]:
        assert {match["label"] for match in entry["nearest"]} == {entry["favours"]}


def test_an_absence_is_not_taken_for_a_match(root, tmp_path):
    bundle = trained(root, Absences, name="absences")
    report = run("audit", bundle, root / "photos", "--effort=3", "--out", tmp_path)
    assert (report["accuracy"], report["patches"]["examples"]) == (1, 2 * EACH)
    assert problems(report) == []


def test_the_box_that_is_judged_is_the_one_in_the_reply(root, spots, audit):
    model, grid = load(spots), PatchGrid(rows=32, columns=48, window=3)
    shown = audit("--masks", root / "true")["masks"]["shown"]
    assert len(shown) == 12
    for one in shown:
        reply = model.predict(root / "photos" / "test" / one["label"] / one["source"])
        term, box = (top := reply.explanation.terms[0]).concept_id, top.box
        assert term == one["concept"]
        expected = grid.box(one["cell"], (200, 100))
        assert (box.x, box.y, box.width, box.height) == pytest.approx(expected)


def test_boxes_off_the_region_fail_and_the_card_shows_the_misses(root, spots, tmp_path):
    text = printed("audit", spots, root / "photos", "--masks", root / "moved", "--out", tmp_path)
    report = json.loads((tmp_path / "spots-card-1.json").read_text())
    assert problems(report) == ["location", "location by class"]
    assert "touches the marked region in 0 of 32" in text
    assert "0% (0%–11%)" in text
    assert "Misses\n  12 of 32" in Page(tmp_path / "spots-card-1.html").text


def test_one_class_can_fail_alone(root, audit):
    report = audit("--masks", root / "red moved")
    assert problems(report) == ["location by class"]
    assert "'red'" in report["findings"][0]["message"]
    assert "'green'" not in report["findings"][0]["message"]
    assert {one["hit"] for one in report["masks"]["shown"]} == {True, False}


def test_masks_that_cant_decide_are_a_caution(root, audit):
    def messages(report):
        return " ".join(f["message"] for f in report["findings"] if f["level"] == "caution")

    assert "should be white" in messages(audit("--masks", root / "inverted"))
    (only_free := root / "only free" / "free").mkdir(parents=True)
    Image.new("L", (200, 100)).save(only_free / "0.png")
    report = audit("--masks", only_free.parent)
    assert "Too few pictures to judge location: 0" in messages(report)
    assert not report["location"]["checked"]


def test_without_masks_it_says_that_location_was_not_checked(root, spots, tmp_path):
    text = printed("audit", spots, root / "photos", "--out", tmp_path)
    location = json.loads((tmp_path / "spots-card-1.json").read_text())["location"]
    assert not location["checked"]
    assert location["note"].startswith("Location was not checked")
    assert location["note"] in text
    assert location["note"] in Page(tmp_path / "spots-card-1.html").text


def test_data_of_the_normal_class_alone_can_be_audited(root, spots, tmp_path):
    files = root.glob("photos/*/free/*.png")
    (data := tmp_path / "free.csv").write_text(
        "path,label\n" + "".join(f"{f},free\n" for f in files)
    )
    report = run("audit", spots, data, "--out", tmp_path)
    assert (report["accuracy"], report["patches"], problems(report)) == (1, None, [])
    assert not any(entry["nearest"] for entry in report["gallery"]["entries"])


def test_a_model_without_boxes_refuses_masks(root, penguins_csv, tmp_path):
    with pytest.raises(InvalidInputError, match=r"can't be used with 'penguins'.* no boxes"):
        run(
            "audit", demo_directory() / "penguins", penguins_csv, "--masks", root, "--out", tmp_path
        )


def test_a_placement_by_hand():
    grid, region, values = PatchGrid(rows=2, columns=4), np.zeros((4, 8), bool), np.zeros((2, 4))
    region[0, 0], values[0, 0], values[1, 3] = True, 3, 1
    # One of the eight cells holds the corner, which is a quarter of it.
    expected = (True, 1 / 8, 1 / 8, False, 0.75 / 4, 1 / 32)
    assert place(grid, values, region) == pytest.approx(expected)
    assert not place(grid, values[::-1], region).box
    silent = place(grid, np.zeros((2, 4)), region, has_terms=False)
    assert (silent.box, silent.map) == (False, 0)


def test_a_grid_may_be_finer_than_the_picture():
    values = np.zeros((32, 48))
    values[-1, -1] = 1
    found = place(PatchGrid(rows=32, columns=48), values, np.eye(10, dtype=bool))
    assert (found.box, found.map, found.box_chance) == (True, 1, pytest.approx(0.1, abs=0.01))


def test_random_maps_are_seldom_above_chance():
    grid, random = PatchGrid(rows=8, columns=12, window=3), np.random.default_rng(0)

    def placed():
        region, (y, x) = np.zeros((40, 60), bool), random.integers((30, 50))
        region[y : y + random.integers(1, 30), x : x + random.integers(1, 30)] = True
        return place(grid, random.random((8, 12)), region)

    runs = [summarise([placed() for _ in range(30)]) for _ in range(40)]
    assert sum(one.box_above_chance for one in runs) <= 3
    assert sum(one.map_above_chance for one in runs) <= 3
    rate, chance = np.mean([(one.box.value, one.box_chance) for one in runs], axis=0)
    assert rate == pytest.approx(chance, abs=0.03)


@pytest.mark.parametrize(
    ("count", "hits", "chance", "heat", "expected"),
    [
        (20, 18, 0.05, 0.5, None),
        (20, 13, 0.05, 0.5, "caution"),
        (20, 9, 0.05, 0.5, "problem"),  # too rarely
        (20, 13, 0.6, 0.5, "problem"),  # as by chance
        (20, 19, 0.9, 0.5, None),  # hard to miss, but the map is on it
        (20, 19, 0.9, 0.1, "problem"),  # only because the box is large
        (20, 18, 0.05, 0.1, "problem"),  # the map is everywhere
        (6, 0, 0.05, 0.1, "problem"),
        (6, 2, 0.05, 0.1, None),  # too few to tell
    ],
)
def test_the_verdict_on_a_class(count, hits, chance, heat, expected):
    good = summarise([Placement(True, 0.05, 0.02, True, 0.5, 0.1)] * 50)
    own = summarise([Placement(i < hits, chance, 0.02, False, heat, 0.1) for i in range(count)])
    findings = check_masks(MaskFigures(99, 0, 0, good, {"good": good, "own": own}, []))
    assert [finding.level for finding in findings] == [expected] * bool(expected)


def test_a_model_well_behind_its_probe_fails(root, tmp_path):
    blind = trained(root, BlindToGreen, name="blind")
    report = run("audit", blind, root / "photos", "--out", tmp_path)
    assert report["probe_score"] - report["exported_score"] == pytest.approx(1 / 3)
    assert "probe" in problems(report)


@pytest.mark.parametrize(
    ("metrics", "examples", "expected"),
    [
        ({"probe": 0.84}, 9000, {}),
        ({"probe": 0.88}, 40, {"probe": "caution"}),
        ({"probe": 0.88}, 160, {"probe": "problem"}),
        ({"probe": 0.8, "baseline": 0.88}, 400, {"baseline": "problem"}),
        ({"probe": 0.88, "true_concepts": 0.81}, 400, {"probe": "caution"}),
    ],
)
def test_being_behind_allows_for_sampling_error(root, spots, tmp_path, metrics, examples, expected):
    bundle = shutil.copytree(spots, tmp_path / "spots" / "1")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["metrics"] = {f"test_{k}_accuracy": v for k, v in metrics.items()}
    manifest["metrics"]["test_accuracy"] = 0.8
    manifest["provenance"]["examples"]["test"] = examples
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    findings = run("audit", bundle, root / "photos", "--effort=0.1")["findings"]
    found = {f["check"]: f["level"] for f in findings if f["check"] in ("probe", "baseline")}
    assert found == expected


def test_the_quick_audit_does_less_for_larger_pictures(root, spots, tmp_path, monkeypatch):
    large, compute, seen = trained(root, size=(528, 384), name="large"), Predictor.compute, []

    def counting(self, tensors, *args, **kwargs):
        seen.append(len(tensors))
        return compute(self, tensors, *args, **kwargs)

    def passes(bundle, *options):
        seen.clear()
        report = run("audit", bundle, root / "photos", "--out", tmp_path, *options)
        return sum(seen) - report["examples"], report["comparison"]["methods"]

    monkeypatch.setattr(Predictor, "compute", counting)
    (usual, methods), (few, skipped) = passes(spots), passes(large)
    assert few < 90 < usual < 320 < 600 < passes(spots, "--thorough")[0]
    assert methods.keys() == skipped.keys()
    assert methods["lime"]["faithfulness"] > 0
    assert skipped["lime"]["faithfulness"] is None
    assert skipped["terms"]["faithfulness_error"] is not None
    gated = passes(large, "--require", "comparison.methods.lime.faithfulness>0")[1]
    assert gated["lime"]["seconds"] > 0


def test_the_gallery_marks_model_labelled_concepts(root, spots, tmp_path):
    bundle = shutil.copytree(spots, tmp_path / "spots" / "1")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["concepts"][1]["model_labelled"] = True
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    run("audit", bundle, root / "photos", "--effort=0.1")
    gallery = " ".join(Page(bundle.with_name("card-1.html")).text.partition("Gallery")[2].split())
    assert "red #1 model-labelled" in gallery
    assert "green #1 Id 0" in gallery
