"""Duels, from the pair to the verdict."""

from collections import Counter
from random import Random

import pytest
from scipy.stats import chisquare

NAMES = ["a", "b", "c"]


def start(service, **fields):
    variants = [{"name": name, "payload": name.upper()} for name in NAMES]
    service.create(**{"variants": variants, "kind": "duel", "window_seconds": 5} | fields)


def judge(service, chance_of_first, rounds=8, size=250):
    luck = Random(0)
    for _ in range(rounds):
        answers = [
            {
                "decision_id": each["decision_id"],
                "preferred": each[
                    "variant" if luck.random() < chance_of_first(each["variant"], each["rival"]) else "rival"
                ],
            }
            for each in service.choose_many(size)
            if each["rival"]
        ]
        service.ok("POST", "/reward/batch", {"requests": answers})
        service.clock.advance(10)
        service.drain()


def b_beats_all(first, second):
    return 0.8 if first == "b" else 0.3 if second == "b" else 0.55


@pytest.mark.storage
def test_the_variant_that_beats_all_wins_and_is_then_mostly_shown_alone(service):
    start(service)
    judge(service, b_beats_all)
    report = service.report()
    assert (report["verdict"]["winner"], service.advice()) == ("b", ("ship", "b"))
    assert service.failing_checks() == []
    pairs = {(each["variant"], each["rival"]): each for each in report["preferences"]}
    assert pairs["b", "a"]["interval"][0] < 0.75 < pairs["b", "a"]["interval"][1]
    assert pairs["b", "a"]["wins"] == pairs["a", "b"]["losses"]
    service.restore_redis({})
    assert service.report()["preferences"] == report["preferences"]
    shown = Counter((each["variant"], each["rival"]) for each in service.another_worker().choose_many(500))
    assert shown["b", None] > 450


def test_a_strong_bias_to_the_first_position_names_no_winner(service):
    start(service)
    judge(service, lambda first, second: 0.9)
    assert service.report()["verdict"]["winner"] is None


def test_a_pair_is_drawn_at_its_logged_probability_and_both_orders_alike(service):
    start(service)
    judge(service, b_beats_all, rounds=1, size=20)
    service.clock.advance(10)
    decisions = service.choose_many(1000)
    shares = {(each["variant"], each["rival"]): each["probability"] for each in decisions}
    counts = Counter((each["variant"], each["rival"]) for each in decisions)
    assert all(
        shares[rival, first] == pytest.approx(share) for (first, rival), share in shares.items() if rival
    )
    assert sum(shares.values()) == pytest.approx(1, abs=0.005)
    expected = [1000 * shares[pair] / sum(shares.values()) for pair in counts]
    assert chisquare(list(counts.values()), expected).pvalue > 0.001
    assert all(each["rival_payload"] == (each["rival"] and each["rival"].upper()) for each in decisions)


@pytest.mark.storage
def test_each_kind_of_answer_is_counted_once_and_exported(service):
    start(service)
    first, second, tied, _ = (service.choose(user_id=f"u{n}") for n in range(4))
    assert service.choose(user_id="u0")["rival"] == first["rival"]
    assert service.reward(first, preferred=first["variant"]) == "counted"
    assert service.reward(first, preferred=first["rival"]) == "duplicate"
    assert service.reward(experiment="test", user_id="u1", preferred=second["rival"]) == "counted"
    assert service.reward(tied, tie=True) == "counted"
    service.clock.advance(10)
    rows = {row["user_id"]: row for row in service.history()}
    assert [rows[f"u{n}"]["value"] for n in range(4)] == [1, 0, 0.5, None]
    assert (rows["u0"]["rival"], rows["u0"]["segment"]) == (first["rival"], None)
    assert {row["rival"] for row in service.history(format="csv")} == {row["rival"] for row in rows.values()}
    preferences = service.report()["preferences"]
    assert [sum(each[field] for each in preferences) for field in ("wins", "losses", "ties")] == [2, 2, 2]


def test_an_answer_that_says_nothing_of_the_pair_is_refused(service):
    start(service)
    duel = service.choose()
    (other,) = set(NAMES) - {duel["variant"], duel["rival"]}
    for fields in (
        {},
        {"reward": 1},
        {"preferred": other},
        {"preferred": "z"},
        {"preferred": duel["rival"], "tie": True},
    ):
        assert (
            service.send("POST", "/reward", {"decision_id": duel["decision_id"]} | fields).status_code == 422
        )
    assert service.reward(duel, tie=True) == "counted"
    service.create("plain")
    body = {"decision_id": service.choose("plain")["decision_id"], "preferred": "a"}
    assert service.send("POST", "/reward", body).status_code == 422


def test_a_variant_shown_alone_is_no_evidence(service):
    start(service)
    solo = service.choose(eligible=["c"])
    assert (solo["variant"], solo["rival"], solo["probability"]) == ("c", None, 1)
    assert service.reward(solo, preferred="c") == "ignored"
    service.clock.advance(10)
    assert {each["rate"] for each in service.report()["preferences"]} == {None}
    service.patch(state="concluded", winner="b")
    assert (service.choose()["variant"], service.choose()["rival"]) == ("b", None)


def test_a_variant_added_later_joins_and_a_disabled_one_leaves(service):
    start(service)
    judge(service, b_beats_all, rounds=2)
    before = service.report()["preferences"]
    service.patch(variants=[{"name": "d"}, {"name": "a", "enabled": False}])
    assert [each for each in service.report()["preferences"] if "d" not in each.values()] == before
    assert {each[side] for each in service.choose_many(500) for side in ("variant", "rival")} - {None} == set(
        "bcd"
    )
    judge(service, lambda first, second: 0.9 if first == "d" else 0.1 if second == "d" else 0.5)
    assert service.report()["verdict"]["leader"] == "d"


def test_a_deferred_duel_counts_once_it_is_exposed(service):
    start(service)
    duel = service.choose(defer=True)
    assert service.report()["trials"] == 0
    service.ok("POST", "/expose", {"decision_id": duel["decision_id"]})
    assert service.reward(duel, preferred=duel["rival"]) == "counted"
    assert [(row["rival"], row["reward"]) for row in service.history()] == [(duel["rival"], 0)]


@pytest.mark.parametrize(
    "fields",
    [
        {"segments": ["x"]},
        {"features": ["x"]},
        {"metrics": [{"name": "error", "guardrail": {"tolerance": 0.1}}]},
        {"variants": [f"v{n}" for n in range(21)]},
        {"policy": "ucb1"},
    ],
)
def test_what_a_duel_cannot_have_is_refused(service, fields):
    body = {"name": "test", "variants": NAMES, "kind": "duel"} | fields
    refusal = service.send("POST", "/admin/experiments", body)
    assert (refusal.status_code, [refusal.json["field"]]) == (422, list(fields))


def test_only_answers_count_as_successes_and_failures(service):
    service.create(kind="duel", policy="uniform", window_seconds=5)
    decisions = service.choose_many(50)
    service.reward_many(decisions[:7], preferred="a")
    service.reward_many(decisions[7:9], tie=True)
    service.clock.advance(10)
    assert (service.column("successes"), service.column("failures")) == ([8, 1], [1, 8])


def test_an_experiment_cannot_become_a_duel(service):
    service.create()
    assert service.send("PATCH", "/admin/experiments/test", {"kind": "duel"}).status_code == 422
