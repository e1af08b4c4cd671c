from dataclasses import replace

import pytest

from tests.support.service import KEYS, client_of

PUBLIC, SHOP = "public-key-for-tests", "https://shop.example"
CHOICE, FLAGS = {"experiment": "test", "user_id": "u"}, "/ofrep/v1/evaluate/flags"


@pytest.fixture
def site(service):
    services = service.parts.services(replace(KEYS, public=(PUBLIC,)), frozenset([SHOP]))
    service.client = client_of(services)
    service.create(public=True)
    return service


def post(site, path, body, origin=SHOP, **headers):
    return site.send("POST", f"{path}?key={PUBLIC}", body, key=None, headers={"Origin": origin} | headers)


def reasons(site, address, users, experiment="test"):
    requests = [{"experiment": experiment, "user_id": user} for user in users]
    reply = post(site, "/choose/batch", {"requests": requests}, **{"X-Forwarded-For": address})
    return [each["reason"] for each in reply.json["results"]]


def cors_headers(reply):
    return {name: value for name, value in reply.headers if name.startswith("Access-Control")}


def test_both_are_off_by_default(service):
    assert post(service, "/choose", CHOICE).status_code == 401
    preflight = service.send("OPTIONS", "/choose", headers={"Origin": SHOP})
    assert (preflight.status_code, cors_headers(preflight)) == (405, {})


def test_a_public_key_chooses_and_rewards_by_decision(site):
    decision_id = post(site, "/choose", CHOICE).json["decision_id"]
    assert site.ok("POST", "/choose", CHOICE, key=PUBLIC)["decision_id"] == decision_id
    flag = post(site, f"{FLAGS}/test", {"context": {"targetingKey": "u"}}).json
    assert flag["metadata"]["decision_id"] == decision_id
    assert post(site, "/reward", {"decision_id": decision_id}, origin="null").json == {"status": "counted"}


def test_a_public_key_picks_no_variant_and_rewards_no_user(site):
    by_id = {"decision_id": site.choose(user_id="u")["decision_id"], "reward": 0}
    for path, allowed, refused in [
        ("/choose", CHOICE, CHOICE | {"force": "b"}),
        ("/choose", CHOICE, {"experiment": "test", "eligible": ["b"]}),
        ("/choose", {"experiment": "test", "anonymous_id": "u"}, CHOICE | {"anonymous_id": "device"}),
        ("/reward", by_id, CHOICE),
        ("/reward", by_id, {"metric": "reward", "anonymous_id": "u"}),
    ]:
        assert post(site, path, refused).status_code == site.send("POST", path, refused, PUBLIC).status_code
        assert post(site, path, refused).status_code == 403
        first, second = post(site, f"{path}/batch", {"requests": [refused, allowed]}).json["results"]
        assert (first["error"]["status"], "error" in second) == (403, False)
    assert (
        post(site, f"{FLAGS}/test", {"context": {"targetingKey": "v", "eligible": ["b"]}}).status_code == 403
    )
    assert (site.report()["trials"], site.column("successes")) == (1, [0, 0])


def test_a_public_key_links_and_reads_nothing(site):
    for method, path in [("POST", "/identify"), ("GET", "/admin/experiments"), ("GET", "/metrics")]:
        assert site.send(method, path, {}, key=PUBLIC).status_code == 403
        assert site.send(method, f"{path}?key={PUBLIC}", {}, key=None).status_code == 401


def test_no_other_key_works_in_the_query(site):
    for key in (*KEYS.admin, *KEYS.viewer, *KEYS.client, "wrong", ""):
        assert site.send("POST", f"/choose?key={key}", CHOICE, key=None).status_code == 401


def test_a_public_caller_is_not_told_the_cause_of_an_outage(site):
    body = {"decision_id": site.choose()["decision_id"]}
    site.restore_redis({})
    assert "Redis" in site.send("POST", "/reward", body).text
    reply = post(site, "/reward", body)
    assert (reply.status_code, "Redis" in reply.text) == (503, False)


def test_a_page_that_could_not_read_its_decision_gets_no_trial(site):
    for origin in ("https://shop.example.other.example", "http://shop.example", "null"):
        reply = post(site, "/choose", CHOICE, origin)
        assert (reply.json["code"], cors_headers(reply)) == ("forbidden_origin", {})
    assert site.report()["trials"] == 0
    assert post(site, "/choose", CHOICE, "http://localhost").json["counted"]
    for proxied in ({"Sec-Fetch-Site": "same-origin"}, {"X-Forwarded-Host": "ab.example"}):
        assert post(site, "/choose", CHOICE, "https://ab.example", **proxied).status_code == 200


def test_browser_routes_answer_preflights_and_share_their_errors(site):
    for path in ("/choose", "/choose/batch", "/reward", "/reward/batch", f"{FLAGS}/test"):
        preflight = site.send("OPTIONS", path, key=None, headers={"Origin": SHOP})
        assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
        unsigned = site.send("POST", path, key=None, headers={"Origin": SHOP})
        for reply, status in [(preflight, 204), (unsigned, 401), (post(site, path, None), 400)]:
            assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, SHOP)
        assert cors_headers(site.send("OPTIONS", path, headers={"Origin": "https://other.example"})) == {}


def test_an_experiment_that_is_not_public_is_like_none_to_a_public_key(site):
    def answers():
        choice = {"experiment": "secret", "user_id": "u", "segment": "wrong"}
        return [
            (reply.status_code, reply.json)
            for reply in (
                post(site, "/choose", choice),
                post(site, "/choose/batch", {"requests": [choice]}),
                post(site, f"{FLAGS}/secret", {"context": {"targetingKey": "u"}}),
                post(site, "/reward", {"decision_id": decision_id, "reward": 7}),
            )
        ]

    decision_id = "made-up"
    of_none = answers()
    assert [status for status, _ in of_none] == [404, 200, 404, 404]
    assert site.create("secret")["public"] is False
    decision_id = site.choose("secret")["decision_id"]
    assert answers() == of_none
    site.another_worker().patch("secret", public=True)
    assert post(site, "/choose", {"experiment": "secret"}).json["counted"]
    site.another_worker().patch("secret", public=False)
    assert answers() == of_none
    site.drain()
    site.restore_redis({})
    assert answers()[:3] == of_none[:3]
    assert (site.report("secret")["trials"], sum(site.column("successes", "secret"))) == (2, 0)


@pytest.mark.storage
def test_one_address_starts_120_trials_a_minute_in_each_experiment(site):
    site.create("other", public=True)
    for _ in range(3):  # those who come back use none of it
        assert set(reasons(site, "203.0.113.1", range(20))) <= {"policy", "sticky"}
    assert reasons(site, "203.0.113.1", [*range(20, 130), 0]) == ["policy"] * 100 + ["limited"] * 10 + [
        "sticky"
    ]
    limited = post(
        site, "/choose", {"experiment": "test"}, **{"X-Forwarded-For": "9.9.9.9, 203.0.113.1"}
    ).json
    assert (limited["variant"], limited["counted"], site.reward(limited)) == ("a", False, "ignored")
    assert reasons(site, "203.0.113.2", [500]) == reasons(site, "203.0.113.1", [1], "other") == ["policy"]
    assert len({each["reason"] for each in site.choose_many(200)}) == 1
    site.clock.advance(60)
    assert reasons(site, "203.0.113.1", [129]) == ["policy"]
    assert site.report()["trials"] == 322
    assert site.audit().ok


def test_health_fails_when_many_visitors_are_limited(site):
    def check():
        return next(each for each in site.report()["health"] if each["check"] == "rate_limit")

    reasons(site, "", range(125))
    assert check()["ok"]
    reasons(site, "", range(100, 200))
    site.drain()
    site.restore_redis({})
    assert not check()["ok"]
    assert check()["message"].startswith("85 of 205 new visitors") and "X-Forwarded-For" in check()["message"]


def test_no_other_route_is_shared(site):
    for path in ("/admin/experiments", "/metrics", "/healthz", "/", "/identify"):
        for method in ("OPTIONS", "GET", "POST"):
            assert cors_headers(site.send(method, path, headers={"Origin": SHOP})) == {}


def test_the_bulk_route_defers_the_public_experiments_and_names_no_other(site):
    site.create("private")
    site.create("stopped", public=True, state="paused")
    site.create("split", public=True, segments=["s"])
    context = {"context": {"targetingKey": "u", "eligible": ["b"]}}
    reply = post(site, FLAGS, context)
    split, stopped, test = reply.json["flags"]
    assert (split["key"], split["errorCode"], stopped["metadata"]["reason"]) == (
        "split",
        "INVALID_CONTEXT",
        "paused",
    )
    assert (test["reason"], test["metadata"]["reason"], test["metadata"]["probability"]) == (
        "SPLIT",
        "deferred",
        0.5,
    )
    assert site.report()["trials"] == 0
    unchanged = post(site, FLAGS, context, **{"If-None-Match": reply.headers["ETag"]})
    assert (unchanged.status_code, cors_headers(unchanged)["Access-Control-Allow-Origin"]) == (304, SHOP)

    assert post(site, "/expose", {"decision_id": test["metadata"]["decision_id"]}).json == {
        "status": "counted"
    }
    assert post(site, FLAGS, context).json["flags"][2]["metadata"] == test["metadata"] | {"reason": "sticky"}
    assert [row["user_id"] for row in site.history()] == ["u"]
    assert post(site, FLAGS, context, origin="https://copy.example").status_code == 403
    assert post(site, FLAGS, {}).json["errorCode"] == "TARGETING_KEY_MISSING"
    private = site.choose("private", defer=True)["decision_id"]
    assert post(site, "/expose", {"decision_id": private}).status_code == 404
    site.restore_redis({})
    assert post(site, FLAGS, context).json["flags"][2]["metadata"]["reason"] == "fallback"


def test_deferred_draws_count_towards_the_rate_limit_once_each(site):
    def deferred(users):
        requests = [{"experiment": "test", "user_id": user, "defer": True} for user in users]
        return [
            each["reason"] for each in post(site, "/choose/batch", {"requests": requests}).json["results"]
        ]

    assert deferred(range(100)) == deferred(range(100))[:100] == ["deferred"] * 100
    assert deferred(range(100, 130)) == ["deferred"] * 20 + ["limited"] * 10
