"""What a user does in the console."""

import json
import re

import pytest

from tests.harness import request

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect
expect.set_options(timeout=60_000)


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def open_tab(page, label):
    page.get_by_role("link", name=label, exact=True).click()


def editor(page):
    return page.get_by_label("Request", exact=True)


def send(page, inputs=None):
    expect(editor(page)).to_have_value(re.compile("inputs"))
    if inputs:
        editor(page).fill(json.dumps(request(inputs)))
    press(page, "Send")


def pick(page, filename, content):
    page.set_input_files(
        "#file", {"name": filename, "mimeType": "application/octet-stream", "buffer": content}
    )
    press(page, "Upload")


def answer(page, label):
    page.locator("#question-dialog[open]").get_by_role("button", name=label, exact=True).click()


def drop(page, *paths):
    """Drops real files and folders, which a script in the page cannot make."""
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 20, "data": data})


def after_a_poll(page):
    """Returns once the page has shown the answer to a poll that began after this call."""
    for _ in range(2):
        page.wait_for_event("request", lambda sent: sent.url.endswith("/v2/models"))
