"""Late rewards, revenue, change, segments, eligibility and ramps, over HTTP."""

from collections import Counter

import numpy as np
import pytest

from tests.support.traffic import play
from whicharm.writer.jobs import judge

HOUR = 3600


def refusal(service, path, body, method="POST"):
    response = service.send(method, path, body)
    return response.status_code, response.json.get("field")


def lose_redis(service):
    service.drain()
    service.restore_redis({})
    service.drain()


def play_late(service, rates, delay_hours, hours, waiting, rng):
    for _ in range(hours):
        for each in service.choose_many(200):
            if rng.random() < rates[each["variant"]]:
                waiting.append((service.clock() + delay_hours[each["variant"]] * HOUR * 1000, each))
        service.clock.advance(HOUR)
        service.reward_many([each for due, each in waiting if due <= service.clock()])
        waiting[:] = [(due, each) for due, each in waiting if due > service.clock()]
        service.drain()


def test_a_young_variant_is_not_punished_for_rewards_on_their_way(service):
    rates, delays, waiting, rng = (
        dict.fromkeys("abc", 0.3),
        dict.fromkeys("abc", 8),
        [],
        np.random.default_rng(0),
    )
    service.create()
    play_late(service, rates, delays, 16, waiting, rng)
    service.patch(variants=["c"])
    play_late(service, rates, delays, 4, waiting, rng)
    for _ in range(2):
        young, delay = service.report()["variants"][2], service.report()["delay"]
        assert (young["successes"], young["trials"] > 150, young["effective_trials"] < 5) == (0, True, True)
        assert Counter(each["variant"] for each in service.choose_many(200))["c"] > 40
        assert 6 * HOUR < delay["median_seconds"] < 10 * HOUR
        assert 8 * HOUR <= delay["suggested_window_seconds"] <= 12 * HOUR
        assert delay["curve"][-1]["share"] == pytest.approx(1)
        lose_redis(service)


def test_a_variant_that_converts_more_slowly_does_not_lose(service):
    waiting, rng = [], np.random.default_rng(0)
    service.create(goal="decide", window_seconds=12 * HOUR)
    for _ in range(6):
        play_late(service, {"a": 0.3, "b": 0.3}, {"a": 1, "b": 10}, 5, waiting, rng)
        assert service.report()["verdict"]["winner"] is None
    assert service.report()["verdict"]["judged_trials"] > 3000


@pytest.mark.storage
def test_widening_the_window_counts_the_late_rewards_once(service):
    service.create(window_seconds=10, policy="uniform")
    decisions = service.choose_many(300, users="u")
    winners = [each for each in decisions if each["variant"] == "b"]
    service.clock.advance(60)
    assert set(service.reward_many(winners[:50])) == {"late"}
    assert "A longer `window_seconds`" in service.report()["delay"]["message"]
    service.reward_many(winners[50:100])  # these are still in the stream
    service.patch(window_seconds=100)
    assert (service.column("successes"), service.report()["late_rewards"]) == ([0, 100], 0)
    assert (sum(service.column("pending")), service.report()["verdict"]["matured_trials"]) == (200, 0)
    assert service.reward_many([winners[0], winners[100]]) == ["duplicate", "counted"]
    service.clock.advance(60)
    assert service.report()["verdict"]["winner"] == "b"
    assert service.audit().ok
    service.assert_stores_agree()


@pytest.mark.storage
def test_a_clipped_reward_stays_whole_and_counts_in_full_once_the_range_is_widened(service):
    service.create(variants=["a", {"name": "b", "enabled": False}], reward_range=[0, 100], clip_rewards=True)
    assert service.reward(service.choose_many(2)[0], reward=300) == "counted"
    assert (service.column("observed_rate")[0], {row["reward"] for row in service.history()}) == (
        50,
        {300, None},
    )
    service.patch(reward_range=[0, 400])
    assert service.column("observed_rate")[0] == 150
    service.assert_stores_agree()


@pytest.mark.storage
def test_summed_rewards_count_each_event_once_through_a_rebuild(service):
    service.create(
        variants=["a", {"name": "b", "enabled": False}],
        reward_range=[0, 100],
        aggregate="sum",
        window_seconds=60,
    )
    decision, other = service.choose(user_id="u"), service.choose()
    assert refusal(service, "/reward", {"decision_id": decision["decision_id"], "reward": 5}) == (
        422,
        "event_id",
    )
    assert [service.reward(decision, reward=30, event_id=each) for each in (1, "1", "2")] == [
        "counted",
        "duplicate",
        "counted",
    ]
    assert service.column("successes")[0] == pytest.approx(0.6)
    lose_redis(service)
    statuses = [
        service.reward(experiment="test", user_id="u", reward=70, event_id=each) for each in ("2", "3")
    ]
    assert statuses == ["duplicate", "counted"]
    service.clock.advance(61)
    assert {service.reward(each, reward=4, event_id=n) for each in (decision, other) for n in "445"} == {
        "late"
    }
    assert (service.column("successes")[0], service.report()["late_rewards"]) == (pytest.approx(1), 1)
    assert {(row["reward"], row["late_reward"]) for row in service.history()} == {(130, 8), (None, 8)}
    assert service.audit().ok
    service.assert_stores_agree()


def test_revenue_that_uses_little_of_its_range_gets_an_interval_in_its_own_scale(service):
    service.create(reward_range=[0, 500])
    play(service, {"a": 0.1, "b": 0.2}, 6000, reward=20)
    best = service.report()["variants"][1]
    assert (best["allocation"] > 0.8, best["probability_best"] > 0.95) == (True, True)
    # A plain Beta would give about ±1.3.
    assert best["interval"] == pytest.approx([best["rate"] - 0.3, best["rate"] + 0.3], abs=0.1)


def test_a_variant_whose_rare_large_reward_has_yet_to_come_is_not_written_off(service):
    service.create(variants=["cheap", "premium"], reward_range=[0, 100], window_seconds=1, auto_conclude=True)
    play(service, {"cheap": 0.5, "premium": 0}, 200, reward=2, batch=20)
    service.clock.advance(2)
    report = service.report()
    assert (report["state"], report["verdict"]["contenders"]) == ("running", ["cheap", "premium"])
    assert report["recommendation"]["action"] != "ship"
    assert report["variants"][1]["allocation"] == pytest.approx(0.5)


def test_a_widening_keeps_what_priors_mean_and_what_has_matured(service, monkeypatch):
    monkeypatch.setattr(judge, "_TRIALS_AT_ONCE", 150)
    service.create(variants=[{"name": "a", "prior": {"alpha": 300, "beta": 9700}}, "b"], window_seconds=10)
    play(service, {"a": 0.02, "b": 0.2}, 1000)
    service.clock.advance(100)
    for _ in range(10):
        before = service.report()
    prior = service.patch(reward_range=[0, 10], window_seconds=20)["variants"][0]["prior"]
    after = service.ok("GET", "/admin/experiments/test/report")
    assert 10 * prior["alpha"] / (prior["alpha"] + prior["beta"]) == pytest.approx(0.03)
    assert after["variants"][1]["allocation"] > 0.8
    assert after["verdict"]["matured_trials"] == before["verdict"]["matured_trials"] == 1000
    assert after["verdict"]["judged_trials"] == before["verdict"]["judged_trials"]


def test_a_reward_that_occurred_before_its_decision_is_ignored(service):
    service.create()
    service.clock.advance(0.5)
    decision, by_user = service.choose(user_id="u"), {"experiment": "test", "user_id": "u"}
    assert service.reward(**by_user, occurred_at="2027-01-15T08:59:59+01:00") == "ignored"
    # An id proves the order, so a slow clock is allowed five minutes.
    assert service.reward(decision, occurred_at="2027-01-15T07:54:59Z") == "ignored"
    assert service.reward(service.choose(), occurred_at="2027-01-15T07:55:00Z") == "counted"
    assert refusal(service, "/reward", {"decision_id": "a", "occurred_at": "2027-01-15T08:00:00"}) == (
        422,
        "occurred_at",
    )
    assert service.reward(**by_user, occurred_at="2027-01-15T08:00:00Z") == "counted"


def test_with_a_half_life_traffic_follows_a_change_and_counts_stay_whole(service):
    service.create(half_life_seconds=HOUR, window_seconds=60)
    for hour in range(10):
        play(service, {"a": 0.5, "b": 0.2} if hour < 6 else {"a": 0.2, "b": 0.5}, 600, hour)
        service.drain()
        service.clock.advance(HOUR)
    lose_redis(service)
    report = service.report()
    assert (report["trials"], report["verdict"]["winner"], report["verdict"]["leader"]) == (6000, None, "b")
    assert "no one variant is the answer" in report["verdict"]["message"]
    regret = service.read("regret")
    assert (regret["at_most"], regret["curve"], "half_life_seconds" in regret["reason"]) == (None, [], True)
    assert sum(service.column("effective_trials")) == pytest.approx(600, rel=0.1)
    assert Counter(each["variant"] for each in service.choose_many(200))["b"] > 150


@pytest.mark.storage
def test_segments_learn_their_own_winners_and_a_new_one_borrows(service):
    service.create(segments=["phone", "=desk"])
    for seed in range(8):
        play(service, {"a": 0.4, "b": 0.1}, 200, seed, segment="phone")
        play(service, {"a": 0.1, "b": 0.4}, 200, seed, segment="=desk")
    assert service.patch(segments=["tv", "=desk", "phone"])["segments"] == ["phone", "=desk", "tv"]
    lose_redis(service)
    phone, desk, tv = service.report()["segments"]
    assert (phone["trials"], desk["trials"], tv["trials"]) == (1600, 1600, 0)
    assert min(phone["variants"][0]["allocation"], desk["variants"][1]["allocation"]) > 0.9
    assert Counter(each["variant"] for each in service.choose_many(100, segment="=desk"))["b"] > 85
    assert Counter(row["segment"] for row in service.history(format="csv")) == {"phone": 1600, "'=desk": 1700}
    for body in ({}, {"segment": "watch"}):
        assert refusal(service, "/choose", {"experiment": "test"} | body) == (422, "segment")
    assert refusal(service, "/admin/experiments/test", {"segments": ["tv"]}, "PATCH") == (409, "segments")
    service.assert_stores_agree()
    service.patch(state="concluded", winner="b")
    assert service.choose()["reason"] == "winner"

    service.create("alike")
    play(service, {"a": 0.1, "b": 0.4}, 600, experiment="alike")
    service.patch("alike", segments=["one", "two"])
    play(service, {"a": 0.1, "b": 0.4}, 600, experiment="alike", segment="one")
    assert service.report("alike")["segments"][1]["variants"][1]["allocation"] > 0.9


def test_regret_and_overall_rates_allow_for_each_variants_mix_of_segments(service):
    rates = {"keen": {"a": 0.5, "b": 0.7}, "cool": {"a": 0.4, "b": 0.02}}
    service.create(segments=list(rates))
    for seed in range(20):
        for segment, own in rates.items():
            play(service, own, 100, seed, segment=segment, batch=20)
    a, b = service.report()["variants"]
    assert a["successes"] / a["trials"] < 0.45 < 0.6 < b["successes"] / b["trials"]
    assert a["interval"][0] < 0.45 < a["interval"][1]
    assert b["interval"][0] < 0.36 < b["interval"][1]
    assert a["probability_best"] > b["probability_best"]
    lost = np.cumsum(
        [
            max(rates[row["segment"]].values()) - rates[row["segment"]][row["variant"]]
            for row in service.history()
        ]
    )
    regret = service.read("regret")
    assert regret["estimate"] == pytest.approx(lost[-1], rel=0.4)
    assert lost[-1] < regret["at_most"] < 2 * lost[-1]
    assert regret["even_split"] == pytest.approx(580, rel=0.3)
    early = next(point for point in regret["curve"] if point["trials"] >= 1000)
    assert early["regret"] == pytest.approx(lost[early["trials"] - 1], rel=0.4)


@pytest.mark.parametrize("policy", ["tuned_thompson", "ucb1"])
@pytest.mark.storage
def test_only_eligible_variants_are_served_and_their_probabilities_sum_to_one(service, policy):
    service.create(variants=["a", "b", "c"], policy=policy)
    play(service, {"a": 0.9, "b": 0.2, "c": 0.1}, 300)
    requests = [{"experiment": "test", "eligible": each} for each in (["c", "b"], ["c"], None) * 50]
    results = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
    rows = {row["decision_id"]: row for row in service.history()}
    for request, result in zip(requests, results, strict=True):
        allocation = rows[result["decision_id"]]["allocation"]
        assert (allocation.keys(), sum(allocation.values())) == (
            set(request["eligible"] or "abc"),
            pytest.approx(1),
        )
        assert allocation[result["variant"]] == result["probability"] > 0

    service.choose(user_id="u", eligible=["a"])
    elsewhere = service.choose(user_id="u", eligible=["c", "b"])
    assert (elsewhere["variant"], elsewhere["reason"]) == ("b", "unavailable")
    assert service.choose(user_id="u")["variant"] == "a"
    assert refusal(service, "/choose", {"experiment": "test", "eligible": ["z"]}) == (422, "eligible")
    service.patch(state="paused")
    assert service.choose(eligible=["c"])["variant"] == "c"


def test_traffic_enrols_a_stable_share_and_the_rest_add_nothing(service):
    service.create(traffic=0.1)
    first = service.choose_many(1000, users="u")
    enrolled = {n for n, each in enumerate(first) if each["counted"]}
    assert 55 < len(enrolled) < 150
    assert {(each["variant"], each["reason"]) for each in first if not each["counted"]} == {("a", "excluded")}
    assert Counter(service.reward_many(first)) == {"counted": len(enrolled), "ignored": 1000 - len(enrolled)}
    assert not any(each["counted"] for each in service.choose_many(1000, users="u"))
    assert service.report()["trials"] == sum(service.column("successes")) == len(enrolled)
    assert 55 < sum(each["counted"] for each in service.choose_many(1000)) < 150
    for traffic, reasons in ((0, {"sticky", "excluded"}), (0.5, {"sticky", "excluded", "policy"})):
        service.patch(traffic=traffic)
        again = service.choose_many(1000, users="u")
        assert {n for n, each in enumerate(again) if each["reason"] == "sticky"} == enrolled
        assert {each["reason"] for each in again} == reasons


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"half_life_seconds": 60, "goal": "decide"}, "goal"),
        ({"half_life_seconds": 60, "auto_conclude": True}, "auto_conclude"),
        ({"half_life_seconds": 0}, "half_life_seconds"),
        ({"traffic": 10}, "traffic"),
        ({"segments": ["x", "x"]}, "segments"),
        ({"segments": list("xyz"), "variants": [str(n) for n in range(1000)]}, "segments"),
        ({"ends_at": "2020-01-01T00:00:00Z"}, "ends_at"),
        ({"ends_at": "2030-01-01T00:00:00"}, "ends_at"),
    ],
)
def test_settings_that_make_no_sense_are_refused(service, fields, field):
    assert refusal(service, "/admin/experiments", {"name": "x", "variants": ["a", "b"]} | fields) == (
        422,
        field,
    )


def test_a_window_too_short_for_the_slower_of_two_equals_makes_no_winner(service):
    service.create(policy="uniform", window_seconds=10, auto_conclude=True)
    decisions = [each for _ in range(3) for each in service.choose_many(1000)][::3]
    slow = [each for each in decisions if each["variant"] == "b"][::2]
    service.reward_many([each for each in decisions if each not in slow])
    service.clock.advance(20)
    service.reward_many(slow)
    report = service.report()
    assert (report["verdict"]["winner"], report["verdict"]["contenders"], report["state"]) == (
        None,
        ["a"],
        "running",
    )
    assert "Lengthen `window_seconds`" in report["verdict"]["message"]
    service.patch(window_seconds=30)
    service.clock.advance(20)
    assert service.report()["verdict"]["contenders"] == ["a", "b"]
