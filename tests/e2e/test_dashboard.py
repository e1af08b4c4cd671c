"""The dashboard in real Chromium."""

import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.servers import environment, serve, wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> <a href="/x">%{y}</a> &amp;'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("dashboard")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, server):
    context = browser.new_context(base_url=server.url)
    page, faults = context.new_page(), []
    # A refused form is a 4xx page, which Chromium also logs.
    page.on(
        "console",
        lambda message: (
            message.type == "error"
            and not re.search("status of 4(12|22)", message.text)
            and faults.append(message.text)
        ),
    )
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


def drive(server, name, wins, batches):
    for _ in range(batches):
        decisions = server.post("/choose/batch", {"requests": [{"experiment": name}] * 100})["results"]
        won = [
            {"decision_id": each["decision_id"]}
            for n, each in enumerate(decisions)
            if n % wins[each["variant"]] == 0
        ]
        server.post("/reward/batch", {"requests": won})


def wait_for_regret_curve_to_reach(page, trials):
    drawn = "document.querySelector('.chart[aria-label^=\"The cost\"]')?.data?.[0].x.at(-1)"
    wait_for(lambda: page.evaluate(drawn) == trials)
    expect(page.locator("#as-of")).to_contain_text(f"{trials:,} visitors")


def test_an_admin_creates_watches_concludes_and_archives(page, server):
    sign_in(page, server.keys.admin[0])
    expect(page.locator("pre")).to_have_count(3)

    page.get_by_role("link", name="New experiment").click()
    page.get_by_role("link", name="Earn while learning").click()
    page.get_by_label("Name", exact=True).fill("two words")
    page.get_by_label("Variant 1: Name").fill("old")
    page.get_by_role("button", name="One more variant").click()
    expect(page.get_by_label("Variant 3: Name")).to_be_visible()
    page.get_by_label("Variant 2: Name").fill("new")
    page.get_by_text("Traffic", exact=True).click()
    page.get_by_label("Goal").select_option("decide")
    page.get_by_role("button", name="Review").click()
    expect(page.locator(".field:has(#name) .error")).to_contain_text("letters")
    page.get_by_label("Name", exact=True).fill("banner")
    page.keyboard.press("Enter")
    expect(page.locator("#review")).to_contain_text("A decision should take about")
    page.get_by_role("button", name="Start the experiment").dblclick()
    expect(page.locator("#answer")).to_contain_text("No visitor")
    assert (
        server.request("PATCH", "/admin/experiments/banner", {"window_seconds": 3}).json["goal"] == "decide"
    )

    page.mouse.move(0, 0)
    drive(server, "banner", {"old": 20, "new": 3}, 2)
    wait_for_regret_curve_to_reach(page, 200)
    drive(server, "banner", {"old": 20, "new": 3}, 18)
    wait_for_regret_curve_to_reach(page, 2000)
    expect(page.locator("#answer")).to_contain_text("Ship “new”")
    expect(page.locator("tr:has-text('new') .badge.good").first).to_have_text("winner")
    page.get_by_text("Method and checks").click()
    expect(page.locator(".chart:has(svg)")).to_have_count(5)
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert download.value.path().read_text().count("\n") == 2001

    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".badge.running")).to_be_visible()
    page.get_by_role("link", name="Add a variant").click()
    page.get_by_label("Name").fill("third")
    page.get_by_label("Payload").fill("not JSON")
    page.get_by_role("button", name="Add").click()
    expect(page.locator(".field .error")).to_contain_text("double quotes")
    page.get_by_label("Payload").fill('{"size": 3}')
    page.get_by_role("button", name="Add").click()
    page.get_by_role("link", name="Disable third").click()
    page.get_by_role("button", name="Disable").click()
    page.get_by_role("link", name="Give everyone “new”").click()
    page.get_by_role("button", name="End the test").click()
    expect(page.locator("#answer")).to_contain_text("Everyone gets “new”")
    assert server.post("/choose", {"experiment": "banner"})["reason"] == "winner"

    page.get_by_role("link", name="Archive").click()
    assert server.get("/admin/experiments/banner")["state"] == "concluded"
    page.get_by_role("button", name="Archive for good").click()
    expect(page.locator(".badge.archived")).to_be_visible()
    assert server.get("/admin/experiments/banner")["variants"][2] == {
        "name": "third",
        "payload": {"size": 3},
        "label": None,
        "prior": None,
        "weight": 1,
        "enabled": False,
        "retired": False,
    }


def test_markup_stays_text_and_a_viewer_on_a_phone_gets_no_controls(page, server):
    variants = [{"name": MARKUP, "payload": MARKUP}, "plain"]
    server.post("/admin/experiments", {"name": "markup", "variants": variants, "description": MARKUP})
    drive(server, "markup", {MARKUP: 2, "plain": 10}, 5)
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in(page, server.keys.viewer[0], "/experiments/markup")
    wait_for_regret_curve_to_reach(page, 500)
    expect(page.locator("tbody th").first).to_contain_text(MARKUP)
    chart = page.locator("[data-key='Traffic over time'] .chart")
    wait_for(lambda: chart.hover() or MARKUP[:4] in chart.locator(".hoverlayer").text_content(), 30)
    expect(page.locator("main :is(img, b, a[href='/x'], form)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_key_after_the_hash_signs_in_and_leaves_the_address(page, server):
    page.goto(f"/sign-in#key={server.keys.viewer[0]}")
    expect(page.get_by_role("heading", name="Experiments")).to_be_visible()
    assert page.url == f"{server.url}/"


def test_a_refresh_does_not_swallow_a_click(page, server):
    server.post("/admin/experiments", {"name": "pressed", "variants": ["a", "b"]})
    sign_in(page, server.keys.admin[0], "/experiments/pressed")
    held = []
    page.route("**/experiments/pressed?*", lambda route: held.append(route), times=1)
    page.get_by_role("button", name="Pause").hover()
    wait_for(lambda: page.wait_for_timeout(50) or held)
    page.mouse.down()
    with page.expect_event("requestfinished"):
        held[0].continue_()
    page.wait_for_timeout(300)
    page.mouse.up()
    expect(page.locator("#answer")).to_contain_text("Resume it", timeout=10_000)


def test_on_a_phone_a_segments_variants_have_a_line_each(page, server):
    variants = ["free shipping for members", "nothing"]
    server.post("/admin/experiments", {"name": "split", "variants": variants, "segments": ["desktop"]})
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in(page, server.keys.viewer[0], "/experiments/split")
    cell = page.locator("#groups-1").get_by_role("rowheader", name=variants[0])
    assert cell.bounding_box()["width"] > 300


def test_tapping_a_chart_does_not_stop_the_refreshing(browser, server):
    server.post("/admin/experiments", {"name": "tapped", "variants": ["a", "b"]})
    drive(server, "tapped", {"a": 5, "b": 5}, 4)
    with browser.new_context(base_url=server.url, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        sign_in(page, server.keys.viewer[0], "/experiments/tapped")
        wait_for_regret_curve_to_reach(page, 400)
        page.locator(".chart").first.tap()
        drive(server, "tapped", {"a": 5, "b": 5}, 1)
        expect(page.locator("#as-of")).to_contain_text("500 visitors", timeout=15_000)


@pytest.mark.parametrize(
    "fields",
    [
        {"segments": ["it's $HOME"], "reward_range": [0, 500], "aggregate": "sum"},
        {"features": ["device"]},
        {"kind": "duel"},
    ],
)
def test_the_calls_on_a_new_experiments_page_work_as_pasted(page, server, tmp_path, fields):
    name = f"pasted-{next(iter(fields))}"
    server.post("/admin/experiments", {"name": name, "variants": ["a", "b"]} | fields)
    sign_in(page, server.keys.viewer[0], f"/experiments/{name}")
    script = "\n".join(page.locator("code:has-text('KEY='), pre").all_text_contents())
    env = environment({"PATH": os.defpath})
    assert '"status":"counted"' in subprocess.check_output(
        ["sh", "-ec", script], env=env, cwd=tmp_path, text=True
    )
    expect(page.locator("pre")).to_have_count(0)


def test_a_refresh_that_hangs_is_pointed_out_wherever_the_page_is_scrolled(page, server):
    server.post("/admin/experiments", {"name": "hung", "variants": list("abcdefghijklmnop")})
    sign_in(page, server.keys.viewer[0], "/experiments/hung")
    held = []
    page.route("**/experiments/hung?*", lambda route: held.append(route))
    page.get_by_role("heading", name="Method and checks").scroll_into_view_if_needed()
    expect(page.get_by_text("The service is not answering")).to_be_in_viewport()
    assert page.evaluate("scrollY") > 200
    page.unroute_all(behavior="ignoreErrors")
    expect(page.get_by_text("The service is not answering")).to_be_hidden()
    page.route("**/experiments/hung?*", lambda route: route.fulfill(body="<h1>Back soon</h1>"))
    expect(page.get_by_text("The service is not answering")).to_be_in_viewport()


def test_the_empty_pages_commands_work_as_pasted_and_so_does_the_first_one_of_the_apis_page(
    browser, tmp_path
):
    with serve(tmp_path, workers=1) as empty, browser.new_context(base_url=empty.url) as context:
        page = context.new_page()
        sign_in(page, empty.keys.viewer[0])
        *calls, drive = page.locator("#live :is(p code, pre)").all_text_contents()
        page.goto("/docs")
        script = "\n".join([*calls, page.locator("pre").first.text_content(), f"{drive} --decisions 10"])
        printed = subprocess.check_output(
            ["sh", "-ec", script], env=environment({"PATH": os.defpath}), cwd="/", text=True
        )
        assert '"status":"counted"' in printed and '"code"' not in printed
        assert len(empty.get("/admin/experiments")["experiments"]) == 2


def test_a_form_with_large_payloads_is_saved_and_a_half_typed_date_is_pointed_out(page, server):
    variants = [{"name": str(number), "payload": "<>" * 8000} for number in range(50)]
    server.post("/admin/experiments", {"name": "heavy", "variants": variants})
    sign_in(page, server.keys.admin[0], "/experiments/heavy/edit")
    page.get_by_label("Description").fill("mine")
    page.get_by_text("How it ends").click()
    page.get_by_label("End (UTC)").press_sequentially("0101")
    page.get_by_text("How it ends").click()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_label("End (UTC)")).to_be_visible()
    page.get_by_label("End (UTC)").fill("2999-01-01T00:00")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#live")).to_contain_text("mine")
