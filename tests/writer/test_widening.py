"""A wider window or range is recounted in slices, while the experiment goes on serving."""

from random import Random

import pytest

from whicharm.admin import changes
from whicharm.history import rewards
from whicharm.writer import loop, shards

pytestmark = pytest.mark.storage


NARROW = {"window_seconds": 100, "reward_range": [0, 10]}
WIDE = {"window_seconds": 400, "reward_range": [-20, 50]}


@pytest.fixture(autouse=True)
def thin_slices(monkeypatch):
    monkeypatch.setattr(shards, "SLICE_SECONDS", 0)
    monkeypatch.setattr(rewards, "_PAGE_REWARDS", 7)


def widen_only(service, monkeypatch):
    """Leaves the recount to the writer, as the call does when its patience runs out."""
    monkeypatch.setattr(changes.Admin, "_finish_jobs", lambda *_: None)
    service.patch(**WIDE)


@pytest.mark.parametrize("aggregate", ["first", "sum"])
def test_it_ends_as_if_it_had_always_been_wide_whatever_arrives_meanwhile(service, monkeypatch, aggregate):
    random, decisions = Random(3), {"test": [], "wide": []}
    fields = {"aggregate": aggregate, "clip_rewards": True, "missing_reward": 1}
    service.create("test", **fields | NARROW)
    service.create("wide", **fields | WIDE)

    def play(trials, count):
        variant = random.choice("ab")
        for name, own in decisions.items():
            own += service.choose_many(trials, name, eligible=[variant])
        for _ in range(count):
            place = random.randrange(len(decisions["test"]))
            reward = {"reward": random.choice([-30, 0, 1, 4, 25, 70]), "event_id": random.randrange(3)}
            narrow = service.send(
                "POST", "/reward", {"decision_id": decisions["test"][place]["decision_id"]} | reward
            )
            if narrow.status_code != 503:
                wide = service.reward(decisions["wide"][place], **reward)
                assert narrow.json["status"] in ((wide,) if widened else (wide, "late"))

    widened = False
    for _ in range(6):
        play(30, 20)
        service.clock.advance(80)
        service.drain()
    play(15, 10)
    widen_only(service, monkeypatch)
    widened, rounds = True, 0
    while not service.parts.writer.round():
        play(1, 6)
        service.clock.advance(0.3)
        rounds += 1
        if rounds > 30:
            service.drain()
    assert rounds > 5
    assert {each["reason"] for each in decisions["test"]} == {"policy"}
    play(1, 60)

    ours, theirs = service.report("test"), service.report("wide")
    for field in ("trials", "successes", "failures", "pending", "observed_rate"):
        assert [each[field] for each in ours["variants"]] == pytest.approx(
            [each[field] for each in theirs["variants"]]
        )
    assert ours["late_rewards"] == theirs["late_rewards"] > 0
    assert service.column("effective_trials") == pytest.approx(
        service.column("effective_trials", "wide"), rel=0.02
    )
    assert service.redis_counts().squares == pytest.approx(service.redis_counts("wide").squares)
    assert service.audit().ok
    assert service.sql("SELECT * FROM set_aside") == []


def test_only_a_reward_that_would_have_been_late_waits_for_its_marks(service, monkeypatch):
    service.create(**NARROW)
    old = service.choose_many(100)
    service.reward_many(old[:90], reward=1)
    service.clock.advance(200)
    fresh = service.choose_many(2)
    service.reward(fresh[0], reward=1)
    service.drain()
    widen_only(service, monkeypatch)

    last = max(old[:90], key=lambda each: service.parts.reports.signer.read(each["decision_id"])[1].nonce)
    assert (
        service.send("POST", "/reward", {"decision_id": last["decision_id"], "reward": 1}).status_code == 503
    )
    assert service.reward_many(fresh, reward=1) == ["duplicate", "counted"]
    assert service.send("GET", "/readyz").status_code == 200
    assert service.send("PATCH", "/admin/experiments/test", {"window_seconds": 500}).status_code == 503
    service.patch(state="paused")
    service.drain()
    service.clock.advance(190)
    assert service.reward_many([old[99], last, *fresh], reward=1) == ["counted", *["duplicate"] * 3]
    assert service.audit().ok


def test_redis_can_be_emptied_amid_a_recount(service, monkeypatch):
    service.create(**NARROW, clip_rewards=True)
    service.reward_many(service.choose_many(200), reward=30)
    service.drain()
    widen_only(service, monkeypatch)
    monkeypatch.setattr(shards, "SLICE_SECONDS", 60)
    monkeypatch.setattr(loop, "_OTHER_WORK_SECONDS", 60)  # so that one round reaches every shard
    service.restore_redis({})
    service.parts.writer.round()
    assert service.choose()["counted"] and service.sql("SELECT * FROM recounts")
    service.drain()
    assert service.redis_counts().total.sum() == 200 * 30
    assert service.audit().ok


def test_a_recount_ends_although_a_new_reward_comes_in_every_round(service, monkeypatch):
    service.create(**NARROW)
    service.reward_many(service.choose_many(30), reward=1)
    service.drain()
    widen_only(service, monkeypatch)
    for _ in range(15):
        service.clock.advance(0.1)
        service.reward(service.choose(), reward=1)
        is_done = service.parts.writer.round()
    assert is_done and service.sql("SELECT * FROM recounts") == []
    assert service.parts.shards.live[service.parts.reports.experiment("test").shard].loads() == {}
