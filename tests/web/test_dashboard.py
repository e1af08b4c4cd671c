import re
from dataclasses import replace

import pytest

from tests.support.pages import as_said, page_of, plain, section, sign_in, token, words
from tests.support.service import KEYS
from tests.support.traffic import play, play_members, play_rise
from whicharm.web import app

ACTIONS = [
    "/new/classic",
    *(
        f"/experiments/test/{each}"
        for each in (
            "edit",
            "variants",
            "enable",
            "disable",
            "retire",
            "run",
            "conclude",
            "archive",
            "delete",
        )
    ),
]


def assert_says_the_message_once(service):
    assert as_said(words(page_of(service))).count(as_said(service.report()["recommendation"]["message"])) == 1


def test_only_admin_and_viewer_keys_sign_in_and_the_cookie_opens_no_api(service):
    client = service.client
    assert [sign_in(client, key).status_code for key in (KEYS.client[0], "wrong")] == [403, 403]
    assert {
        client.get(path).status_code for path in ("/", "/new", "/experiments/x", "/experiments/x/history")
    } == {303}
    reply = sign_in(client, KEYS.admin[0], "?next=//elsewhere.example")
    assert (reply.location, KEYS.admin[0] in reply.headers["Set-Cookie"]) == ("/", False)
    assert {"HttpOnly", "SameSite=Lax"} <= set(reply.headers["Set-Cookie"].split("; "))
    assert "unsafe" not in client.get("/").headers["Content-Security-Policy"]
    assert client.get("/admin/experiments").status_code == 401
    client.post("/sign-out", data={"csrf": token(client, "/")})
    assert client.get("/").status_code == 303
    assert (
        "Secure"
        in sign_in(client, KEYS.admin[0], headers={"X-Forwarded-Proto": "https"}).headers["Set-Cookie"]
    )


def test_the_cookie_holds_on_every_node_and_dies_with_its_key(service):
    name, value = sign_in(service.client, KEYS.admin[0]).headers["Set-Cookie"].split(";")[0].split("=", 1)
    for admin, status in ((("a-newer-admin-key", *KEYS.admin), 200), (("a-newer-admin-key",), 303)):
        client = app.create(service.parts.services(replace(KEYS, admin=admin))).test_client()
        client.set_cookie(name, value)
        assert client.get("/").status_code == status


@pytest.mark.parametrize(("key", "with_token"), [(KEYS.viewer[0], True), (KEYS.admin[0], False)])
def test_neither_a_viewer_nor_a_forged_form_changes_anything(service, key, with_token):
    service.create()
    sign_in(service.client, key)
    form = {"csrf": token(service.client, "/") if with_token else "é", "state": "paused", "winner": "a"}
    assert {service.client.post(path, data=form).status_code for path in ACTIONS} == {403}
    assert len(service.read("changes")["changes"]) == 1


def test_a_viewers_export_has_no_user_ids(service):
    service.create()
    service.choose(user_id="private")
    service.drain()
    sign_in(service.client, KEYS.viewer[0])
    text = service.client.get("/experiments/test/history?format=csv").text
    assert (text.count("\n"), "private" in text) == (2, False)


def test_the_overview_searches_and_pages(service):
    for number in range(27):
        service.create(f"page-{number:02}")
    sign_in(service.client, KEYS.viewer[0])

    def names(query):
        return re.findall(r'href="/experiments/([\w-]+)"', service.client.get(f"/?{query}").text)

    assert re.findall(
        r'page=(\d)">(\w+)', service.client.get("/").text + service.client.get("/?page=9").text
    ) == [("2", "Next"), ("1", "Previous")]
    assert (len(names("")), names("page=2"), names("q=E-07&state=")) == (
        25,
        ["page-25", "page-26"],
        ["page-07"],
    )


def test_a_variant_that_only_looks_best_is_not_called_a_winner(service):
    service.create(segments=["s"], reward_range=[0, 50])
    play(service, {"a": 0.1, "b": 0.6}, 500, segment="s", reward=20)
    assert service.column("probability_best")[1] > 0.99
    sign_in(service.client, KEYS.admin[0])
    text = service.client.get("/experiments/test").text
    assert service.advice() == ("wait", None)
    assert [
        each for each in ("proven winner", ">winner<", "proven better", "range good") if each in text
    ] == []
    assert_says_the_message_once(service)
    assert "your judgement" in service.client.get("/experiments/test/conclude").text


def test_the_log_of_changes_says_what_was_done(service):
    service.create()
    for patch in (
        {"variants": ["c"]},
        {"variants": [{"name": "c", "enabled": False}, {"name": "b", "payload": 1}]},
        {"variants": [{"name": "c", "enabled": True}]},
        {"window_seconds": 907_200, "traffic": 0.5},
        {"ends_at": "2999-01-01T02:00:00+02:00", "auto_conclude": True, "archive_after_seconds": 7200},
    ):
        service.patch(**patch)
    text = page_of(service)
    said = (
        *("Added “c”", "Disabled “c”", "“Payload” of “b” set to 1 (was null)", "Enabled “c”"),
        *(
            "“Wait for a reward” set to 10.5 days (was 7 days)",
            "in the test” set to 50%",
            "set to 2999-01-01 00:00 UTC",
        ),
        *("“End once a winner is proven” turned on", "Archive after it ends</dt><dd>2 hours"),
    )
    assert [each for each in said if each not in text] == []


def test_no_regret_or_proof_is_claimed_where_the_best_variant_changes(service):
    service.create(goal="decide", window_seconds=60)
    play(service, {"a": 0.1, "b": 0.6}, 1000)
    service.clock.advance(120)
    claims = ("Cost of testing", "The cost of testing", ">winner<")
    assert all(each in page_of(service) for each in claims)
    service.patch(half_life_seconds=3600, goal="earn")
    assert not any(each in page_of(service) for each in claims)


def test_segments_come_with_warnings_about_pooling_them(service):
    service.create(segments=["phone", "desktop"])
    assert "in every segment" in page_of(service, "/experiments/test/conclude")


def test_the_largest_segments_are_listed_until_all_are_asked_for(service):
    service.create(segments=list("stuvwxyz"))
    service.choose(segment="z")
    few, every = (
        "".join(re.findall(r'scope="rowgroup"[^>]*>(\w)', page_of(service, f"/experiments/test{query}")))
        for query in ("", "?all=1")
    )
    assert (few, every) == ("stuvwz", "stuvwxyz")


def test_a_conclusion_against_the_verdict_says_so(service):
    service.create(policy="uniform", window_seconds=60, simulated=True)
    play(service, {"a": 0.1, "b": 0.7}, 1000)
    service.clock.advance(120)
    service.patch(state="concluded", winner="a")
    assert re.search("Look again: everyone gets “a”.*“b”", service.report()["recommendation"]["message"])
    assert_says_the_message_once(service)
    overview = page_of(service, "/")
    assert "Ended on a b did better" in words(overview) and "Simulated, in all" in overview


def test_misleading_rates_are_pointed_out_without_doubting_the_leader(service):
    service.create(variants=["a", "b", "c"], window_seconds=1)
    play_members(service, 30)
    assert "can differ from the plain averages" in page_of(service)
    assert service.advice() in (("wait", None), ("safe_to_ship", "a"), ("safe_to_ship", "b"))


def test_the_page_draws_the_base_rate_and_gives_the_rates_that_allow_for_it(service):
    service.create(variants=["old", "new"], policy="uniform")
    play_rise(service)
    page, (old, new) = page_of(service), service.report()["variants"]
    assert "Results over time" in page and new["observed_rate"] < old["observed_rate"]
    assert f"{new['rate']:.2%} +" in section(page, "results") and "Rates are adjusted" in page


def test_concluding_is_not_advised_where_a_segment_favours_another_variant(service):
    service.create(segments=["many", "few"], window_seconds=1, goal="decide")
    play(service, {"a": 0.6, "b": 0.1}, 2000, segment="many")
    service.clock.advance(2)
    assert service.advice() == ("ship", "a")
    assert_says_the_message_once(service)
    play(service, {"a": 0.1, "b": 0.7}, 400, segment="few", batch=20)
    service.clock.advance(2)
    assert service.advice() == ("keep_running", None)
    assert_says_the_message_once(service)


def test_the_page_shows_each_metric_and_the_overview_what_to_do(service):
    metrics = [
        {"name": "error", "direction": "lower", "guardrail": {"tolerance": 0.1}},
        {"name": "slow", "direction": "lower"},
    ]
    service.create(variants=["a", "b", "<i>c"], policy="uniform", window_seconds=10, metrics=metrics)
    errors = {"a": 0.2, "b": 0.05, "<i>c": 0.5}
    play(service, {"a": 0.1, "b": 0.4, "<i>c": 0.6}, 3000, metrics={"error": errors, "slow": errors})
    service.clock.advance(11)
    text = page_of(service)
    sections = dict(re.findall(r"<h2>\w+: (\w+)</h2>(.*?)</section>", text, re.DOTALL))
    badges = {name: re.findall(r'class="badge[ \w]*">([\w ]+)', part) for name, part in sections.items()}
    assert badges == {
        "error": ["control", "harm ruled out", "does harm"],
        "slow": ["control", "proven better", "proven worse"],
    }
    assert service.advice() == ("ship", "b")
    assert_says_the_message_once(service)
    assert "showed “&lt;i&gt;c” to be worse than “a” by over 10%" in text
    assert ">Ship</span> b" in page_of(service, "/")


def test_a_page_says_who_gets_what_with_values_as_text(service):
    service.create(features=["device", "idle"], window_seconds=5)
    for _ in range(4):
        for device, suited in (("<b>phone", "a"), ("desktop", "b")):
            decisions = service.choose_many(100, context={"device": device})
            service.reward_many([each for each in decisions if each["variant"] == suited][::2])
        service.clock.advance(10)
        service.drain()
    sign_in(service.client, KEYS.viewer[0])
    page = plain(service.client.get("/experiments/test").text)
    assert "a“device” is <b>phone" in section(page, "features") and "<b>phone" not in page
    assert "which variant is best: “idle”." in page and "Gain over the best single variant" in page


def test_a_duels_page_shows_each_pair_once(service):
    service.create(variants=["a", "b", "c"], kind="duel")
    service.reward_many(service.choose_many(7, eligible=["a", "b"])[:1], tie=True)
    service.drain()
    sign_in(service.client, KEYS.viewer[0])
    page = service.client.get("/experiments/test").text
    assert (page.count("0–1–0"), page.count("0–0–0")) == (1, 2)
