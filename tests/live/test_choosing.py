from collections import Counter

import numpy as np
import pytest

pytestmark = pytest.mark.storage


POLICIES = ["tuned_thompson", "thompson", "ucb1", {"name": "ucb", "delta": 0.1}, "kl_ucb", "uniform"]


def test_a_decision_gives_its_variant_payload_and_probability(service):
    service.create(
        variants=[{"name": "a", "payload": {"z": 1, "a": [True]}}, {"name": "b", "enabled": False}]
    )
    response = service.send("POST", "/choose", {"experiment": "test"})
    decision = response.json
    assert response.headers["Cache-Control"] == "no-store"
    assert decision.pop("decision_id")[0].isalpha()
    assert decision == {
        "experiment": "test",
        "variant": "a",
        "payload": {"z": 1, "a": [True]},
        "probability": 1,
        "reason": "policy",
        "counted": True,
    }


def test_fifty_page_views_around_a_conversion_are_one_trial(service):
    service.create()
    first = service.choose(user_id="u")
    views = [service.choose(user_id="u") for _ in range(25)]
    assert service.reward(first) == "counted"
    views += [service.choose(user_id="u") for _ in range(24)]
    assert all(view == first | {"reason": "sticky", "counted": False} for view in views)
    assert service.report()["trials"] == 1


def test_one_user_twice_in_a_batch_is_one_trial(service):
    service.create()
    decisions = service.choose_many(5, user_id=7)
    assert [each["reason"] for each in decisions] == ["policy"] + ["sticky"] * 4
    assert len({each["decision_id"] for each in decisions}) == len(service.history()) == 1


def test_an_integer_and_its_text_are_one_user(service):
    service.create()
    service.choose(user_id=42)
    assert service.reward(experiment="test", user_id="42") == "counted"
    assert [service.choose(user_id=each)["reason"] for each in (0, "0")] == ["policy", "sticky"]
    assert [service.choose(user_id=None)["reason"] for _ in range(2)] == ["policy", "policy"]


def test_a_rewarded_preview_moves_no_count_and_leaves_the_assignment(service):
    service.create()
    real = service.choose(user_id="u")
    other = "b" if real["variant"] == "a" else "a"
    preview = service.choose(user_id="u", force=other)
    assert (preview["variant"], preview["reason"], preview["probability"]) == (other, "forced", None)
    assert service.reward(preview) == "ignored"
    assert service.choose(user_id="u")["variant"] == real["variant"]
    assert (service.report()["trials"], service.column("successes")) == (1, [0, 0])


@pytest.mark.parametrize(
    ("patch", "variant", "reason"),
    [
        ({"state": "paused"}, "a", "paused"),
        ({"state": "concluded", "winner": "b"}, "b", "winner"),
        ({"state": "archived", "winner": "b"}, "b", "winner"),
        ({"state": "archived"}, "a", "paused"),
    ],
)
def test_a_stopped_experiment_serves_everyone_alike_on_every_worker(service, patch, variant, reason):
    service.create()
    other = service.another_worker()
    other.choose_many(20, users="u")
    service.patch(**patch)
    answers = {
        (each["variant"], each["reason"], each["counted"]) for each in other.choose_many(40, users="u")
    }
    assert answers == {(variant, reason, False)}
    assert service.report()["trials"] == 20


def test_a_user_whose_variant_is_disabled_sees_the_control_until_it_returns(service):
    service.create()
    users = service.choose_many(20, users="u")
    user = f"u{[each['variant'] for each in users].index('a')}"
    service.patch(variants=[{"name": "a", "enabled": False}])
    meanwhile = service.choose(user_id=user)
    assert (meanwhile["variant"], meanwhile["reason"], service.reward(meanwhile)) == (
        "b",
        "unavailable",
        "ignored",
    )
    service.patch(variants=[{"name": "a", "enabled": True}])
    assert service.choose(user_id=user)["variant"] == "a"


def test_a_variant_added_mid_run_gets_traffic_and_old_counts_and_users_stay(service):
    service.create()
    before = service.choose_many(200, users="u")
    service.reward_many(before[:20])
    trials = service.column("trials")
    service.patch(variants=["c"])
    assert service.column("trials") == [*trials, 0]
    assert [each["variant"] for each in service.choose_many(200, users="u")] == [
        each["variant"] for each in before
    ]
    assert Counter(each["variant"] for each in service.choose_many(300))["c"] > 30
    service.assert_stores_agree()


def test_made_up_experiments_are_404_and_leave_no_state(service):
    service.create()
    before = service.redis_contents()
    for start in (0, 1000):
        requests = [{"experiment": f"ghost{n}", "user_id": "u"} for n in range(start, start + 1000)]
        results = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        assert {each["error"]["status"] for each in results} == {404}
    assert service.send("POST", "/choose", {"experiment": "ghost"}).status_code == 404
    assert service.redis_contents() == before


def test_a_batch_answers_in_order_and_a_bad_item_stops_no_other(service):
    service.create("one")
    service.create("two")
    requests = [{"experiment": "one"}, 5, {"experiment": "two"}, {"experiment": "one", "force": "z"}]
    results = service.ok("POST", "/choose/batch", {"requests": [*requests, {"experiment": "one"}]})["results"]
    assert [each.get("experiment") or each["error"]["status"] for each in results] == [
        "one",
        422,
        "two",
        422,
        "one",
    ]


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_equal_variants_with_no_rewards_yet_share_the_traffic(service, policy):
    service.create(variants=["a", "b", "c", "d"], policy=policy)
    for _ in range(50):
        service.choose_many(20)
    assert all(150 < trials < 350 for trials in service.column("trials"))


@pytest.mark.parametrize("by_user", [False, True])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_each_policy_learns_and_logs_the_probabilities_it_serves(service, policy, by_user):
    rng, rates = np.random.default_rng(1), {"a": 0.1, "b": 0.6, "c": 0.2}
    service.create(variants=list(rates), policy=policy)
    for round_ in range(40):
        decisions = service.choose_many(50, users=f"{round_}-")
        requests = [
            {"experiment": "test", "user_id": f"{round_}-{n}"}
            if by_user
            else {"decision_id": each["decision_id"]}
            for n, each in enumerate(decisions)
            if rng.random() < rates[each["variant"]]
        ]
        service.ok("POST", "/reward/batch", {"requests": requests})
        service.clock.advance(1)
    report, rows = service.report(), service.history()
    assert report["variants"][1]["probability_best"] > 0.99
    assert report["variants"][1]["trials"] == pytest.approx(667 if policy == "uniform" else 1800, abs=200)
    assert all(row["probability"] == row["allocation"][row["variant"]] for row in rows)
    for variant in report["variants"]:
        shares = np.array([row["allocation"][variant["name"]] for row in rows])
        assert abs(variant["trials"] - shares.sum()) <= 4 * np.sqrt((shares * (1 - shares)).sum()) + 1e-6
    service.assert_stores_agree()


def test_an_allocation_serves_until_trials_grow_by_three_percent_or_it_is_old(service):
    service.create(policy="thompson")
    first = service.choose_many(1000)

    def shares_of_a(count):
        decisions = [service.choose() for _ in range(count)]
        return [
            round(each["probability"] if each["variant"] == "a" else 1 - each["probability"], 9)
            for each in decisions
        ]

    shares = shares_of_a(31)
    assert len(set(shares[:30])) == 1
    assert shares[30] != shares[0]
    service.reward_many([each for each in first if each["variant"] == "a"][:50])
    assert shares_of_a(1) == shares[30:]
    service.clock.advance(5)
    assert shares_of_a(1)[0] > 0.999


def test_a_reward_ends_an_old_epoch_and_a_trial_alone_does_not(service):
    service.create(policy="thompson")
    first = service.choose_many(1000)
    for _ in range(2):
        service.clock.advance(5)
        service.choose()
    service.reward_many(first[:1])
    service.clock.advance(5)
    service.choose()
    young, old, rewarded = (row["allocation"] for row in service.history()[1000:])
    assert young == old != rewarded
