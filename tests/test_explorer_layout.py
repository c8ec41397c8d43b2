"""Where the explorer page puts long amounts, and names that are written from right to left."""

# ruff: noqa: F811

import pytest
from playwright.sync_api import expect

import loan_models
from browsers import answered, browser, visit  # noqa: F401
from servers import edit_manifest, serving

CUT_OFF = (
    "cells => cells.filter(one => one.scrollWidth > one.clientWidth).map(one => one.innerText)"
)
# Whether all of an element's text is drawn to the right of the class's name.
FOLLOWS = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const name = element.parentElement.querySelector(".label").getBoundingClientRect();
    return range.getBoundingClientRect().left >= name.right;
}"""


@pytest.mark.parametrize("width", [340, 1200])
def test_a_long_amount_fits_its_column(visit, tmp_path_factory, width):
    with serving(loan_models.trained(tmp_path_factory)[0] / "number") as server:
        page = answered(visit(server, "number", width))
        expect(page.locator(".total .amount")).to_contain_text(",")
        assert page.locator(".step .amount").evaluate_all(CUT_OFF) == []
        ends = "tracks => tracks.map(one => Math.round(one.getBoundingClientRect().right))"
        assert len(set(page.locator(".step .track").evaluate_all(ends))) == 1


def test_a_class_in_arabic_leaves_its_probability_whole(visit, directory):
    edit_manifest(directory / "penguins/1", classes=["صغير", "متوسط", "كبير"])
    with serving(directory) as server:
        page = answered(visit(server, "penguins"))
        assert page.locator(".verdict h2 .value").evaluate(FOLLOWS)
