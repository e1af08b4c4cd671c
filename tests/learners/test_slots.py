"""A variant's id is stored and its slot is computed with, and no code takes one for the other."""

from contextlib import closing
from random import Random

import pytest

from tests.support.service import Service
from whicharm.live.store import connect

RATES = {"a": 0.2, "b": 0.3, "c": 0.6}
ERRORS = {"a": 0.05, "b": 0.6, "c": 0.05}
GUARDRAIL = [{"name": "error", "direction": "lower", "guardrail": True}]
CASES = {
    "rates": {"goal": "decide", "segments": ["x", "y"], "metrics": GUARDRAIL},
    "tsallis": {"policy": "tsallis_inf", "reward_range": [0, 10]},
    "context": {"features": ["kind"], "min_share": 0.1, "metrics": GUARDRAIL},
    "duel": {"kind": "duel"},
}


def play(service, variants, fields):
    """Returns all that is said of a seeded experiment, with a loss of Redis midway."""
    service.create(variants=variants, control="a", window_seconds=30, **fields)
    definition, rng = service.retire("gap 1", "gap 2"), Random(0)
    for turn in range(12):
        kind = "xy"[turn % 2]
        visitor = {"segment": kind if definition["segments"] else None, "context": {"kind": kind}}
        eligible = ["a", "c"] if turn % 4 == 3 else None
        decisions = service.choose_many(150, users=f"u{turn}-", eligible=eligible, defer=turn == 5, **visitor)
        rewards = []
        for decision in decisions:
            variant, own = decision["variant"], {"decision_id": decision["decision_id"]}
            is_success = rng.random() < RATES[variant]
            if rival := decision.get("rival"):
                rewards.append(own | {"preferred": variant if is_success else rival})
            elif is_success and "rival" not in decision:
                rewards.append(own | {"reward": 1})
            if definition["metrics"]:
                rewards.append(own | {"metric": "error", "reward": int(rng.random() < ERRORS[variant])})
        service.ok("POST", "/reward/batch", {"requests": rewards})
        service.clock.advance(20)
        service.drain()
        if turn == 8:
            service.restore_redis({})
            service.drain()
    assert service.audit().faults == []
    history = [row | {"decision_id": None} for row in service.history()]
    assert service.send("GET", "/experiments/test").status_code < 500
    return service.report(), service.read("regret"), history


@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
def test_it_does_not_matter_which_ids_the_retired_variants_had(single, tmp_path, fields):
    said = []
    for variants in ([*RATES, "gap 1", "gap 2"], ["gap 1", "a", "gap 2", "b", "c"]):
        with closing(connect(single)) as store:
            store.command("FLUSHALL")
            with closing(Service(f"sqlite:///{tmp_path}/{len(said)}.db", store)) as service:
                said.append(play(service, variants, fields))
    for plain, with_gaps in zip(*said, strict=True):
        assert with_gaps == plain
    report = said[1][0]
    assert report["verdict"]["leader"] == "c"
    assert [metric["harmed"] for metric in report["metrics"]] == [["b"]] * len(fields.get("metrics", ()))
