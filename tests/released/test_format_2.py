"""Files of format 2 open whole. They are never regenerated.

`decision` is a gam with a positive class, `mass` a rule list for a number, and `labels` a
multilabel linear model, all of the penguins. `words`, `aspects` and `phrases` are a linear model, a
cbm and a protopnet of the made-up reviews beside them. `stars` is an unfinished linear model of
their ratings.
"""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import conceptserve
from conceptserve.bundle.promotions import read_promotions
from conceptserve_training import export, train
from released.programs import run
from released.records import FORMAT_1

FORMAT_2 = FORMAT_1.with_name("2")
PENGUIN = {
    "species": "Adelie",
    "island": "Dream",
    "bill_length_mm": 51,
    "bill_depth_mm": 18.7,
    "flipper_length_mm": 181,
    "body_mass_g": 3750,
    "sex": "male",
}


def load(name):
    return conceptserve.load(FORMAT_2 / "models" / name)  # which replays its stored answers


def test_a_decision_keeps_its_threshold_reasons_and_fixed_columns():
    reply = load("decision").predict(PENGUIN, counterfactual=True)
    assert (reply.label, reply.threshold) == ("Chinstrap", 0.25)
    reasons = [reason.concept_name for reason in reply.reasons]
    assert reasons == ["bill_length_mm", "island", "body_mass_g"]
    changed = {change.intervention.concept for change in reply.counterfactual.changes}
    assert changed
    assert not changed & {"island", "sex"}


def test_a_number_keeps_its_interval():
    reply = load("mass").predict(PENGUIN)
    found = (reply.interval.low, reply.value, reply.interval.high)
    assert found == pytest.approx((3380.4, 3940.9, 4501.4), abs=0.1)


def test_several_labels_keep_their_own_thresholds():
    reply = load("labels").predict(PENGUIN)
    assert reply.labels == ("Biscoe", "Torgersen")
    assert reply.threshold == pytest.approx(0.29)


@pytest.mark.parametrize("name", ["decision", "labels"])
def test_a_checkpoint_exports_to_the_same_model(name, penguins_csv, tmp_path):
    checkpoint = FORMAT_2 / f"{name}-1.safetensors"
    again = export(checkpoint, data=penguins_csv, out=tmp_path, device="cpu")
    old, new = load(name).predict(PENGUIN), conceptserve.load(again).predict(PENGUIN)
    assert (new.label, new.labels, new.threshold) == (old.label, old.labels, old.threshold)
    assert new.explanation.logit == pytest.approx(old.explanation.logit, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "logit", "concept", "passage"),
    [
        ("words", 2.3371, "rude", "rude"),
        ("aspects", 5.7665, "food=good", "Our waiter was rude"),
        ("phrases", 4.0682, "unhappy #2", "waiter was rude."),
    ],
)
def test_a_text_model_and_its_checkpoint_keep_their_passages(
    name, logit, concept, passage, tmp_path
):
    checkpoint, text = FORMAT_2 / f"{name}-1.safetensors", "We sat down. Our waiter was rude."
    again = export(checkpoint, data=FORMAT_2 / "reviews.csv", out=tmp_path, device="cpu")
    for model in (load(name), conceptserve.load(again)):
        explanation = model.predict(text).explanation
        first = explanation.terms[0]
        assert explanation.logit == pytest.approx(logit, abs=1e-3)
        assert (first.concept_name, text[first.span.start : first.span.end]) == (concept, passage)


def test_an_unfinished_run_resumes(tmp_path):
    (unfinished,) = FORMAT_2.glob("*.unfinished")
    with safe_open(unfinished, "np") as file:
        header = file.metadata()
    # A new run would find the same weights, so the copy's are moved by a known amount.
    tensors = load_file(unfinished)
    save_file(
        tensors | {"model/bias": tensors["model/bias"] + 0.2}, tmp_path / unfinished.name, header
    )
    options = {"text": "review", "label": "stars", "task": "regression", "group": "original"}
    options |= {"out": tmp_path, "checkpoints": tmp_path, "device": "cpu"}
    bundle = train("linear", FORMAT_2 / "reviews.csv", name="stars", resume=True, **options)
    stars = conceptserve.load(bundle).predict("The soup was stale. Our waiter was rude.").value
    assert stars == pytest.approx(1 + 0.2 * 1.3, abs=0.05)  # 1.3 is the stars' standard deviation
    assert not list(tmp_path.glob("*.unfinished"))


def test_a_decision_log_is_verified_and_its_outcomes_are_read(tmp_path):
    for file in FORMAT_2.glob("*decisions.*"):  # SQLite writes beside a file that it reads
        shutil.copy(file, tmp_path)
    log, inputs, out = tmp_path / "decisions.jsonl", FORMAT_2 / "inputs", tmp_path / "new.jsonl"
    given = ["--models", FORMAT_2 / "models", "--inputs", inputs, "--json"]
    report = json.loads(run("verify", log, *given))
    assert (report["records"], report["rerun"], report["first_problems"]) == (2, 2, [])
    run("outcomes", FORMAT_2 / "models/words", log, "--inputs", inputs / "review.txt", "--out", out)
    row = json.loads(out.read_text())
    assert (row["review"], row["mood"]) == ("We sat down. Our waiter was rude.", "mixed")


def test_aliases_and_a_trial_are_read():
    found = read_promotions(FORMAT_2)
    assert (found.aliases, found.candidate.version, found.candidate.share) == (
        {"audited": 1},
        2,
        0.25,
    )
