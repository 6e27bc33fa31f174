"""Fixtures that open a page in Chromium. A test module imports both."""

import shutil

import pytest
from page_reports import full_previews, full_report

from whynan.report import page

OPEN_ALL = "document.querySelectorAll('details').forEach((details) => details.open = true)"
OVERHANG = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Open a document from disk. The test fails if it logs anything or asks for anything else."""
    complaints, tabs = [], []
    file = tmp_path / "report.html"

    def open_tab(document=None, width=1100, **options):
        file.write_text(document or page.render(full_report(), full_previews()), encoding="utf-8")
        tab = browser.new_page(viewport={"width": width, "height": 740}, **options)
        tabs.append(tab)
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        tab.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        tab.goto(file.as_uri())
        tab.complaints = complaints
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert complaints == []
