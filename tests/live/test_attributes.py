"""Attributes: what is stored with a trial, exported, and deleted again."""

import pytest

from tests.support.logs import answer
from tests.support.service import KEYS

SENT = {"country": "=DE", "spend": 12.5, "member": True, "secret": "x"}
NAMES = ["country", "spend", "member"]
STORED = {name: SENT[name] for name in NAMES}


def stored(service):
    service.drain()
    return service.sql("SELECT count(context) FROM contexts")[0][0]


@pytest.mark.parametrize(
    "fields",
    [
        *({"policy": name} for name in ("tuned_thompson", "uniform", "ucb1", "tsallis_inf")),
        {"segments": ["eu"]},
        {"kind": "duel"},
        {"features": ["spend"]},
        {"aggregate": "mean", "reward_range": [0, 100]},
    ],
)
def test_attributes_are_stored_and_exported_with_any_kind_of_experiment(service, fields):
    service.create(attributes=NAMES, window_seconds=60, **fields)
    segment = fields.get("segments", [None])[0]
    decisions = service.choose_many(20, users="u", context=SENT, segment=segment)
    service.choose(user_id="u0", context={"country": "FR"}, segment=segment)
    service.reward_many(decisions[:5], **{"tie": True} if "kind" in fields else {"reward": 1})
    service.clock.advance(100)
    rows = service.history()
    assert [row["context"] for row in rows] == [STORED] * 20
    assert all(sum(row["allocation"].values()) == pytest.approx(1) for row in rows)
    cells = service.history(format="csv")[0]
    assert [cells[f"context:{name}"] for name in NAMES] == ["'=DE", "12.5", "true"]
    for format in ("csv", "jsonl"):
        assert "DE'" not in str(service.history(format=format, key=KEYS.viewer[0]))
    assert service.failing_checks() == []
    assert service.report()["verdict"]["matured_trials"] == 20


def test_attributes_come_and_go_while_it_runs(service):
    service.create()
    for attributes in ([], ["country"], ["spend", "country"], []):
        service.patch(attributes=attributes)
        service.choose(context=SENT | {"country": "é" * 300})
        service.clock.advance(1)
    assert "context" not in service.history()[0]
    service.patch(attributes=["country"], features=["spend"])
    country = {"country": "é" * 256}
    assert [row["context"] for row in service.history()] == [{}, country, country | {"spend": 12.5}, {}]
    assert service.choose(context=SENT)["counted"]
    service.assert_stores_agree()


def test_a_first_feature_is_not_missed_in_the_trials_before_it(service):
    service.create(attributes=["country"])
    service.choose_many(150, context=SENT)
    service.patch(features=["spend"])
    assert service.failing_checks() == []


@pytest.mark.storage
@pytest.mark.parametrize("users", [None, "u"])
def test_a_deferred_decisions_attributes_last_only_if_it_is_exposed(service, users):
    service.create(attributes=NAMES, window_seconds=60)
    first = service.choose_many(3, users=users, context=SENT, defer=True)
    service.clock.advance(50)
    service.choose_many(2, users=users and "v", context=SENT, defer=True)
    assert stored(service) == 5
    service.ok("POST", "/expose", {"decision_id": first[0]["decision_id"]})
    assert [row["context"] for row in service.history()] == [STORED]
    service.patch(attributes=[])
    for left in (3, 1):
        service.clock.advance(45)
        service.drain()
        assert stored(service) == left
    assert service.sql("SELECT * FROM unheld_contexts") == []


def test_erasure_and_deletion_take_the_attributes(service):
    service.create(attributes=NAMES)
    service.choose(user_id="seen", context=SENT)
    service.choose(user_id="unseen", context=SENT, defer=True)
    service.choose(context=SENT, defer=True)
    for user, left in (("seen", 2), ("unseen", 1)):
        service.ok("POST", "/admin/erasures", {"user_id": user})
        assert stored(service) == left
    assert [row["context"] for row in service.history()] == [{}]
    service.patch(state="archived")
    service.send("DELETE", "/admin/experiments/test")
    assert (stored(service), service.sql("SELECT * FROM unheld_contexts")) == (0, [])


def test_an_attribute_that_does_not_come_only_warns(service):
    service.create(attributes=["country", "spend"])
    service.choose_many(60, context={"Country": "DE"})
    (check,) = [each for each in service.report()["health"] if not each["ok"]]
    assert "“country” comes as “Country”" in check["message"] and "“spend” came with none" in check["message"]
    assert service.advice() == ("wait", None)
    service.choose(context=SENT)
    assert service.failing_checks() == []
    service.clock.advance(1)
    service.patch(attributes=NAMES)
    assert service.failing_checks() == []


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_evaluate_learns_from_exported_attributes(service, tmp_path, format):
    service.create(attributes=["device"], policy="uniform", window_seconds=60)
    for _ in range(10):
        for device, suited in (("phone", "a"), ("desktop", "b")):
            decisions = service.choose_many(30, context={"device": device})
            service.reward_many([each for each in decisions if each["variant"] == suited])
        service.clock.advance(1)
    service.clock.advance(100)
    service.drain()
    path = tmp_path / f"trials.{format}"
    path.write_bytes(service.send("GET", f"/admin/experiments/test/history?format={format}").data)
    assert answer("evaluate", path, "--features", "device")["features"]["paid"]
