"""Every page and kind of experiment: on a phone and a desktop, light and dark, under axe and in print."""

import os
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.gallery import KINDS, LONG_NAMES, play_gallery
from tests.support.node import MODULES
from tests.support.servers import wait_for
from tests.support.service import KEYS
from tests.support.shown import shown

AXE = MODULES / "axe-core" / "axe.min.js"
ACTIONS = "edit", "variants", "conclude", "archive", "delete", "run", "disable?variant=b"
PATHS = [
    *("/", "/new", "/new/rollout", "/docs", "/nothing", "/sign-in", "/changes", "/keys", "/keys/ana/revoke"),
    *(f"/experiments/checkout/{action}" for action in ACTIONS),
]
GRAVE = """async () => (await axe.run({resultTypes: ["violations"]})).violations
  .filter((each) => ["serious", "critical"].includes(each.impact))
  .map((each) => `${each.id}: ${each.nodes[0].html}`)"""
CUT_OFF = """() => [...document.querySelectorAll("td:not(.bar), th")]
  .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.innerText.slice(0, 60))"""
BROKEN_WORDS = """() => [...document.querySelectorAll(".results thead .term bdi")]
  .filter((each) => each.getClientRects().length > each.textContent.split(/[ –]/).length)
  .map((each) => each.textContent)"""
TOOLTIP = """(chart) => {
  const tip = chart.querySelector(".hoverlayer .legend"), box = tip?.getBoundingClientRect();
  return tip && [box.left, box.right, tip.textContent];
}"""


@contextmanager
def signed_in(service):
    """Playwright takes the thread's event loop, so the service's decisions must be made first."""
    if not AXE.exists():
        pytest.skip("The npm packages are not installed: run `npm ci` in tests/e2e/node")
    with shown(service) as url, chromium() as browser:
        page = browser.new_page(base_url=url)
        # As in a tab that is out of sight, nothing refreshes.
        page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        sign_in(page, KEYS.admin[0])
        yield page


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
        faults += [f"{label} at {width} breaks {each!r}" for each in page.evaluate(BROKEN_WORDS)]
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{label.replace('/', '_')[:40]}-{width}.png", full_page=True)
    return faults


def printed_pages(page):
    return len(re.findall(rb"/Type /Page\b", page.pdf(format="Letter")))


def test_no_form_or_list_has_a_grave_fault_or_scrolls_sideways(service):
    play_gallery(service, ["checkout", "onboarding", list(KINDS)[-1]])
    service.key("ana", "admin", "growth-*", "checkout", expires_at="2030-01-31T00:00:00Z")
    with signed_in(service) as page:
        faults = []
        for path in PATHS:
            page.goto(path)
            faults += faults_of(page, path)
        page.goto("/new/classic")
        page.get_by_role("button", name="Review").click()
        expect(page.get_by_text("Nothing was saved")).to_be_visible(timeout=30_000)
        assert faults + faults_of(page, "mistakes") == []


def test_every_kind_has_its_answer_on_a_phones_first_screen_prints_on_one_page_and_has_no_grave_fault(
    service,
):
    play_gallery(service)
    with signed_in(service) as page:
        faults = []
        for name in KINDS:
            page.set_viewport_size({"width": 320, "height": 640})
            page.goto(f"/experiments/{name}")
            expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
            if name != "shop":  # whose names alone fill a screen
                for row in page.locator("#results tbody tr").all()[:3]:
                    expect(row).to_be_in_viewport(ratio=1)
            assert printed_pages(page) == 1, name
            if name in ("shop", "offer"):
                page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
            faults += faults_of(page, name)
        assert faults == []

        page.set_viewport_size({"width": 320, "height": 640})
        page.goto("/experiments/shop")
        section = page.locator("[data-key='Traffic over time']")
        expect(section.locator(".legend li")).to_contain_text(["for members", "for all", *LONG_NAMES[2:]])
        left, right, text = wait_for(lambda: section.locator(".chart").hover() or section.evaluate(TOOLTIP))
        assert 0 <= left < right <= 320 and "all" in text and "bers" in text


def test_the_most_variants_and_metrics_still_print_on_one_page_and_a_heading_says_what_it_means(service):
    variants = [{"name": str(number), "label": f"{LONG_NAMES[0]} {number}"} for number in range(40)]
    metrics = [{"name": f"further_metric_{number}", "guardrail": True} for number in range(20)]
    service.create(variants=variants, metrics=metrics, description="Some words. " * 100)
    service.reward_many(service.choose_many(400)[:100])
    service.drain()
    with signed_in(service) as page:
        page.goto("/experiments/test")
        assert printed_pages(page) == 1
        page.locator("#results").get_by_role("button", name="Lift over control").click()
        expect(page.locator("#results").get_by_text("5% against 4% is +25%")).to_be_in_viewport()
