"""How training learns each kind of target, and the targets that it refuses."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import conceptserve
from conceptserve import InvalidInputError
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import train
from conceptserve_training.evaluation.evaluating import evaluate
from conceptserve_training.families import FAMILIES
from conceptserve_training.inputs import toy_data
from conceptserve_training.loop.trainer import fit, held_out
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.ranking import choose_threshold, ranking_scores
from in_process import fitted, untrained
from test_targets import APPLICANTS, QUICK

_SHORT = {"gam": QUICK, "senn": {"epochs": 25}, "tree": {"epochs": 60}, "pcn": {"epochs": 25}}
_SHORT |= {name: {"epochs": 8, "concepts": toy_data.CONCEPTS} for name in ("cbm", "whitening")}


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.parametrize("family", [name for name, one in FAMILIES.items() if one.tasks[1:]])
def test_every_family_that_takes_a_task_learns_it(tmp_path, family, task):
    kind = FAMILIES[family]
    inputs = "table" if "table" in kind.input_kinds else "image"
    data = toy_data.write(inputs, tmp_path, kind.needs_concept_labels)
    labels = {"dash": (10, "wide"), "pole": (20, "tall"), "cross": (40, "wide; tall")}
    rows = pd.read_csv(data, keep_default_na=False)
    rows["label"] = [labels[one][task == "multilabel"] for one in rows.label]
    rows.to_csv(data, index=False)
    model, feed = fitted(kind, kind.recipe_type(task=task, **_SHORT.get(family, {})), data)
    assert model.target.validate(feed.collect("test", model), feed.labels("test"))[0] > 0.8


def test_a_number_is_predicted_from_images(tmp_path, where):
    data = toy_data.write("image", tmp_path, with_concepts=True)
    rows = pd.read_csv(data, keep_default_na=False)
    rows.assign(label=rows.label.map({"dash": 10.5, "pole": 20.5, "cross": 40.5})).to_csv(
        data, index=False
    )
    bundle = train("cbm", data, settings=_SHORT["cbm"] | {"task": "regression"}, **where)
    reply = conceptserve.load(bundle).predict(tmp_path / "2.png", suggestions=1)
    assert (reply.value, len(reply.suggestions)) == (pytest.approx(40.5, abs=3), 1)


def test_ranking_scores_match_scikit_learns_with_ties():
    random = np.random.default_rng(0)
    truth = random.random(500) < 0.1
    scores = (truth + random.normal(size=500)).round(1)
    expected = {"auc": roc_auc_score, "average_precision": average_precision_score}
    assert ranking_scores(scores, truth) == pytest.approx(
        {k: f(truth, scores) for k, f in expected.items()}
    )
    probabilities = 1 / (1 + np.exp(3 - scores))
    chosen = choose_threshold(probabilities, truth, None, Recipe())
    best = max(f1_score(truth, probabilities >= one) for one in set(probabilities))
    assert f1_score(truth, probabilities >= chosen) == best


@pytest.mark.parametrize("family", ["gam", "linear", "rules", "senn", "tree"])
def test_weights_count_in_the_fit(tmp_path, family):
    """Each x is as often yes as no, but yes has four times the weight where x is 1."""
    rows = pd.DataFrame(
        {"x": [0, 0, 1, 1] * 100, "y": ["no", "yes"] * 200, "w": [4, 1, 1, 4] * 100}
    )
    rows.assign(noise=np.arange(400) % 97).to_csv(data := tmp_path / "t.csv", index=False)
    kind = FAMILIES[family]
    settings = {"strength": 0, "epochs": 150} if family == "tree" else _SHORT.get(family, {})
    recipe = kind.recipe_type(weights="w", **settings)
    model, feed = untrained(kind, recipe, data, "y")
    fit(model, feed)
    assert [one.name for one in model.task.spec.columns] == ["x", "noise"]
    probabilities = (feed.collect("train", model) / model.temperature).softmax(1)[:, 1]
    is_one = torch.from_numpy(feed.dataset.splits["train"].inputs[:, 0] == 1)
    assert probabilities[is_one].mean() == pytest.approx(0.8, abs=0.12)


@pytest.mark.parametrize("family", ["tree", "rules"])
def test_a_rare_event_is_ranked_though_it_is_never_the_likelier(tmp_path, family):
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 3)).round(2)
    is_rare = random.random(4000) < np.where(x[:, 0] > 1, 0.25, 0.02)
    pd.DataFrame(x, columns=[*"abc"]).assign(y=is_rare).to_csv(
        data := tmp_path / "t.csv", index=False
    )
    kind = FAMILIES[family]
    model, feed = fitted(
        kind,
        kind.recipe_type(positive="True", **({"epochs": 20} if family == "tree" else {})),
        data,
    )
    found = held_out(model, feed)
    assert roc_auc_score(found.labels, np.diff(found.logits)[:, 0]) > 0.7
    assert model.target.chance_warning(found, feed.dataset.splits["train"].labels) is None


def test_a_gam_learns_classes_that_are_nearly_separable(penguins_csv, penguin_rows, tmp_path):
    """With these settings, the library's own intercept in one fold is about −1e40."""
    settings, where = {"folds": 3, "learning_rate": 0.2}, {"out": tmp_path, "checkpoints": tmp_path}
    bundle = train("gam", penguins_csv, label="species", settings=settings, **where)
    replies = conceptserve.load(bundle).predict_batch(penguin_rows)
    right = [one.label == row["species"] for one, row in zip(replies, penguin_rows, strict=True)]
    assert np.mean(right) > 0.97


def test_a_gams_cross_validation_finds_nothing_in_noise(tmp_path):
    areas = []
    for seed in range(4):
        random = np.random.default_rng(seed)
        rows = pd.DataFrame(random.normal(size=(120, 8)).round(2)).add_prefix("x")
        rows.assign(y=random.choice(["a", "b"], 120)).to_csv(
            data := tmp_path / "t.csv", index=False
        )
        recipe = FAMILIES["gam"].recipe_type(positive="a", pairs=0, learning_rate=0.1)
        found = held_out(*fitted(FAMILIES["gam"], recipe, data))
        areas.append(roc_auc_score(found.labels, np.diff(found.logits)[:, 0]))
    assert np.mean(areas) < 0.55


@pytest.mark.parametrize("labels", [["a"] * 98, ["a", "b"] * 49])
def test_a_gam_trains_with_a_class_of_one_training_row(tmp_path, labels):
    pd.DataFrame(
        {"x": np.arange(100) % 17, "z": np.arange(100) % 7 / 3, "y": [*labels, "rare", "rare"]}
    ).to_csv(data := tmp_path / "t.csv", index=False)
    model, feed = fitted(FAMILIES["gam"], FAMILIES["gam"].recipe_type(**QUICK), data)
    assert feed.collect("test", model).isfinite().all()


def test_a_positive_class_among_three_is_decided_against_the_rest(penguins_csv, where, capsys):
    settings = {"positive": "gentoo", "folds": 3, "sparsity": 0.01}
    bundle = train("linear", penguins_csv, label="species", settings=settings, **where)
    manifest = open_bundle(bundle).manifest
    assert manifest.classes == ("not Gentoo", "Gentoo")
    assert (
        min(manifest.metrics["cv_auc"], evaluate(bundle, penguins_csv, "all", "cpu").scores["auc"])
        > 0.99
    )
    assert "Reading 'Adelie', 'Chinstrap' as one class" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "label", "settings", "message"),
    [
        ("gam", "Status", {"positive": "awful"}, "got 'awful'; expected one of 'bad', 'good'"),
        ("gam", "Status", {"threshold": 0.2}, "threshold: expected --positive CLASS"),
        (
            "gam",
            "Status",
            {"positive": "bad", "threshold": 0.2, "costs": (1, 1)},
            "both a threshold",
        ),
        ("gam", "Status", {"positive": "bad", "threshold": 20}, "got 20; expected less than 1"),
        (
            "gam",
            "Amount",
            {"positive": "1", "task": "regression"},
            "expected --task classification",
        ),
        (
            "gam",
            "Status",
            {"task": "regression"},
            r"line \d+: the label is '\w+'; expected a finite number",
        ),
        ("gam", "Income", {"task": "regression"}, r"line \d+: the label is ''"),
        ("gam", "Amount", {}, "To predict a number, pass --task regression"),
        ("gam", "Records,Status", {"task": "multilabel"}, "expected 0 or 1, or yes or no"),
        ("gam", "Status", {"monotone": {"Income": "up"}}, "expected --positive CLASS or --task"),
        ("gam", "Status", {"positive": "bad", "monotone": {"Home": "up"}}, "have no order"),
        ("gam", "Status", {"fixed": ["Agee"]}, "fixed: got 'Agee'; expected a column.*'Age'"),
        ("gam", "Status", {"weights": "Income"}, "the weight 'Income' is ''; expected a number"),
        ("gam", "Status", {"folds": 1}, "expected 2 or more"),
    ],
)
def test_a_mistaken_target_is_refused_before_training(
    tmp_path, where, family, label, settings, message
):
    APPLICANTS.to_csv(data := tmp_path / "t.csv", index=False)
    with pytest.raises(InvalidInputError, match=message):
        train(family, data, label=label, settings=settings, **where)


def test_a_family_says_which_tasks_it_cant_learn(digit_list, where):
    with pytest.raises(InvalidInputError, match=r"can't learn the task regression.*'cbm'"):
        train("protopnet", digit_list, settings={"task": "regression"}, **where)
