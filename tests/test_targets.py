"""Regression, several labels, and decisions about a positive class, as a trained model answers."""

import csv
import json
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import conceptserve
import loans
from conceptserve import Client
from conceptserve.bundle.manifest import TargetSpec
from conceptserve.bundle.reading import open_bundle
from conceptserve.decisions.verifying import Verifier
from conceptserve_training import export, train
from conceptserve_training.evaluation.evaluating import evaluate
from conceptserve_training.families import FAMILIES
from conceptserve_training.recipe import Recipe
from conceptserve_training.targets.regression import Regression
from conceptserve_training.targets.target import HeldOut
from in_process import fitted
from servers import fetch, metric, serving
from shared_work import run_once, shared_folder
from test_cli import run
from test_open_inference import infer, numbers

QUICK = {"folds": 3, "learning_rate": 0.2, "pairs": 2}
FIXED = ["Records", "Age", "Marital", "Home", "Job"]
DECISION = {"positive": "bad", "costs": (3, 1), "fixed": FIXED, "directions": {"Seniority": "up"}}
DECISION |= {"reasons": {"Records": "Earlier arrears"}}
APPLICANTS = loans.applications(300, seed=1)
ROWS = APPLICANTS.drop(columns="Status")
# By name: the family, its rows, its label and its settings.
RUNS = {
    "decision": (
        "gam",
        lambda rows: rows,
        "Status",
        QUICK | DECISION | {"monotone": {"Income": "down"}},
    ),
    "list": ("rules", lambda rows: rows, "Status", {"positive": "bad", "folds": 0}),
    "number": ("gam", loans.with_losses, "Loss", QUICK | {"task": "regression"}),
    "flags": (
        "linear",
        loans.with_flags,
        "young,large,known",
        {"task": "multilabel", "sparsity": 1e-4},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shared_folder(tmp_path_factory, "targets")

    def make(name, family, change, label, settings):
        change(loans.applications(2500)).to_csv(data := folder / f"{name}.csv", index=False)
        train(
            family,
            data,
            label=label,
            settings=settings,
            out=folder / "exported",
            checkpoints=folder,
        )

    run_once(folder, {name: partial(make, name, *parts) for name, parts in RUNS.items()})
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return {name: conceptserve.load(folder / "exported" / name, device="cpu") for name in RUNS}


def probability_of(reply, name):
    return next(one.probability for one in reply.classes if one.label == name)


# Decisions


@pytest.mark.parametrize("name", ["decision", "list"])
def test_the_threshold_decides_and_the_log_odds_are_explained(loaded, name):
    replies = loaded[name].predict_batch(ROWS)
    for reply in replies:
        risk, why = probability_of(reply, "bad"), reply.explanation
        assert (reply.label == "bad") == (risk >= reply.threshold)
        assert reply.probability == probability_of(reply, reply.label)
        assert (reply.positive, why.label, why.against) == ("bad", "bad", "good")
        assert why.probability == risk == pytest.approx(1 / (1 + np.exp(-why.logit)))
    risks = [one.explanation.logit for one in replies]
    assert roc_auc_score(APPLICANTS.Status == "bad", risks) > {"decision": 0.85, "list": 0.75}[name]


def test_costs_set_the_threshold(loaded):
    assert loaded["decision"].get_model().thresholds == (0.25,)
    assert any(
        one.label == "bad" and one.probability < 0.5
        for one in loaded["decision"].predict_batch(ROWS)
    )


def test_either_class_can_be_asked_for(loaded):
    predict = partial(loaded["decision"].predict, ROWS.iloc[0])
    for asked in ({"label": "good"}, {"against": "bad"}):
        assert predict(**asked).explanation.logit == -predict().explanation.logit


def test_reasons_are_the_largest_terms_against_the_applicant(loaded):
    replies = loaded["decision"].predict_batch(ROWS, top_k=99)
    assert {(one.label, bool(one.reasons)) for one in replies} == {("bad", True), ("good", False)}
    for reply in (one for one in replies if one.reasons):
        terms = {one.concept_id: one for one in reply.explanation.terms}
        sizes = [one.contribution for one in reply.reasons]
        assert (
            sizes
            == sorted(sizes, reverse=True)
            == [terms[r.concept_id].contribution for r in reply.reasons]
        )
        assert min(sizes) > 0
        columns = [c for r in reply.reasons for c in terms[r.concept_id].concept_name.split(" & ")]
        assert len(columns) == len(set(columns))
        totals = Counter()
        for term in terms.values():
            for column in (own := term.concept_name.split(" & ")):
                totals[column] += term.contribution / len(own)
        assert min(totals[column] for column in columns) >= 0
        assert max(totals, key=totals.get) in columns
    assert ("Earlier arrears", "yes") in {
        (r.concept_name, r.value) for p in replies for r in p.reasons
    }
    assert max(len(one.reasons) for one in loaded["decision"].predict_batch(ROWS, top_k=2)) == 2


def test_advice_is_allowed_familiar_and_no_larger_than_needed(loaded):
    model = loaded["decision"]
    declined = ROWS[[one.label == "bad" for one in model.predict_batch(ROWS)]][:40]
    replies = model.predict_batch(declined, counterfactual=True)
    assert np.mean([one.counterfactual.found for one in replies]) > 0.9
    for (_, row), reply in zip(declined.iterrows(), replies, strict=True):
        if not (advice := reply.counterfactual).found:
            continue
        edits = {one.concept: one.value for one in advice.interventions}
        again = model.predict(row, interventions=edits)
        assert again.label == advice.label == "good"
        assert again.novelty <= max(reply.novelty, 1)
        assert not edits.keys() & {*FIXED, *row.index[row.isna()]}
        assert edits.get("Seniority", 99) > row.Seniority
        assert all(value == int(value) and value >= 0 for value in edits.values())
        halfway = {k: (v + row[k]) / 2 for k, v in edits.items()}
        if (
            not np.isnan(list(halfway.values())).any()
            and abs(again.explanation.logit - reply.explanation.logit) > 1
        ):
            assert model.predict(row, interventions=halfway).label == "bad"


def test_a_monotone_column_never_moves_the_wrong_way(loaded):
    for _, row in ROWS[:10].iterrows():
        sweep = [dict(row) | {"Income": income} for income in np.linspace(-50, 400, 200)]
        risks = [one.explanation.logit for one in loaded["decision"].predict_batch(sweep)]
        assert (np.diff(risks) <= 0).all()
        assert risks[0] > risks[-1] + 2


def test_a_real_pair_is_found(loaded):
    assert "Home & Job" in [one.name for one in loaded["decision"].get_model().concepts]
    row = dict(ROWS.iloc[0]) | {"Home": "rent", "Job": "partime"}
    terms = loaded["decision"].predict(row, top_k=99).explanation.terms
    assert "rent & partime" in [one.value for one in terms if one.contribution > 0.5]


def test_a_blank_is_evidence_and_only_a_row_of_blanks_is_unfamiliar(loaded):
    model, known = loaded["decision"], ROWS.dropna()
    blanked = model.predict_batch(known.assign(Income=None), top_k=99)
    (term,) = (one for one in blanked[0].explanation.terms if one.concept_name == "Income")
    assert (term.value, term.contribution > 1) == ("unknown", True)
    assert np.mean([one.unfamiliar for one in blanked]) < 0.1
    assert all(one.unfamiliar for one in model.predict_batch(known.assign(Amount=None)))
    assert model.predict(dict.fromkeys(ROWS) | {"Age": 40}).unfamiliar


@pytest.mark.parametrize("family", ["linear", "senn"])
def test_the_other_families_have_a_level_for_a_blank(folder, family):
    settings = {"positive": "bad"} | ({"epochs": 5} if family == "senn" else {})
    recipe = FAMILIES[family].recipe_type(**settings)
    model, feed = fitted(FAMILIES[family], recipe, folder / "decision.csv")
    place = [one.name for one in model.scaling.features].index("Income=(missing)")
    evidence = model.evidence(feed.collect("val", lambda x: x))
    assert 0.05 < evidence.activations[:, place].mean() < 0.12
    assert evidence.relevances[:, 0, place].mean() > 0.3  # towards "bad"


def test_a_rule_list_shows_the_rule_that_held_and_why_the_others_did_not(loaded, folder):
    manifest = open_bundle(folder / "exported/list").manifest
    assert (
        sum(one.rule.support for one in manifest.concepts) == manifest.provenance.examples["train"]
    )
    assert 3 < len(manifest.concepts) <= 10
    assert manifest.concepts[-1].name == "else"
    for (_, row), reply in zip(
        ROWS.iterrows(), loaded["list"].predict_batch(ROWS, top_k=1), strict=True
    ):
        *earlier, held = reply.explanation.terms
        assert [one.concept_id for one in (*earlier, held)] == list(range(len(earlier) + 1))
        assert (reply.explanation.is_rule_list, reply.explanation.remainder) == (True, 0)
        assert held.value.startswith("yes; ")
        assert all(holds(part, row) for part in conditions_in(held.concept_name))
        for term in earlier:
            failed = {
                p.strip("(0123456789. ≤").split()[0]
                for p in conditions_in(term.concept_name)
                if not holds(p, row)
            }
            named = {
                part.split()[0] for part in term.value.removeprefix("no, since ").split(" and ")
            }
            assert named == failed


def test_a_rule_lists_reason_names_the_cells_behind_it(loaded):
    replies = loaded["list"].predict_batch(ROWS)
    for (_, row), reply in zip(ROWS.iterrows(), replies, strict=True):
        if reply.label == "bad" and not reply.reasons:
            assert "there are no reasons" in reply.warnings[-1]
        for reason in reply.reasons:
            for column, cell in (part.split(" is ") for part in reason.value.split(" and ")):
                assert cell == (
                    "unknown" if pd.isna(row[column]) else str(row[column]).removesuffix(".0")
                )
    held = [one.explanation.terms[-1].concept_name for one in replies]
    assert (any(one.reasons for one in replies), replies.to_dataframe()["rule"].tolist()) == (
        True,
        held,
    )


def conditions_in(name):
    return name.partition("if ")[2].split(" and ") if name != "else" else []


def holds(condition, row):
    """Reads a condition as a person would."""
    if condition.startswith("("):
        condition = condition[1:-1].removesuffix(" or is missing")
        return holds(condition, row) or pd.isna(row[condition.strip("0123456789. ≤").split()[0]])
    column, found, values = condition.partition(" is ")
    if not found:
        return eval(condition.replace("≤", "<=").replace("≥", ">="), {}, dict(row))
    own = "missing" if pd.isna(row[column]) else row[column]
    listed = values.removeprefix("not ").replace(" or ", ", ").split(", ")
    return (own in listed) != values.startswith("not ")


# Numbers and several labels


def test_a_numbers_terms_are_in_its_units_and_its_interval_covers(loaded):
    rows = loans.with_losses(loans.applications(1500, seed=2), seed=2)
    replies = loaded["number"].predict_batch(rows)
    values, low, high = np.array([(p.value, p.interval.low, p.interval.high) for p in replies]).T
    assert values.tolist() == [one.explanation.logit for one in replies]
    assert np.sqrt(np.mean((values - rows.Loss) ** 2)) < 500
    assert 0.87 < np.mean((low <= rows.Loss) & (high >= rows.Loss)) < 0.93
    assert (high - low)[values.argmax()] > 2 * (high - low)[values.argmin()]
    terms = [t for p in replies for t in p.explanation.terms if t.concept_name == "Records"]
    assert np.ptp([one.contribution for one in terms]) == pytest.approx(3000, rel=0.1)
    asked = loaded["number"].predict(rows.iloc[0], counterfactual=True, interventions={"Age": 30})
    assert (asked.counterfactual.found, asked.original.logit) == (False, pytest.approx(values[0]))
    assert "no label to flip" in asked.warnings[-1]


def test_the_interval_is_the_conformal_quantile():
    target, errors = Regression(TargetSpec(task="regression"), ["y"]), np.arange(1.0, 100)
    found = target.decided(HeldOut(np.zeros((99, 1)), errors), Recipe(task="regression"))
    assert found.interval.margins == (90,)


def test_each_label_has_its_own_sum(loaded):
    truth, model = loans.with_flags(APPLICANTS)[["young", "large", "known"]], loaded["flags"]
    expected = [set(row.index[row == 1]) for _, row in truth.iterrows()]
    predicted = [set(one.labels) for one in model.predict_batch(ROWS)]
    assert np.mean([a == b for a, b in zip(predicted, expected, strict=True)]) > 0.95
    assert {0, 1, 2} <= set(map(len, predicted))
    row = dict(ROWS.iloc[0]) | {"Age": 20, "Amount": 2400, "Records": "yes"}
    for label, column in (("young", "Age"), ("large", "Amount")):
        reply = model.predict(row, label=label, counterfactual=True)
        assert reply.explanation.terms[0].concept_name == column
        assert reply.explanation.probability == pytest.approx(
            1 / (1 + np.exp(-reply.explanation.logit))
        )
        assert reply.counterfactual.label == f"not {label}"
        assert [one.concept for one in reply.counterfactual.interventions] == [column]


# Every way of calling


def test_every_protocol_gives_the_same_answers_and_the_log_verifies(folder, loaded, tmp_path):
    rows = json.loads(ROWS[:20].to_json(orient="records"))
    log = tmp_path / "decisions.jsonl"
    with serving(folder / "exported", decision_log=log) as server, Client(server.grpc) as client:
        for name, model in loaded.items():
            expected = model.predict_batch(rows)
            assert client.predict_batch(name, rows) == expected
            assert client.get_model(name) == model.get_model()
            body = {"input": {"row": rows[0]}}
            document = fetch(server, f"/v1/models/{name}:predict", body).json
            assert document.get("value") == pytest.approx(expected[0].value)
            assert document.get("threshold") == expected[0].threshold
            assert document["labels"] == list(expected[0].labels)
            assert len(document["reasons"]) == len(expected[0].reasons)
            client.predict(name, rows[1], interventions={"Amount": 300})
        flags = sum(
            "young" in one.labels for one in loaded["flags"].predict_batch([*rows, *rows[:2]])
        )
        assert metric(server, "predictions_total", model="flags", label="young") == flags
        stored = open_bundle(folder / "exported/number").replay()["features"]
        tensors = numbers(infer(server, "number", stored))
        assert (tensors["interval_low"] < tensors["value"]).all()
        assert tensors["value"].tolist() == tensors["explained_logit"].tolist()
        assert numbers(infer(server, "decision", stored))["threshold"].tolist() == [0.25] * 3
        assert "threshold" in numbers(infer(server, "flags", stored))

    def problems():
        verifier = Verifier(folder / "exported", lambda: rows)
        return [one.message for one in verifier.check(log)], verifier.tally.rerun

    assert problems() == ([], 88)
    records = list(map(json.loads, log.read_text().splitlines()))
    assert {one["format_version"] for one in records} == {2}
    first = {one["model"]: one for one in records}
    first["decision"]["threshold"] += 1e-6
    first["number"]["interval"]["high"] += 500
    first["flags"]["labels"].append("large")
    log.write_text("".join(json.dumps(one) + "\n" for one in records))
    assert len(problems()[0]) == 3


@pytest.mark.parametrize(
    ("name", "flags", "columns"),
    [
        ("decision", [], "label probability probability_bad"),
        ("decision", ["--label=good"], "label probability probability_bad probability_good"),
        ("number", [], "value low high"),
        ("flags", [], "labels probability_young probability_large probability_known"),
    ],
)
def test_a_file_of_scores_has_the_targets_columns(folder, loaded, tmp_path, name, flags, columns):
    ROWS[:30].to_csv(data := tmp_path / "rows.csv", index=False)
    run("predict", folder / "exported" / name, data, "--out", out := tmp_path / "out.csv", *flags)
    with out.open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[1:][: len(columns.split())] == columns.split()
    frame = loaded[name].predict_batch(ROWS[:30]).to_dataframe()
    shared = columns.split()[2]
    assert [float(row[shared]) for row in rows] == pytest.approx(frame[shared].tolist(), rel=1e-4)
    if name == "decision":
        assert all(bool(row["reason_1"]) == (row["label"] == "bad") for row in rows)


def test_evaluate_judges_each_target_by_its_own_scores(folder, loaded, tmp_path):
    APPLICANTS.to_csv(data := tmp_path / "new.csv", index=False)
    scores = evaluate(folder / "exported/decision", data, None, "cpu").scores
    replies, truth = loaded["decision"].predict_batch(ROWS), APPLICANTS.Status == "bad"
    declined = np.array([one.label == "bad" for one in replies])
    assert scores["auc"] == pytest.approx(
        roc_auc_score(truth, [p.explanation.logit for p in replies])
    )
    assert scores["recall"] == declined[truth].mean()
    assert scores["precision"] == truth[declined].mean()
    assert scores["confusion"]["good"]["bad"] == (declined & ~truth).sum()
    loans.with_losses(APPLICANTS).to_csv(data, index=False)
    assert {"rmse", "coverage"} < evaluate(
        folder / "exported/number", data, None, "cpu"
    ).scores.keys()


def test_only_what_format_1_cant_express_is_format_2(folder, models):
    assert {
        open_bundle(path).manifest.format_version for path in (folder / "exported").iterdir()
    } == {2}
    formats = {
        name: open_bundle(models / name).manifest.format_version
        for name in ("gam", "linear", "rules")
    }
    assert formats == {"gam": 1, "linear": 1, "rules": 2}


def test_a_checkpoint_exports_with_its_threshold(folder, loaded, tmp_path):
    again = conceptserve.load(export(folder / "decision-1.safetensors", out=tmp_path))
    assert again.predict_batch(ROWS) == loaded["decision"].predict_batch(ROWS)
