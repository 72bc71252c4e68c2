import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import bigfkc

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DESKTOP = {"viewport": {"width": 1200, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("BIGFKC_CHROMIUM") or shutil.which("chromium")):
        (pytest.fail if os.environ.get("BIGFKC_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a written page. Any error, dialog or request fails the test."""
    pages, faults = [], []

    def open_page(file, fragment="", *, phone=False):
        pages.append(page := browser.new_page(**PHONE if phone else DESKTOP))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: None if r.url.startswith(file.as_uri()) else faults.append(r.url))
        page.goto(file.as_uri() + fragment)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture
def opened(visit, tmp_path):
    """Writes a result's page and opens it."""

    def open_page(result, **options):
        bigfkc.write_report(result, tmp_path / "report.html", **options)
        return visit(tmp_path / "report.html")

    return open_page
