"""Checks that apply to every HTML report."""

import csv
from pathlib import Path

from tests.installs import axe_core

_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate(_TWO_FRAMES)  # The page draws again in the first.


def axe_faults(page):
    """The serious and critical faults that axe-core finds, each with the first element that has it."""
    page.evaluate(axe_core().read_text(encoding="utf-8") + "; null")
    found = page.evaluate("axe.run({ resultTypes: ['violations'], preload: false })")["violations"]
    return [(each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")]


def saved_csv(page):
    """The rows of the file that the page's "Save as CSV" button gives."""
    with page.expect_download() as download:
        page.get_by_role("button", name="Save as CSV").click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def smallest_text(page):
    """The height in pixels of the smallest font in any plot, as it is drawn."""
    return page.evaluate(
        """Math.min(...[...document.querySelectorAll("svg text")].filter((text) => text.checkVisibility())
        .map((text) => {
            const { a, b } = text.getScreenCTM();
            return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
        }))"""
    )


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
