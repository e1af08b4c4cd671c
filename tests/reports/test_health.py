import numpy as np
import pytest

from tests.support.traffic import play
from whicharm.model.requests import PLACEHOLDERS

DAY = 86_400


def of(variant, decisions):
    return [each for each in decisions if each["variant"] == variant]


def test_health_notices_cached_decisions_and_late_rewards(service):
    service.create(window_seconds=10)
    decisions = service.choose_many(100, users="u")
    for _ in range(30):
        service.reward(experiment="test", user_id="u0")
    service.reward_many([decisions[1]] * 30)
    assert service.failing_checks() == []
    service.reward_many([service.choose()] * 30)
    assert (service.failing_checks(), service.advice()) == (["duplicate_rewards"], ("wait", None))
    service.clock.advance(11)
    service.reward_many(decisions[2:40])
    assert service.failing_checks() == ["late_rewards", "duplicate_rewards"]
    assert service.advice() == ("fix_setup", None)


def test_health_notices_traffic_that_strays_from_its_probabilities(service):
    service.create()
    play(service, {"a": 0.2, "b": 0.2}, 3000)
    assert service.failing_checks() == []
    service.sql("UPDATE all_totals SET trials = trials + 300 WHERE variant = 0")
    assert (service.failing_checks(), service.advice()) == (["allocation_match"], ("fix_setup", None))


def test_no_alarm_comes_until_rewards_are_overdue(service):
    service.create()
    play(service, {"a": 0, "b": 0}, 1200)
    service.clock.advance(6.9 * DAY)
    assert (service.failing_checks(), service.advice()) == ([], ("wait", None))
    service.clock.advance(0.2 * DAY)
    assert (service.failing_checks(), service.advice()) == (["no_rewards"], ("fix_setup", None))


def test_rewards_in_the_wrong_unit_hold_back_a_conclusion_until_the_range_is_widened(service):
    fields = {"reward_range": [0, 500], "clip_rewards": True, "auto_conclude": True}
    service.create(policy="uniform", window_seconds=10, **fields)
    for _ in range(4):
        decisions = service.choose_many(1000)
        service.reward_many(of("a", decisions)[::10], reward=9000)
        service.reward_many(of("b", decisions)[::5], reward=3000)
    service.clock.advance(11)
    report = service.report()
    assert (report["verdict"]["winner"], report["state"]) == ("b", "running")
    assert (service.failing_checks(), service.advice()) == (["capped_rewards"], ("fix_setup", None))
    assert "cents" in report["recommendation"]["message"]
    service.patch(reward_range=[0, 10_000])
    assert service.failing_checks() == []
    assert service.report()["verdict"]["leader"] == "a"


def test_some_capped_rewards_only_warn(service):
    service.create(reward_range=[0, 500], clip_rewards=True)
    decisions = service.choose_many(100)
    service.reward_many(decisions[:70], reward=50)
    service.reward_many(decisions[70:], reward=600)
    assert (service.failing_checks(), service.advice()) == (["capped_rewards"], ("wait", None))


@pytest.mark.parametrize("variants", [2, 20])
def test_one_variants_late_refunds_are_noticed(service, variants):
    names = [f"v{number}" for number in range(variants)]
    service.create(
        variants=names, policy="uniform", aggregate="sum", reward_range=[-99, 99], window_seconds=10
    )
    decisions = service.choose_many(1000)
    service.reward_many(decisions, reward=50, event_id="order")
    service.clock.advance(11)
    assert set(service.reward_many(of("v1", decisions), reward=-50, event_id="refund")) == {"late"}
    assert (service.failing_checks(), service.advice()) == (["late_rewards"], ("fix_setup", None))
    assert "for “v1”" in service.report()["recommendation"]["message"]


def test_rewards_that_stop_are_noticed_and_auto_conclude_goes_on_once_they_are_back(service):
    service.create(policy="uniform", window_seconds=600, auto_conclude=True)
    play(service, {"a": 0.02, "b": 0.1}, 4000)
    play(service, {"a": 0, "b": 0}, 10_000, batch=500)
    service.clock.advance(1)
    assert (service.failing_checks(), service.advice()) == (["stopped_rewards"], ("fix_setup", None))
    service.clock.advance(600)
    assert (service.report()["verdict"]["winner"], service.report()["state"]) == ("b", "running")
    play(service, {"a": 0.02, "b": 0.1}, 200)
    service.clock.advance(31)
    assert (service.failing_checks(), service.report()["state"]) == ([], "concluded")


def test_rewards_that_are_uploaded_each_night_have_not_stopped(service):
    service.create()
    rng = np.random.default_rng(0)
    for _ in range(4):
        decisions = []
        for _ in range(12):
            decisions += service.choose_many(300)
            service.clock.advance(2 * 3600)
            assert service.failing_checks() == []
        service.reward_many([each for each in decisions if rng.random() < 0.2])


@pytest.mark.storage
def test_placeholder_ids_are_excluded_and_only_warn(service):
    service.create()
    for user_id in PLACEHOLDERS:
        assert {each["reason"] for each in service.choose_many(3, user_id=user_id)} == {"excluded"}
        assert service.reward(experiment="test", user_id=user_id) == "not_enrolled"
    assert service.choose(user_id="nullable")["reason"] == "policy"
    assert (service.failing_checks(), service.advice()) == (["placeholder_ids"], ("wait", None))
    assert service.report()["health"][-1]["message"].startswith(f"{3 * len(PLACEHOLDERS)} choices")
    assert service.report()["trials"] == 1


def test_a_stored_placeholder_is_served_to_nobody_and_can_be_erased(service):
    service.create()
    service.choose(user_id="u")
    service.drain()
    service.sql("UPDATE trials SET user_id = 'undefined'")
    service.restore_redis({})
    service.drain()
    assert service.choose(user_id="undefined")["reason"] == "excluded"
    assert service.reward(experiment="test", user_id="undefined") == "not_enrolled"
    service.ok("POST", "/admin/erasures", {"user_id": "undefined"})
    assert [row["user_id"] for row in service.history()] == [None]
    assert service.audit().faults == []


def test_a_further_metrics_faults_only_warn(service):
    service.create(metrics=[{"name": "revenue", "reward_range": [0, 500], "clip_rewards": True}])
    service.reward_many(service.choose_many(50), metric="revenue", reward=9000)
    assert (service.failing_checks(), service.advice()) == (["metric_rewards"], ("wait", None))


def test_the_report_counts_each_status_also_after_a_rebuild(service):
    service.create(window_seconds=10, metrics=["other"])
    first, second = service.choose_many(2, users="u")
    sent = [
        *service.reward_many([first, first, service.choose(force="a")]),
        service.reward(first, metric="other"),
        *(service.reward(experiment="test", user_id=user) for user in ("u0", "stranger", "another")),
        service.reward(second, occurred_at="2020-01-01T00:00:00Z"),
    ]
    service.clock.advance(11)
    sent.append(service.reward(second))
    wanted = {"counted": 2, "duplicate": 2, "late": 1, "ignored": 2, "not_enrolled": 2}
    assert service.report()["reward_statuses"] == {status: sent.count(status) for status in sent} == wanted
    service.restore_redis({})
    assert service.report()["reward_statuses"] == wanted


def test_rewards_have_not_stopped_when_traffic_moves_to_a_variant_without_any(service):
    service.create(variants=["a", "b", "c"], policy="uniform", direction="lower", window_seconds=10)
    play(service, {"a": 0, "b": 0, "c": 0.3}, 2000)
    service.patch(variants=[{"name": "c", "enabled": False}])
    play(service, {"a": 0, "b": 0}, 5000, batch=500)
    service.clock.advance(11)
    assert service.failing_checks() == []


def test_having_no_errors_only_warns(service):
    service.create(direction="lower", window_seconds=10)
    service.choose_many(600)
    service.clock.advance(11)
    assert (service.failing_checks(), service.advice()) == (["no_rewards"], ("wait", None))


def test_counted_rewards_are_not_counted_again_after_redis_is_restored(service):
    service.create()
    decisions = service.choose_many(30)
    service.drain()
    service.reward_many(decisions[:20])
    backup = service.redis_contents()
    service.reward_many(decisions[20:])
    service.drain()
    service.restore_redis(backup)
    assert service.report()["reward_statuses"]["counted"] == 30
