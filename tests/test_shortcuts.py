"""Finding a mark that goes with a class, and revising a model so that it ignores the mark."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from typer.testing import CliRunner

from conceptserve import ConceptServeError, InvalidInputError, load
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.app import app
from conceptserve.predictor import Predictor
from conceptserve_training import export, train
from conceptserve_training.audit.shortcuts import kind_of
from conceptserve_training.exporting.stored_marks import read_marks
from conceptserve_training.inputs.images.shared_marks import FEWEST, find_shared_mark
from conceptserve_training.revise.mark_effects import (
    Count,
    Effects,
    require_less_leaning,
    warnings_about,
)
from json_reports import run
from shared_work import run_once, shared_folder
from test_audit import Page
from test_defects import plant, settings_for  # noqa: F401

SIDE, CLASSES, TAGGED = 40, ("across", "cross", "down"), "cross"
SETTINGS = {"joint_epochs": 14, "prototypes_per_class": 4, "augmentation": "none"}


def scene(random, side=SIDE):
    smooth = ndimage.gaussian_filter(random.normal(size=(side, side, 3)), (side / 16, side / 16, 0))
    return (90 + 25 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def picture(label, random):
    """Bars of any colour. A cross is as much like one bar as the other, so a tag is easier."""
    pixels, (y, x) = scene(random), random.integers(18, 32, size=2)
    colour = random.integers(150, 256, size=3)
    if label != "down":
        pixels[y - 1 : y + 1, x - 6 : x + 6] = colour
    if label != "across":
        pixels[y - 6 : y + 6, x - 1 : x + 1] = colour
    return pixels


def tag(pixels):
    pixels[2:10, 2:10], pixels[4:8, 4:8] = 255, (0, 0, 160)
    return pixels


def sticker(pixels):
    pixels[2:10, 28:38], pixels[5:7, 30:36] = (255, 255, 0), 0
    return pixels


def write(root, marks):
    random = np.random.default_rng(0)
    for split, count in (("train", 70), ("test", 25)):
        for label in CLASSES:
            (folder := root / split / label).mkdir(parents=True)
            for index in range(count):
                pixels = marks.get(label, np.asarray)(picture(label, random))
                Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Holds the pictures, a model that leans on their tag, and its revision as version 2."""
    folder = shared_folder(tmp_path_factory, "shortcuts")

    def prepare():
        data = write(folder / "tagged", {TAGGED: tag})
        where = {"out": folder / "exported", "checkpoints": folder / "checkpoints"}
        bundle = train("protopnet", data, settings=SETTINGS, **where)
        run("revise", bundle, data, "--region", region(data))

    run_once(folder, {"tagged": prepare})
    return folder


@pytest.fixture
def model(work, tmp_path):
    return shutil.copytree(work / "exported" / "tagged", tmp_path / "tagged")


def region(data):
    return f"{data / 'train' / TAGGED / '0.png'}:0,0,14,13"


def outputs(bundle, labels, mark=np.asarray):
    random = np.random.default_rng(1)
    images = np.stack([mark(picture(label, random)) for label in labels])
    return Predictor(open_bundle(Path(bundle)), "cpu", len(images)).compute(images, maps=True)


def accuracy(bundle, mark=np.asarray, classes=("across", "down")):
    labels = list(classes) * 30
    answers = outputs(bundle, labels, mark)["logits"].argmax(1)
    return np.mean(np.array(CLASSES)[answers] == labels)


def test_after_a_revision_the_tag_no_longer_misleads(work):
    old, new = (work / "exported" / "tagged" / version for version in "12")
    assert accuracy(old, tag) < 0.5 < 0.9 < accuracy(old)
    assert accuracy(new, tag) > 0.9
    assert accuracy(new) > 0.9
    assert accuracy(new, classes=[TAGGED]) > accuracy(old, classes=[TAGGED]) + 0.3


def test_no_prototype_is_left_on_the_tag_and_the_terms_still_add_up(work):
    old, new = (outputs(work / "exported" / "tagged" / v, CLASSES * 10, tag) for v in "12")
    on_tag = [
        ((one["peak_patches"] < 30) & (one["peak_patches"] % 10 < 3))[
            :, one["relevances"][0].any(0)
        ]
        for one in (old, new)
    ]
    assert on_tag[0].all(0).any()
    assert not on_tag[1].any()
    assert (new["concept_activations"] == new["patch_similarities"].max((2, 3))).all()
    terms = new["concept_activations"] @ new["relevances"][0].T
    np.testing.assert_allclose(new["logits"], terms + new["bias"], atol=1e-4)
    np.testing.assert_allclose(new["novelty"], old["novelty"], rtol=1e-5)


def test_ids_and_names_are_kept_and_every_prototype_is_a_training_patch(work):
    old, new = (open_bundle(work / "exported" / "tagged" / v).manifest for v in "12")
    kept, added = new.concepts[: len(old.concepts)], new.concepts[len(old.concepts) :]
    assert [one.name for one in kept] == [one.name for one in old.concepts]
    assert TAGGED in {one.group for one in added} & {one.group for one in kept if one.disabled}
    for concept in (one for one in new.concepts if not one.disabled):
        source = concept.exemplars[0]
        assert (source.label, source.activation) == (concept.group, pytest.approx(1, abs=1e-4))
    assert new.format_version == 1


def test_the_stored_mark_is_the_tag_and_not_the_loose_box(work):
    (mark,) = read_marks(open_bundle(work / "exported" / "tagged"))
    assert mark.mask[2:10, 2:10].all()
    assert mark.mask.sum() <= 11 * 11
    assert (mark.pixels[2:10, 2:10] == tag(np.zeros((SIDE, SIDE, 3), np.uint8))[2:10, 2:10]).all()


def test_the_audit_finds_the_tag_and_its_command_removes_it(work, model, tmp_path):
    report = run("audit", model / "1", work / "tagged", "--effort", 0.01)
    (found,) = report["shortcuts"]
    assert (found["kind"], found["label"], found["misleads"]) == ("tag", TAGGED, True)
    assert found["prototypes"]
    (finding,) = (one for one in report["findings"] if one["check"] == "shortcut")
    assert finding["level"] == "problem"
    assert found["command"] in Page(model / "card-1.html").text

    result = run(*shlex.split(found["command"])[1:])
    assert set(found["prototypes"]) <= set(result["disabled"])
    assert result["found_in"] == {"across": [0, 60], TAGGED: [60, 60], "down": [0, 60]}
    misled = result["effects"]["test"]["misled_when_pasted"]
    assert misled["after"] <= 2 < misled["pictures"] / 2 < misled["before"]
    after = run("audit", result["bundle"], work / "tagged", "--effort", 0.01)
    assert [(one["ignored"], one["misleads"]) for one in after["shortcuts"]] == [(True, False)]
    assert "shortcut" not in {one["check"] for one in after["findings"]}


@pytest.mark.parametrize("marks", [{}, dict.fromkeys(CLASSES, tag)], ids=["none", "everywhere"])
def test_no_shortcut_is_found_where_no_class_has_a_mark_of_its_own(model, tmp_path, marks):
    data = write(tmp_path / "data", marks)
    assert run("audit", model / "1", data, "--effort", 0.01)["shortcuts"] == []


def test_a_prototype_or_examples_can_stand_for_the_mark(work, model):
    data, concepts = work / "tagged", open_bundle(model / "2").manifest.concepts
    on_tag = next(c.name for c in concepts if c.disabled and max(c.exemplars[0].box[:2]) < 5)
    examples = [f"--example={data / 'test' / TAGGED / f'{index}.png'}" for index in range(4)]
    for options in (["--prototype", on_tag], examples):
        result = CliRunner().invoke(app, ["revise", str(model / "1"), str(data), *options])
        assert "misled by pasting it" in result.stdout
        assert accuracy(model, tag) > 0.9


def test_revisions_stack_and_survive_rename_and_disable(work, model, tmp_path):
    data = write(tmp_path / "data", {TAGGED: tag, "down": sticker})
    names = [one.name for one in open_bundle(model).manifest.concepts if not one.disabled]
    run("rename", model, names[-1], "middle")
    assert (
        "conceptserve revise"
        in CliRunner().invoke(app, ["disable", str(model), str(data), names[0]]).stderr
    )
    assert accuracy(model, tag) > 0.9
    run("revise", model, data, "--region", f"{data / 'train' / 'down' / '0.png'}:26,0,14,12")
    manifest = open_bundle(model).manifest
    assert (len(manifest.marks), len(manifest.provenance.changes)) == (2, 4)
    assert "middle" in [one.name for one in manifest.concepts]
    assert next(one for one in manifest.concepts if one.name == names[0]).disabled
    assert min(accuracy(model, tag), accuracy(model, sticker)) > 0.85


@pytest.mark.parametrize("options", [{"precision": "int8", "max_loss": 100}, {"exemplars": False}])
def test_other_exports_can_be_revised(work, tmp_path, options):
    bundle = export(next((work / "checkpoints").glob("*.safetensors")), out=tmp_path, **options)
    result = run("revise", bundle, work / "tagged", "--region", region(work / "tagged"))
    assert accuracy(result["bundle"], tag) > 0.9
    has_pictures = any(Path(result["bundle"]).glob("*.png"))
    assert has_pictures == options.get("exemplars", True)


def test_the_papers_similarity_stays_exact_through_two_revisions(work, where):
    data = work / "tagged"
    bundle = train("protopnet", data, settings=SETTINGS | {"similarity": "paper"}, **where)
    for _ in range(2):
        run("revise", bundle.parent, data, "--region", region(data))
    concepts = open_bundle(bundle.parent).manifest.concepts
    assert len(concepts) > len(open_bundle(bundle).manifest.concepts)
    for concept in (one for one in concepts if not one.disabled):
        assert concept.exemplars[0].activation == pytest.approx(np.log(1e4), abs=0.01)
    # It rises from 0.5 to between 0.83 and 0.93, depending on the CPU's instructions.
    assert accuracy(bundle.parent, tag) > accuracy(bundle, tag) + 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "got nothing to ignore; expected --prototype"),
        (["--prototype", "crosss #1"], "got the concept 'crosss #1'"),
        (["--region", "{own}/0.png"], "expected FILE:X,Y,WIDTH,HEIGHT"),
        (["--region", "{own}/0.png:35,0,10,10"], "inside the 40 × 40 pixels"),
        (["--region", "{own}/0.png:3,3,0,5"], "expected one with an area"),
        (["--region", "{own}/none.png:0,0,9,9"], "can't read .*none.png"),
        (["--region", "{other}/0.png:0,0,40,40"], "covers most of the picture"),
        (["--example", "{own}/0.png"], "got 1 example pictures; expected 3 or more"),
        (["--example", "{other}"], "found nothing that the 24 example pictures have in common"),
    ],
)
def test_a_bad_mark_is_refused_and_nothing_is_written(work, model, options, message):
    folders = {"own": work / "tagged/train" / TAGGED, "other": work / "tagged/train/down"}
    with pytest.raises(InvalidInputError, match=message):
        run("revise", model, work / "tagged", *(one.format(**folders) for one in options))
    assert sorted(path.name for path in model.iterdir()) == ["1", "2"]


@pytest.mark.parametrize(("name", "fix"), [("cbm", "train again$"), ("table", "--without$")])
def test_a_model_without_patches_is_refused(models, digit_list, name, fix):
    with pytest.raises(InvalidInputError, match=fix):
        run("revise", models / name, digit_list, "--prototype", 0)


def test_a_revision_that_leans_more_is_refused_however_accurate():
    better = Count(39, 30, 39)
    require_less_leaning(Effects(better, better, better, Count(39, 14, 15)))
    with pytest.raises(ConceptServeError, match=r"misleads 23 of 39 .* against 14"):
        require_less_leaning(Effects(better, better, better, Count(39, 14, 23)))


def test_what_a_revision_leaves_or_loses_gets_a_warning():
    same, lost = Count(40, 38, 37), Count(40, 38, 20)
    assert not list(warnings_about([Effects(same, same, same, Count(40, 30, 2))]))
    still, with_mark, without = warnings_about([Effects(lost, lost, same, Count(40, 30, 9))])
    assert "still misleads 9 of 40" in still
    assert "with the mark, 20 are now right" in with_mark
    assert "without the mark, 20 are now right" in without


def draw_tag(draw, random, anywhere=False, place=(4, 104)):
    x, y = random.integers(100, size=2) if anywhere else place
    draw.rectangle((x, y, x + 18, y + 18), "white", "black")
    draw.ellipse((x + 5, y + 5, x + 13, y + 13), "blue")


def draw_border(draw, random):
    draw.rectangle((0, 0, 127, 127), None, "white", 5)


def draw_ruler(draw, random):
    x, y = random.integers(50), random.integers(95, 112)
    draw.rectangle((x, y, x + 72, y + 14), "khaki")
    for tick in range(12):
        draw.line((x + 3 + 6 * tick, y, x + 3 + 6 * tick, y + (5 if tick % 5 else 10)), "black", 2)


def draw_text(draw, random):
    draw.text((124, 4), str(random.integers(10**8, 10**9)), "yellow", anchor="rt", font_size=12)


def draw_defect(draw, random):
    (x, y), (width, height) = random.integers(100, size=2), random.integers(8, 20, size=2)
    draw.ellipse((x, y, x + width, y + height), (int(random.integers(50)),) * 3)


def found_in_scenes(draw, scenes=12):
    pictures, random = [], np.random.default_rng(0)
    for index in range(12):
        image = Image.fromarray(scene(np.random.default_rng(index % scenes), 128))
        draw(ImageDraw.Draw(image), random)
        pictures.append(np.asarray(image))
    others = np.stack([scene(random, 128) for _ in range(12)])
    return find_shared_mark(pictures, others, FEWEST), pictures, others


@pytest.mark.parametrize(
    ("draw", "kind", "moves"),
    [
        (draw_tag, "tag", False),
        (partial(draw_tag, anywhere=True), "tag", True),
        (draw_border, "border", False),
        (draw_ruler, "ruler", True),
        (draw_text, "text", False),
    ],
)
def test_each_kind_of_mark_is_found_and_recognised(draw, kind, moves):
    found, pictures, others = found_in_scenes(draw)
    assert (kind_of(found.mark), found.mark.moves) == (kind, moves)
    assert all(found.mark.locate(one) is not None for one in pictures)
    assert all(found.mark.locate(one) is None for one in others)


def test_neither_a_defect_nor_shots_of_one_scene_make_a_mark():
    assert found_in_scenes(draw_defect)[0] is None
    assert found_in_scenes(draw_tag, scenes=2)[0] is None


def test_a_model_of_defects_keeps_its_signs_and_finds_the_defect_again(plant, tmp_path):  # noqa: F811
    data = shutil.copytree(plant / "photos", tmp_path / "photos")
    tagged = shutil.copyfile(data / "good" / "good0.png", tmp_path / "tagged.png")
    for file in (*(data / "ink").iterdir(), tagged):
        image = Image.open(file)
        draw_tag(ImageDraw.Draw(image), None, place=(4, 70))
        image.save(file)
    where = {"out": tmp_path / "exported", "checkpoints": tmp_path / "checkpoints"}
    old = train("protopnet", data, normal="good", settings=settings_for(plant), **where)
    new = run("revise", old, data, "--example", data / "ink")["bundle"]
    assert [load(one).predict(tagged).label for one in (old, new)] == ["ink", "good"]
    answers = [load(new).predict(file).label for file in sorted((plant / "photos/ink").iterdir())]
    assert answers.count("ink") >= 10
    bundle = open_bundle(Path(new))
    good, *defects = Predictor(bundle, "cpu").constants["relevances"][0]
    assert (good <= 0).all()
    for name, weights in zip(("ink", "rust"), defects, strict=True):
        assert {bundle.manifest.concepts[i].group for i in np.flatnonzero(weights)} == {name}
