"""Headless Chromium, for the HTML reports."""

import shutil
from pathlib import Path

import pytest

_QUIET = ("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync")


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_QUIET) as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a file at 1280 px. Afterwards, no script may have failed, and nothing else may have been loaded."""
    page, faults, requests, visited = browser.new_page(), [], [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def opened(path):
        visited.add(url := Path(path).resolve().as_uri())
        page.goto(url)
        return page

    yield opened
    page.close()
    assert faults == [] and set(requests) <= visited


@pytest.fixture
def report(visit, cli):
    """Opens the page that a command writes. The page's `terminal` is what the command printed."""

    def opened(*arguments):
        terminal = cli(*arguments, "--html", "report.html")
        assert terminal.status in (0, 1), terminal.err
        page = visit("report.html")
        page.terminal = terminal
        return page

    return opened
