"""The explorer page, in headless Chromium and Firefox."""

# ruff: noqa: F811

import json
from contextlib import suppress

import pytest
from PIL import Image
from playwright.sync_api import expect

import loan_models
from browsers import HOSTILE, amounts, browser, in_one_browser, retype, visit  # noqa: F401
from conceptserve import load
from conceptserve.inputs.images import encode_image
from conceptserve.server.transports.http.explorer import page_files
from servers import edit_manifest, eventually, fetch, serving


@in_one_browser
def test_every_family_shows_a_sum_that_adds_up_and_fits_a_phone(visit, server, client, name):
    page = visit(server, name, width=340)
    page.locator("button.step").first.click()
    expect(page.locator(".details .gallery > *").first).to_be_visible()
    *steps, total = amounts(page)
    assert sum(steps) == pytest.approx(total, abs=0.005 * (len(steps) + 1))
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.get_by_role("link", name="Concepts").click()
    concepts = client.get_model(name).concepts
    expect(page.locator(".concepts > li")).to_have_count(min(len(concepts), 24))
    page.get_by_label("Search").fill(concepts[-1].name.upper())
    expect(page.locator(".concepts h3").last).to_contain_text(concepts[-1].name)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_row_can_be_explained_compared_and_flipped_by_keyboard(
    visit, server, client, penguin_rows
):
    page, row = visit(server, "table"), penguin_rows[-1] | {"sex": None}
    label = page.locator(".verdict .label")
    expect(label).to_be_visible()
    for column in client.get_model("table").columns:
        field = page.locator(".input").get_by_label(column.name)
        value = row[column.name] or ""
        field.select_option(value) if column.categories else retype(field, value)
    page.keyboard.press("Enter")
    expected = client.predict("table", row, counterfactual=True)
    expect(page.locator(".total .amount")).to_have_text(f"{expected.explanation.logit:+.2f}")
    expect(page.locator(".warnings")).to_contain_text("'sex' is missing")

    page.get_by_label("Compare with").select_option("Gentoo")
    margin = client.predict("table", row, against="Gentoo").explanation.logit
    expect(page.locator(".total .amount")).to_have_text(f"{margin:+.2f}")
    page.get_by_label("Compare with").select_option("")
    expect(page.get_by_role("heading", name=f"Why {expected.label}", exact=True)).to_be_visible()

    page.locator("button.step").first.press("Enter")
    expect(page.locator("button.step").first).to_be_focused()  # although it was redrawn
    page.get_by_role("button", name="Apply th").press("Enter")
    expect(label).to_have_text(expected.counterfactual.label)
    expect(page.locator(".corrected b")).to_have_text(expected.label)
    page.get_by_role("button", name="Undo all").press("Enter")
    expect(label).to_have_text(expected.label)

    retype(page.locator(".input").get_by_label("body_mass_g"), "90000")
    page.keyboard.press("Enter")
    expect(page.locator(".unfamiliar")).to_be_visible()


def test_a_photo_shows_its_patches_and_a_bad_file_shows_an_error(
    visit, server, client, digit_files
):
    page = visit(server, "cosine")
    expect(page.locator(".verdict")).to_be_visible()
    photo = encode_image(Image.open(digit_files[-1]).resize((300, 200)))
    chooser = page.locator("input[type=file]")
    chooser.set_input_files({"name": "3.png", "mimeType": "image/png", "buffer": photo})
    terms = client.predict("cosine", photo, top_k=6).explanation.terms
    expect(page.locator("h4 .amount").first).to_have_text(f"{terms[0].contribution:+.2f}")
    expect(page.locator(".match canvas[data-drawn]")).to_have_count(4 * len(terms))
    box, zoom = terms[0].box, 400 / 300
    colour = page.locator(".match canvas").first.evaluate(
        "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]",
        [(box.x + box.width / 2) * zoom, box.y * zoom + 1],
    )
    assert colour == [255, 212, 0, 255]  # the mark, on the box's top edge

    chooser.set_input_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"notes"})
    expect(page.locator(".answer [role=alert]")).to_contain_text("expected a JPEG")
    expect(page.locator(".verdict")).to_have_count(0)


def test_correcting_named_concepts_changes_the_label(visit, server):
    page = visit(server, "cbm")
    named = page.locator(".named")
    for loop, stroke, digit in (("yes", "round", "0"), ("no", "straight", "1")):
        named.get_by_label("loop").select_option(loop)
        named.get_by_label("stroke").select_option(stroke)
        expect(page.get_by_label(f"Undo stroke: {stroke}")).to_be_visible()
        expect(page.locator(".verdict .label")).to_have_text(digit)


def test_a_tree_reads_as_its_rule(visit, server):
    names = visit(server, "tree").locator("button.step .name")
    expect(names.first).to_contain_text("if ")
    assert all(text.startswith("and ") for text in names.all_inner_texts()[1:])


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    exported = loan_models.trained(tmp_path_factory)[0]
    with serving(exported) as server:
        yield server, exported


@pytest.fixture
def explain(visit, targets):
    """Enters a row, and returns the page and the reply that it should show."""
    server, exported = targets

    def enter(name, row):
        page = visit(server, name, width=340)
        expect(page.locator(".verdict")).to_be_visible()
        for column, value in row.items():
            field = page.locator(".input").get_by_label(column)
            field.select_option(value) if isinstance(value, str) else retype(field, str(value))
        page.get_by_role("button", name="Explain").click()
        reply = load(exported / name).predict(row, top_k=6, counterfactual=True)
        logit = reply.explanation.logit
        total = f"{logit:+,.0f}" if logit > 1000 else f"{logit:+.2f}".replace("-", "−")
        expect(page.locator(".total .amount")).to_have_text(total)
        expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        return page, reply

    return enter


def test_a_decision_shows_its_threshold_reasons_and_curves(explain):
    page, reply = explain("curves", loan_models.RISKY)
    expect(page.locator(".rivals")).to_contain_text(f"threshold for bad ({reply.threshold:.1%})")
    expect(page.locator(".reasons b")).to_have_text([one.concept_name for one in reply.reasons])
    page.locator("button.step", has_text=" & ").first.click()
    expect(page.locator(".details form")).to_have_count(2)
    expect(page.locator(".details .shape rect").first).to_be_attached()
    page.get_by_role("button", name="Apply th").click()
    expect(page.locator(".verdict .label")).to_have_text("good")
    expect(page.locator(".reasons")).to_have_count(0)

    page.get_by_role("link", name="Concepts").click()
    expect(page.locator(".concepts .curve")).to_have_count(2)
    expect(page.locator(".concepts .bars", has_text="missing")).to_have_count(1)
    expect(page.locator(".concepts .bars", has_text=loan_models.HOSTILE)).to_have_count(1)
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_rule_list_shows_its_rules_and_takes_a_corrected_column(explain):
    page, reply = explain("rule-list", loan_models.RISKY | {"debts": 6, "district": "south"})
    names = page.locator("button.step .name > :first-child")
    expect(names).to_have_text([term.concept_name for term in reply.explanation.terms])
    page.locator("button.step", has_text="income").first.click()
    expect(field := page.get_by_label("Set income to")).to_have_value("12")
    retype(field, "95")
    field.press("Enter")
    expect(page.get_by_label("Undo income: 95")).to_be_visible()
    page.get_by_role("link", name="Concepts").click()
    expect(page.locator(".rules tr").last).to_contain_text("% bad")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_number_shows_its_interval(explain):
    page, reply = explain("number", loan_models.RISKY)
    expect(page.locator(".verdict h2")).to_have_text(f"loss {reply.value:,.0f}")
    expect(page.locator(".rivals")).to_contain_text(f"90% interval ({reply.interval.low:,.0f} to ")
    expect(page.locator("#facts")).to_contain_text("RMSE")
    expect(page.locator(".warnings")).to_have_count(0)


def test_several_labels_are_shown_and_each_can_be_explained(explain):
    page, reply = explain("labels", loan_models.RISKY)
    expect(page.locator(".verdict .label")).to_have_text(list(reply.labels))
    assert len(reply.labels) == 2
    page.get_by_role("combobox", name="Label").select_option(other := reply.labels[1])
    expect(page.get_by_role("heading", name=f"Why {other}")).to_be_visible()
    page.get_by_role("button", name="Apply th").click()
    expect(page.get_by_role("heading", name=f"Why not {other}")).to_be_visible()


def test_names_from_the_data_are_escaped(visit, bundle_copy):
    bundle = bundle_copy("table")
    manifest = json.loads((bundle / "manifest.json").read_text())
    concepts = [one | {"name": HOSTILE + one["name"]} for one in manifest["concepts"]]
    edit_manifest(
        bundle, classes=[HOSTILE + name for name in manifest["classes"]], concepts=concepts
    )
    with serving(bundle) as server:
        page = visit(server, "table")
        expect(page.locator(".verdict .label")).to_contain_text(HOSTILE)
        page.locator("button.step").first.click()
        expect(page.locator(".details table")).to_be_visible()
        assert page.locator("main img").count() == 0


def test_a_token_is_asked_for_and_the_card_opens_with_or_without_one(
    browser, visit, directory, tmp_path
):
    (directory / "fashion/card-1.html").write_text("<h1>The card</h1>")
    (tmp_path / "tokens").write_text(token := "0123456789abcdef")
    with serving(directory) as server:
        page = visit(server, "fashion")
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Model card").click()
        expect(opened.value.locator("h1")).to_have_text("The card")
        policy = fetch(server, "/explorer/models/fashion/card").headers["Content-Security-Policy"]
        assert "sandbox" in policy
        (directory / "penguins/card-1.html").unlink(missing_ok=True)
        (directory / "penguins/card-1.html").symlink_to(tmp_path / "tokens")
        assert fetch(server, "/explorer/models/penguins/card").status == 404
    with serving(directory, token_file=tmp_path / "tokens") as server:
        page = visit(server, "fashion")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text("know that token")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Model card").click()

        def saved():
            with suppress(FileNotFoundError):  # a download is renamed when it is complete
                return [file.read_text() for file in browser.downloads.iterdir()]

        eventually(lambda: saved() == ["<h1>The card</h1>"])


def test_the_page_is_small_and_has_a_strict_content_security_policy(server):
    assert sum(len(body) for body, _ in page_files().values()) < 200_000
    policy = fetch(server, "/").headers["Content-Security-Policy"]
    assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
