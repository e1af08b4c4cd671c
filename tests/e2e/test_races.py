"""What only real gunicorn workers and a real Redis can show."""

import json
from base64 import urlsafe_b64decode
from collections import Counter

import pytest

from tests.support.callers import at_once, calling
from whicharm.model.trial import Assignment

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with calling(tmp_path_factory.mktemp("races"), workers=3) as caller:
        yield caller


def total(report, field):
    return sum(variant[field] for variant in report["variants"])


def test_workers_draw_different_random_streams(tmp_path):
    # Fresh workers: had they inherited one generator, each would begin with the same nonces.
    with calling(tmp_path, workers=3) as caller:
        caller.create("streams", policy="uniform")
        batches = at_once(lambda _: caller.choose_many("streams", 200), range(32))
    ids = [urlsafe_b64decode(decision["decision_id"][1:]) for batch in batches for decision in batch]
    assert len({Assignment.decode(raw[8:-12]).nonce for raw in ids}) == 32 * 200
    assert len({tuple(decision["variant"] for decision in batch) for batch in batches}) == 32


def test_a_decision_rewarded_twenty_times_at_once_has_one_success(caller):
    caller.create("rewarded")

    def reward(decision):
        return caller.ok("POST", "/reward", {"decision_id": decision["decision_id"]})["status"]

    first, *raced = caller.choose_many("rewarded", 6)
    assert [reward(first), reward(first)] == ["counted", "duplicate"]
    assert at_once(reward, [first] * 20) == ["duplicate"] * 20
    for decision in raced:
        assert Counter(at_once(reward, [decision] * 20)) == {"counted": 1, "duplicate": 19}
    assert total(caller.settled_report("rewarded"), "successes") == 6


def test_first_requests_for_one_user_at_once_make_one_trial(caller):
    caller.create("sticky", list("abcdefgh"))
    users = [f"user-{n}" for n in range(5)]
    for user in users:
        decisions = at_once(lambda user: caller.choose("sticky", user_id=user), [user] * 32)
        assert len({(each["variant"], each["decision_id"], each["probability"]) for each in decisions}) == 1
        assert Counter((each["reason"], each["counted"]) for each in decisions) == {
            ("policy", True): 1,
            ("sticky", False): 31,
        }
    assert caller.settled_report("sticky")["trials"] == len(users)
    assert sorted(row["user_id"] for row in caller.history("sticky")) == users


def test_two_callers_creating_one_name_never_reset_it(caller):
    def create_and_choose(variants):
        status = caller.send("POST", "/admin/experiments", {"name": "contested", "variants": variants}).status
        return status, caller.choose("contested")["variant"]

    rivals = [("a", "b"), ("x", "y", "z")] * 8
    results = at_once(create_and_choose, rivals) + at_once(create_and_choose, rivals)
    report = caller.settled_report("contested")
    kept = tuple(variant["name"] for variant in report["variants"])
    statuses = Counter((sent == kept, status) for sent, (status, _) in zip(rivals * 2, results, strict=True))
    assert statuses == {(True, 201): 1, (True, 200): 15, (False, 409): 16}
    assert {variant for _, variant in results} <= set(kept)
    assert report["trials"] == 32


def test_a_change_holds_on_every_worker_at_once(caller):
    caller.create("changing", policy="uniform")
    at_once(lambda _: caller.choose("changing"), range(24))
    for change, expected in [
        ({"state": "paused"}, ("a", "paused")),
        ({"state": "concluded", "winner": "b"}, ("b", "winner")),
        ({"state": "running", "variants": [{"name": "b", "enabled": False}]}, ("a", "policy")),
        ({"variants": [{"name": "a", "enabled": False}, "c"]}, ("c", "policy")),
        ({"state": "archived"}, ("c", "paused")),
    ]:
        caller.ok("PATCH", "/admin/experiments/changing", change)
        decisions = at_once(lambda _: caller.choose("changing"), range(24))
        assert {(each["variant"], each["reason"]) for each in decisions} == {expected}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("path", "limit"), [("/choose", MIB), ("/admin/experiments", 16 * MIB)])
def test_a_body_is_taken_up_to_the_limit_and_refused_past_it(caller, path, limit, chunked):
    name = f"padded-{limit}-{chunked}"
    if path == "/choose":
        caller.create(name)
        fields = {"experiment": name, "user_id": "u"}
    else:
        fields = {"name": name, "variants": ["a", "b"]}

    def send(size):
        # Padding at the end leaves valid JSON if the body is silently cut.
        body = json.dumps(fields).encode().ljust(size)
        pieces = (body[at : at + 50_000] for at in range(0, size, 50_000))
        return caller.send("POST", path, body=pieces if chunked else body)

    refused = send(limit + 1)
    assert (refused.status, refused.json()["code"]) == (413, "body_too_large")
    assert refused.headers["Content-Type"] == "application/problem+json"
    # Still the first of its kind, so the refused one changed nothing.
    taken = send(limit)
    assert taken.json()["counted"] if path == "/choose" else taken.status == 201
