"""What is particular to AsyncClient and its fake."""

import asyncio
import inspect

import pytest

from tests.support.scripted import Answer, scripted
from whicharm import AsyncClient, Client, FakeAsyncClient, NoAnswer, Problem

KEY = "a-client-key-for-tests"
DECISION = {"decision_id": "d1", "experiment": "x", "variant": "new", "payload": None, "probability": 0.5}
DECISION |= {"reason": "policy", "counted": True}


def parameters(instance):
    public = (name for name in dir(instance) if name[0] != "_" and name != "admin")
    return {name: inspect.signature(getattr(instance, name)).parameters for name in public}


def test_it_has_the_plain_clients_methods_and_arguments():
    plain, awaited = Client("127.0.0.1:8000", KEY), AsyncClient("127.0.0.1:8000", KEY)
    assert inspect.signature(AsyncClient) == inspect.signature(Client)
    assert parameters(awaited) == parameters(plain)
    assert parameters(awaited.admin) == parameters(plain.admin)


def test_the_loop_runs_while_a_call_waits_and_a_cancelled_call_spares_the_others():
    async def main(url, seen):
        async with AsyncClient(url, KEY, choose_seconds=30) as client:
            never, cancelled, kept = (asyncio.create_task(client.choose("x", user)) for user in "abc")
            await asyncio.sleep(0)
            never.cancel()
            while not seen:
                await asyncio.sleep(0.001)
            assert not kept.done()
            cancelled.cancel()
            return await kept

    with scripted(Answer(200, {"results": [DECISION] * 2}, after_seconds=1)) as (url, seen):
        assert asyncio.run(main(url, seen)).variant == "new"
    assert [each["user_id"] for each in seen[0].body["requests"]] == ["b", "c"]


def test_one_client_serves_several_loops_and_an_unsendable_call_spares_the_others():
    async def main(client):
        return await asyncio.gather(*(client.choose("x", user, default="old") for user in (object(), "b")))

    with scripted(Answer(200, {"results": [DECISION]})) as (url, _):
        client = AsyncClient(url, KEY, choose_seconds=30)
        for _ in range(2):
            assert [each.variant for each in asyncio.run(main(client))] == ["old", "new"]


def test_rewards_made_together_share_a_request_and_each_has_its_own_outcome():
    async def main(url):
        async with AsyncClient(url, KEY, reward_seconds=30) as client:
            return await asyncio.gather(*map(client.reward, ("d1", "default", "d2")), return_exceptions=True)

    refusal = {"status": 404, "code": "unknown_decision", "detail": "Unknown."}
    with scripted(Answer(200, {"results": [{"status": "counted"}, {"error": refusal}]})) as (url, seen):
        counted, ignored, refused = asyncio.run(main(url))
    assert (counted.status, ignored.status, type(refused), len(seen)) == ("counted", "ignored", Problem, 1)


def test_the_fake_records_at_once_whether_or_not_reward_later_is_awaited():
    async def main(fake):
        decision = await fake.choose("x", "u1", defer=True)
        assert (await fake.expose(decision)).status == "counted"
        fake.reward_later(decision, 1)
        await fake.reward_later(decision, 2)
        await fake.admin.erase("u1")
        fake.down = True
        assert (await fake.choose("x", "u1", default="old")).is_default
        with pytest.raises(NoAnswer):
            await fake.reward(decision, 3)

    asyncio.run(main(fake := FakeAsyncClient({"x": "new"})))
    assert [each["reward"] for each in fake.sent("reward")] == [1, 2, 3]
    assert [call.name for call in fake.calls][:5] == ["choose", "expose", "reward", "reward", "admin.erase"]
