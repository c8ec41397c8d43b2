"""The explorer page, while the server changes, hangs or asks for a token."""

# ruff: noqa: F811

import json
import shutil
import socket

import pytest
from playwright.sync_api import expect

from browsers import answered, browser, retype, visit  # noqa: F401
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.versions import write_pin
from servers import edit_manifest, eventually, fetch, held, serving

FIRST, SECOND = "0123456789abcdef", "fedcba9876543210"
# The page's time limits are the only waits of over ten seconds. This makes them run out.
EXPIRY = """
    const limits = new Map();
    const [set, clear] = [setTimeout, clearTimeout];
    window.setTimeout = (action, wait) => {
        const id = set(wait > 10_000 ? () => {} : action, wait);
        if (wait > 10_000) limits.set(id, action);
        return id;
    };
    window.clearTimeout = (id) => (limits.delete(id), clear(id));
    window.expire = () => limits.forEach((action) => action());
"""
# Holds back the next list of models. `deliver` returns once the page has acted on it.
LATE_LIST = """async () => {
    const send = fetch;
    const reply = await send("explorer/models");
    const body = await reply.text();
    reply.text = async () => body;
    window.fetch = () => new Promise((resolve, reject) => {
        window.fetch = send;
        window.deliver = (fails) => {
            fails ? reject(new TypeError()) : resolve(reply);
            return new Promise((done) => setTimeout(done));
        };
    });
    dispatchEvent(new Event("focus"));
}"""


@pytest.fixture
def directory(directory):
    for card in directory.glob("*/card-*"):
        card.unlink()
    return directory


@pytest.fixture
def port(free_port):
    return free_port()


def listed(server):
    return {one["name"]: one for one in fetch(server, "/explorer/models").json["models"]}


def return_to(page):
    """The page checks the server when it gets focus, which saves waiting for its next check."""
    page.evaluate("dispatchEvent(new Event('focus'))")


def stop_watching(page):
    """A hidden page makes no regular checks."""
    page.evaluate("() => { Object.defineProperty(document, 'hidden', { value: true }); }")


def with_classes(bundle, prefix):
    edit_manifest(bundle, classes=[prefix + name for name in open_bundle(bundle).manifest.classes])
    return bundle


def add_version(model, version, draft):
    with_classes(shutil.copytree(model / "1", draft), f"v{version} ").rename(model / str(version))


def card_of(bundle):
    sha256 = open_bundle(bundle).sha256
    return f'<meta name="conceptserve-sha256" content="{sha256}"><h1>{sha256}</h1>'


def test_the_picker_names_the_model_that_answers_after_a_restart(visit, directory, port):
    with serving(directory / "fashion", http_port=port) as server:
        page = answered(visit(server, "fashion"))
    page.locator(".sample").last.click()
    expect(page.locator(".answer [role=alert]")).to_contain_text("be reached")
    expect(page.locator("#problem")).to_contain_text("be reached")
    with serving(directory / "penguins", http_port=port):
        expect(page.locator("#model option")).to_have_text(["penguins"])  # with no help
        expect(page.locator("#notice")).to_contain_text("“fashion”, so this page opened penguins")
        expect(answered(page).get_by_role("heading", name="A row")).to_be_visible()
        expect(page.locator("#problem")).to_be_empty()
        assert page.url.endswith("#model=penguins")


def test_an_answer_from_another_bundle_with_the_same_number_is_never_shown(visit, directory, port):
    bundle = directory / "penguins/1"
    (card := bundle.with_name("card-1.html")).write_text(card_of(bundle))
    with serving(directory, http_port=port) as server:
        page = answered(visit(server, "penguins"))
        stop_watching(page)  # or it may find the new bundle first, and replace the form in use
        page.locator("button.step").first.click()
        expect(page.locator(".details table")).to_be_visible()
        expect(link := page.get_by_role("link", name="Model card")).to_be_visible()
    concepts = json.loads((bundle / "manifest.json").read_text())["concepts"]
    for exemplar in (one for concept in concepts for one in concept["exemplars"]):
        exemplar["label"] = f"new {exemplar['label']}"
    edit_manifest(with_classes(bundle, "new "), concepts=concepts)
    with serving(directory, http_port=port):
        retype(page.locator(".input").get_by_label("body_mass_g"), "4321")
        expect(page.locator(".verdict .label")).to_contain_text("new ")
        expect(page.locator("#notice")).to_contain_text("Version 1 of penguins was replaced")
        expect(page.locator(".input").get_by_label("body_mass_g")).to_have_value("4321")
        expect(page.locator(".sample").last).to_contain_text("new ")
        page.locator("button.step").first.click()
        expect(page.locator(".details table")).to_contain_text("new ")
        expect(link).to_be_hidden()

        card.write_text(card_of(bundle))
        return_to(page)
        with page.context.expect_page() as opened:
            link.click()
        expect(opened.value.locator("h1")).to_have_text(open_bundle(bundle).sha256)


def test_an_older_card_is_judged_by_the_report_beside_it(directory):
    bundle = directory / "penguins/1"
    bundle.with_name("card-1.html").write_text("<h1>The card</h1>")
    reports = {json.dumps({"sha256": open_bundle(bundle).sha256}): 200, '{"sha256": "0"}': 404}
    with serving(directory) as server:
        for report, status in (reports | {"{": 200, "[1]": 200}).items():
            bundle.with_name("card-1.json").write_text(report)
            assert fetch(server, "/explorer/models/penguins/card").status == status
            assert listed(server)["penguins"]["hasCard"] == (status == 200)


def test_the_page_follows_a_new_version_a_rollback_and_a_new_model(visit, directory, tmp_path):
    model = directory / "penguins"

    def expect_news(is_served, news):
        eventually(lambda: is_served(listed(server)))
        return_to(page)
        expect(page.locator("#notice")).to_contain_text(news)

    with serving(directory, poll_seconds=0.05) as server:
        page = answered(visit(server, "penguins"))
        add_version(model, 2, tmp_path / "draft")
        expect_news(lambda now: now["penguins"]["version"] == 2, "moved from version 1 to 2")
        expect(page.locator(".verdict .label")).to_contain_text("v2 ")
        write_pin(model, 1)
        expect_news(lambda now: now["penguins"]["version"] == 1, "went back from version 2 to 1")
        expect(page.locator("#notice")).not_to_contain_text("now shows")  # the first line stays
        expect(page.locator("#facts")).to_contain_text("version 1")
        expect(answered(page).locator(".verdict .label")).not_to_contain_text("v2 ")
        add_version(model, 3, tmp_path / "draft")
        expect_news(lambda now: 3 in now["penguins"]["versions"], "1 stayed the default")

        edit_manifest(shutil.copytree(model / "1", tmp_path / "auks/1"), name="auks")
        (tmp_path / "auks").rename(directory / "auks")
        expect_news(lambda now: "auks" in now, "Now served: auks.")
        expect(page.locator("#model option")).to_have_text(["auks", "fashion", "penguins"])
        expect(page.locator("#model")).to_have_value("penguins")
        page.get_by_role("button", name="Dismiss").click()
        expect(page.locator("#notice")).to_be_empty()


@pytest.mark.parametrize("fails", [False, True], ids=["list", "failure"])
def test_a_check_that_ends_after_a_later_one_is_ignored(visit, directory, tmp_path, fails):
    with serving(directory, poll_seconds=0.05) as server:
        page = answered(visit(server, "penguins"))
        stop_watching(page)
        page.evaluate(LATE_LIST)
        add_version(directory / "penguins", 2, tmp_path / "draft")
        eventually(lambda: listed(server)["penguins"]["version"] == 2)
        return_to(page)
        expect(page.locator(".verdict .label")).to_contain_text("v2 ")
        page.evaluate("deliver", fails)
        assert "went back" not in page.locator("#notice").inner_text()
        assert page.locator("#problem").inner_text() == ""


def test_a_row_that_is_being_typed_is_sent_to_a_new_version(visit, directory, tmp_path):
    with serving(directory, poll_seconds=0.05) as server:
        page = answered(visit(server, "penguins"))
        stop_watching(page)
        page.evaluate("() => { window.setTimeout = () => 0; }")  # the pause in typing never ends
        retype(field := page.locator(".input").get_by_label("body_mass_g"), "4321")
        add_version(directory / "penguins", 2, tmp_path / "draft")
        eventually(lambda: listed(server)["penguins"]["version"] == 2)
        return_to(page)
        expect(page.locator(".verdict .label")).to_contain_text("v2 ")
        expect(field).to_have_value("4321")


def test_a_token_is_asked_for_when_it_is_turned_on_and_when_it_changes(
    visit, directory, tmp_path, port
):
    def enter(token):
        page.get_by_label("Token").fill(token)
        return_to(page)  # as after copying it from another window
        page.keyboard.press("Enter")

    with serving(directory, http_port=port) as server:
        page = answered(visit(server, "penguins"))
    (tokens := tmp_path / "tokens").write_text(FIRST)
    with serving(directory, http_port=port, token_file=tokens, poll_seconds=0.05):
        return_to(page)
        enter(FIRST)
        answered(page)
        tokens.write_text(SECOND)
        old = {"Authorization": f"Bearer {FIRST}"}
        eventually(lambda: fetch(server, "/v1/models", None, old).status == 401)
        # By script, since the page's own check may already have taken the form away.
        page.evaluate("document.querySelector('.input form')?.requestSubmit()")
        expect(page.locator("#problem")).to_contain_text("know that token")
        enter(SECOND)
        answered(page)
        expect(page.locator("main [role=alert]")).to_have_count(0)
        expect(page.locator("#problem")).to_be_empty()


def test_a_call_that_hangs_times_out_and_can_be_tried_again(visit, directory, monkeypatch, port):
    with serving(directory, http_port=port) as server:
        page = answered(visit(server, "fashion"))
        page.evaluate(f"() => {{ {EXPIRY} }}")
        with held(monkeypatch, "fashion") as batches:
            with page.expect_response("**/explorer/models") as checked:
                page.locator(".sample").last.click()
            checked.value.finished()
            eventually(lambda: batches)
            page.evaluate("expire()")
            expect(page.locator(".answer [role=alert]")).to_contain_text("within 15 seconds")
            page.locator(".answer").get_by_role("button", name="Try again").click()
        answered(page)

    with socket.create_server(("127.0.0.1", port)):  # it never answers
        page.get_by_role("link", name="Concepts").click()
        expect(page.locator(".concepts > li")).to_have_count(24)
        return_to(page)
        page.evaluate("expire()")
        expect(page.locator("#problem")).to_contain_text("within 15 seconds")
        expect(page.locator(".concepts .retry").first).to_be_visible()
    with serving(directory, http_port=port):
        return_to(page)
        expect(page.locator(".concepts > li:has(canvas)")).to_have_count(24)
        expect(page.locator("#problem")).to_be_empty()
