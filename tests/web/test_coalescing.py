import asyncio
import json

import pytest
from sqlalchemy import event

from tests.support.service import KEYS
from whicharm.live import batches, keys
from whicharm.live.calls import Call
from whicharm.live.choosing import Chooser
from whicharm.live.store import Unavailable
from whicharm.web.api import handler
from whicharm.web.messages import Head
from whicharm.web.server import coalescing
from whicharm.web.server.coalescing import Backpressure, Coalescer


def at_once(service, calls):
    """Returns each call's place and answer, in the order in which they were answered."""
    services, answers = service.services, []
    headers = {b"authorization": f"Bearer {KEYS.client[0]}".encode()}

    async def submit_all():
        def deliver(place, reply):
            body = reply.body if isinstance(reply.body, bytes) else b"".join(reply.body)
            answers.append((place, json.loads(body)))
            if len(answers) == len(calls):
                finished.set()

        finished = asyncio.Event()
        coalescer = Coalescer(services.handler, services.confirmer, Backpressure(services.shards))
        for place, (path, body) in enumerate(calls):
            call = services.handler.admit(Head("POST", path, b"", headers, "127.0.0.1"))
            coalescer.submit(
                call, json.dumps(body).encode(), lambda reply, place=place: deliver(place, reply)
            )
        await asyncio.wait_for(finished.wait(), 60)

    asyncio.run(submit_all())
    return answers


def in_order(service, calls):
    return [answer for _, answer in sorted(at_once(service, calls), key=lambda each: each[0])]


@pytest.mark.storage
def test_waiting_calls_of_every_form_for_many_experiments_share_each_round_trip(service, monkeypatch):
    names = [f"e{n}" for n in range(5)]
    for name in names:
        service.create(name)
        service.choose_many(1000, name)
        service.choose(name)
    trips = service.watch_round_trips(monkeypatch)
    calls = [("/choose", {"experiment": name}) for name in names * 4]
    calls += [("/ofrep/v1/evaluate/flags/e3", {"context": {"targetingKey": "u"}}), ("/choose", {})]
    calls += [("/choose/batch", {"requests": [{"experiment": "e3"}] * 2})]
    *plain, flag, wrong, batch = in_order(service, calls)
    assert [(each["experiment"], each["counted"]) for each in plain] == [(name, True) for name in names * 4]
    assert (flag["metadata"]["counted"], wrong["status"], len(batch["results"])) == (True, 422, 2)
    assert trips == ([["choose"] * 5] if service.store.is_one_server else [["choose"]] * 5)
    service.store.on_each_primary(lambda server: server.script_flush())
    assert all(each["counted"] for each in in_order(service, calls[:5]))
    assert service.report("e3")["trials"] == 1009


def test_past_its_bound_in_bytes_a_queue_falls_back_and_turns_rewards_away(service, monkeypatch):
    monkeypatch.setattr(coalescing, "MAX_WAITING_BYTES", 450)
    service.create()
    service.drain()  # a fallback needs the worker's copy of the definition
    decisions = in_order(service, [("/choose", {"experiment": "test"})] * 5)
    assert [each["reason"] for each in decisions] == ["policy"] * 4 + ["fallback"]
    longer = in_order(service, [("/choose", {"experiment": "test", "user_id": user * 200}) for user in "abc"])
    assert [each["reason"] for each in longer] == ["policy"] * 2 + ["fallback"]
    rewards = in_order(service, [("/reward", {"decision_id": decisions[0]["decision_id"]})] * 4)
    assert [each["status"] for each in rewards] == ["counted", "duplicate", "duplicate", 503]


def test_others_are_served_while_a_batch_of_eligible_lists_is_worked_out(service, monkeypatch):
    monkeypatch.setattr(batches, "SLICE_SECONDS", 0)
    service.create(variants=[f"v{n}" for n in range(200)])
    service.create("other")
    requests = [{"experiment": "test", "eligible": ["v0", f"v{n}"]} for n in range(200)]
    answers = at_once(
        service, [("/choose/batch", {"requests": requests}), ("/choose", {"experiment": "other"})]
    )
    assert [place for place, _ in answers] == [1, 0]
    assert all(each["counted"] for each in answers[1][1]["results"])


def test_an_experiment_that_raises_fails_alone_in_its_round_trip(service, monkeypatch):
    def choose_in(self, experiment, choices):
        if experiment.name == "test":
            raise IndexError
        return working(self, experiment, choices)

    working = Chooser._choose_in
    monkeypatch.setattr(Chooser, "_choose_in", choose_in)
    for name in ("test", "other"):
        service.create(name)
    failed, served = in_order(service, [("/choose", {"experiment": name}) for name in ("test", "other")])
    assert (failed["status"], served["counted"]) == (500, True)


def test_no_decision_asks_sql_whatever_its_name_and_the_state_of_redis(service):
    def statuses():
        flags = service.send("POST", "/ofrep/v1/evaluate/flags", {})
        choices = [
            service.send("POST", "/choose", {"experiment": name}) for name in ("test", "gone", "ghost")
        ]
        return [reply.status_code for reply in (flags, *choices)]

    other, statements = service.another_worker(), []
    for name in ("test", "gone"):
        other.create(name)
    service.drain()
    other.send("DELETE", "/admin/experiments/gone")
    event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call))
    assert statuses() == [200, 200, 404, 404]
    service.restore_redis({})
    assert statuses() == [200, 200, 200, 404]  # its copy of SQL has yet to hear of the deletion
    assert statements == []


def test_large_batches_wait_for_a_working_writer_but_not_for_a_dead_one(service, monkeypatch):
    def waited_ms():
        before = service.clock()
        while pressure.holds_back(before / 1000):
            service.clock.advance(0.05)
        return service.clock() - before

    monkeypatch.setattr(coalescing, "_BEHIND_BYTES", 50_000)
    service.create()
    pressure = Backpressure(service.parts.shards, lambda: service.clock() / 1000)
    assert waited_ms() == 0
    for _ in range(3):
        service.choose_many(1000)
    service.clock.advance(0.1)
    assert 900 < waited_ms() < 1100
    service.clock.advance(5)
    assert waited_ms() == 0


def test_a_refused_call_leaves_the_others_in_its_round_trip_their_own_replies(service):
    shard = keys.of_shard(0)
    good, bad = Call("probe", (shard.status,)), Call("peek", (shard.status, shard.status))
    first, refused, last = service.store.run_all([good, bad, Call("probe", (shard.stamps,))])
    assert (first, last) == (1, 0)
    assert isinstance(refused, Unavailable) and "WRONGTYPE" in str(refused)


@pytest.mark.parametrize(("items", "kind"), [(99, "slow"), (100, "large")])
def test_a_batch_is_large_by_its_items_whatever_its_user_ids_hold(items, kind):
    requests = [{"experiment": "test", "user_id": '{"team": {"id": 1}}'}] * items
    call = handler.AdmittedCall(handler.route_of("/choose/batch"), None, "client", ())
    assert coalescing._lane(call, json.dumps({"requests": requests}, indent=1).encode()) == kind
