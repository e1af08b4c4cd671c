"""Experiments with features, from the decision to the report."""

import json
from collections import Counter
from random import Random

import pytest
from scipy.stats import binomtest

from tests.support.service import KEYS
from tests.support.traffic import play
from whicharm.history import contexts
from whicharm.live import keys
from whicharm.writer import fitting

SUITS = {"phone": "a", "desktop": "b"}


def teach(service, rounds=8, size=250, good=0.5, bad=0.1, seed=0, **reward):
    luck = Random(seed)
    for _ in range(rounds):
        devices = luck.choices(list(SUITS), k=size)
        requests = [
            {"experiment": "test", "context": {"device": each, "noise": luck.random()}} for each in devices
        ]
        decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        pairs = zip(decisions, devices, strict=True)
        service.reward_many(
            [
                each
                for each, device in pairs
                if luck.random() < (good if each["variant"] == SUITS[device] else bad)
            ],
            **reward,
        )
        service.clock.advance(10)
        service.drain()


def start(service, **fields):
    service.create(
        **{"variants": ["a", "b", "c"], "features": ["device", "noise"], "window_seconds": 5} | fields
    )


def share_suited(service, device):
    decisions = service.choose_many(200, context={"device": device, "noise": 0.5})
    return sum(each["variant"] == SUITS[device] for each in decisions) / 200


@pytest.mark.storage
def test_it_learns_who_wants_what_and_goes_on_after_redis_is_emptied(service):
    start(service)
    teach(service)
    report = service.report()
    device, noise = report["features"]
    assert device["matters"] > 0.95 > 0.5 > noise["matters"]
    assert {each["values"]: each["variant"] for each in device["groups"]} == SUITS
    assert "“a” suits phone" in device["message"]
    low, high = report["personalisation"]["interval"]
    assert low < sum(row["value"] for row in service.history()) - 0.3 * 2000 < high
    assert report["personalisation"]["estimate"] > 0
    assert (report["verdict"]["winner"], report["recommendation"]["action"]) == (None, "keep_running")
    # Served to all, a and b would earn 30%; on their own trials they earn nearly 50%.
    assert [each["rate"] for each in report["variants"]] == pytest.approx([0.3, 0.3, 0.1], abs=0.08)
    assert service.read("regret")["reason"]
    service.restore_redis({})
    service.drain()
    worker = service.another_worker()
    assert min(share_suited(worker, each) for each in SUITS) > 0.85
    service.assert_stores_agree()


def test_it_learns_from_revenue_where_lower_is_better(service):
    start(service, reward_range=[0, 200], direction="lower", missing_reward=0)
    teach(service, good=0.1, bad=0.6, reward=150)
    assert min(share_suited(service, each) for each in SUITS) > 0.85


def test_a_variant_that_is_best_for_everyone_is_named(service):
    start(service, goal="decide", features=["device"])
    play(service, {"a": 0.1, "b": 0.1, "c": 0.5}, 2000, context={"device": "phone"})
    service.clock.advance(10)
    assert service.advice() == ("ship", "c")


def test_logged_probabilities_are_the_frequencies_served(service):
    start(service, min_share=0.05)
    teach(service, rounds=2, size=100, good=0.4, bad=0.2)
    service.clock.advance(10)
    asked = {"context": {"device": "phone", "noise": 0.5}, "eligible": ["a", "c"]}
    decisions = [each for _ in range(5) for each in service.choose_many(1000, **asked)]
    shares = {each["variant"]: each["probability"] for each in decisions}
    assert (
        shares.keys() == {"a", "c"}
        and sum(shares.values()) == pytest.approx(1)
        and 0.5 not in shares.values()
    )
    assert binomtest(Counter(each["variant"] for each in decisions)["a"], 5000, shares["a"]).pvalue > 0.001
    rows = {row["decision_id"]: row for row in service.history()}
    for each in decisions[::50]:
        row = rows[each["decision_id"]]
        assert (row["probability"], row["allocation"], row["context"]) == (
            each["probability"],
            pytest.approx(shares),
            asked["context"],
        )


ODD = [None, "never seen", "", 1e300, -1e300, 10**400, 5e-324, True, [1], {"a": 1}, "a\0b", "12", "😀" * 256]


@pytest.mark.storage
def test_odd_values_give_valid_decisions_and_do_not_spoil_the_model(service):
    start(service)
    teach(service, rounds=3)
    for context in (None, {}, *({"device": one, "noise": other} for one in ODD for other in ODD[:7])):
        assert 0 < service.choose(context=context)["probability"] <= 1
    teach(service, rounds=4)
    assert share_suited(service, "phone") > 0.8
    service.assert_stores_agree()


def test_limits_hold_for_declared_features_alone_and_the_rest_is_not_stored(service):
    start(service)
    service.choose(context={"device": "x" * 257})
    service.clock.advance(1)
    service.choose(context={"device": "phone", "email": "private" * 100} | {f"k{n}": n for n in range(500)})
    assert [row["context"] for row in service.history()] == [{"device": "x" * 256}, {"device": "phone"}]
    assert "private" not in repr(service.sql_contents())


@pytest.mark.storage
@pytest.mark.parametrize("defer", [False, True])
def test_only_admins_see_context_and_erasure_clears_it(service, defer):
    start(service, features=["device", "=b,c"])
    decision = service.choose(user_id="u", context={"device": "=rare-phone", "=b,c": -2}, defer=defer)
    if defer:
        assert service.history() == []
        service.ok("POST", "/expose", {"decision_id": decision["decision_id"]})
    (row,) = service.history(format="csv")
    assert (row["context:device"], row["context:=b,c"]) == ("'=rare-phone", "-2")
    for format in ("csv", "jsonl"):
        assert "context" not in json.dumps(service.history(format=format, key=KEYS.viewer[0]))
    service.clock.advance(10)
    assert "rare-phone" not in json.dumps(service.report())
    service.ok("POST", "/admin/erasures", {"user_id": "u"})
    service.clock.advance(10)
    assert service.history()[0]["context"] == {}
    assert "rare-phone" not in repr(service.sql_contents())
    assert service.report()["trials"] == 1


@pytest.mark.storage
@pytest.mark.parametrize("others", [0, 300])
def test_erasure_reaches_the_model_in_both_stores(service, others):
    def held():
        ((in_sql,),), in_redis = (
            service.sql("SELECT model FROM models"),
            service.store.command("HGET", counts, "model"),
        )
        return tuple(b"rare-phone" in bytes(each or b"") for each in (in_sql, in_redis))

    start(service)
    counts = keys.of_experiment(service.parts.reports.experiment("test").id).counts
    service.choose_many(10, users="u", context={"device": "rare-phone"})
    service.choose(user_id="another", context={"device": "phone"})
    teach(service, rounds=others // 100, size=100)
    service.drain()
    assert held() == (True, True)
    for user in [*(f"u{number}" for number in range(10)), "another"]:
        service.ok("POST", "/admin/erasures", {"user_id": user})
    teach(service, rounds=others // 300, size=5)  # too few to renew the encoding by themselves
    service.drain()
    assert held() == (False, False)
    assert service.choose(context={"device": "rare-phone"})["reason"] == "policy"


def test_a_feature_that_matters_holds_back_shipping_whatever_else_changes(service):
    service.create(features=["device"], policy="uniform", window_seconds=5, auto_conclude=True)
    for seed in range(5):
        play(service, {"a": 0.6, "b": 0.1}, 100, seed, context={"device": "phone"})
        play(service, {"a": 0.1, "b": 0.6}, 300, seed, context={"device": "desktop"})
        service.drain()
    service.clock.advance(60)
    assert (service.report()["verdict"]["winner"], service.advice()) == ("b", ("keep_running", None))
    service.patch(variants=[{"name": name, "enabled": False} for name in "cd"])
    service.clock.advance(60)
    assert {each["values"]: each["variant"] for each in service.report()["features"][0]["groups"]} == SUITS
    service.patch(features=["device", "new"])
    unfitted = service.ok("GET", "/admin/experiments/test/report")
    assert (unfitted["features"][0]["matters"], unfitted["recommendation"]["action"]) == (None, "wait")
    service.clock.advance(60)
    assert (service.report()["state"], service.advice()) == ("running", ("fix_setup", None))
    service.choose(context={"device": "phone", "new": 1})
    service.clock.advance(60)
    assert (service.report()["state"], service.advice()) == ("running", ("keep_running", None))


def test_a_disabled_variant_suits_nobody(service):
    start(service, policy="uniform")
    teach(service, rounds=4)
    service.patch(variants=[{"name": "a", "enabled": False}])
    assert {each["variant"] for each in service.report()["features"][0]["groups"]} <= {"b", "c"}


def test_a_draw_that_is_never_exposed_leaves_no_context(service):
    start(service)
    service.choose(user_id="u", context={"device": "rare-phone"}, defer=True)
    service.drain()
    service.ok("POST", "/admin/erasures", {"user_id": "u"})
    service.drain()
    assert "rare-phone" not in repr(service.sql_contents())


def test_a_returning_visitor_keeps_their_variant_and_first_context(service):
    start(service)
    first = service.choose(user_id="u", context={"device": "phone"})
    assert service.choose(user_id="u", context={"device": "desktop"})["decision_id"] == first["decision_id"]
    service.drain()
    assert service.sql("SELECT context FROM contexts") == [('{"device":"phone"}',)]


def test_a_decision_takes_one_round_trip(service, monkeypatch):
    start(service)
    teach(service, rounds=2)
    service.choose(context={"device": "phone"})
    trips = service.watch_round_trips(monkeypatch)
    service.choose(user_id="u", context={"device": "phone"})
    assert trips == [["choose"]]


def test_variants_and_features_can_change_and_metrics_are_weighted(service):
    start(service, metrics=[{"name": "error"}])
    teach(service, rounds=4)
    service.patch(variants=[{"name": "d"}, {"name": "c", "enabled": False}])
    assert {each["variant"] for each in service.choose_many(1000, context={"device": "phone"})} <= {
        "a",
        "b",
        "d",
    }
    service.patch(features=["device"])
    teach(service, rounds=4)
    report = service.report()
    assert [each["name"] for each in report["features"]] == ["device"]
    assert service.history()[0]["context"].keys() == {"device"}
    assert [each["name"] for each in report["metrics"]] == ["error"]
    assert share_suited(service, "desktop") > 0.8


def test_a_refit_reads_a_bounded_number_of_trials(service, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_TRIALS", 300)
    start(service)
    teach(service, rounds=4)
    experiment = service.parts.reports.experiment("test")
    with service.database.reading() as connection:
        observations = fitting.read_sample(connection, experiment, service.clock()).observations
        assert contexts.read_model(connection, experiment).model_for(experiment).trials == 1000
    assert (len(observations.variants), observations.earlier) == (300, 700)


def test_a_refit_reads_a_bounded_number_of_bytes(service, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_BYTES", 1_000_000)
    start(service)
    for batch in range(4):
        texts = (f"{batch}-{number}".ljust(200, "x") for number in range(1000))
        requests = [{"experiment": "test", "context": {"device": text, "noise": text}} for text in texts]
        service.ok("POST", "/choose/batch", {"requests": requests})
        service.clock.advance(1)
    service.drain()
    with service.database.reading() as connection:
        read = fitting.read_sample(connection, service.parts.reports.experiment("test"), service.clock())
    assert (len(read.observations.variants), read.observations.earlier) == (2000, 2000)
    assert {text[:2] for text in read.observations.contexts.texts[0]} == {"2-", "3-"}


@pytest.mark.parametrize(
    "fields",
    [
        {"goal": "decide"},
        {"metrics": [{"name": "error", "direction": "lower", "guardrail": True}]},
        {"min_share": 0.1},
    ],
    ids=["decide", "guardrail", "min_share"],
)
def test_the_reported_allocation_is_the_served_one_under_every_floor(service, fields):
    start(service, variants=["c", "a", "b"], window_seconds=1000, **fields)
    teach(service)
    reported = service.column("allocation")
    for device in SUITS:
        service.choose_many(500, context={"device": device, "noise": 0.5})
    served = [row["allocation"]["c"] for row in service.history()[-1000:]]
    assert min(served) > 0.099
    assert reported[0] == pytest.approx(sum(served) / len(served), abs=0.01)


def send(service, context_of, count=1000):
    """Sends trials in which “b” is far better, with each one's context made from a random number."""
    luck = Random(0)
    requests = [{"experiment": "test", "context": context_of(luck.random())} for _ in range(count)]
    decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
    service.reward_many(
        [each for each in decisions if luck.random() < (0.6 if each["variant"] == "b" else 0.1)]
    )
    service.clock.advance(10)
    return service.report()


@pytest.mark.parametrize(
    ("context_of", "words"),
    [
        (lambda x: {"CartValue": "secret"}, "comes as “CartValue”"),
        (lambda x: {"cart_value" if x < 0.7 else "Cart_Value": x}, "comes as “Cart_Value”"),
        (lambda x: {"cart_value": f"{100 * x:.2f}"}, "comes as text, such as “"),
        (lambda x: {"cart_value": x if x < 0.7 else str(int(200 * x))}, "comes as text, such as “"),
        (lambda x: {"cart_value": [x], "total": x}, "has not come with any visitor"),
        (lambda x: None, "has not come with any visitor"),
    ],
    ids=["misnamed", "partly misnamed", "text", "partly text", "list", "absent"],
)
def test_a_feature_that_is_sent_wrongly_fails_a_check_and_ships_nothing_until_it_is_mended(
    service, context_of, words
):
    start(service, variants=["a", "b"], features=["cart_value"], auto_conclude=True)
    report = send(service, context_of)
    assert (report["verdict"]["winner"], report["state"]) == ("b", "running")
    assert (service.failing_checks(), service.advice()) == (["feature_values"], ("fix_setup", None))
    assert words in report["recommendation"]["message"] and words in report["features"][0]["message"]
    assert report["features"][0]["matters"] is None
    assert "secret" not in str(service.sql("SELECT context FROM contexts"))
    assert {name for row in service.history() for name in row["context"]} <= {"cart_value"}
    send(service, lambda x: {"cart_value": x})
    assert service.failing_checks() == []


@pytest.mark.parametrize(
    "context_of",
    [
        lambda x: {"size": str(int(5 * x))},
        lambda x: {"size": x} if x < 0.02 else {"size_id": x},
        lambda x: {"size": x, "Size": "another fact"},
        lambda x: {"size": f"z{int(1000 * x)}"},
    ],
    ids=["few codes", "rare", "both names", "many codes"],
)
def test_a_feature_that_is_rare_or_a_code_raises_no_alarm(service, context_of):
    start(service, features=["size"])
    send(service, context_of)
    assert service.failing_checks() == []


def test_ofrep_attributes_are_the_context(service):
    start(service)
    body = {"context": {"targetingKey": "u", "device": "phone", "plan": "not declared"}}
    service.ok("POST", "/ofrep/v1/evaluate/flags/test", body)
    assert [row["context"] for row in service.history()] == [{"device": "phone"}]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"segments": ["x"]}, "features"),
        ({"features": ["x", "x"]}, "features"),
        ({"features": [f"f{n}" for n in range(33)]}, "features"),
        ({"variants": [f"v{n}" for n in range(51)]}, "features"),
        ({"policy": "ucb1"}, "policy"),
    ],
)
def test_definitions_that_features_cannot_serve_are_refused(service, fields, field):
    body = {"name": "test", "variants": ["a", "b"], "features": ["device"]} | fields
    refusal = service.send("POST", "/admin/experiments", body)
    assert (refusal.status_code, refusal.json["field"]) == (422, field)


def test_the_reported_allocation_follows_a_new_floor_before_any_refit(service):
    start(service, variants=["c", "a", "b"], window_seconds=1000)
    teach(service)
    assert service.column("allocation")[0] < 0.1
    service.patch(min_share=0.3)
    report = service.ok("GET", "/admin/experiments/test/report")  # with no turn for the writer
    assert report["variants"][0]["allocation"] == pytest.approx(0.3, abs=0.005)
