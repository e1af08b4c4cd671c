import asyncio

from whicharm.live import keys
from whicharm.live.calls import Call
from whicharm.live.store import Unavailable
from whicharm.model.decisions import ChooseRequest, RewardRequest
from whicharm.sync import pacing
from whicharm.web import coalescing
from whicharm.web.coalescing import Coalescer


def at_once(coalescer, requests):
    async def gather():
        return await asyncio.gather(*(coalescer.answer([request]) for request in requests))

    return [answer for (answer,) in asyncio.run(gather())]


def test_waiting_requests_for_many_experiments_share_each_round_trip(service, monkeypatch):
    names = [f"e{n}" for n in range(5)]
    for name in names:
        service.create(name)
        service.choose_many(1000, name)
        service.choose(name)
    trips, run_all = [], service.store.run_all
    monkeypatch.setattr(service.store, "run_all", lambda calls: trips.append(len(calls)) or run_all(calls))
    service.store.on_each_primary(lambda server: server.script_flush())
    answers = at_once(Coalescer(service.services.choose, None), [ChooseRequest(name) for name in names * 4])
    assert [(each.experiment, each.counted) for each in answers] == [(name, True) for name in names * 4]
    assert [calls for calls in trips if calls] == [5]
    assert service.report("e3")["trials"] == 1005


def test_past_its_bound_the_queue_falls_back_and_turns_rewards_away(service, monkeypatch):
    monkeypatch.setattr(coalescing, "MAX_WAITING", 3)
    service.create()
    services = service.services
    decisions = at_once(Coalescer(services.choose, services.fall_back), [ChooseRequest("test")] * 5)
    assert [each.reason for each in decisions] == ["policy"] * 3 + ["fallback"] * 2
    rewards = at_once(
        Coalescer(services.reward, services.turn_away), [RewardRequest(decisions[0].decision_id)] * 4
    )
    assert [each.status for each in rewards] == ["counted", "duplicate", "duplicate", 503]


def test_large_batches_wait_for_a_working_writer_but_not_for_a_dead_one(service, monkeypatch):
    async def sleep(seconds):
        service.clock.advance(seconds)

    def waited_ms(items):
        before = service.clock()
        asyncio.run(pacer.admit(items))
        return service.clock() - before

    monkeypatch.setattr(pacing, "_BEHIND_BYTES", 50_000)
    service.create()
    pacer = pacing.Pacer(service.parts.shards, lambda: service.clock() / 1000, sleep)
    assert waited_ms(500) == 0
    for _ in range(3):
        service.choose_many(1000)
    service.clock.advance(0.1)
    assert waited_ms(1) == 0
    assert 900 < waited_ms(500) < 1100
    service.clock.advance(5)
    assert waited_ms(500) == 0


def test_a_refused_call_leaves_the_others_in_its_round_trip_their_own_replies(service):
    shard = keys.of_shard(0)
    good, bad = Call("probe", (shard.status,)), Call("peek", (shard.status, shard.status))
    first, refused, last = service.store.run_all([good, bad, Call("probe", (shard.stamps,))])
    assert (first, last) == (1, 0)
    assert isinstance(refused, Unavailable) and "WRONGTYPE" in str(refused)
