"""Refreshes, old views and failed saves, in Chromium: on PostgreSQL with two workers, behind nginx."""

import re
from random import Random

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.proxies import nginx
from tests.support.servers import serve, wait_for

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, postgres_server):
    env = {f"WHICHARM_{role}_KEYS": f"{role}-key-for-tests" for role in ("ADMIN", "VIEWER", "CLIENT")}
    env["WHICHARM_DATABASE_URL"] = postgres_server.new_database()
    with serve(tmp_path_factory.mktemp("tabs"), workers=2, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def site(server):
    with nginx(server.url, documented=True) as (url, _), chromium() as browser:
        yield lambda: browser.new_context(base_url=url, ignore_https_errors=True)


@pytest.fixture
def name(server, request):
    name = re.sub(r"\W", "-", request.node.name)
    return server.post("/admin/experiments", {"name": name, "variants": ["a", "b", "c"]})["name"]


@pytest.fixture
def tabs(site, server, name):
    with site() as context:
        first, second = context.new_page(), context.new_page()
        sign_in(first, server.keys.admin[0], f"/experiments/{name}")
        yield first, second


def press(page, words, role="button"):
    page.get_by_role(role, name=words, exact=True).click()


def conclude(page, name, winner):
    page.goto(f"/experiments/{name}/conclude")
    page.locator(f"input[value={winner}]").check()
    page.locator("#buttons button").click()
    expect(page.locator("#answer")).to_contain_text(f"Everyone gets “{winner}”")


@pytest.mark.parametrize(
    ("action", "button"), [("archive", "Archive for good"), ("conclude", "End the test")]
)
def test_concluding_otherwise_in_another_tab_stops_an_action(tabs, server, name, action, button):
    first, second = tabs
    first.goto(f"/experiments/{name}/{action}")
    conclude(second, name, "b")
    press(first, button)
    expect(first.locator("#refused")).to_contain_text("has changed since you saw it")
    assert [server.get(f"/admin/experiments/{name}")[each] for each in ("state", "winner")] == [
        "concluded",
        "b",
    ]


def test_reopening_in_another_tab_stops_archiving(tabs, server, name):
    first, second = tabs
    conclude(second, name, "b")
    first.goto(f"/experiments/{name}/archive")
    press(second, "Run again", "link")
    press(second, "Run again")
    expect(second.locator(".badge.running")).to_be_visible()
    press(first, "Archive for good")
    expect(first.locator("#refused")).to_contain_text("has changed since you saw it")
    assert server.get(f"/admin/experiments/{name}")["state"] == "running"


def test_a_new_experiment_under_the_same_name_is_not_deleted(tabs, server, name):
    for tab in tabs:
        tab.goto(f"/experiments/{name}/delete")
    first, second = tabs
    second.get_by_role("button", name="Delete for good").dblclick()
    expect(second.get_by_role("heading", name="Experiments")).to_be_visible()
    server.post("/admin/experiments", {"name": name, "variants": ["a", "b", "c"]})
    press(first, "Delete for good")
    expect(first.locator("#refused")).to_contain_text("has changed since you saw it")
    assert server.get(f"/admin/experiments/{name}")["name"] == name


@pytest.mark.parametrize("pace", ["quick", "slow"])
def test_a_double_click_acts_once(tabs, server, name, pace):
    page, _ = tabs

    def double_click(button, then):
        if pace == "quick":
            page.get_by_role("button", name=button, exact=True).dblclick()
        else:  # the second click lands on the next page
            press(page, button)
            expect(page.get_by_role("button", name=then, exact=True)).to_be_visible()
            page.get_by_role("button", name=then, exact=True).hover()
            page.mouse.down(click_count=2)
            page.mouse.up(click_count=2)
        expect(page.get_by_role("button", name=then, exact=True)).to_be_visible()

    double_click("Pause", then="Resume")
    press(page, "Disable b", "link")
    double_click("Disable", then="Resume")
    press(page, "Add a variant", "link")
    page.get_by_label("Name").fill("d")
    double_click("Add", then="Resume")
    page.reload()
    assert len(server.get(f"/admin/experiments/{name}/changes")["changes"]) == 4


@pytest.mark.parametrize("slow_call", ["session", "run"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_link_followed_while_a_form_is_sent_waits_for_its_reply(tabs, server, name, slow_call, fails):
    page, _ = tabs
    held = []
    page.route(f"**/{slow_call}", lambda route: held.append(route), times=1)
    press(page, "Pause")
    wait_for(lambda: page.title() and held)  # a call to the page lets the route's handler run
    press(page, "Add a variant", "link")
    if fails:
        held[0].abort()
        expect(page.locator("#unanswered")).to_be_visible()
        press(page, "Pause")
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
    else:
        held[0].continue_()
        expect(page.locator("#fields")).to_contain_text("is paused")
    assert server.get(f"/admin/experiments/{name}")["state"] == "paused"


def test_a_form_outlives_the_sign_in(tabs, server, name):
    first, second = tabs
    press(first, "Edit", "link")
    first.get_by_label("Description").fill("typed with care")
    second.goto("/")
    second.get_by_role("button", name="Sign out").click()
    expect(second.get_by_label("Key")).to_be_visible()
    press(first, "Save")
    expect(first.get_by_text("Your sign-in has ended")).to_be_in_viewport()
    sign_in(second, server.keys.admin[0])
    press(first, "Save")
    expect(first.locator("#live")).to_contain_text("typed with care")


def test_both_of_two_sign_in_pages_work(site, server):
    with site() as context:
        tabs = context.new_page(), context.new_page()
        for tab in tabs:
            tab.goto("/")
        for tab, role in zip(tabs, ("viewer", "admin"), strict=True):
            tab.get_by_label("Key").fill(getattr(server.keys, role)[0])
            press(tab, "Sign in")
            expect(tab.get_by_role("button", name=f"Sign out ({role})")).to_be_visible()


def visit(server, name, rates, count=1000):
    decisions = server.post("/choose/batch", {"requests": [{"experiment": name}] * count})["results"]
    luck = Random(0)
    won = [
        {"decision_id": each["decision_id"]} for each in decisions if luck.random() < rates(each["variant"])
    ]
    server.post("/reward/batch", {"requests": won})


def test_a_rollout_is_made_from_its_purpose_and_back_does_not_send_it_again(tabs, server):
    page, _ = tabs
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto("/new")
    page.get_by_role("link", name="A guarded rollout").click()
    page.get_by_label("Name", exact=True).fill("new-pay")
    page.get_by_label("Wait for a reward", exact=True).fill("2 seconds")
    more = page.get_by_role("button", name="One more variant")
    more.scroll_into_view_if_needed()
    top = more.bounding_box()["y"]
    more.click()
    expect(page.get_by_label("Variant 3: Name")).to_be_focused()
    assert (
        abs(page.locator("[id='new_variants.2']").bounding_box()["y"] - top) < 200 < page.evaluate("scrollY")
    )
    press(page, "Review")
    expect(page.locator("#review")).to_contain_text("“current” gets 90.0%, “new” gets 10.0%")
    expect(page.locator("#review")).to_contain_text("worse than the control by over 10%")
    expect(page.locator("#review")).to_be_in_viewport()
    press(page, "Start the experiment")
    expect(page.locator("#answer")).to_contain_text("No visitor")
    page.go_back()
    expect(page.get_by_role("heading", name="What is the test for?")).to_be_visible()


def test_a_win_is_on_a_phones_first_screen_and_its_ending_can_be_changed(tabs, server, name):
    page, _ = tabs
    page.set_viewport_size({"width": 375, "height": 667})
    variants = [{"name": "b", "label": "Bee"}]
    server.request(
        "PATCH",
        f"/admin/experiments/{name}",
        {"policy": "uniform", "window_seconds": 5, "variants": variants},
    )
    visit(server, name, {"a": 0.1, "b": 0.6, "c": 0.1}.get)
    expect(page.locator("#answer h2")).to_have_text("Ship “Bee”")
    winner = page.locator("#results tr[data-key=b]")
    expect(winner).to_contain_text(
        re.compile(r"Bee\s+winner.*\+\d+\.\d% vs control \+[\d.]+% to \+", re.DOTALL)
    )
    expect(winner.locator(".range.good")).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("Gain over")).to_have_count(0)
    conclude(page, name, "c")
    expect(page.locator("#answer h2")).to_have_text("Look again")
    press(page, "Change the ending", "link")
    page.get_by_role("radio", name="Bee (b)").check()
    press(page, "Change the ending")
    expect(page.locator("#answer h2")).to_have_text("Done")
    page.goto(f"/?q={name}")
    expect(page.get_by_text("Ended on Bee")).to_be_in_viewport()


def test_a_refresh_moves_nothing_under_the_pointer_or_the_focus(tabs, server, name):
    page, _ = tabs
    names = [f"v{number}" for number in range(27)]
    server.request("PATCH", f"/admin/experiments/{name}", {"variants": names, "policy": "uniform"})
    visit(server, name, lambda variant: 0.9 if variant == "v3" else 0.2)
    expect(page.locator("#results tbody tr").nth(1)).to_contain_text("v3")
    target = page.get_by_role("link", name="Disable v3", exact=True)
    target.hover()
    box = target.bounding_box()
    for _ in range(2):
        visit(server, name, lambda variant: 1 if variant in ("v1", "v2", "b", "c") else 0)
    server.request(
        "PATCH",
        f"/admin/experiments/{name}",
        {"variants": [{"name": "a", "payload": None, "label": "Long " * 50}]},
    )
    expect(page.locator("#held")).to_be_in_viewport()
    assert target.bounding_box() == box
    page.mouse.click(box["x"] + 20, box["y"] + 10)
    expect(page.get_by_role("heading", name="Disable “v3”?")).to_be_visible()

    press(page, "Cancel", "link")
    page.mouse.move(0, 0)
    page.get_by_role("link", name="End the test").focus()
    page.keyboard.press("Tab")
    visit(server, name, lambda _: 0.2, 100)
    expect(page.locator("#as-of")).to_contain_text("3,100 visitors")
    expect(page.get_by_role("button", name="Pause")).to_be_focused()
    server.request("PATCH", f"/admin/experiments/{name}", {"state": "paused"})
    expect(page.locator("#held")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Pause")).to_be_focused()
    press(page, "Show them")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()


def test_a_chart_under_the_pointer_and_an_open_fold_go_on_refreshing(tabs, server, name):
    page, _ = tabs
    visit(server, name, lambda _: 0.2, 500)
    chart = page.locator("[data-key='The cost of testing'] .chart")
    expect(chart.locator("svg").first).to_be_visible()
    page.get_by_text("Method and checks").click()
    chart.hover()
    visit(server, name, lambda _: 0.2, 100)
    # If the advice above it has grown by a line, the page says that it is waiting.
    expect(page.locator("#held:visible").or_(page.get_by_text("600 visitors, as of"))).to_be_attached()
    page.mouse.move(0, 0)
    expect(page.locator("#method")).to_contain_text("of 600 visitors")
    expect(page.get_by_role("heading", name="Checks", exact=True)).to_be_visible()


def test_no_failure_of_a_save_loses_what_was_typed(tabs, server, name):
    page, _ = tabs
    path, save = f"/admin/experiments/{name}", page.get_by_role("button", name="Save")
    page.set_viewport_size({"width": 320, "height": 640})  # where a notice could cover Save
    press(page, "Edit", "link")
    page.get_by_label("Description").fill("typed with care")
    page.get_by_label("Variant 3: Label").fill("Sea")
    failures = (
        lambda route: route.abort("internetdisconnected"),
        lambda route: route.fulfill(status=503, body="<h1>503 Service Unavailable</h1>"),
        lambda _: page.evaluate("stop()"),
    )
    for failure in failures:
        page.route("**/edit", failure, times=1)
        with page.expect_request("**/edit"):
            save.click()
        expect(page.locator("#unanswered")).to_be_in_viewport()
        expect(page.locator("#form[aria-busy]")).to_have_count(0)
    server.request("PATCH", path, {"traffic": 0.5, "variants": [{"name": "b", "retired": True}, "d"]})
    save.click()
    expect(page.locator("#missed")).to_contain_text("Retired “b”")
    expect(page.get_by_label("Variant 2: Label")).to_have_value("Sea")
    save.click()
    expect(page.locator("#live")).to_contain_text("typed with care")
    saved = server.get(path)
    assert (saved["traffic"], [(each["name"], each["label"]) for each in saved["variants"]]) == (
        0.5,
        [("a", None), ("c", "Sea"), ("d", None)],
    )


def test_each_mistake_marks_its_field_and_a_phones_typing_is_understood(tabs, server):
    page, _ = tabs
    page.goto("/new/classic")
    page.get_by_label("Name", exact=True).fill("typos")
    page.get_by_label("Variant 1: Name").fill("Free shipping")
    page.get_by_label("Variant 2: Name").fill("Free\u200b shipping")
    page.get_by_label("Wait for a reward", exact=True).fill("soon")
    page.keyboard.press("Enter")
    expect(page.locator("#mistakes")).to_be_focused()
    marked = page.locator("[aria-invalid=true]")
    assert [each.get_attribute("id") for each in marked.all()] == ["new_variants.1.name", "window_seconds"]
    page.get_by_label("Variant 2: Name").fill("Gift")
    page.get_by_label("Wait for a reward", exact=True).fill("10.5 days")
    page.get_by_text("Payload and more").last.click()
    page.get_by_label("Variant 2: Payload", exact=True).fill("“A gift”")
    page.get_by_label("Variant 2: Share of traffic").fill("10%")
    press(page, "Review")
    press(page, "Start the experiment")
    page.get_by_text("Settings", exact=True).click()
    expect(page.locator("#settings")).to_contain_text("10.5 days")
    variants = server.get("/admin/experiments/typos")["variants"]
    assert [(each["weight"], each["payload"]) for each in variants] == [(90, None), (10, "A gift")]
