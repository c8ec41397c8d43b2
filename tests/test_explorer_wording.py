"""How classes, columns and absent concepts read, in the explorer page and in the terminal."""

# ruff: noqa: F811

import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import loan_models
from browsers import answered, browser, retype, upload, visit  # noqa: F401
from conceptserve import load
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.app import app
from conceptserve_training.revise.renaming import rename
from servers import edit_manifest, serving


@pytest.fixture
def cells(bundle_copy):
    """A cbm whose classes are numbers, with the concepts cell_size=round and so on."""
    bundle = bundle_copy("cbm")
    edit_manifest(bundle, label_column="quality")
    return rename(bundle, [("stroke", "cell_size")], None)


def test_absent_concepts_and_numbered_classes_read_as_words(visit, cells, digit_files):
    with serving(cells.parent) as server:
        page = answered(visit(server, "cbm"))
        upload(page, "zero.png", digit_files[0].read_bytes())
        expect(page.locator(".verdict h2")).to_have_text(re.compile(r"^quality 0, [\d.>]+%$"))
        expect(page.locator(".rivals li").first).to_have_text(re.compile(r"^quality \d \("))
        expect(page.get_by_role("heading", name="Why quality 0")).to_be_visible()
        expect(page.locator(".sample").last).to_have_attribute("title", re.compile("^quality"))

        page.locator(".named").get_by_label("loop").select_option("no")
        page.locator(".named").get_by_label("cell_size").select_option("zigzag")
        expect(page.locator(".corrected b")).to_have_text("quality 0")
        for words in ("cell size is not round", "cell size is zigzag", "loop: absent"):
            expect(page.locator("button.step", has_text=words)).to_contain_text("100% likely")
        page.locator("button.step", has_text="is not round").click()
        expect(page.locator(".details")).to_contain_text("examples where cell size is round")
        assert "cell_size=" not in page.locator(".answer").inner_text()

        page.get_by_role("link", name="Concepts").click()
        for query, count in (("Cell size", 3), ("cell size is round", 1), ("cell_size=round", 1)):
            page.get_by_label("Search").fill(query)
            expect(page.locator(".concepts h3")).to_contain_text(["cell_size="] * count)
            expect(page.locator(".concepts h3")).to_have_count(count)


def test_the_terminal_and_notebooks_use_the_same_words(cells, digit_files):
    command = ["predict", str(cells), str(digit_files[0]), "--set", "cell_size=round"]
    reply = load(cells).predict(digit_files[0], interventions={"cell_size": "round"})
    for shown in (CliRunner().invoke(app, command).output, reply._repr_html_()):
        for words in ("class 0, ", "cell size is round", "cell size is not zigzag"):
            assert words in shown
        assert not re.search(r"\b0% likely|cell_size=", shown)
    terms = {term.concept_name: term.value for term in reply.explanation.terms}
    assert terms["cell_size=zigzag"] == "0% likely"


def test_a_renamed_column_has_one_name(visit, tmp_path, tmp_path_factory):
    model = shutil.copytree(
        loan_models.trained(tmp_path_factory)[0] / "curves", tmp_path / "curves"
    )
    rename(model / "1", [("debts", "loans held"), ("income", "pay")], None)

    def assert_one_name():
        expect(page.locator(".gallery:empty")).to_have_count(0)
        text = page.locator("main").text_content()
        assert ("loans held" in text, re.findall("debts|income", text)) == (True, [])

    with serving(model) as server:
        page = answered(visit(server, "curves"))
        retype(page.locator(".input").get_by_label("loans held"), "")
        expect(page.locator(".warnings")).to_contain_text("'loans held' is missing")
        retype(page.locator(".input").get_by_label("loans held"), "1")
        expect(page.locator(".warnings")).to_have_count(0)
        page.locator("button.step", has_text="loans held & home").click()
        retype(page.get_by_label("Set loans held to"), "9")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Undo loans held: 9")).to_be_visible()
        assert_one_name()
        page.get_by_role("link", name="Concepts").click()
        expect(page.locator(".concepts .curve")).to_have_count(2)
        assert_one_name()
        page.get_by_label("Search").fill("income")
        expect(page.locator(".concepts h3")).to_have_text(["pay"])


def test_a_value_that_begins_with_not_is_not_denied_twice(visit, text_models):
    with serving(text_models / "cbm") as server:
        page = answered(visit(server, "cbm"))
        page.locator(".named").get_by_label("service").select_option("good")
        expect(page.get_by_label("Undo service: good")).to_be_visible()
        expect(page.locator("button.step", has_text="mentioned")).to_contain_text(
            "service is mentioned 100% likely"
        )


def test_a_word_is_present_or_absent(visit, text_models):
    with serving(text_models / "linear") as server:
        page = answered(visit(server, "linear"))
        expect(page.locator("button.step .value").first).to_have_text("present")
        expect(page.locator(".changes li").first).to_contain_text(
            re.compile("from (absent to present|present to absent)")
        )
        page.get_by_role("button", name="Apply th").click()
        expect(page.locator(".chip").first).to_contain_text(re.compile(": (absent|present)"))


def test_a_number_among_the_examples_says_what_it_is(visit, tmp_path, tmp_path_factory):
    exported = loan_models.trained(tmp_path_factory)[0]
    shutil.copytree(exported / "number", tmp_path / "number")
    graded = shutil.copytree(exported / "curves", tmp_path / "curves") / "1"
    target = open_bundle(graded).manifest.target.model_dump(mode="json") | {"positive": "1"}
    edit_manifest(graded, classes=["1", "2"], target=target)
    with serving(tmp_path) as server:
        page = answered(visit(server, "number"))
        expect(page.get_by_text("Seen in training, with their loss")).to_be_visible()
        page.locator("button.step").first.click()
        expect(page.locator(".details th").first).to_have_text("loss")

        page = answered(visit(server, "curves"))
        expect(page.locator("#facts")).to_contain_text("predicts status 1 from a probability of")
        page.locator("button.step").first.click()
        expect(page.locator(".shape")).to_contain_text("Added to log-odds of status 1")


def test_a_training_sample_that_is_flagged_says_how_common_that_is(visit, directory):
    bundle = directory / "fashion/1"
    threshold = json.loads((bundle / "manifest.json").read_text())["novelty_threshold"]
    edit_manifest(bundle, novelty_threshold=threshold / 1000)
    with serving(directory) as server:
        page = answered(visit(server, "fashion"))
        page.locator(".sample").last.click()
        expect(answered(page).locator(".unfamiliar")).to_contain_text("5% of ordinary inputs")
