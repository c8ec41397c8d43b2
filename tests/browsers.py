"""Headless Chromium and Firefox, for the explorer's tests. A test runs in both by default."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

HOSTILE = '<img src=x onerror="document.title=1">'

_PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "chrome"),
    "firefox": ("firefox-esr", "firefox"),
}
_QUIET_CHROMIUM = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
# Playwright already turns off Firefox's updates, health reports and safe browsing.
_QUIET_FIREFOX = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
}
# Chromium logs these itself, and the tests cause them on purpose.
_FAILED_CALLS = ("status of 4", "status of 503", "net::ERR_")

expect.set_options(timeout=30_000)

# For what depends on the model and not on the browser. Firefox is about twice as slow to drive.
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=list(_PROGRAMS))
def browser(request, tmp_path_factory):
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS[request.param])), None)):
        pytest.skip(f"no {request.param} is on PATH")
    with sync_playwright() as playwright:
        downloads = tmp_path_factory.mktemp("downloads")
        launched = launch(playwright, request.param, program, downloads)
        launched.downloads = downloads  # Playwright reports none from Firefox, so tests look here
        yield launched


def launch(playwright, name, program, downloads):
    options = {"executable_path": program, "downloads_path": downloads}
    if name == "chromium":
        return playwright.chromium.launch(args=_QUIET_CHROMIUM, **options)
    folder = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    # From 1.65, Playwright sends a command that Firefox ESR 153 doesn't know.
    return playwright.firefox.launch(
        channel="moz-firefox",  # a stock Firefox, driven by WebDriver BiDi
        firefox_user_prefs=_QUIET_FIREFOX | folder,
        # Without this, a release build ignores services.settings.server.
        env=os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
        **options,
    )


@pytest.fixture
def visit(browser):
    """Opens a model's page. Any script error, broken policy or other host fails the test."""
    context, faults = browser.new_context(), []

    def note_line(line):
        if not any(words in line.text for words in _FAILED_CALLS):
            faults.append(line.text)

    def open_page(server, model, width=1200):
        def note_request(request):
            if urlsplit(request.url.removeprefix("blob:")).netloc != urlsplit(server.http).netloc:
                faults.append(request.url)

        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note_line)
        page.on("request", note_request)
        page.goto(f"{server.http}/#model={model}")
        return page

    yield open_page
    context.close()
    assert faults == []


def answered(page):
    """Waits until the page shows a whole answer, and is asking for no other."""
    # Examples come later, in any order, and move whatever is below them.
    whole = ":not(:has(:is(.match, .gallery, .phrases):empty))"
    expect(page.locator(f".answer[aria-busy=false]{whole} .verdict")).to_be_visible()
    return page


def retype(field, text):
    """In Firefox, Playwright's `fill` adds to a number that is already there."""
    field.clear()
    field.fill(text)


def upload(page, name, content):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.locator("input[type=file]").set_input_files(file)


def amounts(page):
    texts = page.locator(".step .amount").all_inner_texts()
    return [float(text.replace("−", "-").replace(",", "")) for text in texts]
