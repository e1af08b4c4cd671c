"""Runs the examples in the docs: OpenFeature's own SDKs, and pages in Chromium."""

import subprocess
import sys
from functools import partial

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from tests.support import node
from tests.support.browser import chromium, static_site
from tests.support.docs import code_blocks
from tests.support.servers import environment, serve, wait_for

PUBLIC = "public-key-for-tests"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with static_site(folder) as url:
        yield folder, url


@pytest.fixture(scope="module")
def server(tmp_path_factory, shop):
    env = {"WHICHARM_PUBLIC_KEYS": PUBLIC, "WHICHARM_CORS_ORIGINS": shop[1]}
    with serve(tmp_path_factory.mktemp("clients"), env=env) as running:
        yield running


def create(server, name, variants=("old", "new")):
    server.post("/admin/experiments", {"name": name, "variants": variants, "public": True})


def rewarded(server, name):
    """The variant of the experiment's one trial, once its reward is in the history."""

    def variants():
        report = server.get(f"/admin/experiments/{name}/report")
        return report["trials"] == 1 and [each["name"] for each in report["variants"] if each["successes"]]

    (variant,) = wait_for(variants, 20)
    return variant


def test_the_openfeature_example_ends_in_a_counted_reward(server):
    create(server, "checkout")
    (code,) = code_blocks("docs/reference/openfeature.md", "python")
    code = code.replace("http://localhost:8000", server.url)
    env = environment({"WHICHARM_KEY": server.keys.client[0]})
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=60)
    assert printed.strip() == rewarded(server, "checkout")


def test_the_sdk_understands_payloads_and_errors(server):
    create(server, "colour", [{"name": name, "payload": {"colour": name}} for name in ("red", "green")])
    headers = {"X-API-Key": server.keys.client[0]}
    api.set_provider_and_wait(OFREPProvider(server.url, headers_factory=lambda: headers), "test")
    evaluate, user = api.get_client("test").get_object_details, EvaluationContext("u", {"plan": "pro"})
    flag = evaluate("colour", {}, user)
    assert (flag.value, flag.reason) == ({"colour": flag.variant}, "SPLIT")
    assert evaluate("nothing", {}, user).error_code.value == "FLAG_NOT_FOUND"
    assert evaluate("colour", {}).error_code.value == "TARGETING_KEY_MISSING"


def test_an_unchanged_bulk_reply_leaves_the_connection_usable(server):
    headers = {"X-API-Key": server.keys.client[0]}
    post = partial(server.http.request, "POST", f"{server.url}/ofrep/v1/evaluate/flags", body="{}")
    etag = post(headers=headers).headers["ETag"]
    assert [post(headers=headers | {"If-None-Match": each}).status for each in (etag, '"x"')] == [304, 200]


def test_the_browser_example_sends_a_beacon_from_another_origin(server, shop):
    create(server, "button")
    (html,) = code_blocks("docs/guides/browsers.md", "html")
    html = html.replace("https://whicharm.example", server.url)
    (shop[0] / "index.html").write_text(html.replace("PUBLIC_KEY", PUBLIC).replace("checkout", "button"))
    with chromium() as browser:
        page = browser.new_page()
        page.goto(shop[1])
        page.wait_for_function("document.querySelector('#buy').onclick !== null")
        shown = page.text_content("#buy")
        page.click("#buy")
        page.goto("about:blank")
        assert rewarded(server, "button") == shown


def test_calls_that_need_a_preflight_work_from_a_listed_origin_only(server, shop):
    create(server, "typed")
    (shop[0] / "empty.html").write_text("<p>")
    script = """async ([url, key]) => {
        const type = "application/json", headers = {"Authorization": `Bearer ${key}`, "Content-Type": type};
        const reply = await fetch(`${url}/choose`, {method: "POST", headers, body: '{"experiment": "typed"}'})
            .catch(() => null);
        if (!reply) return "blocked";
        const {variant, decision_id} = await reply.json();
        navigator.sendBeacon(`${url}/reward?key=${key}`, new Blob([JSON.stringify({decision_id})], {type}));
        return variant;
    }"""
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{shop[1].replace('127.0.0.1', 'localhost')}/empty.html")
        assert page.evaluate(script, [server.url, PUBLIC]) == "blocked"
        page.goto(f"{shop[1]}/empty.html")
        assert page.evaluate(script, [server.url, PUBLIC]) == rewarded(server, "typed")


def trials(server, name):
    return server.get(f"/admin/experiments/{name}/report")["trials"]


@pytest.fixture
def web_provider_page(server, shop, tmp_path, request):
    """Returns the URL of the docs' example for the web provider, and the experiment that it evaluates."""
    name = request.node.originalname[:40]
    create(server, name)
    (code,) = code_blocks("docs/reference/openfeature.md", "js")
    code = code.replace("https://whicharm.example", server.url)
    code = code.replace("PUBLIC_KEY", PUBLIC).replace("checkout", name).replace("2000", "30000")
    (tmp_path / "page.js").write_text(
        code + "window.flags = OpenFeature.getClient(); window.provider = provider;"
    )
    bundle = node.project(tmp_path)("esbuild", "page.js", "--bundle", "--format=esm")
    (shop[0] / f"{name}.js").write_text(bundle)
    (shop[0] / f"{name}.html").write_text(
        f'<button id="buy"></button><script type="module" src="{name}.js"></script>'
    )
    return f"{shop[1]}/{name}.html", name


def test_with_the_web_provider_only_an_evaluated_flag_becomes_a_trial(server, web_provider_page):
    url, name = web_provider_page
    create(server, "unused")
    create(server, "mistyped")
    server.post("/admin/experiments", {"name": "private", "variants": ["old", "new"]})
    with chromium() as browser:
        page, exposures = browser.new_page(), []
        page.on("request", lambda sent: "/expose" in sent.url and exposures.append(sent.post_data))
        page.goto(url)
        page.wait_for_function("window.flags")
        shown = page.text_content("#buy")
        fetched = page.evaluate("Object.keys(provider.flagCache)")
        assert ({name, "unused"} <= set(fetched), "private" in fetched) == (True, False)
        assert page.evaluate("name => flags.getStringValue(name, '')", name) == shown
        assert page.evaluate("flags.getNumberValue('mistyped', 7)") == 7
        wait_for(lambda: trials(server, name), 20)

        page.reload()
        page.wait_for_function("window.flags")
        assert page.text_content("#buy") == shown
        # A tab that comes back into view asks again, with the ETag.
        with page.expect_response(lambda reply: "/ofrep/" in reply.url) as refresh:
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        assert "if-none-match" in refresh.value.request.headers
        assert refresh.value.status == 304
        page.click("#buy")
        assert rewarded(server, name) == shown
    assert (len(exposures), trials(server, "unused"), trials(server, "mistyped")) == (1, 0, 0)


def test_the_web_provider_shows_no_flag_from_an_earlier_visit(web_provider_page):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(web_provider_page[0])
        page.wait_for_function("window.flags")
        assert page.text_content("#buy") in ("old", "new")
        page.route("**/ofrep/**", lambda route: route.abort())
        page.reload()
        page.wait_for_function("window.flags")
        assert page.text_content("#buy") == "Buy"


def test_a_hidden_page_exposes_its_flag_when_it_is_shown(server, web_provider_page):
    url, name = web_provider_page
    with chromium() as browser:
        page, exposures = browser.new_page(), []
        page.on("request", lambda sent: "/expose" in sent.url and exposures.append(sent.post_data))
        # A headless browser hides no page.
        page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        page.goto(url)
        page.wait_for_function("window.flags")
        assert (page.text_content("#buy") in ("old", "new"), exposures) == (True, [])
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        assert wait_for(lambda: trials(server, name), 20) == 1
