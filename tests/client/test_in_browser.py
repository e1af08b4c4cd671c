"""The TypeScript client, React and OpenFeature's web SDK in Chromium, against a real service."""

import shutil
from datetime import UTC, datetime, timedelta
from itertools import count
from urllib.parse import urlsplit

import pytest

from tests.support import node
from tests.support.browser import chromium, static_site
from tests.support.clients import DRIVERS
from tests.support.servers import frozen_service, serve, wait_for
from whicharm import Client

PUBLIC = "public-key-for-tests"
REVENUE = {"name": "revenue", "reward_range": [0, 1000], "aggregate": "sum", "public": True}
_numbers = count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run = node.client_project(folder)
    run(
        "esbuild",
        shutil.copy(DRIVERS / "page.jsx", folder),
        "--bundle",
        "--jsx=automatic",
        "--outfile=page.js",
    )
    (folder / "index.html").write_text('<main></main><script src="page.js"></script>')
    (folder / "left.html").write_text("Gone.")
    with static_site(folder) as url:
        yield url


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    env = {"WHICHARM_PUBLIC_KEYS": PUBLIC, "WHICHARM_CORS_ORIGINS": site}
    with serve(tmp_path_factory.mktemp("service"), workers=1, env=env) as server:
        yield server


@pytest.fixture
def page(server, site):
    """`page.open(**options)` loads it and makes `ab`, and `page.calls` has the path of each call."""

    def load(**options):
        page.goto(site)
        options = {"url": server.url, "key": PUBLIC, "chooseMs": 30_000, "rewardMs": 30_000} | options
        page.evaluate("options => { window.ab = new Client(options) }", options)

    with chromium() as browser:
        page = browser.new_page()
        page.open, page.calls = load, []
        page.on(
            "request",
            lambda sent: sent.url.startswith(server.url) and page.calls.append(urlsplit(sent.url).path),
        )
        yield page


def create(server, number=1, **fields):
    names = [f"test-{next(_numbers)}" for _ in range(number)]
    for name in names:
        server.post(
            "/admin/experiments", {"name": name, "variants": ["a", "b", "c"], "public": True} | fields
        )
    wait_for(lambda: server.post("/choose", {"experiment": name, "defer": True})["reason"] != "fallback")
    return names


def history(server, name):
    with Client(server.url, server.keys.admin[0]) as client:
        return list(client.admin.history(name))


def show(page, names, **props):
    page.evaluate("([names, props]) => show(names, props)", [names, props])
    page.wait_for_function(
        "names => names.every(name => document.getElementById(name)?.textContent)", arg=names
    )
    return {name: page.text_content(f"#{name}") for name in names}


def preflights(server):
    return [series for series in server.metrics() if 'status="204"' in series]


def test_six_experiments_take_one_request_and_a_click_that_leaves_counts_once(server, page):
    names = create(server, 6)
    page.open()
    variants = show(page, names)
    assert page.evaluate("ab.flush()")
    assert (page.calls, preflights(server)) == (["/choose/batch", "/expose/batch"], [])
    assert page.evaluate("painted") == {name: [variant] for name, variant in variants.items()}
    device = page.evaluate("ab.anonymousId")
    # No timer of this page will fire, so only its closing can send the click.
    page.evaluate("() => { window.setTimeout = () => 0 }")
    page.click(f"#{names[0]}")
    wait_for(lambda: [row["reward"] for row in history(server, names[0])] == [1])
    statuses = server.get(f"/admin/experiments/{names[0]}/report")["reward_statuses"]
    assert (statuses["counted"], statuses["duplicate"]) == (1, 0)

    page.open()
    assert show(page, names) == variants
    for name in names:
        (row,) = wait_for(lambda name=name: history(server, name))
        assert (row["user_id"], row["variant"]) == (device, variants[name])


def test_with_the_servers_decisions_nothing_is_asked_and_only_the_mounted_are_exposed(server, page):
    names = create(server, 6)
    requests = [{"experiment": name, "user_id": "ann", "defer": True} for name in names]
    decisions = server.post("/choose/batch", {"requests": requests})["results"]
    page.open()
    page.evaluate("decisions => { window.decisions = decisions }", decisions)
    render = "([names, userId]) => show(names, {decisions, userId})"
    page.evaluate(render, [names[:2], "ann"])
    page.wait_for_function("Object.keys(painted).length == 2")
    wait_for(lambda: history(server, names[0]) and history(server, names[1]))
    assert page.evaluate("painted") == {each["experiment"]: [each["variant"]] for each in decisions[:2]}
    assert (page.calls, [history(server, name) for name in names[2:]]) == (["/expose/batch"], [[]] * 4)


def test_the_servers_decisions_outlast_a_sign_in_but_go_to_nobody_else(server, page):
    (name,) = create(server)
    page.open()
    phone, ann = {"anonymousId": "phone"}, {"anonymousId": "phone", "userId": "ann"}
    for visitors, is_kept in [
        ([phone, ann], True),
        ([phone, ann, phone], False),
        ([ann, {"userId": "bob"}], False),
        ([phone, {"anonymousId": "tablet"}], False),
    ]:
        page.evaluate(
            """([experiment, visitors]) => {
                window.decisions = [{experiment, variant: "given", decision_id: "default"}];
                for (const ids of visitors) show([], {decisions, ...ids});
            }""",
            [name, visitors],
        )
        page.evaluate("([name, ids]) => show([name], {decisions, ...ids})", [name, visitors[-1]])
        assert (page.text_content(f"#{name}") == "given") == is_kept, visitors


def test_a_visitor_who_comes_into_the_audience_is_asked_for_again(server, page):
    (name,) = create(server, audience=[{"attribute": "basket", "op": ">", "value": 50}])
    page.open()
    show(page, [name], context={"basket": 0})
    show(page, [name], context={"basket": 0})
    show(page, [name], context={"basket": 60})
    assert len(wait_for(lambda: history(server, name))) == 1
    show(page, [name], context={"basket": 70})
    assert (page.evaluate("ab.flush()"), page.calls.count("/choose/batch")) == (True, 2)


def test_a_hidden_page_exposes_nothing_until_it_is_shown(server, page):
    (name,) = create(server)
    # A headless browser hides no page.
    page.add_init_script("Object.defineProperty(document, 'hidden', {value: true, writable: true})")
    page.open()
    show(page, [name])
    assert (page.evaluate("ab.flush()"), page.calls) == (True, ["/choose/batch"])
    page.evaluate(
        "document.hidden = false; document.dispatchEvent(new Event('visibilitychange', {bubbles: true}))"
    )
    assert len(wait_for(lambda: history(server, name))) == 1


def test_with_the_service_frozen_later_pages_ask_nothing_and_keep_their_variants(server, page):
    known, unknown = create(server, 2)
    page.open()
    variants = show(page, [known])
    assert page.evaluate("ab.flush()")
    choose = """async names => {
        let requests = 0;
        const real = fetch;
        window.fetch = (url, init) => (requests += init.body.includes("experiment"), real(url, init));
        const ask = name => ab.choose(name, {defer: true, default: "fallen"});
        const decisions = await Promise.all(names.map(ask));
        return [decisions.map(each => each.variant), requests];
    }"""
    # The page's clock stands still, so that the breaker cannot lapse on a busy machine.
    page.add_init_script("const now = Date.now(); Date.now = () => +(sessionStorage.now ??= now)")
    with frozen_service(server):
        for number in range(6):
            page.open(chooseMs=200)
            assert page.evaluate(choose, [known, unknown]) == [[variants[known], "fallen"], int(number < 3)]


def test_it_works_with_storage_that_is_unwanted_corrupt_or_blocked(server, page):
    (name,) = create(server)
    page.open(store=False)
    show(page, [name])
    assert page.evaluate(
        "ab.flush().then(() => [localStorage.length, sessionStorage.length, document.cookie])"
    ) == [0, 0, ""]
    page.open()
    show(page, [name])
    for junk in ("[1", "[1]", '"text"'):
        page.evaluate("junk => Object.keys(localStorage).forEach(key => localStorage[key] = junk)", junk)
        page.open()
        assert show(page, [name])[name] in "abc"
    page.add_init_script(
        "Object.defineProperty(window, 'localStorage', {get() { throw new Error('Blocked') }})"
    )
    page.open()
    assert show(page, [name])[name] in "abc"


def test_a_visitors_wrong_clock_loses_no_reward(server, page):
    early, unknown = create(server, 2)
    page.add_init_script("const now = Date.now; Date.now = () => now() - 3 * 3600_000")
    page.open()
    page.evaluate("async name => { ab.reward(await ab.choose(name)); await ab.flush() }", early)
    page.open()
    page.evaluate(
        "decision => { ab.reward(decision); return ab.flush() }",
        server.post("/choose", {"experiment": unknown}),
    )
    rows = [
        wait_for(lambda name=name: [row for row in history(server, name) if row["reward"]])[0]
        for name in (early, unknown)
    ]
    assert abs(datetime.fromisoformat(rows[0]["occurred_at"]) - datetime.now(UTC)) < timedelta(minutes=10)
    assert rows[1]["occurred_at"] is None


def test_openfeatures_web_sdk_evaluates_and_tracks(server, page):
    (used, unused), (plain,) = create(server, 2, metrics=[REVENUE]), create(server)
    page.open()
    errors = []
    page.on(
        "console",
        lambda message: (
            message.type == "error" and "Whicharm" in message.text and errors.append(message.text)
        ),
    )
    variant, code = page.evaluate(
        """async ([used, unused, plain]) => {
            const provider = new WhicharmWebProvider(ab, {experiments: [used, unused, plain]});
            await OpenFeature.setProviderAndWait(provider, {targetingKey: "ann", anonymous_id: "phone"});
            const flags = OpenFeature.getClient();
            flags.getStringValue(plain, "fallen");
            const found = [flags.getStringValue(used, "fallen"), flags.getNumberDetails(unused, 0).errorCode];
            flags.track("revenue", {value: 12.5});
            flags.track("revenue", {value: 10});
            await OpenFeature.close();
            return found;
        }""",
        [used, unused, plain],
    )
    assert (code, errors, page.calls) == (
        "TYPE_MISMATCH",
        [],
        ["/choose/batch", "/expose/batch", "/reward/batch"],
    )
    wait_for(
        lambda: (
            [(row["variant"], row["metrics"]["revenue"]["reward"]) for row in history(server, used)]
            == [(variant, 22.5)]
        )
    )
    assert history(server, unused) == []


def test_the_web_provider_credits_a_trial_after_a_sign_in_or_a_pause_but_not_for_the_next_person(
    server, page
):
    (name,) = create(server, metrics=[REVENUE])
    page.open()
    page.evaluate(
        """async name => {
            await OpenFeature.setProviderAndWait(new WhicharmWebProvider(ab, {experiments: [name]}));
            window.flags = OpenFeature.getClient();
            flags.getStringValue(name, "fallen");
            const signingIn = OpenFeature.setContext({targetingKey: "ann"});
            flags.track("revenue", {value: 1});
            await Promise.all([signingIn, ab.flush()]);
        }""",
        name,
    )
    server.request("PATCH", f"/admin/experiments/{name}", {"state": "paused"})
    page.evaluate(
        """async () => {
            await OpenFeature.setContext({targetingKey: "ann", plan: "pro"});
            flags.track("revenue", {value: 2});
            await OpenFeature.setContext({targetingKey: "bob"});
            flags.track("revenue", {value: 4});
            await ab.flush();
        }"""
    )
    wait_for(lambda: [row["metrics"]["revenue"]["reward"] for row in history(server, name)] == [3])
