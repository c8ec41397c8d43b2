"""`compare` finds the changes that were planted between two versions, and no others."""

import csv
import json
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import loan_models
import made_up_reviews
from conceptserve import ConceptServeError, InvalidInputError, load
from conceptserve.bundle.manifest import TargetSpec
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.app import app
from conceptserve_training import train
from conceptserve_training.comparing.metrics import Answers, compare_metrics
from conceptserve_training.revise.revisions import draft_copy, publish_revision
from conceptserve_training.targets.registry import target_for
from json_reports import run


def printed(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False).stdout


def changed(report):
    """The names of the concepts that changed, by the kind of change."""
    concepts = report["concepts"]
    kinds = [kind for kind, count in concepts["counts"].items() if count and kind != "unchanged"]
    return {kind: {(c["new"] or c["old"])["name"] for c in concepts[kind]} for kind in kinds}


def with_manifest(bundle, out, **fields):
    old = open_bundle(bundle)
    with draft_copy(old, out) as draft:
        return publish_revision(draft, old, "planted", **fields)


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    return loan_models.trained(tmp_path_factory)


@pytest.fixture
def penguins(directory):
    return directory / "penguins" / "1"


@pytest.fixture
def garments(directory, tmp_path):
    """The pictures that the demo's prototypes came from, in class folders."""
    bundle = open_bundle(directory / "fashion")
    exemplars = {one.image: one for c in bundle.manifest.concepts for one in c.exemplars}
    with zipfile.ZipFile(bundle.path / "exemplars.zip") as archive:
        for index, (member, one) in enumerate(exemplars.items()):
            (folder := tmp_path / "garments" / one.label).mkdir(parents=True, exist_ok=True)
            Image.open(archive.open(member)).save(folder / f"{index}.png")
    return tmp_path / "garments"


def test_a_version_against_itself_differs_in_nothing_and_needs_no_extra(penguins, penguins_csv):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn', 'onnx', 'scipy', "
        "'pandas', 'jinja2'])); from conceptserve.cli.app import main; main()"
    )
    command = [sys.executable, "-c", script, "compare", penguins, penguins, penguins_csv, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["examples"], report["old"]["trained_on"]) == (52, 0)
    assert (report["flips"]["total"], changed(report)) == (0, {})
    assert {one["difference"]["value"] for one in report["metrics"].values()} == {0}
    assert {one["verdict"] for one in report["metrics"].values()} == {"unclear"}
    accuracy = report["metrics"]["accuracy"]  # 52 right answers don't prove that it is perfect
    assert accuracy["new"]["low"] == pytest.approx(0.931, abs=1e-3)
    assert accuracy["difference"]["low"] < -0.04
    assert "the same bundle" in done.stderr


def test_a_disabled_concept_is_lost_and_explains_the_flips(loans, tmp_path):
    models, data = loans
    old, out = models / "decision" / "1", tmp_path / "flips.csv"
    new = run("disable", old, data, "district", "--out", tmp_path)["bundle"]
    report = run("compare", old, new, data, "--out", out)
    assert {one["note"] for one in report["concepts"]["lost"]} == {"disabled"}
    assert all(name.startswith("district") for name in changed(report)["lost"])
    assert not {"meaning", "gained"} & changed(report).keys()
    assert report["metrics"]["auc"]["verdict"] == "worse"
    for side, bundle in (("old", old), ("new", new)):
        alone = run("evaluate", bundle, data)
        for key, metric in report["metrics"].items():
            assert metric[side]["value"] == pytest.approx(alone[key], abs=1e-6)
            assert metric[side]["low"] <= metric[side]["value"] <= metric[side]["high"]

    flips, rows = report["flips"], pd.read_csv(out)
    gain = report["metrics"]["accuracy"]["difference"]["value"] * report["examples"]
    assert flips["fixed"] - flips["broken"] == round(gain)
    assert sum(one["broken"] for one in flips["by_class"].values()) == flips["broken"] > 0
    assert rows["kind"].value_counts().to_dict() == {k: flips[k] for k in ("fixed", "broken")}
    assert rows["term_1_concept"].str.startswith("district").mean() > 0.8
    lines = rows["source"].str.extract(r"(\d+)$")[0].astype(int)
    inputs = pd.read_csv(data).iloc[lines - 2]
    for side, bundle in (("old", old), ("new", new)):
        assert [one.label for one in load(bundle).predict_batch(inputs)] == rows[side].tolist()


def test_prototypes_that_swapped_names_changed_their_meaning(directory, garments, tmp_path):
    old = directory / "fashion" / "1"
    concepts = list(open_bundle(old).manifest.concepts)
    first, last = concepts[0].name, concepts[-1].name
    for index, name in ((0, last), (-1, first), (5, "a hem")):
        concepts[index] = concepts[index].model_copy(update={"name": name})
    new = with_manifest(old, tmp_path / "new", concepts=tuple(concepts))
    report = run("compare", old, new, garments)
    assert changed(report) == {"meaning": {first, last}, "renamed": {"a hem"}}
    swaps = {one["new"]["name"]: one for one in report["concepts"]["meaning"]}
    assert (swaps[first]["resembles"], swaps[last]["resembles"]) == (last, first)
    assert swaps[first]["new"]["examples"] == swaps[last]["old"]["examples"] != []
    assert report["flips"]["total"] == 0
    with pytest.raises(ConceptServeError, match=r"concepts\.counts\.meaning is 2, not <= 0"):
        printed(old, new, garments, "--require", "concepts.counts.meaning<=0")


def test_concepts_trained_on_swapped_columns_changed_their_meaning(loans, tmp_path, where):
    models, data = loans
    old, swapped = models / "labels" / "1", tmp_path / "swapped.csv"
    table = pd.read_csv(data).rename(columns={"poor": "northern", "northern": "poor"})
    settings = {"task": "multilabel", "concepts": ["poor", "northern"], "epochs": 15}
    settings["without"] = ["sex", "age", "weight", "status", "loss", "audited"]
    table.assign(heavy=(table["debts"] > 4) * 1).to_csv(swapped, index=False)
    new = train("cbm", swapped, label="late,heavy", settings=settings, **where)
    report = run("compare", old, new, swapped, "--split", "all")
    found = {one["new"]["name"]: one["resembles"] for one in report["concepts"]["meaning"]}
    assert found == {"poor": "northern", "northern": "poor"}
    assert (report["classes_gained"], report["classes_lost"]) == (["heavy"], ["audited"])
    assert list(report["flips"]["by_class"]) == ["late"]
    assert any(one.startswith("NEW was trained on") for one in report["warnings"])


@pytest.mark.parametrize(("name", "threshold"), [("decision", (0.9,)), ("labels", (0.99, 0.01))])
def test_a_new_threshold_flips_decisions_and_moves_no_term(loans, tmp_path, name, threshold):
    models, data = loans
    old = models / name / "1"
    target = open_bundle(old).manifest.target.model_copy(update={"thresholds": threshold})
    new = with_manifest(old, tmp_path / "new", target=target)
    report = run("compare", old, new, data, "--out", out := tmp_path / "flips.jsonl")
    flips = [json.loads(line) for line in out.read_text().splitlines()]
    assert len(flips) == report["flips"]["total"] > 0
    assert all(flip["old"] != flip["new"] and not flip["terms"] for flip in flips)
    assert report["metrics"]["auc"]["difference"] == {"value": 0, "low": 0, "high": 0}
    assert changed(report) == {}
    assert "the bias or the threshold did" in printed(old, new, data)


def test_numbers_flip_beyond_a_tolerance_and_families_may_differ(loans):
    models, data = loans
    pair = (models / "number", models / "number-senn", data)
    report = run("compare", *pair, "--tolerance", 100)
    assert report["flips"]["fixed"] + report["flips"]["broken"] == report["flips"]["total"] > 0
    assert report["metrics"]["rmse"]["new"]["value"] == pytest.approx(
        run("evaluate", *pair[1:])["rmse"]
    )
    assert "meaning" not in changed(report)
    assert "No predictions moved by more than 1,000,000." in printed(*pair, "--tolerance", 10**6)
    assert run("compare", models / "curves", models / "rule-list", data)["flips"]["examples"]
    # One has a concept for each category, and the other has one for the whole column.
    report = run("compare", models / "decision", models / "curves", data, "--examples=20")
    terms = [term for flip in report["flips"]["examples"] for term in flip["terms"]]
    assert {None in term.values() for term in terms if term["concept"] == "home"} == {False}


def test_a_version_is_wrong_for_a_class_that_it_lacks(penguins, penguins_csv, tmp_path, where):
    table = pd.read_csv(penguins_csv).drop(columns="year")
    table[table["species"] != "Gentoo"].to_csv(tmp_path / "two.csv", index=False)
    new = train("linear", tmp_path / "two.csv", label="species", settings={"folds": 0}, **where)
    report = run("compare", penguins, new, penguins_csv)
    gentoo = report["flips"]["by_class"]["Gentoo"]
    assert gentoo["broken"] == gentoo["examples"] > 0
    assert report["classes_lost"] == ["Gentoo"]
    assert report["metrics"]["accuracy"]["verdict"] == "worse"
    assert "log_loss" not in report["metrics"]
    assert "year" in changed(report)["lost"]
    assert (report["old"]["trained_on"], report["new"]["trained_on"]) == (0, None)
    assert any("NEW was" in warning for warning in report["warnings"])
    with pytest.raises(InvalidInputError, match=r"for OLD, .*year"):
        run("compare", penguins, new, tmp_path / "two.csv")


def test_added_rows_are_new_and_a_shuffle_is_caught(penguins, penguins_csv, tmp_path):
    header, *lines = penguins_csv.read_text().splitlines()
    added = [line.replace(",2007", ",2010") for line in lines[:40]]
    (data := tmp_path / "more.csv").write_text("\n".join([header, *lines, *added]))
    report = run("compare", penguins, penguins, data)
    assert (report["examples"], report["new"]["trained_on"]) == (52 + 40, 0)
    assert run("compare", penguins, penguins, data, "--split=all")["new"]["trained_on"] == 240
    for text in (
        [header, *reversed(lines)],
        [f"{header},split", *(f"{line},test" for line in lines)],
    ):
        data.write_text("\n".join(text))
        warnings = run("compare", penguins, penguins, data)["warnings"]
        assert warnings[0].startswith("OLD was probably trained on some")


def test_texts_are_compared_by_words_in_groups_that_neither_trained_on(reviews, where):
    old = made_up_reviews.train("linear", reviews, {"folds": 0}, **where)
    table = pd.read_csv(reviews)
    table["mood"] = table["mood"].replace({"happy": "unhappy", "unhappy": "happy"})
    table["review"] = table["review"].str.replace("rude", "surly")
    table.to_csv(relabelled := where["out"].with_name("relabelled.csv"), index=False)
    new = made_up_reviews.train("linear", relabelled, {"folds": 0}, **where)
    report = run("compare", old, new, reviews)
    assert report["groups"] * 3 == report["examples"] < 300
    assert report["metrics"]["accuracy"]["verdict"] == "worse"
    assert "rude" in changed(report)["lost"]
    assert "surly" in changed(report)["gained"]
    assert "it now argues the other way" in {one["note"] for one in report["concepts"]["weight"]}
    flip = report["flips"]["examples"][0]
    assert flip["terms"][0]["value"] in flip["input"] != ""
    assert flip["terms"][0]["new"] > flip["terms"][0]["old"]


def test_pictures_may_differ_in_size_and_family(digit_folders, where):
    small = {"joint_epochs": 3, "prototypes_per_class": 2}
    old = train("protopnet", digit_folders, settings=small, **where)
    for family, settings in (("protopnet", small), ("protonet", {"episodes": 20})):
        new = train(family, digit_folders, settings=settings | {"image_size": 24}, **where)
        report = run("compare", old, new, digit_folders)
        accuracy = run("evaluate", new, digit_folders)["accuracy"]
        assert report["metrics"]["accuracy"]["new"]["value"] == accuracy
        assert (report["warnings"], report["new"]["trained_on"]) == ([], 0)
        assert all(flip["source"].endswith(".png") for flip in report["flips"]["examples"])
    assert changed(report)["gained"] == {one.name for one in open_bundle(new).manifest.concepts}


def test_models_that_cant_be_compared_are_refused(directory, penguins, penguins_csv, loans):
    models, data = loans
    for old, new, flags, message in (
        (penguins, directory / "fashion", [], "OLD takes table data and NEW takes image data"),
        (models / "number", models / "decision", [], "OLD is for regression and NEW is for"),
        (penguins, models / "decision", [], "expected some in common"),
        (models / "decision", models / "curves", ["--tolerance=1"], "predict a number"),
        (models / "decision", models / "curves", ["--group=shop"], "got 'shop'"),
        (penguins, penguins, ["--require=accuracy>=1"], "metrics.accuracy.difference.low"),
        (penguins, penguins, ["--out=flips.txt"], "ends in .csv or .jsonl"),
        (penguins, penguins, ["--out", data], "which is the data"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            printed(old, new, data, *flags)
    with pytest.raises(ConceptServeError, match="wasn't measured"):
        printed(penguins, penguins, penguins_csv, "--require=metrics.rmse.new.value<=1")
    assert "Requirement met" in printed(penguins, penguins, penguins_csv, "--require=flips.total=0")


def test_names_stay_text_in_a_terminal_and_a_spreadsheet(penguins, penguins_csv, tmp_path):
    manifest = open_bundle(penguins).manifest
    concepts = [c.model_copy(update={"name": f"=1+{c.name}\x1b[2J"}) for c in manifest.concepts]
    fields = {"concepts": tuple(concepts), "classes": manifest.classes[::-1]}
    new = with_manifest(penguins, tmp_path / "new", **fields)
    text = printed(penguins, new, penguins_csv, "--out", tmp_path / "flips.csv")
    assert r"\x1b[2J" in text
    with (tmp_path / "flips.csv").open(newline="") as file:
        starts = {cell[:4] for row in csv.reader(file) for cell in row if "=1+" in cell}
    assert starts == {"'=1+"}


def test_copies_of_examples_dont_narrow_the_intervals():
    random, target = np.random.default_rng(0), target_for(TargetSpec(), ["a", "b"])
    labels = random.integers(2, size=300)
    old = np.eye(2)[labels] + random.normal(size=(300, 2))
    new = old + 0.5 * random.normal(size=(300, 2))

    def accuracy(rows, groups):
        answers = (Answers(target, logits[rows], labels[rows]) for logits in (old, new))
        metric = compare_metrics(*answers, groups)["accuracy"]
        return [one.high - one.low for one in (metric.old, metric.difference)]

    rows, copies = np.arange(300), np.arange(1200) % 300
    alone = accuracy(rows, rows)
    assert alone[1] < alone[0]  # pairing cancels what the versions share
    assert accuracy(copies, copies) == pytest.approx(alone, rel=0.15)
    assert accuracy(copies, np.arange(1200)) == pytest.approx(np.divide(alone, 2), rel=0.15)


def test_a_few_flips_prove_nothing():
    target, labels = target_for(TargetSpec(), ["a", "b"]), np.arange(150) % 2
    old = np.eye(2)[labels]
    new = np.concatenate([old[:2, ::-1], old[2:]])
    metrics = compare_metrics(*(Answers(target, one, labels) for one in (old, new)), np.arange(150))
    for key in ("accuracy", "balanced_accuracy"):
        assert (metrics[key].verdict, metrics[key].old.low < 0.98) == ("unclear", True)


def test_several_labels_with_no_mistake_or_flip_still_have_intervals():
    target = target_for(TargetSpec(task="multilabel", thresholds=(0.5, 0.5)), ["a", "b"])
    labels = np.eye(2)[np.arange(40) % 2]
    answers = Answers(target, 2 * labels - 1, labels)
    metrics = compare_metrics(answers, answers, np.arange(40))
    for key in ("accuracy", "recall", "precision", "exact_match"):
        assert metrics[key].new.low < 0.95
        assert metrics[key].difference.low < -0.05
