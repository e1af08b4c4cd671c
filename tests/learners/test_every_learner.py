"""What every learner owes, whatever its policy, floor and kind of reward, as seen over HTTP."""

import itertools
from random import Random
from typing import get_args

import pytest

from whicharm.policies import PolicyName

VARIANTS = ["control", "middling", "best"]
# The control is far the worst, so that every floor has something to hold up.
RATES = {
    "phone": {"control": 0.05, "middling": 0.5, "best": 0.9},
    "desktop": {"control": 0.05, "middling": 0.7, "best": 0.6},
}
OFFERS = [None, None, None, ["control", "best"], ["middling", "best"]]  # None sends no `eligible`
WINDOW_SECONDS = 3600
ROUND_SIZES = [60, 200, 40]
MIN_SHARE = 0.15
COMPARED_SHARE = 0.4  # what `decide` and a guardrail spread evenly, by docs/methods/policies.md

POLICIES = {name: name for name in get_args(PolicyName)} | {"ucb": {"name": "ucb", "delta": 0.2}}
LEARNERS = {
    **{f"rates-{name}": {"policy": policy} for name, policy in POLICIES.items()},
    **{f"segments-{name}": {"policy": policy, "segments": list(RATES)} for name, policy in POLICIES.items()},
    "features-default": {"features": ["device"]},
    "features-uniform": {"features": ["device"], "policy": "uniform"},
    "duel-default": {"kind": "duel"},
    "duel-uniform": {"kind": "duel", "policy": "uniform"},
}
FLOORS = {
    "none": {},
    "min_share": {"min_share": MIN_SHARE},
    "decide": {"goal": "decide"},
    "guardrail": {"metrics": [{"name": "error", "direction": "lower", "guardrail": True}]},
}
REWARDS = {"clicks": {}, "amounts": {"reward_range": [0, 50]}}
CASES = [
    (learner, floor, rewards)
    for learner, floor, rewards in itertools.product(LEARNERS, FLOORS, REWARDS)
    if not learner.startswith("duel") or (floor in ("none", "decide") and rewards == "clicks")
]


def create(service, fields):
    variants = VARIANTS
    if fields.get("policy") == "uniform" and fields.get("kind") != "duel":
        variants = [{"name": "control", "weight": 0.1}, *VARIANTS[1:]]  # an even split would need no floor
    return service.create(variants=variants, window_seconds=WINDOW_SECONDS, **fields)


def choose(service, definition, visitors, **fields):
    """Returns a decision for each visitor, who is a device, an offer and a user id."""
    requests = []
    for device, offer, user_id in visitors:
        request = {"experiment": "test", "eligible": offer, "user_id": user_id, **fields}
        if definition["segments"]:
            request["segment"] = device
        if definition["features"]:
            request["context"] = {"device": device}
        requests.append(request)
    return service.ok("POST", "/choose/batch", {"requests": requests})["results"]


def answer(definition, decision, device, rng):
    """Returns the fields of the visitor's reward, or None if they send none."""
    rates, variant = RATES[device], decision["variant"]
    if definition["kind"] == "duel":
        if rival := decision["rival"]:
            is_preferred = rng.random() < rates[variant] / (rates[variant] + rates[rival])
            return {"preferred": variant if is_preferred else rival}
    elif rng.random() < rates[variant]:
        return {"reward": 1 if definition["reward_range"] == [0, 1] else rng.uniform(30, 50)}
    return None


def play(service, definition):
    """Plays the rounds. The last one's rewards come once all the earlier rounds' trials have matured.

    They make the writer renew what workers allocate from. Between renewals a worker carries the last one
    forward, which is close to the report's fresh fit but not equal to it.
    """
    rng = Random(0)
    for place, size in enumerate(ROUND_SIZES, 1):
        kinds = itertools.cycle(itertools.product(OFFERS, RATES))
        visitors = [(device, offer, None) for offer, device in itertools.islice(kinds, size)]
        rewards = [
            {"decision_id": decision["decision_id"], **fields}
            for decision, (device, _, _) in zip(choose(service, definition, visitors), visitors, strict=True)
            if (fields := answer(definition, decision, device, rng))
        ]
        service.clock.advance(WINDOW_SECONDS - 90 if place == len(ROUND_SIZES) else 60)
        service.ok("POST", "/reward/batch", {"requests": rewards})
        service.clock.advance(60)
        service.drain()


def peek(service, definition, name):
    """Returns a decision id for each device and offer. They are deferred, so no count moves yet."""
    kinds = [(device, offer) for device in RATES for offer in OFFERS[2:]]
    visitors = [(device, offer, f"{name}-{place}") for place, (device, offer) in enumerate(kinds)]
    decisions = choose(service, definition, visitors, defer=True)
    return {
        (device, "+".join(offer or ["all"])): decision["decision_id"]
        for (device, offer), decision in zip(kinds, decisions, strict=True)
    }


def promised(definition, allocation, variant, contenders):
    """Returns the highest floor that the definition gives a variant, among those in this allocation."""
    is_compared = (definition["goal"] == "decide" and variant in contenders) or (
        definition["metrics"] and variant == "control"
    )
    return max(definition["min_share"], COMPARED_SHARE / len(allocation) if is_compared else 0)


def shares(variants):
    return {variant["name"]: variant["allocation"] for variant in variants}


@pytest.mark.parametrize(("learner", "floor", "rewards"), CASES)
def test_it_serves_what_it_reports_keeps_its_floors_and_survives_a_rebuild(service, learner, floor, rewards):
    definition = create(service, LEARNERS[learner] | FLOORS[floor] | REWARDS[rewards])
    play(service, definition)
    ids_before = peek(service, definition, "before")
    report = service.report()

    service.restore_redis({})
    assert service.report() == report
    ids_after = peek(service.another_worker(), definition, "after")  # this worker has cached no allocation

    peeked = [*ids_before.values(), *ids_after.values()]
    service.ok("POST", "/expose/batch", {"requests": [{"decision_id": each} for each in peeked]})
    rows = service.history()
    assert len(rows) == sum(ROUND_SIZES) + len(peeked)
    logged = {row["decision_id"]: row["allocation"] for row in rows}
    for visitor, decision_id in ids_before.items():
        assert logged[ids_after[visitor]] == pytest.approx(logged[decision_id], abs=1e-9), visitor

    for decision_id, allocation in logged.items():
        # No trial matured during the rounds, so no variant had been beaten then.
        contenders = report["verdict"]["contenders"] if decision_id in peeked else VARIANTS
        assert sum(allocation.values()) == pytest.approx(1)
        for variant, share in allocation.items():
            assert share >= promised(definition, allocation, variant, contenders) - 1e-12, allocation
    assert {tuple(allocation) for allocation in logged.values()} == {
        tuple(each or VARIANTS) for each in OFFERS
    }

    served = {device: logged[ids_before[device, "all"]] for device in RATES}
    for segment in report["segments"]:
        assert shares(segment["variants"]) == pytest.approx(served[segment["name"]], abs=1e-9)
    # The two devices came equally often.
    mean = {variant: (served["phone"][variant] + served["desktop"][variant]) / 2 for variant in VARIANTS}
    assert shares(report["variants"]) == pytest.approx(mean, abs=1e-9)
