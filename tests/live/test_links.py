"""A link holds in every experiment: before it, during it and after it."""

import itertools
from dataclasses import replace
from random import Random

import pytest

from tests.live.test_visitors import erase, expose, identify, rebuild, served, stored_texts
from tests.support.service import KEYS, client_of, name_in_shard
from whicharm.live import keys, links
from whicharm.model.access import EVERYTHING
from whicharm.model.experiment import LINK_SHARD
from whicharm.model.requests import MAX_DEVICES, Choice, ChooseRequest
from whicharm.writer import links as writer_links
from whicharm.writer import shards as writer_shards

HALVES = {"left": (0, 0.5), "right": (0.5, 1)}


def create_layer(service):
    for name, (start, end) in HALVES.items():
        service.create(name, layer={"name": "page", "from": start, "to": end})


def choose_all(service, requests, experiment="test", **fields):
    requests = [{"experiment": experiment} | each | fields for each in requests]
    return service.ok("POST", "/choose/batch", {"requests": requests})["results"]


def people(count, *fields):
    prefixes = {"user_id": "account", "anonymous_id": "device"}
    return [{field: f"{prefixes[field]}{n}" for field in fields or prefixes} for n in range(count)]


def in_which(service, requests, **fields):
    """Returns, for each request, the experiments of the layer that do not exclude it."""
    by_name = {name: choose_all(service, requests, name, **fields) for name in HALVES}
    return [
        {name for name in HALVES if by_name[name][n]["reason"] != "excluded"} for n in range(len(requests))
    ]


@pytest.mark.storage
def test_a_link_from_before_an_experiment_holds_in_it_on_every_worker(service):
    others = [service.another_worker() for _ in range(4)]  # none has heard of links
    assert identify(service, "account", "device") == "linked"
    service.create(metrics=["other"])
    first = service.choose(anonymous_id="device")["decision_id"]
    assert served(others[0], user_id="account") == ("sticky", first)
    assert others[1].reward(experiment="test", user_id="account") == "counted"
    assert others[2].reward(user_id="account", metric="other") == "counted"
    (flag,) = others[3].ok("POST", "/ofrep/v1/evaluate/flags", {"context": {"targetingKey": "account"}})[
        "flags"
    ]
    assert flag["metadata"]["decision_id"] == first
    assert service.ok("GET", "/admin/experiments/test/users/account")["decision_id"] == first
    rebuild(service)
    assert served(service.another_worker(), user_id="account") == ("sticky", first)
    assert service.sql("SELECT user_id, anonymous_id FROM trials") == [("account", "device")]
    assert service.audit().faults == []


@pytest.mark.parametrize("state", ["paused", "concluded", "archived"])
@pytest.mark.parametrize("call", ["choose", "reward", "identify"])
def test_a_link_made_after_the_end_is_followed_by_the_history_and_by_an_erasure(service, state, call):
    service.create(features=["plan"])
    service.choose(anonymous_id="device", context={"plan": "secret"})
    service.patch(state=state, **({"winner": "a"} if state == "concluded" else {}))
    experiment = {} if call == "identify" else {"experiment": "test"}
    service.ok("POST", f"/{call}", {"user_id": "account", "anonymous_id": "device"} | experiment)
    assert [row["user_id"] for row in service.history()] == ["account"]
    assert erase(service, "account") == 200
    assert not {"account", "device", '{"plan":"secret"}'} & stored_texts(service)


@pytest.mark.storage
@pytest.mark.parametrize("first", ["user_id", "anonymous_id", "link"])
@pytest.mark.parametrize("defer", [False, True])
def test_nobody_who_is_linked_is_in_both_halves_of_a_layer(service, first, defer):
    create_layer(service)
    before = in_which(service, people(40) if first == "link" else people(40, first), defer=defer)
    assert {len(each) for each in before} == {1}
    for requests in (people(40), people(40, "user_id"), people(40, "anonymous_id")):
        assert in_which(service, requests) == before
    assert sum(service.report(name)["trials"] for name in HALVES) == 40


@pytest.mark.storage
@pytest.mark.parametrize(("alone", "defer"), [("user_id", False), ("anonymous_id", True)])
def test_a_sign_in_that_overtakes_a_call_in_the_other_half_still_gives_one_half(service, alone, defer):
    """A batch's experiments run side by side, so the links are made while the first half's call is out."""
    create_layer(service)
    if alone == "anonymous_id":  # an earlier device is the one that is hashed
        for n in range(40):
            identify(service, f"account{n}", f"earlier{n}")
    identify(service, "someone", "else")
    requests = [each | {"experiment": "left"} for each in people(40, alone)]
    requests += [each | {"experiment": "right"} for each in people(40)]
    reasons = [each["reason"] for each in choose_all(service, requests, defer=defer)]
    assert set(reasons) == {"excluded", "deferred" if defer else "policy"}
    assert sum("excluded" not in pair for pair in zip(reasons[:40], reasons[40:], strict=True)) == 0
    assert erase(service, "account7") == 200
    held = service.redis_bytes()
    assert not any(service.parts.gateway.signer.user_hash(each) in held for each in ("account7", "device7"))


def test_a_deferred_decision_from_before_the_link_is_not_served_beside_a_trial_in_the_layer(service):
    create_layer(service)
    by_device = in_which(service, people(40, "anonymous_id"))
    assert in_which(service, people(40, "user_id"), defer=True) != by_device
    assert in_which(service, people(40), defer=True) == by_device


def test_of_deferred_decisions_from_before_the_link_only_one_becomes_a_trial_in_the_layer(service):
    create_layer(service)
    drawn = [
        decision
        for field in ("user_id", "anonymous_id")
        for name in HALVES
        for decision in choose_all(service, people(40, field), name, defer=True)
        if decision["reason"] == "deferred"
    ]
    choose_all(service, people(40), "left", defer=True)
    Random(0).shuffle(drawn)
    statuses = expose(service, *drawn[:40]) + service.reward_many(drawn[40:])
    assert sorted(statuses) == ["counted"] * 40 + ["ignored"] * 40
    users = [row["user_id"] for name in HALVES for row in service.history(name)]
    assert sorted(users) == sorted(each["user_id"] for each in people(40))


def test_a_retired_variants_decisions_follow_links_and_erasures(service):
    service.create(variants=["a", "b", "c"], reward_range=[0, 100], attributes=["plan"])
    fields = {"eligible": ["b"], "context": {"plan": "secret"}}
    service.choose(anonymous_id="phone", **fields)
    service.choose(anonymous_id="laptop", **fields)
    waiting = service.choose(anonymous_id="tablet", defer=True, **fields)
    service.choose(user_id="crossed", eligible=["c"])
    service.retire("b")
    for pair in (("account", "phone"), ("crossed", "laptop"), ("later", "tablet")):
        identify(service, *pair)
    for status in ("counted", "duplicate"):
        assert [served(service, user_id=each)[0] for each in ("account", "later")] == ["unavailable"] * 2
        assert expose(service, waiting) == ["ignored"]
        assert service.reward(experiment="test", user_id="later", reward=5) == "not_enrolled"
        assert service.reward(experiment="test", user_id="account", reward=40) == status
        assert service.ok("GET", "/admin/experiments/test/users/account")["variant"] == "b"
        rebuild(service)
    assert [erase(service, each) for each in ("account", "crossed", "later")] == [200] * 3
    assert not {"account", "phone", "laptop", "tablet", '{"plan":"secret"}'} & stored_texts(service)
    report = service.report()
    assert (report["retired"], report["crossed_users"]) == ({"variants": 1, "trials": 2, "rewarded": 1}, 1)
    assert (served(service, user_id="phone")[0], service.audit().faults) == ("policy", [])


def test_identify_says_linked_only_if_the_two_ids_are_one_person(service):
    for pair, status in (
        (("account", "device"), "linked"),
        (("device", "account"), "linked"),
        (("sibling", "device"), "ignored"),
        (("sibling", "account"), "ignored"),
        (("device", "other"), "ignored"),
        (("account", "device"), "linked"),
    ):
        assert identify(service, *pair) == status, pair
    service.drain()
    assert service.sql("SELECT user_id, anonymous_id FROM links") == [("account", "device")]


def test_traffic_takes_a_person_or_leaves_them_by_whichever_id_they_come(service):
    service.create(traffic=0.5)
    service.create("other")
    choose_all(service, people(60), "other")
    by_account, by_device = (choose_all(service, people(60, field)) for field in ("user_id", "anonymous_id"))
    pairs = {(one["reason"], other["reason"]) for one, other in zip(by_account, by_device, strict=True)}
    assert pairs == {("policy", "sticky"), ("excluded", "excluded")}


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("alone", [{"anonymous_id": "device"}, {"user_id": "account"}])
def test_a_sign_in_that_overtakes_a_call_with_one_id_still_gives_one_decision(
    service, monkeypatch, defer, alone
):
    service.create()
    identify(service, "someone", "else")
    service.choose()
    other, run_and_wait, overtaking = service.another_worker(), service.store.run_and_wait, []

    def sign_in_first(calls, *wait):
        if calls[0].script == "choose":
            monkeypatch.undo()
            both = {"user_id": "account", "anonymous_id": "device"}
            work = other.parts.chooser.choose([choice_of(defer=defer, **both)], [EVERYTHING])
            overtaking.extend(other.parts.confirmer.finish(work))
        return run_and_wait(calls, *wait)

    monkeypatch.setattr(service.store, "run_and_wait", sign_in_first)
    assert service.choose(**alone, defer=defer)["decision_id"] == overtaking[0].decision_id


def choice_of(**fields):
    return Choice(ChooseRequest("test", **fields))


@pytest.mark.storage
@pytest.mark.parametrize("order", list(itertools.permutations(["links", "trials", "follow"])))
def test_the_history_is_the_same_whichever_stream_is_stored_first(service, order):
    service.create(variants=["a", "b", "c"])
    service.choose(anonymous_id="phone", eligible=["a"])
    service.choose(anonymous_id="lone", eligible=["a"])
    service.drain()
    service.choose(user_id="account", eligible=["b"])
    service.choose(anonymous_id="laptop", eligible=["c"])
    for pair in [("account", "phone"), ("account", "laptop"), ("other", "lone")]:
        identify(service, *pair)
    shards = {"links": LINK_SHARD, "trials": service.parts.reports.experiment("test").shard}
    for part in order:
        service.parts.shards.step(shards[part]) if part in shards else writer_links.follow(service.database)
    users = sorted((row["user_id"], row["variant"]) for row in service.history())
    assert users == [("account", "b"), ("laptop", "c"), ("other", "a"), ("phone", "a")]
    assert (service.report()["crossed_users"], service.audit().faults) == (1, [])
    assert service.sql("SELECT * FROM set_aside") == []


@pytest.mark.parametrize(("others", "failing"), [(1000, []), (100, ["crossed_users"])])
def test_a_check_fails_when_many_people_have_had_two_variants(service, others, failing, monkeypatch):
    monkeypatch.setattr(writer_links, "_LINKS_AT_ONCE", 7)
    service.create(policy="uniform")
    service.choose_many(others)
    choose_all(service, people(30, "user_id"), eligible=["a"])
    choose_all(service, people(20, "anonymous_id"), eligible=["b"])
    choose_all(service, people(30, "anonymous_id")[20:], eligible=["a"])
    assert service.report()["crossed_users"] == 0
    choose_all(service, people(30))
    assert (service.report()["crossed_users"], service.failing_checks()) == (20, failing)
    assert erase(service, "account0") == 200
    rebuild(service)
    assert service.report()["crossed_users"] == 20


@pytest.mark.storage
def test_an_account_with_very_many_devices_is_a_placeholder(service):
    service.create()
    guests = [each | {"user_id": "guest"} for each in people(200, "anonymous_id")]
    reasons = [each["reason"] for each in choose_all(service, guests[:MAX_DEVICES])]
    assert reasons == ["policy"] + ["sticky"] * (MAX_DEVICES - 1)
    assert {each["reason"] for each in choose_all(service, guests[::-1])} == {"policy"}
    assert service.failing_checks() == ["placeholder_ids"]
    for _ in range(2):
        assert (served(service, user_id="guest")[0], identify(service, "guest", "device3")) == (
            "excluded",
            "ignored",
        )
        assert service.reward(experiment="test", user_id="guest") == "not_enrolled"
        assert served(service, user_id="guest", anonymous_id="device3") == served(
            service, anonymous_id="device3"
        )
        assert identify(service, "account", "device3") == "linked"
        assert served(service, user_id="account") == ("sticky", served(service, anonymous_id="device3")[1])
        assert service.audit().faults == []
        rebuild(service)
    assert erase(service, "device5") == 200
    assert {"guest", "device5", "device6"} & stored_texts(service) == {"guest", "device6"}
    assert erase(service, "guest") == 200
    assert {each for each in stored_texts(service) if each.startswith(("guest", "dev", "acc"))} == {
        "account",
        "device3",
    }
    assert (service.report()["trials"], service.audit().faults) == (201, [])


@pytest.mark.parametrize("seed", range(3))
def test_redis_and_sql_make_the_same_links_of_any_pairs(service, seed):
    """The ids play either part, and a few come so often that they become placeholders."""
    service.create()
    random, ids, key = Random(seed), [f"id{n}" for n in range(700)], keys.of_shard(LINK_SHARD).links
    for _ in range(4):
        users = (random.choice(random.choice([ids, ids[:2]])) for _ in range(300))
        choose_all(service, [{"user_id": user, "anonymous_id": random.choice(ids[2:])} for user in users])
        choose_all(service, [{"anonymous_id": each} for each in random.sample(ids, 50)])
        assert erase(service, random.choice(ids[2:])) == 200
        held = service.store.command("HGETALL", key)
        assert service.audit().faults == []
        rebuild(service)
        assert service.store.command("HGETALL", key) == held
    assert sorted(service.sql("SELECT * FROM placeholders")) == [("id0",), ("id1",)]
    assert service.sql("SELECT * FROM set_aside") == []


@pytest.mark.storage
def test_until_the_links_are_loaded_ids_fall_back_and_no_trial_is_doubled(service, monkeypatch):
    monkeypatch.setattr(writer_links, "_LINKS_AT_ONCE", 3)
    monkeypatch.setattr(writer_shards, "SLICE_SECONDS", 0)
    service.create()
    choose_all(service, people(10))
    service.drain()
    service.restore_redis({})
    service.parts.shards.publish("test", 10)
    fresh = service.another_worker(drain=False)
    while not service.parts.shards.step(LINK_SHARD, load=True).is_loaded:
        assert (served(fresh, anonymous_id="device9")[0], served(fresh)[0]) == ("fallback", "policy")
        assert fresh.send("POST", "/identify", {"user_id": "u", "anonymous_id": "d"}).status_code == 503
    assert {each["reason"] for each in choose_all(fresh, people(10, "anonymous_id"))} == {"sticky"}


def test_no_link_is_made_until_every_shard_expects_links(service, monkeypatch):
    def refuse(self, number):
        return number != 3 and (yield from announce(self, number))

    announce = links.Resolver._announce
    service.create(name_in_shard(3))
    monkeypatch.setattr(links.Resolver, "_announce", refuse)
    assert service.send("POST", "/identify", {"user_id": "u", "anonymous_id": "d"}).status_code == 503
    service.drain()
    assert service.sql("SELECT * FROM links") == []


@pytest.mark.storage
def test_links_that_a_restore_took_back_are_gone_from_redis_too(service):
    service.create()
    identify(service, "account", "phone")
    service.drain()
    backup = service.sql_contents()
    identify(service, "account", "laptop")
    service.drain()
    service.restore_sql(backup)
    service.drain()
    reasons = [served(service, user_id=each)[0] for each in ("account", "phone", "laptop")]
    assert (reasons, service.audit().faults) == (["policy", "sticky", "policy"], [])


def test_the_audit_finds_a_lost_link_and_a_shard_that_follows_none(service):
    service.create()
    service.choose(user_id="account", anonymous_id="device")
    service.drain()
    service.store.command(
        "HDEL", keys.of_shard(LINK_SHARD).links, service.parts.gateway.signer.user_hash("device")[:14]
    )
    service.store.command("DEL", keys.of_shard(service.parts.reports.experiment("test").shard).has_links)
    lost = "Links: linked ids differ; Redis has 1 and SQL 2."
    assert service.audit().faults == ["test: Redis does not follow links in it.", lost]
    service.drain()
    assert service.audit().faults == [lost]
    service.parts.shards.rebuild(LINK_SHARD)
    assert service.audit().faults == []


@pytest.mark.parametrize(("seconds", "failing"), [(1, ["rewards_before_exposure"]), (3600, [])])
@pytest.mark.parametrize("address", [{"experiment": "test"}, {"metric": "reward"}])
def test_a_check_fails_if_rewards_by_user_come_just_before_their_exposures(
    service, seconds, failing, address
):
    service.create(policy="uniform")
    drawn = choose_all(service, people(100, "user_id"), defer=True)
    requests = [each | address for each in people(20, "user_id")]
    results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
    assert ({each["status"] for each in results}, service.report()["trials"]) == ({"not_enrolled"}, 0)
    service.clock.advance(seconds)
    expose(service, *drawn)
    assert service.failing_checks() == failing


@pytest.mark.parametrize("flag", ["/test", ""])
@pytest.mark.parametrize("key", ["client", "public"])
def test_openfeature_reads_the_device_and_only_a_secret_key_links_it(service, flag, key):
    def evaluate(**context):
        secret = "public-key" if key == "public" else KEYS.client[0]
        reply = service.ok("POST", f"/ofrep/v1/evaluate/flags{flag}", {"context": context}, key=secret)
        return (reply if flag else reply["flags"][0])["metadata"]["decision_id"]

    service.client = client_of(service.parts.services(replace(KEYS, public=("public-key",))))
    service.create(public=True)
    first = service.choose(anonymous_id="device")["decision_id"]
    assert evaluate(anonymous_id="device") == evaluate(targetingKey="device", anonymous_id=["no id"]) == first
    assert (evaluate(targetingKey="account", anonymous_id="device") == first) == (key == "client")
    service.drain()
    assert len(service.sql("SELECT * FROM links")) == (key == "client")
