"""Every page, with months of history: on a phone and a desktop, in light and dark, under axe-core."""

import os

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.months import NAMES, play_months, shown
from tests.support.node import MODULES
from tests.support.servers import wait_for
from tests.support.service import KEYS

AXE = MODULES / "axe-core" / "axe.min.js"
PATHS = [
    *("/", "/new", "/docs", "/nothing", "/sign-in", "/experiments/offer", "/experiments/answers"),
    *(
        f"/experiments/checkout{action}"
        for action in ("", "/edit", "/variants", "/conclude", "/archive", "/delete")
    ),
    *("/changes", "/keys", "/keys/ana/revoke"),
    "/experiments/fresh-and-with-a-very-long-name-that-has-no-spaces-in-it-at-all",
]
GRAVE = """async () => (await axe.run({resultTypes: ["violations"]})).violations
  .filter((each) => ["serious", "critical"].includes(each.impact))
  .map((each) => `${each.id}: ${each.nodes[0].html}`)"""
CUT_OFF = """() => [...document.querySelectorAll(".scroll, .scroll td")]
  .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.innerText.slice(0, 60))"""
TOOLTIP = """(chart) => {
  const tip = chart.querySelector(".hoverlayer .legend"), box = tip?.getBoundingClientRect();
  return tip && [box.left, box.right, tip.textContent];
}"""


def faults_of(page, label):
    """Set SCREENSHOTS to a folder to look at the pages."""
    faults = []
    page.evaluate(AXE.read_text())
    for width, scheme in ((320, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        for _ in range(50):  # the charts follow a new size a moment later
            if page.evaluate("document.documentElement.scrollWidth") <= width:
                break
            page.wait_for_timeout(100)
        else:
            faults.append(f"{label} scrolls sideways at {width}")
        faults += [f"{label} at {width}: {each}" for each in page.evaluate(GRAVE)]
        faults += [f"{label} at {width} cuts off {each!r}" for each in page.evaluate(CUT_OFF)]
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{label.replace('/', '_')[:40]}-{width}.png", full_page=True)
    return faults


def test_no_page_has_a_grave_fault_or_scrolls_sideways(service):
    if not AXE.exists():
        pytest.skip("The npm packages are not installed: run `npm ci` in tests/e2e/node")
    play_months(service)
    service.key("ana", "admin", "growth-*", "checkout", expires_at="2030-01-31T00:00:00Z")
    with shown(service) as url, chromium() as browser:
        page, faults = browser.new_page(base_url=url), []
        # A refresh would replace the elements that are being checked.
        page.route(
            "**/*",
            lambda route: route.abort() if route.request.resource_type == "fetch" else route.continue_(),
        )
        sign_in(page, KEYS.admin[0])
        for path in PATHS:
            page.goto(path)
            faults += faults_of(page, path)
        page.goto("/new")
        page.get_by_role("button", name="Review").click()
        expect(page.get_by_text("Nothing was saved")).to_be_visible(timeout=30_000)
        assert faults + faults_of(page, "mistakes") == []


def test_on_a_phone_intervals_stay_and_long_names_can_be_told_apart(service):
    play_months(service, weeks=4)
    with shown(service) as url, chromium() as browser:
        page = browser.new_page(base_url=url, viewport={"width": 320, "height": 800})
        sign_in(page, KEYS.viewer[0], "/experiments/checkout")
        for cell in ("td.rate", "td.lift"):
            intervals = page.get_by_role("region", name="Variants").locator(cell).get_by_text("% to ")
            expect(intervals.first).to_be_visible(timeout=30_000)
        legend = page.locator("section:has-text('Traffic over time') .legend li")
        expect(legend).to_contain_text(["for members", "for all", *NAMES[2:]])
        chart = page.locator("section:has-text('Traffic over time') .chart")
        # Again and again, since a refresh that was under way redraws the chart.
        left, right, text = wait_for(lambda: chart.hover() or chart.evaluate(TOOLTIP))
        assert 0 <= left < right <= 320 and "all" in text and "bers" in text
