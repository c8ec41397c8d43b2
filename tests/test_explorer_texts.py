"""Text models in the explorer page, in headless Chromium and Firefox."""

# ruff: noqa: F811

import json
import shutil

import pytest
from playwright.sync_api import expect

from browsers import HOSTILE, amounts, answered, browser, visit  # noqa: F401
from conceptserve import load
from conceptserve.inputs.raw import RawInput
from servers import edit_manifest, serving

REVIEW = "The soup was stale. We sat down. Our waiter was friendly."
AWKWARD = {
    "emoji": "👩‍👩‍👧 🇯🇵 😀 The soup was stale. 👍🏽 Our waiter was friendly.",
    "accents": "Cafe\u0301 de\u0301ja\u0300 vu. The cre\u0300me bru\u0302le\u0301e was superb.",
    "cjk": "𠮷野家で食べた。The soup was stale. 服务很好 Our waiter was rude.",
    "right to left": "كان الحساء لذيذا The soup was stale. המלצר היה נחמד Our waiter was rude.",
    "markup": f"{HOSTILE} The soup was <b>stale</b>. &amp; </mark> Our waiter was rude.",
}
# What the page marks for each term, joined in reading order.
PASSAGES = """marks => {
    const found = {};
    for (const mark of marks)
        for (const id of mark.dataset.terms.split(" "))
            found[id] = (found[id] ?? "") + mark.textContent;
    return found;
}"""


@pytest.fixture(scope="module")
def text_server(text_models):
    with serving(text_models) as server:
        yield server


@pytest.fixture
def opened(visit, text_server):
    def open_model(name, width=1200, server=text_server):
        page = visit(server, name, width)
        expect(page.locator(".verdict")).to_be_visible()
        return page

    return open_model


@pytest.fixture
def terms_of(text_models):
    def terms(name, text, top_k=6):
        reply = load(text_models / name).predict(RawInput("text", text), top_k=top_k)
        return reply.explanation.terms

    return terms


def send(page, text):
    page.get_by_label("Text to explain").fill(text)
    with page.expect_response("**/*:predict*"):
        page.keyboard.press("Control+Enter")
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")


def pick(page, data, name="review.txt"):
    file = {"name": name, "mimeType": "text/plain", "buffer": data}
    page.locator("input[type=file]").set_input_files(file)


def passage(text, term):
    return text[term.span.start : term.span.end]


def assert_marks(page, text, terms):
    expected = {str(term.concept_id): passage(text, term) for term in terms if term.span}
    assert expected
    assert page.locator(".marked mark").evaluate_all(PASSAGES) == expected


@pytest.mark.parametrize("family", ["linear", "cbm", "protopnet", "protonet"])
def test_every_family_explains_a_sample_and_shows_its_examples_on_a_phone(opened, family):
    page = opened(family, width=340)
    page.locator(".sample").last.click()
    expect(page.locator(".marked")).to_have_text(page.get_by_label("Text to explain").input_value())
    page.locator("button.step").first.click()
    expect(page.locator(".details .gallery .excerpt").first).to_be_visible()
    *steps, total = amounts(page)
    assert sum(steps) == pytest.approx(total, abs=0.005 * (len(steps) + 1))
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.get_by_role("link", name="Concepts").click()
    expect(page.locator(".concepts .excerpt").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


@pytest.mark.parametrize("family", ["linear", "protopnet"])
def test_the_marks_are_the_servers_passages_in_any_script(opened, terms_of, family):
    page = opened(family)
    for text in AWKWARD.values():
        send(page, text)
        assert page.locator(".marked").text_content() == text
        assert_marks(page, text, terms_of(family, text))
        assert page.locator("main img, .marked b").count() == 0


def test_a_file_keeps_its_line_ends_until_it_is_edited(opened, terms_of):
    page, text = opened("linear"), "😀\r\n\r\nThe soup was stale.\r\nOur waiter was rude.\r\n"
    pick(page, text.encode("utf-8-sig"))
    expect(page.locator(".marked")).to_contain_text("😀")
    assert page.locator(".marked").text_content() == text
    assert_marks(page, text, terms_of("linear", text))
    with page.expect_response("**/*:predict*"):
        page.get_by_role("button", name="Explain").click()
    assert answered(page).locator(".marked").text_content() == text
    assert_marks(page, text, terms_of("linear", text))

    edited = text.replace("\r", "") + "Careless staff."
    send(page, edited)
    assert_marks(page, edited, terms_of("linear", edited))


def test_a_file_can_be_dropped(opened):
    page = opened("linear")
    dropped = page.evaluate_handle("""() => {
        const transfer = new DataTransfer();
        transfer.items.add(new File(["A dropped soup."], "a.txt"));
        return transfer;
    }""")
    page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
    expect(page.locator(".marked")).to_have_text("A dropped soup.")


def test_bad_texts_and_files_get_clear_errors(opened):
    page = opened("linear")
    send(page, "")
    expect(page.locator(".answer [role=alert]")).to_contain_text("got an empty text")
    expect(page.locator(".verdict")).to_have_count(0)
    send(page, "😀" + "soup " * 20_000)
    expect(page.locator(".over")).to_have_text("100,001 of 100,000 characters")
    expect(page.locator(".answer [role=alert]")).to_contain_text("expected at most 100,000")

    pick(page, "crème".encode("latin-1"), name=f"{HOSTILE}.txt")
    expect(page.locator(".input [role=alert]")).to_contain_text(f"{HOSTILE}.txt can")
    pick(page, b"soup " * 100_000)
    expect(page.locator(".input [role=alert]")).to_contain_text("has 500,000 bytes")
    send(page, REVIEW)
    expect(page.locator("main [role=alert]")).to_have_count(0)


def test_terms_and_overlapping_passages_light_each_other_up(opened, terms_of):
    page = opened("linear")
    send(page, REVIEW)
    terms, steps = terms_of("linear", REVIEW), page.locator("button.step")
    for reach in ("hover", "focus"):
        for rank, term in enumerate(terms):
            getattr(steps.nth(rank), reach)()
            # It waits for every mark, since the last term's may still be lit and be among them.
            own = f"[data-terms~='{term.concept_id}']"
            expect(page.locator(f"mark{own}:not(.lit), mark.lit:not({own})")).to_have_count(0)
            expect(page.locator("mark.lit").first).to_be_visible()
            assert "".join(page.locator("mark.lit").all_text_contents()) == passage(REVIEW, term)
        page.mouse.move(0, 0)  # or it lights a term again whenever the page is laid out

    marks = page.locator(".marked mark[data-terms*=' ']")
    ids = marks.first.get_attribute("data-terms").split()
    names = [term.concept_name for term in terms if str(term.concept_id) in ids]
    marks.first.focus()
    expect(page.locator(".step.lit bdi")).to_have_text(names)
    for name in names:
        page.keyboard.press("Enter")
        expect(page.locator(".step[aria-expanded=true] bdi")).to_have_text(name)
    page.keyboard.press("Space")
    expect(page.locator(".details")).to_have_count(0)


def test_a_passage_is_marked_for_or_against_by_the_sum_of_its_terms(opened, terms_of):
    page = opened("linear")
    send(page, REVIEW)
    for _ in range(2):
        page.get_by_role("button", name="More terms").click()
        answered(page)  # until it is drawn again, the button asks for the same number
    terms = terms_of("linear", REVIEW, top_k=26)
    expect(page.locator("button.step")).to_have_count(len(terms))
    amount, sides = {str(term.concept_id): term.contribution for term in terms}, set()
    for mark in page.locator(".marked mark").all():
        total = sum(amount[one] for one in mark.get_attribute("data-terms").split())
        sides.add(side := "against" if total < 0 else "for")
        expect(mark).to_contain_class(side)
    assert sides == {"for", "against"}


def test_a_long_text_is_folded_between_its_passages(opened, terms_of):
    page, filler = opened("linear"), "Lorem 😀 ipsum dolor\n" * 500
    text = f"{filler}The soup was stale. {filler}Our waiter was rude. {filler}"
    pick(page, text.encode())  # far faster than typing it
    expect(page.locator(".marked")).to_contain_text("Lorem")
    assert_marks(page, text, terms_of("linear", text))
    assert len(page.locator(".marked").text_content()) < 2000
    page.locator(".marked mark").last.click()
    expect(page.locator(".details")).to_be_visible()
    expect(page.locator(".marked mark").last).to_be_in_viewport()
    while (folds := page.locator(".fold")).count():
        folds.first.click()
    assert page.locator(".marked").text_content() == text
    page.locator("button.step").first.hover()
    expect(page.locator("mark.lit").first).to_be_in_viewport()


def test_a_prototype_shows_both_phrases(opened, terms_of, text_models):
    page, text = opened("protopnet"), AWKWARD["emoji"]
    send(page, text)
    concepts, expected = manifest_of(text_models / "protopnet")["concepts"], []
    for term in terms_of("protopnet", text):
        source = concepts[term.concept_id]["exemplars"][0]
        expected += [passage(text, term), source["text"][slice(*source["span"])]]
    expect(page.locator(".phrases mark")).to_have_text(expected)


def test_a_centroid_shows_its_nearest_example(opened, terms_of, text_models):
    page = opened("protonet")
    send(page, REVIEW)
    term = terms_of("protonet", REVIEW)[0]
    exemplars = manifest_of(text_models / "protonet")["concepts"][term.concept_id]["exemplars"]
    shown = page.locator("section", has_text="The nearest example").locator(".excerpt")
    expect(shown.first).to_have_text(exemplars[term.nearest_exemplar]["text"])


def test_a_named_concept_shows_its_passage_and_can_be_corrected(opened, terms_of):
    page = opened("cbm")
    send(page, REVIEW)
    term = next(one for one in terms_of("cbm", REVIEW) if one.concept_name.startswith("service"))
    service = page.locator(".named > div", has=page.get_by_text("service"))
    expect(service.locator("mark")).to_have_text(passage(REVIEW, term))
    for value, label in (("good", "happy"), ("bad", "unhappy")):
        for name in ("food", "service"):
            page.locator(".named").get_by_label(name).select_option(value)
            expect(page.get_by_label(f"Undo {name}: {value}")).to_be_visible()
        expect(page.locator(".verdict .label")).to_have_text(label)
    expect(page.locator(".answer mark")).to_have_count(0)  # the text no longer decides


def manifest_of(model):
    return json.loads((model / "1/manifest.json").read_text())


def with_exemplars(model, folder, exemplars):
    bundle = shutil.copytree(model / "1", folder / model.name / "1")
    concepts = [one | {"exemplars": exemplars} for one in manifest_of(model)["concepts"]]
    edit_manifest(bundle, concepts=concepts)
    return folder


def test_an_exemplar_stays_text_and_only_those_on_the_page_are_fetched(
    opened, text_models, tmp_path
):
    text = f"😀😀 {HOSTILE} <i>soup</i>"
    exemplar = {"text": text, "span": [3, 3 + len(HOSTILE)], "label": HOSTILE, "activation": 1}
    with serving(with_exemplars(text_models / "linear", tmp_path, [exemplar])) as server:
        page, fetched = opened("linear", server=server), []
        expect(page.locator(".sample").last).to_have_text(text)
        page.on("request", lambda request: fetched.append(request.url))
        page.get_by_role("link", name="Concepts").click()
        expect(page.locator(".concepts mark")).to_have_text([HOSTILE] * 24)
        assert page.locator("main img, .excerpt i").count() == 0
        assert sum("/concepts/" in url for url in fetched) == 24


def test_a_model_without_exemplars_still_explains(visit, text_models, tmp_path):
    with serving(with_exemplars(text_models / "protopnet", tmp_path, [])) as server:
        page = visit(server, "protopnet")
        send(page, REVIEW)
        expect(page.locator(".phrases").first).to_contain_text("keeps no examples")
        expect(page.locator(".sample")).to_have_count(0)
