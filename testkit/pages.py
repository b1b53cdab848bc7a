"""Headless Chromium fixtures, and actions on the web page."""

import csv
import io
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit.images import create_image, encode_image

XSS_MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE_VIEWPORT = {"width": 375, "height": 700}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable_names = ("chromium", "chromium-browser", "google-chrome")
    executable_path = next(filter(None, map(shutil.which, executable_names)), None)
    if not executable_path:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def page(browser):
    """Yield a page. Fail on a script error, CSP violation, external request or x-axis overflow."""
    page = browser.new_page(viewport=PHONE_VIEWPORT)
    errors = []

    def record_csp_violation(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    def record_external_request(request):
        if "//127.0.0.1" not in request.url and not request.url.startswith("data:"):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_csp_violation)
    page.on("request", record_external_request)
    yield page
    scroll_width = page.evaluate("document.documentElement.scrollWidth")
    page.close()
    assert scroll_width <= PHONE_VIEWPORT["width"]
    assert not errors


@pytest.fixture
def touch_page(browser):
    with browser.new_context(viewport=PHONE_VIEWPORT, has_touch=True, is_mobile=True) as context:
        yield context.new_page()


def upload_files(page, files):
    """Select `files`, a mapping from file name to bytes, in the file input."""
    payloads = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.set_input_files("#files", payloads)


def create_image_files(count):
    return {f"{seed}.png": encode_image(create_image(seed=seed)) for seed in range(count)}


def wait_until_done(page, expected_counts):
    expect(page.locator("#counts")).to_have_text(expected_counts)
    expect(page.locator("#state")).to_have_text("Done")


def expect_hidden(locator):
    """Assert that one element matches and is hidden. `to_be_hidden` also passes if none matches."""
    expect(locator).to_have_count(1)
    expect(locator).to_be_hidden()


def drop_path(page, path):
    """Drop `path` with native drag events, since a synthetic event cannot carry a directory."""
    drag_data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        event = {"type": event_type, "x": 100, "y": 300, "data": drag_data}
        session.send("Input.dispatchDragEvent", event)


def download_csv(page):
    with page.expect_download() as download_info:
        page.click("#download")
    return download_info.value.path().read_bytes().decode()


def parse_csv(text):
    """Return the rows with scores as floats, since their last digits depend on the batch size."""

    def parse_cell(cell):
        return float(cell) if re.fullmatch(r"-?\d\.\d+(e-\d+)?", cell) else cell

    return [[parse_cell(cell) for cell in row] for row in csv.reader(io.StringIO(text))]
