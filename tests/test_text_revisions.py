"""The commands that take data for a text model that exists."""

import shutil

import numpy as np
import pandas as pd
import pytest

import conceptserve
import conceptserve_training
import made_up_reviews
from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import InvalidInputError
from conceptserve_training import api
from json_reports import run

PARKING = [f"{start} parking 4 cars, zzz." for start in ("No", "Free", "Much", "Dear", "Easy")]


@pytest.fixture
def models(text_models, tmp_path):
    return shutil.copytree(text_models, tmp_path / "exported")


def manifest_of(path):
    return open_bundle(path).manifest


def class_folders(reviews, root):
    for index, row in pd.read_csv(reviews).iterrows():
        (root / row.mood).mkdir(parents=True, exist_ok=True)
        (root / row.mood / f"{index}.txt").write_text(row.review, encoding="utf-8")
    return root


@pytest.mark.parametrize("family", ["linear", "cbm", "protopnet", "protonet"])
def test_evaluating_finds_the_text_column_and_the_drawn_split(family, text_models, reviews):
    report = run("evaluate", text_models / family, reviews)
    trained = manifest_of(text_models / family).metrics["test_accuracy"]
    assert (report["split"], report["accuracy"]) == ("test", pytest.approx(trained, abs=1e-4))


def test_evaluating_takes_another_column_or_folders(text_models, reviews, tmp_path):
    model, other = text_models / "linear", tmp_path / "other.parquet"
    pd.read_csv(reviews).rename(columns={"review": "body"}).to_parquet(other)
    with pytest.raises(InvalidInputError, match=r"no text column 'review'.*--text"):
        run("evaluate", model, other)
    expected = run("evaluate", model, reviews, "--split", "all")["accuracy"]
    assert run("evaluate", model, other, "--text", "body", "--split", "all")["accuracy"] == expected
    assert run("evaluate", model, class_folders(reviews, tmp_path / "f"))["accuracy"] == expected


def test_few_shot_accuracy(text_models, reviews):
    assert (
        run("evaluate", text_models / "protonet", reviews, "--ways=2", "--shots=5")["accuracy"]
        > 0.5
    )


def test_a_class_is_enrolled_from_sentences_files_or_a_table(models, tmp_path):
    (folder := tmp_path / "parking").mkdir()
    for index, text in enumerate(PARKING):
        (folder / f"{index}.txt").write_text(text)
    table, mixed = tmp_path / "alone.csv", tmp_path / "mixed.csv"
    pd.DataFrame({"body": PARKING}).to_csv(table, index=False)
    pd.DataFrame({"review": [*PARKING, "Yum"], "mood": ["Parking"] * 5 + ["happy"]}).to_csv(mixed)
    first = models / "protonet" / "1"
    before = conceptserve.load(first).predict(PARKING[0])
    for given in (PARKING, [folder], [table, "--text", "body"], [mixed]):
        report = run("enroll", first, "parking", *given)
        assert (report["texts"], report["recognised"]) == (5, 5)
    after = conceptserve.load(report["bundle"]).predict(PARKING[0])
    assert (before.label != "parking", after.label) == (True, "parking")
    assert {one.text for one in manifest_of(first.parent).concepts[-1].exemplars} == set(PARKING)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((name, "doesn't exist") for name in ("parkng.csv", "parking.cvs", "my car.jpg", r"a\b")),
        (" ", "nothing to read"),
        (None, "no row whose 'mood' is"),
    ],
)
def test_enrolling_refuses_what_is_no_example(given, message, models, reviews):
    with pytest.raises(InvalidInputError, match=message):
        run("enroll", models / "protonet", "parking", given or reviews)


def test_enrolling_with_a_column_takes_no_sentence(models):
    with pytest.raises(InvalidInputError, match="'tickets' doesn't exist"):
        run("enroll", models / "protonet", "parking", "tickets", "--text", "body")


@pytest.mark.parametrize("family", ["linear", "cbm", "protopnet"])
def test_a_concept_is_renamed_disabled_and_stays_so_in_retraining(
    family, models, reviews, tmp_path
):
    model = models / family
    strongest = int(np.argmax([concept.importance for concept in manifest_of(model).concepts]))
    run("rename", model, strongest, "suspect")
    assert run("disable", model, reviews, "suspect")["concepts"] == ["suspect"]
    answer = conceptserve.load(model).predict("The soup was stale. Our waiter was rude.")
    terms = answer.explanation.terms
    assert any(term.span for term in terms)
    assert not any(term.contribution for term in terms if term.concept_name == "suspect")

    earlier = manifest_of(model)
    run("train", family, reviews, "--from", model, "--out", models, "--checkpoints", tmp_path)
    new = manifest_of(model)
    assert new.provenance.recipe == earlier.provenance.recipe
    assert (new.concepts[strongest].name, new.concepts[strongest].disabled) == ("suspect", True)


def test_retraining_moves_between_tables_and_folders(reviews, tmp_path):
    where = {"out": tmp_path, "checkpoints": tmp_path}
    first = made_up_reviews.train("linear", reviews, group=None, **where)
    folders = class_folders(reviews, tmp_path / "folders")
    second = conceptserve_training.train("linear", folders, from_bundle=first, **where)
    frame = pd.read_csv(reviews).rename(columns={"review": "text"})
    third = conceptserve_training.train("linear", frame, label="mood", from_bundle=second, **where)
    assert [manifest_of(path).input.column for path in (second, third)] == ["", "text"]


def test_a_checkpoint_is_exported_without_its_encoder_or_any_training_text(tmp_path):
    data = made_up_reviews.write(tmp_path)
    made_up_reviews.train("protonet", data, {"episodes": 2}, out=tmp_path, checkpoints=tmp_path)
    shutil.rmtree(tmp_path / "encoder")
    (checkpoint,) = tmp_path.glob("*.safetensors")
    with pytest.raises(InvalidInputError, match="precision: got int8"):
        conceptserve_training.export(checkpoint, out=tmp_path, precision="int8")
    private = conceptserve_training.export(checkpoint, out=tmp_path, exemplars=False)
    assert not holds_training_text(private)
    run("enroll", private, "parking", *PARKING)
    assert not any(concept.exemplars for concept in manifest_of(private.parent).concepts)


@pytest.mark.parametrize("family", ["linear", "cbm", "protopnet"])
def test_no_exemplars_leaves_no_training_text(family, text_models, tmp_path):
    (checkpoint,) = (text_models.parent / "checkpoints").glob(f"{family}-*.safetensors")
    assert holds_training_text(text_models / family / "1")
    assert not holds_training_text(api.export(checkpoint, out=tmp_path, exemplars=False))


def holds_training_text(bundle):
    """Three words in a row, since a linear model's concepts are pairs."""
    data = b"".join(file.read_bytes().lower() for file in bundle.iterdir())
    return any(words in data for words in (b"the soup was", b"our waiter was", b"we came on"))


def test_an_interrupted_run_is_resumed(reviews, tmp_path, monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    where = {"out": tmp_path, "checkpoints": tmp_path, "group": None}
    with monkeypatch.context() as patch:
        patch.setattr(api, "export_bundle", interrupt)
        with pytest.raises(KeyboardInterrupt):
            made_up_reviews.train("cbm", reviews, **where)
    assert "--resume" in capsys.readouterr().err
    bundle = made_up_reviews.train("cbm", reviews, resume=True, **where)
    assert "Resuming" in capsys.readouterr().err
    assert manifest_of(bundle).metrics["test_accuracy"] > 0.7
