import shutil

import pytest

from tests.e2e.console.relay import Relay


# Playwright keeps an event loop running while it is open, which other modules' tests must not inherit.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards, checks that it logged no unexpected error and stayed under its own URL."""
    context, problems = browser.new_context(), []

    def open_page(base, place="", refusals=(), outages=False):
        expected = tuple(
            f"Failed to load resource: the server responded with a status of {n}" for n in refusals
        )
        if outages:
            expected += ("Failed to load resource: net::ERR_",)

        def check_message(message):
            if message.type in ("error", "warning") and not message.text.startswith(expected):
                problems.append(message.text)

        def check_request(sent):
            if not sent.url.startswith((f"{base}/", "data:", "blob:")):
                problems.append(f"requested {sent.url}")

        page = context.new_page()
        page.on("console", check_message)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", check_request)
        page.goto(f"{base}/{place}")
        return page

    open_page.context = context
    yield open_page
    found = list(problems)
    context.close()
    assert not found


@pytest.fixture
def relay(server):
    with Relay(server.port) as running:
        yield running
