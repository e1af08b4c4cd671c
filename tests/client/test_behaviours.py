"""What all three clients do alike, against a real service."""

import re
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from itertools import count

import pytest

from tests.support.clients import KINDS, driven
from tests.support.docs import ROOT
from tests.support.scripted import Answer, scripted
from tests.support.servers import child, frozen, frozen_service, serve, wait_for
from whicharm import Client

RELEASE = "0573b01"
# For a test that waits for timeouts, and for one that must meet none on a busy machine.
HASTY, PATIENT = {"choose_seconds": 2.5}, {"choose_seconds": 30, "reward_seconds": 60}
REVENUE = {"name": "revenue", "reward_range": [0, 1000], "aggregate": "sum"}
DEFERRED = {"decision_id": "d1", "experiment": "test", "variant": "a", "payload": None, "probability": 0.5}
DEFERRED |= {"reason": "deferred", "counted": False}
_numbers = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("behaviours"), workers=1) as server:
        yield server


@pytest.fixture
def admin(server):
    with Client(server.url, server.keys.admin[0]) as client:
        yield client.admin


@pytest.fixture(params=KINDS)
def connect(request, server):
    with ExitStack() as stack:
        key = server.keys.client[0]
        yield lambda **settings: stack.enter_context(
            driven(request.param, server.url, key, **PATIENT | settings)
        )


@pytest.fixture
def create(server):
    def create(**fields):
        name = f"test-{next(_numbers)}"
        variants = [{"name": each, "payload": {"shows": each}} for each in ("old", "new", "bold")]
        server.post("/admin/experiments", {"name": name, "variants": variants, "metrics": [REVENUE]} | fields)
        # An earlier test's outage may not be over.
        wait_for(lambda: server.post("/choose", {"experiment": name, "defer": True})["reason"] != "fallback")
        return name

    return create


def requests_to(server, path):
    counts = server.metrics().items()
    return sum(
        value for series, value in counts if series.startswith(f'whicharm_requests_total{{route="{path}')
    )


def ask(name, users, **fields):
    return [{"experiment": name, "user_id": user, "default": "fallen"} | fields for user in users]


def shown(decisions):
    return [(each["variant"], each["payload"], each["decision_id"]) for each in decisions]


def reasons(decisions):
    return {each["reason"] for each in decisions}


def stored(admin, name, trials, is_complete=lambda rows: True):
    def rows():
        found = list(admin.history(name))
        return len(found) >= trials and is_complete(found) and found

    return wait_for(rows)


def recovered(client, name, user):
    wait_for(lambda: client.choose(name, user_id=user, default="fallen")["reason"] in ("policy", "sticky"))


def test_a_visitor_keeps_one_trial_and_each_reward_counts_once(connect, create, admin):
    client, name = connect(), create()
    first = client.choose(name, anonymous_id=f"{name}-device", default="fallen")
    assert (first["reason"], first["counted"], first["payload"]) == (
        "policy",
        True,
        {"shows": first["variant"]},
    )
    assert client.identify(f"{name}-account", f"{name}-device") == "linked"
    assert shown([client.choose(name, user_id=f"{name}-account")]) == shown([first])
    for _ in range(2):
        client.reward(first)
        client.reward(first, metric="revenue", reward=20.5, event_id="a")
        client.reward(user_id=f"{name}-account", metric="revenue", reward=10, event_id=7)
    assert client.flush()
    (row,) = stored(admin, name, 1, lambda rows: rows[0]["metrics"]["revenue"]["reward"] == 30.5)
    assert (row["reward"], client.logged("")) == (1, [])


def test_calls_made_together_share_a_request_and_a_mistake_spoils_only_its_own(connect, create, server):
    client, names = connect(), [create() for _ in range(6)]
    before = requests_to(server, "/choose")
    requests = [ask(name, ["u1"])[0] for name in names]
    *good, unknown, wrong, bare = client.choose_together(
        [*requests, *ask("absent", ["u1"]), *ask(names[0], [""]), {"experiment": "absent"}]
    )
    assert requests_to(server, "/choose") - before == 1
    assert ([each["experiment"] for each in good], reasons(good)) == (names, {"policy"})
    assert (reasons([unknown, wrong]), bare) == ({"default"}, {"error": "unknown_experiment"})
    assert (len(client.logged("ERROR")), client.logged("WARNING")) == (2, [])


def test_a_default_is_never_exposed_or_rewarded(connect, create, server):
    client = connect()
    before = requests_to(server, "/expose"), requests_to(server, "/reward")
    decision = client.choose("absent", user_id="u1", default="old", default_payload=[1], defer=True)
    assert (decision["variant"], decision["payload"], decision["counted"]) == ("old", [1], False)
    client.expose(decision)
    client.reward(decision)
    assert client.flush()
    assert (requests_to(server, "/expose"), requests_to(server, "/reward")) == before


def test_only_an_exposed_decision_is_a_trial_and_it_comes_before_its_reward(connect, create, admin):
    client, name = connect(), create(attributes=["page", "age"])
    context = {"page": "😀" * 2_000_000, "age": 30, "cart": [1]}
    seen, _ = client.choose_together(ask(name, ["seen", "unseen"], defer=True, context=context))
    client.expose(seen)
    client.reward(experiment=name, user_id="seen")
    assert client.flush()
    (row,) = stored(admin, name, 1, lambda rows: rows[0]["reward"])
    assert (row["user_id"], row["context"]) == ("seen", {"page": "😀" * 256, "age": 30})


def test_a_frozen_service_is_soon_left_alone_and_its_rewards_count_once_it_thaws(
    connect, create, admin, server
):
    client, name = connect(**HASTY, reward_seconds=1), create()
    users = [f"u{n}" for n in range(150)]
    earlier = [
        each for start in (0, 75) for each in client.choose_together(ask(name, users[start : start + 75]))
    ]
    waiting = client.choose(name, user_id="waiting", defer=True)
    assert len({each["variant"] for each in earlier}) == 3
    with frozen_service(server):
        for number, decision in enumerate(earlier):
            client.reward(decision, metric="revenue", reward=number, event_id="order")
        strangers = [client.choose(name, user_id=f"stranger{n}", default="fallen") for n in range(20)]
        assert {(each["reason"], each["variant"]) for each in strangers} == {("default", "fallen")}
        returning = [client.choose(name, user_id=user, default="fallen") for user in users]
        assert (shown(returning), reasons(returning)) == (shown(earlier), {"sticky"})
        assert not any(each["counted"] for each in returning)
        assert "error" in client.choose(name, user_id="u1")
        assert client.identify("u1", "device") == "failed"
        client.expose(client.choose(name, user_id="waiting", defer=True, default="fallen"))
        client.reward(experiment=name, user_id="waiting")
        # Over a second passes, which is by how much the client may date a reward late.
        assert not (client.flush() or client.flush())
        thawed_at = datetime.now(UTC)
    wait_for(client.flush)
    recovered(client, name, "later")

    def revenues(rows):
        return {
            row["user_id"]: row["metrics"]["revenue"]["reward"] for row in rows if row["user_id"] in users
        }

    rows = stored(admin, name, 152, lambda rows: "later" in {row["user_id"] for row in rows})
    assert revenues(rows) == {user: number for number, user in enumerate(users)}
    (row,) = (row for row in rows if row["user_id"] == "waiting")
    assert (row["variant"], row["reward"]) == (waiting["variant"], 1)
    assert datetime.fromisoformat(row["occurred_at"]) < thawed_at
    # Only the calls before the breaker opened ever reached the service.
    assert sum(row["user_id"].startswith("stranger") for row in rows) <= 3
    assert (len(client.logged("WARNING")) < 10, len(client.logged("ERROR"))) == (True, 0)


def test_the_cache_serves_nobody_anothers_decision_and_is_bounded(connect, create, server):
    client, name, other, paused = connect(**HASTY, cache_size=20), create(), create(), create()
    client.choose_together(ask(name, [f"old{n}" for n in range(30)]))
    own = client.choose(name, user_id=7, anonymous_id=f"{name}-tablet")
    client.choose(name)
    client.choose(name, user_id="tester", force="bold")
    client.choose(paused, user_id="u1")
    server.request("PATCH", f"/admin/experiments/{paused}", {"state": "paused"})
    assert client.choose(paused)["reason"] == "paused"
    both = {"anonymous_id": f"{name}-tablet"}
    with frozen_service(server):
        again, *others = client.choose_together(
            [
                *ask(name, ["7"], **both),
                *ask(name, [8], **both),
                *ask(name, [7], anonymous_id=f"{name}-phone"),
                *ask(other, [7], **both),
                *ask(name, [7], **both, eligible=sorted({"old", "new", "bold"} - {own["variant"]})),
                *ask(name, [None, "tester", "old0"]),
                *ask(paused, ["u1"]),
            ]
        )
    assert shown([again]) == shown([own])
    assert [each["reason"] for each in others] == ["default"] * 8


def test_a_stop_or_a_pause_is_served_at_once(connect, create, admin):
    client, name = connect(), create()
    first = client.choose(name, user_id="u1", eligible=["new", "bold"])
    for patch, expected in (
        ({"variants": [{"name": first["variant"], "enabled": False}]}, ("unavailable", "old")),
        ({"state": "paused"}, ("paused", "old")),
        ({"state": "concluded", "winner": "old"}, ("winner", "old")),
    ):
        admin.update(name, patch)
        decision = client.choose(name, user_id="u1", default="fallen")
        assert (decision["reason"], decision["variant"]) == expected


def test_in_a_fallback_users_keep_their_variants_but_not_a_stopped_one(connect, create, admin, server):
    client, name, paused = connect(), create(), create()
    requests = [
        *ask(name, ["keeps"], eligible=["new"]),
        *ask(name, ["loses"], eligible=["bold"]),
        *ask(paused, ["loses"], eligible=["new"]),
    ]
    earlier = client.choose_together(requests)
    admin.update(name, {"variants": [{"name": "bold", "enabled": False}]})
    admin.update(paused, {"state": "paused"})
    # So that the worker has both definitions, of which this client has heard nothing.
    for each in (name, paused):
        server.post("/choose", {"experiment": each, "defer": True})
    with frozen([child(server, "redis-server")]):
        kept, *others = client.choose_together(
            [each | {"eligible": None} for each in requests] + ask(name, ["new"])
        )
    assert (shown([kept]), kept["reason"]) == (shown(earlier[:1]), "sticky")
    assert [(each["reason"], each["variant"]) for each in others] == [("fallback", "old")] * 3


def test_the_queue_is_bounded_and_logs_all_that_it_drops(connect, create, admin, server):
    client, name = connect(queue_size=5), create()
    decisions = client.choose_together(ask(name, range(8)))
    with frozen_service(server):
        client.reward(decisions[0], metric="revenue", reward=5000, event_id="too much")
        for decision in decisions:
            client.reward(decision)
    assert client.flush()
    rows = stored(admin, name, 8, lambda rows: sum(row["reward"] or 0 for row in rows) >= 4)
    assert sorted(row["user_id"] for row in rows if row["reward"]) == ["0", "1", "2", "3"]
    client.end()
    drops = [re.search(r"ropped (\d+) .*?: (.*)", line).groups() for line in client.logged("ERROR")]
    assert sum(int(number) for number, cause in drops if cause == "the queue is full.") == 4
    assert [number for number, cause in drops if "reward_range" in cause] == ["1"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_exposure_is_queued_once_outlasts_a_proxys_404_and_is_not_overtaken(kind):
    busy = Answer(503, {"status": 503, "code": "unavailable", "detail": "Not now."})
    counted = Answer(200, {"results": [{"status": "counted"}]})
    with (
        scripted(busy, busy, Answer(404, b"page not found"), busy, counted) as (url, seen),
        driven(kind, url, "a-key", **PATIENT, queue_size=2) as client,
    ):
        for _ in range(2):
            client.expose(DEFERRED)
        client.reward(experiment="test", user_id="u1")
        assert (client.flush(), client.logged("ERROR")) == (True, [])
    assert [call.path.split("/")[1] for call in seen] == ["expose"] * 5 + ["reward"]


def test_a_program_that_ends_sends_what_is_queued_or_says_that_it_could_not(connect, create, admin, server):
    client, unlucky, name = connect(), connect(reward_seconds=0.5), create()
    first, second = client.choose_together(ask(name, ["u1", "u2"]))
    client.reward(first)
    client.end()
    stored(admin, name, 2, lambda rows: any(row["reward"] for row in rows))
    with frozen_service(server):
        unlucky.reward(second)
        unlucky.end()
    (line,) = unlucky.logged("ERROR")
    assert "ropped 1 of the queued" in line


def test_a_duel_is_judged_through_the_queue(connect, create, admin):
    client, name = connect(), create(kind="duel", metrics=[])
    decision = client.choose(name, user_id="u1")
    client.reward(decision, preferred=decision["rival"])
    client.close()
    (row,) = stored(admin, name, 1, lambda rows: rows[0]["reward"] is not None)
    assert (row["rival"], row["reward"]) == (decision["rival"], 0)


def test_every_client_works_with_the_released_server(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip("This copy lacks the release's commit")
    archive = subprocess.check_output(["git", "archive", RELEASE, "service"], cwd=ROOT)
    subprocess.run(["tar", "x"], cwd=tmp_path, input=archive, check=True)
    with serve(tmp_path, workers=1, env={"PYTHONPATH": str(tmp_path / "service")}) as released:
        assert "/admin/keys" not in released.get("/openapi.json")["paths"], "It is the release's code"
        released.post("/admin/experiments", {"name": "test", "variants": ["a", "b"], "metrics": [REVENUE]})
        for kind in KINDS:
            with driven(kind, released.url, released.keys.client[0], **PATIENT) as client:
                seen, _ = client.choose_together(ask("test", [kind, "unseen"], defer=True, context={"a": 1}))
                client.expose(seen)
                assert client.identify(f"{kind}-account", kind) == "linked"
                client.reward(seen)
                client.reward(user_id=kind, metric="revenue", reward=20, event_id="order")
                assert (client.flush(), client.logged("")) == (True, [])
        report = partial(released.get, "/admin/experiments/test/report")
        wait_for(lambda: report()["reward_statuses"]["counted"] == 6)
        assert report()["trials"] == 3
