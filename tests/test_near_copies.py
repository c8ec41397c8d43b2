"""Several shots of one object share a split, and scores that are far apart are warned of."""

import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from conceptserve import InvalidInputError
from conceptserve.bundle.manifest import TargetSpec
from conceptserve.tables.table import NO_HINTS
from conceptserve_training import export, train
from conceptserve_training.data.sources import read_source
from conceptserve_training.exporting.score_gap import warn_of_gap
from conceptserve_training.families.linear import Linear, LinearRecipe
from conceptserve_training.families.pcn import Pcn
from conceptserve_training.inputs.groups import similar_ids
from conceptserve_training.inputs.images import fingerprints, similar
from conceptserve_training.inputs.splits import draw_folds
from conceptserve_training.loop.checkpoint import read_checkpoint
from conceptserve_training.loop.preparation import prepare, prepare_run
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.classification import Classification
from released.test_released_checkpoints import stopping_before_onnx


def texture(seed, side=96):
    coarse = np.random.default_rng(seed).integers(60, 200, size=(side // 3,) * 2, dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC), float)


def save(pixels, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)


def shoot(root, objects, shots=4, side=96, first=0):
    """`objects` counts those of each class. A file is named OBJECT-SHOT, and lit its own way."""
    random = np.random.default_rng(0)
    labels = [label for label, count in objects.items() for _ in range(count)]
    for number, label in enumerate(labels, first):
        for shot in range(shots):
            light = np.linspace(*random.uniform(0.3, 1.2, size=2), side)
            pixels = texture(number, side) * light + random.normal(0, 3, size=(side, side))
            save(pixels, root / label / f"{number}-{shot}.png")
    return root


def object_of(example):
    return example.content.stem.partition("-")[0]


def prepared(data, **settings):
    return prepare_run(Pcn, data, NO_HINTS, "model", None, settings, None, None)


def objects_by_split(dataset):
    return [set(map(object_of, split.examples)) for split in dataset.splits.values()]


def are_apart(dataset):
    objects = objects_by_split(dataset)
    return sum(map(len, objects)) == len(set().union(*objects))


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    return shoot(tmp_path_factory.mktemp("shots"), {"good": 14, "bad": 10})


def test_the_shots_of_an_object_share_a_split_and_a_fold(shots, capsys):
    model, dataset, run = prepared(shots)
    assert are_apart(dataset)
    assert (run.recipe["group_similar"], run.format_version) == (True, 2)
    notes = capsys.readouterr().err
    assert "96 pictures are near copies of others, in 24 groups of up to 4" in notes
    assert "other shots" not in notes
    rows = dataset.pooled(["train", "val"]).examples
    pairs = set(zip(map(object_of, rows), draw_folds(rows, model.recipe, 4), strict=True))
    assert len(pairs) == len(set(map(object_of, rows)))


def test_it_can_be_turned_off_and_a_column_of_groups_wins(shots):
    assert not are_apart(prepared(shots, group_similar=False)[1])
    files = sorted(shots.glob("*/*"))
    frame = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    _, dataset, run = prepared(frame.assign(day=frame.index), group="day")
    assert not are_apart(dataset)
    assert "group_similar" not in run.recipe


@pytest.mark.parametrize(
    ("options", "settings"), [({"shots": 1}, {}), ({"side": 48}, {}), ({}, {"image_size": 28})]
)
def test_distinct_or_small_pictures_are_split_as_ever(options, settings, tmp_path):
    run = prepared(shoot(tmp_path, {"good": 12, "bad": 12}, **options), **settings)[2]
    assert "group_similar" not in run.recipe


@pytest.mark.parametrize("seed", range(4))
def test_every_class_keeps_training_examples(seed, tmp_path):
    data = shoot(tmp_path, {"one": 1, "two": 2, "three": 3, "four": 4})
    splits = prepared(data, seed=seed)[1].splits
    assert {one.label for one in splits["train"].examples} == {"one", "two", "three", "four"}
    assert {one.label for one in splits["val"].examples} == {"three", "four"}


def test_too_few_objects_to_hold_out_are_warned_of(tmp_path, capsys):
    run = prepared(shoot(tmp_path, {"good": 1, "bad": 1}, shots=10))[2]
    assert "group_similar" not in run.recipe
    assert "val examples look like other shots" in capsys.readouterr().err


def test_a_marked_split_with_shots_of_training_objects_is_warned_of(tmp_path, capsys):
    shoot(tmp_path / "train", {"good": 8, "bad": 8})
    shoot(tmp_path / "test", {"good": 3, "bad": 3}, first=100)
    prepared(tmp_path)
    assert "other shots" not in capsys.readouterr().err
    (tmp_path / "train/good/0-0.png").rename(tmp_path / "test/good/0-0.png")
    prepared(tmp_path)
    assert "1 of the 25 test examples look like other shots" in capsys.readouterr().err


@pytest.mark.parametrize("shots", [1, 3])
def test_products_in_a_jig_are_not_one_group(shots, tmp_path):
    random = np.random.default_rng(0)
    for number in range(120):
        label = ("bolt", "nut")[number % 2]
        jig = np.roll(texture(1000 + number % 2), random.integers(-1, 2, size=2), (0, 1))
        for shot in range(shots):
            pixels = (0.65 * jig + 0.35 * texture(number)) * random.uniform(0.6, 1.2)
            save(pixels, tmp_path / label / f"{number}-{shot}.png")
    examples = read_source(tmp_path).examples
    ids = similar_ids(examples, Recipe())
    assert len(set(zip(map(object_of, examples), ids, strict=True))) == ids.max() + 1 == 120


def test_blank_files_stand_alone_and_unreadable_ones_are_reported(tmp_path):
    shoot(tmp_path, {"good": 6, "bad": 6})
    for name in "abc":
        save(np.full((96, 96), 90), tmp_path / "good" / f"{name}.png")
        (tmp_path / "bad" / f"{name}.png").write_bytes(b"damaged")
    sizes = np.bincount(similar_ids(read_source(tmp_path).examples, Recipe()))
    assert Counter(sizes.tolist()) == {4: 12, 1: 6}
    with pytest.raises(InvalidInputError, match="3 examples can't be read"):
        prepared(tmp_path)


def test_a_file_is_read_once_unless_it_changes(tmp_path):
    shoot(tmp_path, {"good": 6, "bad": 6})
    with mock.patch.object(fingerprints, "open_upright", wraps=fingerprints.open_upright) as read:
        prepared(tmp_path)
        prepared(tmp_path, seed=1)
        assert read.call_count == 48
        save(texture(99), tmp_path / "good" / "0-0.png")
        assert similar_ids(read_source(tmp_path).examples, Recipe()).max() + 1 == 13


def test_groups_span_blocks(shots, monkeypatch):
    files = sorted(shots.glob("*/*"), key=lambda file: file.stem[::-1])  # an object's are far apart
    monkeypatch.setattr(similar, "_BLOCK", 7)
    groups = similar.similar_groups(files, np.zeros(len(files), int))
    assert [files[first].stem[:-1] for first in groups] == [file.stem[:-1] for file in files]
    assert len(set(groups)) == 24


def test_a_plain_install_draws_the_same_split(shots):
    program = (
        "import sys; sys.modules.update(torch=None, scipy=None, sklearn=None)\n"
        "from conceptserve_training.data.sources import read_source\n"
        "from conceptserve_training.inputs.splits import Recipe, split_examples\n"
        "splits = split_examples(read_source(sys.argv[1]), Recipe(group_similar=True))\n"
        "print(*(example.content.stem for example in splits['val']))"
    )
    found = subprocess.check_output([sys.executable, "-c", program, shots], text=True).split()
    assert found == [one.content.stem for one in prepared(shots)[1].splits["val"].examples]


def test_a_table_cant_be_grouped_by_looks(penguins_csv):
    with pytest.raises(InvalidInputError, match="group_similar: got data that isn't image files"):
        prepare(Linear, LinearRecipe(group_similar=True), read_source(penguins_csv, "species"))


@pytest.mark.parametrize("is_from_before", [True, False])
def test_a_run_resumes_and_exports_with_the_splits_it_had(shots, where, is_from_before, capsys):
    needs = "conceptserve_training.inputs.splits._needs_similar_groups"
    options = {"name": "m", "settings": {"epochs": 1}, **where}
    with mock.patch(needs, return_value=not is_from_before), stopping_before_onnx():
        train("pcn", shots, **options)
    with stopping_before_onnx():
        train("pcn", shots, resume=True, **options)
    assert "Resuming from" in capsys.readouterr().err
    resumed = where["checkpoints"] / "m-2.safetensors"
    assert ("group_similar" not in read_checkpoint(resumed).recipe) == is_from_before
    with stopping_before_onnx():
        export(resumed, out=where["out"])


@pytest.mark.parametrize(
    ("wrong", "group", "expected"),
    [
        ({"val": 0, "test": 30}, None, "100.0% on 100 val examples but 70.0% on 100 test examples"),
        ({"val": 30, "test": 0}, None, "The test examples may be easier"),
        ({"val": 10, "test": 20}, None, ""),
        ({"val": 0, "test": 30}, "batch", ""),  # that is only three batches in ten
        ({"val": 0, "test": 90}, "batch", "test examples in 10 groups"),
    ],
)
def test_a_gap_is_warned_of_if_chance_doesnt_explain_it(wrong, group, expected, capsys):
    rows = np.arange(300)
    frame = pd.DataFrame({"x": rows, "batch": rows // 10, "label": rows % 2})
    frame["split"] = np.repeat(["train", "val", "test"], 100)
    recipe = LinearRecipe(group=group)
    dataset = prepare(Linear, recipe, read_source(frame, recipe=recipe))[1]
    logits = {k: np.eye(2)[dataset.splits[k].labels ^ (rows[:100] < n)] for k, n in wrong.items()}
    capsys.readouterr()
    warn_of_gap(dataset, recipe, Classification(TargetSpec(), dataset.classes), logits)
    notes = capsys.readouterr().err
    assert expected in notes if expected else not notes


@pytest.mark.parametrize(("family", "task"), [("linear", "classification"), ("gam", "regression")])
def test_training_warns_of_a_test_split_from_elsewhere(family, task, where, capsys):
    x = np.random.default_rng(0).normal(size=400)
    is_test = np.arange(400) >= 300
    y = np.where(is_test, -x, x)
    frame = pd.DataFrame({"x": x, "label": y if task == "regression" else y > 0})
    frame["split"] = np.where(is_test, "test", "train")
    train(family, frame, task=task, **where)
    assert "further apart than chance explains. Trust the test score" in capsys.readouterr().err
