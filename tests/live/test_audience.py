"""Audiences and overrides, by every way in."""

import json
from dataclasses import replace

import pytest

from tests.support.pages import Inputs, mistakes, open_form, page_of, sign_in, words
from tests.support.service import KEYS, client_of
from whicharm.live.store import Unavailable

AUDIENCE = [
    {"attribute": "plan", "op": "in", "value": ["pro"]},
    {"attribute": "seats", "op": "<", "value": 10},
]
INSIDE, OUTSIDE = {"plan": "pro", "seats": 3}, {"plan": "free", "seats": 3}
FLAGS = "/ofrep/v1/evaluate/flags"
TESTER = "tester@example.com"
PUBLIC = "public-key-for-tests"


def served(decision):
    return decision["variant"], decision.get("metadata", decision)["reason"]


def by_every_way(service, user, context):
    """Returns the one answer that /choose, a batch, a deferral and OFREP's two routes must agree on."""
    body = {"context": context | {"targetingKey": user}}
    answers = [
        service.choose(user_id=user, context=context),
        service.choose(user_id=user, context=context, defer=True),
        *service.choose_many(1, user_id=user, context=context),
        service.ok("POST", f"{FLAGS}/test", body),
        *service.ok("POST", FLAGS, body)["flags"],
    ]
    (answer,) = set(map(served, answers))
    return answer


def check_of(service, name):
    return next(check for check in service.report()["health"] if check["check"] == name)


def test_only_the_audience_is_enrolled_and_a_user_keeps_their_trial(service):
    service.create(audience=AUDIENCE)
    requests = [
        {"experiment": "test", "user_id": n, "context": [INSIDE, OUTSIDE, None][n % 3], "defer": n > 5}
        for n in range(9)
    ]
    results = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
    assert [each["reason"] for each in results[::3]] == ["policy", "policy", "deferred"]
    assert {served(each) for n, each in enumerate(results) if n % 3} == {("a", "excluded")}
    assert by_every_way(service, "0", OUTSIDE) == (results[0]["variant"], "sticky")
    assert service.choose(user_id=1, context=INSIDE)["counted"]
    assert service.reward(results[2]) == "ignored"
    assert service.report()["trials"] == 3
    assert service.sql("SELECT * FROM contexts") == []
    service.assert_stores_agree()


@pytest.mark.storage
def test_the_winner_goes_to_the_audience_and_to_those_who_had_a_trial(service):
    service.create(audience=AUDIENCE)
    service.choose(user_id="early", context=INSIDE, eligible=["a"])
    service.choose(user_id="unseen", context=INSIDE, defer=True)
    service.patch(state="concluded", winner="b")
    for _ in ("as it is", "rebuilt"):
        assert by_every_way(service, "new", INSIDE) == by_every_way(service, "early", {}) == ("b", "winner")
        assert (
            by_every_way(service, "new", OUTSIDE) == by_every_way(service, "unseen", {}) == ("a", "excluded")
        )
        assert served(service.choose()) == ("a", "excluded")
        service.drain()
        service.restore_redis({})
        assert service.report()["trials"] == 1
    assert "everyone in the audience gets “b”" in service.report()["recommendation"]["message"]
    service.patch(state="archived")
    assert by_every_way(service, "new", INSIDE) == ("b", "winner")
    assert by_every_way(service, "new", OUTSIDE) == ("a", "excluded")


@pytest.mark.parametrize("fields", [{}, {"kind": "duel"}, {"layer": {"name": "l", "from": 0, "to": 1e-9}}])
def test_an_override_holds_uncounted_until_the_experiment_is_archived(service, fields):
    service.create(audience=AUDIENCE, overrides={"7": "b"}, **fields)
    for patch in ({}, {"state": "paused"}, {"state": "concluded", "winner": "a"}):
        service.patch(**patch)
        assert by_every_way(service, 7, {}) == ("b", "forced")
        assert served(service.choose(user_id="other", anonymous_id=7)) == ("b", "forced")
        assert served(service.choose(user_id=7, force="a")) == ("a", "forced")
        assert served(service.choose(user_id=7, eligible=["a"])) == ("a", "unavailable")
    service.patch(state="archived")
    assert by_every_way(service, 7, INSIDE) == ("a", "winner")
    assert service.report()["trials"] == 0


def test_an_override_comes_before_a_trial_and_gives_way_to_it_again(service):
    service.create()
    service.choose(user_id="u", eligible=["a"])
    service.patch(overrides={"u": "b"})
    assert by_every_way(service, "u", {}) == ("b", "forced")
    service.patch(overrides={})
    assert by_every_way(service, "u", {}) == ("a", "sticky")


@pytest.mark.parametrize("listed", ["account", "phone"])
def test_an_override_holds_under_every_linked_id(service, listed):
    service.create(variants=list("abc"), overrides={listed: "b", "tablet": "c"})
    unaware = service.another_worker()
    for device in ("phone", "laptop", "tablet"):
        service.ok("POST", "/identify", {"user_id": "account", "anonymous_id": device})
    assert served(unaware.choose(anonymous_id="laptop")) == ("b", "forced")
    for user, variant in (("account", "b"), ("phone", "b"), ("laptop", "b"), ("tablet", "c")):
        assert by_every_way(service, user, {}) == (variant, "forced")
    assert service.choose(user_id="sibling", anonymous_id="laptop")["reason"] == "policy"
    service.patch(overrides={listed: "c"})
    assert by_every_way(service, "laptop", {}) == ("c", "forced")
    service.ok("POST", "/admin/erasures", {"user_id": "laptop"})
    assert service.ok("GET", "/admin/experiments/test")["overrides"] == {}


def test_overrides_go_when_their_variant_retires(service):
    file = {"name": "test", "variants": ["a", "b", "c"], "overrides": {TESTER: "b", "kept": "c"}}
    service.ok("POST", "/admin/experiments", file)
    for variant in "ab":
        question = page_of(service, f"/experiments/test/retire?variant={variant}")
        assert ("overrides that name it" in question) == (variant == "b")
    assert service.retire("b")["overrides"] == {"kept": "c"}
    assert service.choose(user_id=TESTER)["reason"] == "policy"
    assert by_every_way(service, "kept", {}) == ("c", "forced")
    refused = service.send("PATCH", "/admin/experiments/test", {"overrides": {TESTER: "b"}})
    assert (refused.status_code, refused.json["field"]) == (422, "overrides")
    assert service.send("POST", "/admin/experiments", file).status_code == 200
    assert service.ok("POST", "/admin/apply", file)["action"] == "unchanged"
    marked = file | {"name": "fresh", "variants": ["a", {"name": "b", "retired": True}, "c"]}
    for action in ("created", "unchanged"):
        applied = service.ok("POST", "/admin/apply", marked)
        assert (applied["action"], applied["after"]["overrides"]) == (action, {"kept": "c"})
    for wrong in ({TESTER: ["b"]}, {TESTER: "typo"}, ["b"]):
        assert service.send("POST", "/admin/apply", file | {"overrides": wrong}).status_code == 422


def test_the_rules_hold_while_redis_is_down(service, monkeypatch):
    service.create(
        audience=AUDIENCE, overrides={TESTER: "c"}, variants=list("abc"), state="concluded", winner="b"
    )
    service.drain()
    down = lambda calls: ([Unavailable("down")] * len(calls), ())  # noqa: E731
    monkeypatch.setattr(service.parts.gateway.confirmer, "run_all", down)
    for user, context, variant in ((TESTER, {}, "c"), ("u", INSIDE, "b"), ("u", OUTSIDE, "a")):
        reason = "forced" if user == TESTER else "fallback"
        assert served(service.choose(user_id=user, context=context)) == (variant, reason)
        (flag,) = service.ok("POST", FLAGS, {"context": context | {"targetingKey": user}})["flags"]
        assert flag["variant"] == variant


def test_a_public_key_is_held_to_the_rules_and_its_attributes_are_stored(service):
    service.create(audience=AUDIENCE, overrides={TESTER: "b"}, attributes=["seats"], public=True)
    service.client = client_of(service.parts.services(replace(KEYS, public=(PUBLIC,))))
    flags = [
        service.ok("POST", FLAGS, {"context": context | {"targetingKey": user}}, key=PUBLIC)["flags"][0]
        for user, context in (("in", INSIDE), ("out", OUTSIDE), (TESTER, {}))
    ]
    assert [served(flag)[1] for flag in flags] == ["deferred", "excluded", "forced"]
    service.ok("POST", "/expose", {"decision_id": flags[0]["metadata"]["decision_id"]}, key=PUBLIC)
    assert [row["context"] for row in service.history()] == [{"seats": 3}]


@pytest.mark.parametrize("wrong", [{"seats": 3}, {"plan": "PRO", "seats": 30}, {"Plan": "pro", "seats": 3}])
@pytest.mark.parametrize("mended", [INSIDE, OUTSIDE])
def test_a_check_names_the_attribute_that_keeps_everyone_out_until_it_comes(service, wrong, mended):
    service.create(audience=AUDIENCE)
    service.choose_many(1000, users="u", context=wrong)
    check = check_of(service, "audience")
    assert not check["ok"] and "“plan”" in check["message"] and "seats" not in check["message"]
    assert service.advice() == ("fix_setup", None)
    service.choose_many(30, users="v", context=mended)
    assert service.failing_checks() == []


def test_the_check_passes_for_a_narrow_audience_a_small_ramp_and_users_who_return(service):
    service.create(audience=AUDIENCE)
    service.choose_many(300, users="out", context=OUTSIDE)
    assert service.failing_checks() == []
    service.choose_many(20, users="in", context=INSIDE)
    for _ in range(15):
        service.choose_many(20, users="in")
        service.choose_many(20, users="signed-out")
    assert service.failing_checks() == []
    service.choose_many(300, users="signed-out")
    assert (service.failing_checks(), service.advice()[0]) == (["audience"], "wait")
    service.patch(traffic=0.05)
    for number in range(8):
        service.choose_many(300, users=f"{number}-", context=INSIDE)
        service.choose_many(200, users=f"{number}+")
    assert service.failing_checks() == []


@pytest.mark.parametrize(
    "overrides",
    [
        *({TESTER: "c"}, {"null": "a"}, {"": "a"}, {TESTER * 20: "a"}, {TESTER: 1}, [TESTER]),
        dict.fromkeys(map(str, range(1001)), "a"),
    ],
)
def test_wrong_overrides_are_refused_without_naming_a_user(service, overrides):
    service.create()
    for method, path, name in (("PATCH", "/test", "test"), ("POST", "", "other")):
        body = {"name": name, "variants": ["a", "b"], "overrides": overrides}
        reply = service.send(method, f"/admin/experiments{path}", body)
        assert (reply.status_code, reply.json["field"]) == (422, "overrides")
        assert TESTER not in reply.text


def test_only_an_admin_sees_the_ids(service):
    service.create(overrides={TESTER: "a"})
    service.patch(overrides={TESTER: "b"})
    assert TESTER in page_of(service)
    sign_in(service.client, KEYS.viewer[0])
    for path in ("/", "/experiments/test", "/experiments/test/edit"):
        assert TESTER not in service.client.get(path).text
    for path in ("", "/test", "/test/changes", "/test/report", "/test/history"):
        reply = service.send("GET", f"/admin/experiments{path}", key=KEYS.viewer[0])
        assert reply.status_code == 200 and TESTER not in reply.text
        assert (TESTER in service.send("GET", f"/admin/experiments{path}").text) == (path in ("", "/test"))
    # What a viewer read can be sent back without losing them.
    seen = service.ok("GET", "/admin/experiments/test", key=KEYS.viewer[0])
    assert service.ok("PATCH", "/admin/experiments/test", seen)["overrides"] == {TESTER: "b"}


@pytest.mark.storage
def test_an_erasure_leaves_no_override_and_a_deploy_still_passes(service):
    first = {TESTER: "b", "kept": "b"}
    for name in ("test", "archived", "removed"):
        service.create(name, overrides=first)
    service.create("added")
    service.patch("added", overrides=first)
    service.patch("archived", state="archived")
    service.patch("removed", overrides={})
    service.ok("POST", "/admin/erasures", {"user_id": TESTER})
    for name in ("test", "archived", "removed", "added"):
        for overrides in (first, {"kept": "b"}):
            assert TESTER not in service.create(name, overrides=overrides)["overrides"]
    body = {"name": "test", "variants": ["a", "b"], "overrides": first | {"new": "a"}}
    assert service.send("POST", "/admin/experiments", body).status_code == 409
    service.drain()
    held = service.on_each_key(lambda server, key: key.endswith(b":experiments") and server.hgetall(key))
    for stored in (str(held), str(service.sql_contents())):
        assert "kept" in stored and TESTER not in stored
    assert [service.choose(user_id=user)["reason"] for user in (TESTER, "kept")] == ["policy", "forced"]


def test_applying_a_definition_changes_the_rules_that_it_names(service):
    body = {"name": "test", "variants": ["a", "b"], "overrides": {"u": "a"}}
    actions = [
        service.ok("POST", "/admin/apply", body | {"audience": [AUDIENCE[0] | {"value": [value]}]})["action"]
        for value in (1, 1, True)
    ]
    assert actions == ["created", "unchanged", "updated"]
    assert service.choose(context={"plan": True})["counted"]


def test_the_forms_take_the_rules_as_lines_and_the_page_shows_a_call_that_gets_in(service):
    lines = {"audience": "plan in pro\r\n\r\nseats<10", "overrides": "qa <b> = b", "attributes": "country"}
    new = {"name": "test", "new_variants.0.name": "a", "new_variants.1.name": "b", "start": ""}
    assert open_form(service, "/new/earn")(new | lines).status_code == 303
    stored = service.ok("GET", "/admin/experiments/test")
    assert (stored["audience"], stored["overrides"]) == (AUDIENCE, {"qa <b>": "b"})
    page = words(page_of(service))
    assert "seats < 10" in page and "qa <b> gets “b”" in page
    assert json.dumps({"country": "example", "plan": "pro", "seats": 9}) in page
    assert Inputs(page_of(service, "/experiments/test/edit")).values["overrides"] == '"qa <b>" = b'
    edit = open_form(service, "/experiments/test/edit")
    for field, text, complaint in (
        ("audience", "plan in pro\nseats < ten", "Line 2: the value must be a number"),
        ("audience", "plan is pro", "Line 1: write an attribute"),
        ("audience", 'plan in "pro", team', "Line 1: check its quotes"),
        ("audience", 'plan in "pro", null', "Audience: "),
        ("audience", "plan in 'pro', 'team'", "Line 1: leave out the '"),
        ("audience", "plan in (pro, team)", "Line 1: leave out the ("),
        ("audience", "email ends_with “@example.com”", "Line 1: leave out the “"),
        ("overrides", "'qa' = b", "Line 1: leave out the '"),
        ("audience", "seats < 1\nseats > 2", "no value meets"),
        ("overrides", "qa = c", "'c' is none"),
        ("overrides", "qa = a\nqa = b", "listed twice"),
    ):
        (mistake,) = mistakes(edit({field: text}))
        assert complaint in mistake
    assert edit({"audience": "", "overrides": ""}).status_code == 303
    said = words(page_of(service))
    assert (
        "“Audience” set to everyone (was plan in" in said and "“Overrides” changed, to 0 in all (was" in said
    )
