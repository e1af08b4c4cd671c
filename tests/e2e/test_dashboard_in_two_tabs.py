"""Old views and double clicks, in Chromium: on PostgreSQL with two workers, behind the documented proxy."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.proxies import nginx
from tests.support.servers import serve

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
    press(page, "Conclude")
    expect(page.locator(".lead")).to_contain_text(f"everyone gets “{winner}”")


@pytest.mark.parametrize(("action", "button"), [("archive", "Archive for good"), ("conclude", "Conclude")])
def test_concluding_otherwise_in_another_tab_stops_an_action(tabs, server, name, action, button):
    first, second = tabs
    first.goto(f"/experiments/{name}/{action}")
    conclude(second, name, "b")
    press(first, button)
    expect(first.get_by_role("heading", name="This has changed")).to_be_visible()
    assert [server.get(f"/admin/experiments/{name}")[each] for each in ("state", "winner")] == [
        "concluded",
        "b",
    ]


def test_reopening_in_another_tab_stops_archiving(tabs, server, name):
    first, second = tabs
    conclude(second, name, "b")
    first.goto(f"/experiments/{name}/archive")
    press(second, "Run again")
    expect(second.locator(".badge.running")).to_be_visible()
    press(first, "Archive for good")
    expect(first.get_by_role("heading", name="This has changed")).to_be_visible()
    assert server.get(f"/admin/experiments/{name}")["state"] == "running"


def test_a_new_experiment_under_the_same_name_is_not_deleted(tabs, server, name):
    for tab in tabs:
        tab.goto(f"/experiments/{name}/delete")
    first, second = tabs
    second.get_by_role("button", name="Delete for good").dblclick()
    expect(second.get_by_role("heading", name="Experiments")).to_be_visible()
    server.post("/admin/experiments", {"name": name, "variants": ["a", "b", "c"]})
    press(first, "Delete for good")
    expect(first.get_by_role("heading", name="This has changed")).to_be_visible()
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
    double_click("Disable b", then="Enable b")
    press(page, "Add a variant", "link")
    page.get_by_label("Name").fill("d")
    double_click("Add", then="Disable d")
    page.reload()
    assert len(server.get(f"/admin/experiments/{name}/changes")["changes"]) == 4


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
