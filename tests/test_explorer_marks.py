"""The explorer page marks model-labelled concepts, and no others."""

# ruff: noqa: F811

import json

from playwright.sync_api import expect

from browsers import browser, in_one_browser, visit  # noqa: F401
from servers import edit_manifest, serving


@in_one_browser
def test_only_model_labelled_concepts_have_the_tag(visit, directory):
    bundle = directory / "fashion" / "1"
    concepts = json.loads((bundle / "manifest.json").read_text())["concepts"]
    edit_manifest(bundle, concepts=[one | {"model_labelled": True} for one in concepts])
    with serving(directory) as server:
        for model, is_marked in (("fashion", True), ("penguins", False)):
            page = visit(server, model)
            terms = page.locator("button.step")
            expect(terms.first).to_be_visible()
            expect(terms.get_by_text("model-labelled")).to_have_count(terms.count() * is_marked)
            page.locator("nav a", has_text="Concepts").click()
            cards = page.locator(".concepts h3")
            expect(cards.first).to_be_visible()
            expect(cards.get_by_text("model-labelled")).to_have_count(cards.count() * is_marked)
            page.close()
