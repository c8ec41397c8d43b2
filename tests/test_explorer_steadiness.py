"""What the explorer page keeps: the answer in view, a control in its place, and the input."""

# ruff: noqa: F811

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from browsers import answered, browser, retype, upload, visit  # noqa: F401
from conceptserve.cli.demo import demo_directory
from conceptserve.inputs.images import encode_image
from servers import serving

# Whether its middle is in the window, with nothing over it.
UNCOVERED = """element => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.fixture(scope="module")
def demo():
    with serving(demo_directory()) as server:
        yield server


def top(control):
    return control.evaluate("control => control.getBoundingClientRect().top")


def assert_stays(page, control, use):
    """`use` makes a correction with the control."""
    control.evaluate("control => control.scrollIntoView({ block: 'center' })")
    control.focus()
    before = top(control)
    with page.expect_response("**/*:predict*"):
        use()
    expect(answered(page).locator(".verdict .tag")).to_have_text("corrected")
    expect(control).to_be_focused()
    assert top(control) == pytest.approx(before, abs=3)
    assert control.evaluate(UNCOVERED)


@pytest.mark.parametrize("width", [360, 1200])
def test_the_answer_its_warnings_and_undo_stay_in_view(visit, demo, width):
    page = answered(visit(demo, "penguins", width))
    page.set_viewport_size({"width": width, "height": 560})
    page.locator(".input form").evaluate("form => (form.style.paddingTop = '2000px')")  # very long
    page.locator(".input").get_by_label("sex").select_option("")
    retype(page.locator(".input").get_by_label("year"), "2030")
    page.get_by_role("button", name="Explain").click()
    expect(answered(page).locator(".unfamiliar")).to_contain_text("5% of ordinary inputs")
    shown = [page.locator(one) for one in (".verdict h2", ".unfamiliar", ".warnings li")]
    expect(shown[0]).to_be_in_viewport()
    assert all(one.evaluate(UNCOVERED) for one in shown)

    page.get_by_role("button", name="Apply th").click()
    expect(page.locator(".verdict .tag")).to_have_text("corrected")
    page.evaluate("scrollBy(0, 10_000)")
    shown += [page.locator(".verdict .tag"), page.get_by_role("button", name="Undo all")]
    assert all(one.evaluate(UNCOVERED) for one in shown)


@pytest.mark.parametrize("width", [360, 1200])
def test_a_slider_stays_where_it_is(visit, demo, width):
    page = answered(visit(demo, "fashion", width))
    name = (step := page.locator("button.step").nth(1)).locator("bdi").inner_text()
    step.click()
    slider = page.get_by_role("slider")
    for key in ("Home", "ArrowRight", "End"):
        assert_stays(page, slider, lambda key=key: page.keyboard.press(key))
        expect(step.locator("bdi")).to_have_text(name)
        assert key != "ArrowRight" or slider.input_value() == "1"


@pytest.mark.parametrize("name", ["table", "tree", "rules"])
def test_a_column_stays_where_it_is_when_its_term_goes(visit, server, name):
    page = answered(visit(server, name))
    page.locator("button.step", has_text="_mm").last.click()
    field = page.locator(".details form input").first
    for value in ("1", "9000"):
        retype(field, value)
        assert_stays(page, field, lambda: page.keyboard.press("Enter"))


def test_a_named_concept_stays_where_it_is(visit, text_models):
    with serving(text_models) as server:
        page = answered(visit(server, "cbm"))
        page.locator("button.step", has_text="food").last.click()
        for place, name in ((".details", "food"), (".named", "service")):
            choice = page.locator(place).get_by_label(name)
            for value in ("good", "bad"):
                assert_stays(page, choice, lambda c=choice, v=value: c.select_option(v))


def test_three_counterfactuals_in_turn_each_change_what_is_shown(visit, demo):
    page = answered(visit(demo, "fashion"))
    for _ in range(3):
        label = page.locator(".verdict .label").inner_text()
        changes = page.locator(".changes li").all_inner_texts()
        ends = [[float(end.split()[-1]) for end in line.split(" to ")] for line in changes]
        assert all(before != after for before, after in ends)
        assert max(abs(before - after) for before, after in ends) > 0.015
        page.get_by_role("button", name="Apply th").click()
        expect(answered(page).locator(".verdict .label")).not_to_have_text(label)


def test_more_concepts_come_where_the_reader_is(visit, demo):
    page = answered(visit(demo, "fashion"))
    page.get_by_role("link", name="Concepts").click()
    cards = page.locator(".concepts > li")
    expect(cards.locator(".gallery:not(:empty)")).to_have_count(24)
    (more := page.get_by_role("button", name="More concepts")).scroll_into_view_if_needed()
    before = top(cards.nth(23))
    more.click()
    expect(cards.locator(".gallery:not(:empty)").nth(24)).to_be_attached()
    expect(page.locator(".gallery:empty")).to_have_count(0)
    assert top(cards.nth(23)) == pytest.approx(before, abs=3)
    expect(cards.nth(24)).to_be_in_viewport()
    expect(cards.nth(24)).to_be_focused()


def test_a_row_is_kept_in_its_own_tab_until_it_is_cleared(visit, demo):
    page = answered(visit(demo, "penguins"))
    sample = (mass := page.locator(".input").get_by_label("body_mass_g")).input_value()
    retype(mass, "4321")
    page.reload()
    expect(mass).to_have_value("4321")
    other = answered(visit(demo, "penguins"))
    expect(other.locator(".input").get_by_label("body_mass_g")).to_have_value(sample)
    other.close()
    page.get_by_role("button", name="Clear").click()
    expect(mass).to_have_value("")
    expect(page.locator(".answer")).to_contain_text("Choose an input")
    page.reload()
    expect(mass).to_have_value(sample)


def test_a_text_is_kept_and_is_sent_again_only_if_it_was_sent(visit, text_models):
    with serving(text_models) as server:
        page = answered(visit(server, "linear"))
        (box := page.get_by_label("Text to explain")).fill(text := "The soup was 😀")
        page.reload()
        expect(box).to_have_value(text)
        # The panel also says this while it waits for its first answer.
        expect(page.locator(".answer:not([aria-busy=true])")).to_contain_text("Choose an input")
        box.press("Control+Enter")
        page.reload()
        expect(page.locator(".marked")).to_have_text(text)


@pytest.mark.parametrize(("side", "fits"), [(30, True), (1300, False)])
def test_a_photo_is_kept_through_a_change_of_model(visit, demo, side, fits):
    noise = np.random.default_rng(0).integers(256, size=(side, 2 * side), dtype=np.uint8)
    page = answered(visit(demo, "fashion"))
    upload(page, "noise.ppm", encode_image(Image.fromarray(noise).convert("RGB"), "PPM"))
    expect(photo := page.locator(".preview canvas[height='200']")).to_be_visible()
    expect(page.get_by_text("no room to keep this")).to_have_count(int(not fits))
    for model, title in (("penguins", "A row"), ("fashion", "A picture")):
        page.locator("#model").select_option(model)
        expect(page.get_by_role("heading", name=title)).to_be_visible()
    expect(photo).to_be_visible()
    page.reload()
    expect(answered(page).locator(".preview canvas[data-drawn]")).to_be_visible()
    expect(photo).to_have_count(int(fits))
