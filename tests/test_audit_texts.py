"""The audit of text models: deleting passages, comparing rewrites, and quoting on the card."""

import csv
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser
from itertools import permutations

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import conceptserve_training
import made_up_reviews
from conceptserve import ConceptServeError, InvalidInputError, load
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.app import app
from conceptserve.inputs.texts import TextReader
from conceptserve_training.audit.deletion import passages_like
from conceptserve_training.audit.intervals import clustered_estimate
from conceptserve_training.families.linear.words import WordLinear
from conceptserve_training.inputs.texts.kind import TextKind
from conftest import TEXT_MODELS
from json_reports import run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.highlighted, self.text, self._is_marked = [], [], "", False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._is_marked = ("class", "highlighted") in attributes

    def handle_data(self, data):
        self.text += data
        self.highlighted += [data] * self._is_marked
        self._is_marked = False


@pytest.fixture
def audit(tmp_path):
    def report(bundle, data, *options):
        return run("audit", bundle, data, "--split=all", "--out", tmp_path / "card.html", *options)

    return report


@pytest.fixture
def train(tmp_path):
    def bundle(family, data, **options):
        where = {"out": tmp_path / "exported", "checkpoints": tmp_path / "checkpoints"}
        made_up_reviews.train(family, data, **where, **options)
        return tmp_path / "exported" / family

    return bundle


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def levels(report):
    return {finding["check"]: finding["level"] for finding in report["findings"]}


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_each_family_gets_a_card_with_texts(audit, text_models, reviews, family, tmp_path):
    report = audit(text_models / family, reviews, "--protected", "stars")
    page, has_passages = Page(tmp_path / "card.html"), family != "protonet"
    assert "We came on Sunday." in page.text
    assert bool(report["deletion"]) == bool(page.highlighted) == has_passages
    assert ("deletion" in report["left_out"]) != has_passages
    assert "comparison" in report["left_out"]
    assert all(reason in page.text for reason in report["left_out"].values())
    assert bool(report["rewrites"]) == (family == "cbm")
    assert "deletion" not in levels(report)
    assert "We came on Sunday" not in (tmp_path / "card.json").read_text()


def test_a_deletion_is_what_a_caller_would_see(audit, text_models, reviews):
    gate = "deletion.answer.difference.low>0"
    report, model = (
        audit(text_models / "cbm", reviews, "--require", gate),
        load(text_models / "cbm"),
    )
    rows = read_rows(reviews)
    order = np.random.default_rng(0).permutation(len(rows))
    assert report["deletion"]["examples"] > 280  # bad food too, which is a low "food=good"
    assert report["deletion"]["shown"]
    for one in report["deletion"]["shown"]:
        text = rows[order[one["example"]]]["review"]
        whole = model.predict(text)
        (span,) = (t.span for t in whole.explanation.terms if t.concept_id == one["concept"])
        assert [span.start, span.end] == one["highlighted"]
        for which in ("highlighted", "random"):
            start, end = one[which]
            rest = probabilities(model.predict(f"{text[:start]} {text[end:]}"))
            drop = whole.probability - rest[whole.label]
            assert one[f"{which}_drop"] == pytest.approx(drop, abs=1e-4)


def test_a_model_that_highlights_the_wrong_words_fails(audit, train, reviews, monkeypatch):
    right = WordLinear.evidence

    def always_the_first_word(self, x):
        evidence = right(self, x)
        return replace(evidence, token_spans=torch.zeros_like(evidence.token_spans))

    monkeypatch.setattr(WordLinear, "evidence", always_the_first_word)
    bundle = train("linear", reviews)
    report = audit(bundle, reviews)
    assert levels(report)["deletion"] == "problem"
    assert report["deletion"]["activation"]["matters_more"]["high"] < 0.5
    with pytest.raises(ConceptServeError, match=r"deletion\.answer\.matters_more\.value is"):
        audit(bundle, reviews, "--require", "deletion.answer.matters_more.value>=0.5")


@pytest.mark.parametrize(
    ("text", "passage", "others"),
    [
        ("The soup, I think, was stale.", "was stale.", ["The soup", "soup, I", "I think"]),
        ("😀 crème\r\nbrûlée", "crème", ["😀", "brûlée"]),
        ("汤很好喝", "好喝", ["汤很"]),
        ("Good soup!", "!", ["Good", "soup"]),
        ("The soup was stale", "soup was", []),
    ],
)
def test_a_random_passage_has_as_many_words(text_models, text, passage, others):
    tokens = TextReader(open_bundle(text_models / "cbm").manifest.input).read(text)
    start = text.index(passage)
    found, _ = passages_like(tokens, (start, start + len(passage)))
    assert [text[start:end] for start, end in found] == others


def test_texts_of_one_word_are_not_judged(audit, text_models, tmp_path):
    rows = [{"review": "delicious", "mood": "happy"}, {"review": "stale", "mood": "unhappy"}]
    report = audit(text_models / "linear", write_rows(tmp_path / "short.csv", rows))
    assert report["deletion"] is None
    assert "room for another" in report["left_out"]["deletion"]


def test_a_number_moves_towards_the_bias(audit, train, reviews):
    report = audit(train("linear", reviews, label="stars", task="regression"), reviews)
    assert report["deletion"]["examples"] > 250  # low ratings too
    assert report["deletion"]["answer"]["difference"]["low"] > 0


def test_markup_stays_text_and_highlights_count_code_points(audit, train, reviews, tmp_path):
    before = "😀😀 <script>&amp;</script>\r\n"
    rows = [row | {"review": before + row["review"]} for row in read_rows(reviews)]
    data = write_rows(tmp_path / "markup.csv", rows)
    audit(train("linear", data), data)
    page = Page(tmp_path / "card.html")
    assert "script" not in page.tags
    assert "<script>&amp;</script>" in page.text
    assert {"rude", "friendly"} <= set(page.highlighted)


def test_a_model_without_exemplars_shows_no_text(audit, train, reviews, tmp_path):
    report = audit(train("linear", reviews, exemplars=False), reviews)
    page = Page(tmp_path / "card.html")
    assert (report["deletion"]["examples"], report["deletion"]["shown"]) == (300, [])
    assert not page.highlighted
    assert not any(sentence in page.text for sentence in made_up_reviews.FILLERS)


def test_a_long_gallery_is_cut(audit, text_models, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(TextKind, "gallery_sizes", (2, 5))
    entries = audit(text_models / "linear", reviews)["gallery"]["entries"]
    page = Page(tmp_path / "card.html")
    assert page.tags.count("h3") == 5
    assert f"the first 5 of {len(entries)}" in page.text


def probabilities(prediction):
    return {one.label: one.probability for one in prediction.classes}


def test_rewrites_agree_with_the_servers_own_corrections(audit, train, reviews):
    bundle, groups = train("cbm", reviews, label="stars"), defaultdict(list)
    model, stars = load(bundle), np.arange(1, 6)
    for row in read_rows(reviews):
        groups[row["original"]].append(row)

    def answer(row, **options):
        found = probabilities(model.predict(row["review"], **options))
        return np.array([found[str(star)] for star in stars])

    errors, sizes, agrees = [], [], []
    for first, second in (pair for rows in groups.values() for pair in permutations(rows, 2)):
        if first["food"] != second["food"] and first["service"] == second["service"]:
            before, after = answer(first), answer(second)
            corrected = answer(first, interventions={"food": second["food"]})
            errors.append(np.linalg.norm(corrected - after))
            sizes.append(np.linalg.norm(after - before))
            if change := int(second["stars"]) - int(first["stars"]):
                agrees.append(change * (corrected - before) @ stars > 0)
    report = audit(bundle, reviews, "--require", "rewrites.overall.error_removed.low>0")
    food = report["rewrites"]["concepts"]["food"]
    assert food["pairs"] == len(errors)
    keys = "error", "error_of_no_change", "label_direction"
    expected = list(map(np.mean, (errors, sizes, agrees)))
    assert [food[key]["value"] for key in keys] == pytest.approx(expected, abs=1e-4)


def test_rewrites_work_for_a_table_and_a_number(audit, tmp_path):
    random, rows = np.random.default_rng(0), []
    for house in range(100):
        noise = random.normal(size=2) / 10
        for large, new in ((0, 0), (1, 0), (0, 1)):
            cells = {"area": large + noise[0], "age": noise[1] - new, "large": large, "new": new}
            rows.append(cells | {"price": 100 + 50 * large + 20 * new, "house": house})
    data = write_rows(tmp_path / "houses.csv", rows)
    options = {"name": "houses", "label": "price", "task": "regression", "group": "house"}
    where = {"out": tmp_path / "exported", "checkpoints": tmp_path / "checkpoints"}
    settings = {"concepts": ["large", "new"]}
    conceptserve_training.train("cbm", data, settings=settings, **options, **where)
    large = audit(tmp_path / "exported/houses", data, "--effort=0.05")["rewrites"]["concepts"][
        "large"
    ]
    assert (large["pairs"], large["label_direction"]["value"]) == (200, 1)
    assert large["error_of_no_change"]["value"] == pytest.approx(50, rel=0.2)
    assert large["error"]["value"] < 10


def test_the_column_of_rewrites_can_be_named(audit, text_models, reviews, tmp_path):
    rows = [row | {"line": line} for line, row in enumerate(read_rows(reviews))]
    for row in rows:
        row["source"] = row.pop("original")
    data, cbm = write_rows(tmp_path / "renamed.csv", rows), text_models / "cbm"
    assert audit(cbm, data)["rewrites"] is None
    assert "no two examples" in audit(cbm, data, "--rewrites=line")["left_out"]["rewrites"]
    arguments = ["audit", cbm, data, "--rewrites=Source", "--out", tmp_path]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert "rewrites that 'source' links" in printed
    assert "highlighted matters more" in printed
    for bundle, column, message in (
        (cbm, "sorce", "--rewrites: got 'sorce'; expected a column"),
        (cbm, "s*", "expected one column"),
        (text_models / "linear", "source", "no named concepts"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            audit(bundle, data, "--rewrites", column)


@pytest.mark.parametrize("values", [np.arange(40.0), np.arange(40) % 3 == 0])
def test_copies_within_a_group_do_not_narrow_an_interval(values):
    once = clustered_estimate(values, np.arange(40))
    often = clustered_estimate(values.repeat(9), np.arange(40).repeat(9))
    assert (often.low, often.high) == pytest.approx((once.low, once.high))
    assert once.low < values.mean() < once.high


def test_an_interval_stays_within_what_is_possible():
    cosine = clustered_estimate(np.array([1.0, 1.0, -1.0]), np.arange(3), least=-1, most=1)
    assert (cosine.low, cosine.value, cosine.high) == pytest.approx((-1, 1 / 3, 1))


def test_a_rare_word_is_no_proxy_for_a_small_group(audit, train, reviews, tmp_path):
    rows = [row | {"writer": "guest"} for row in read_rows(reviews)]
    for row in rows[::100]:
        row["review"] += " Marvellous."
    rows[0]["writer"] = "critic"
    data = write_rows(tmp_path / "writers.csv", rows)
    bundle = train("linear", data, group=None, settings={"test_fraction": 0})
    assert "marvellous" in {one.name for one in open_bundle(bundle).manifest.concepts}
    assert "proxies" not in levels(audit(bundle, data, "--protected", "writer"))
