"""The advice and health checks of a slot whose items come and go, and of tests that only look like one."""

from random import Random

import pytest

DAY = 86_400


def replace_item(service, number, live=3, how=None):
    gone = {"name": f"item-{number}"} | (how or {"retired": True})
    service.patch(variants=[gone, f"item-{number + live}"])


def create_slot(service, **fields):
    service.create(variants=["item-0", "item-1", "item-2"], **fields)


def unavailable(service):
    return next((each for each in service.report()["health"] if each["check"] == "unavailable"), None)


def test_a_slot_is_healthy_past_its_window_and_is_told_to_keep_running(service):
    create_slot(service)
    luck, actions, gains = Random(0), [], []
    for day in range(11):
        decisions = service.choose_many(400)
        service.clock.advance(60)
        rates = {f"item-{number}": 0.05 if number % 3 else 0.3 for number in range(day, day + 3)}
        service.reward_many([each for each in decisions if luck.random() < rates[each["variant"]]])
        gains.append(sum(rates[each["variant"]] - sum(rates.values()) / 3 for each in decisions))
        service.clock.advance(DAY - 60)
        report = service.report()
        assert [check for check in report["health"] if not check["ok"]] == []
        actions.append(report["recommendation"]["action"])
        replace_item(service, day)
    assert actions == ["wait"] * 3 + ["keep_running"] * 8
    assert report["recommendation"]["days_left"] is None
    low, high = report["gain"]["interval"]
    assert low < sum(gains[: report["verdict"]["matured_trials"] // 400]) < high


def test_a_proven_item_is_shipped_only_once_the_slot_has_come_to_rest(service):
    create_slot(service, policy="uniform", window_seconds=60)
    for day in range(3):
        service.clock.advance(DAY)
        replace_item(service, day)
    decisions = service.choose_many(1000)
    service.reward_many(decisions[::20] + [each for each in decisions if each["variant"] == "item-4"][::2])
    service.clock.advance(3 * DAY)
    assert (service.report()["verdict"]["winner"], service.advice()) == ("item-4", ("keep_running", None))
    service.clock.advance(2 * DAY)
    assert service.advice() == ("ship", "item-4")


@pytest.mark.parametrize("pauses, adds", [((DAY, DAY, DAY), False), ((DAY, 1, 9 * DAY), True)])
def test_dropping_losers_or_mending_variants_twice_makes_no_slot(service, pauses, adds):
    service.create(variants=list("abcde"))
    for name, pause in zip("abc", pauses, strict=True):
        service.clock.advance(pause)
        service.patch(variants=[{"name": name, "retired": True}, *[f"{name}2"] * adds])
    service.clock.advance(3600)
    assert service.advice() == ("wait", None)


@pytest.mark.parametrize("how", [{"retired": True}, {"enabled": False}])
def test_returning_users_of_a_slot_fail_a_check_until_no_id_is_sent(service, how):
    create_slot(service)
    for day in range(3):
        service.choose_many(100, users="u")
        service.choose_many(200, users=f"day{day}-")  # most visitors never return
        service.drain()
        replace_item(service, day, how=how)
    assert {each["reason"] for each in service.choose_many(100, users="u")} == {"unavailable"}
    service.choose_many(100, users="u")
    check = unavailable(service)
    assert (check["ok"], check["is_serious"]) == (False, False) and "no `user_id`" in check["message"]
    service.choose_many(1000)
    assert service.failing_checks() == []


def test_the_check_ends_with_the_experiment(service):
    create_slot(service)
    service.choose_many(300, users="u")
    replace_item(service, 0)
    service.choose_many(300, users="u")
    assert not unavailable(service)["ok"]
    service.patch(state="concluded", winner="item-1")
    assert unavailable(service) is None


def test_items_that_come_and_go_by_eligible_fail_the_check_too(service):
    create_slot(service)
    service.choose_many(100, users="u", eligible=["item-0", "item-1"])
    service.choose_many(100, users="u", eligible=["item-1", "item-2"])
    assert service.failing_checks() == ["unavailable"]


def test_a_test_that_has_lost_its_busiest_variant_passes_and_gets_its_verdict(service):
    variants = ["a", "b", {"name": "c", "weight": 4}]
    service.create(variants=variants, policy="uniform", window_seconds=60)
    decisions = service.choose_many(1000, users="u")
    service.reward_many(decisions[::20] + [each for each in decisions if each["variant"] == "b"][::2])
    service.patch(variants=[{"name": "c", "enabled": False}])
    service.clock.advance(61)
    for _ in range(3):
        service.choose_many(1000, users="u")
        service.drain()
    assert unavailable(service)["message"].startswith("6")
    assert (service.failing_checks(), service.advice()) == ([], ("ship", "b"))


@pytest.mark.parametrize("count", [20, 50])
def test_late_rewards_fail_their_check_though_the_items_have_retired_by_then(service, count):
    create_slot(service, window_seconds=4 * DAY)
    slow = []
    for day in range(8):
        decisions = service.choose_many(100)
        service.reward_many(decisions[:count])
        slow.append(decisions[-count:])
        service.clock.advance(DAY + 1)
        replace_item(service, day)
        if day >= 3:
            service.reward_many(slow.pop(0))
    assert service.failing_checks() == ["late_rewards"]
    assert service.advice() == ("keep_running", None)
    service.patch(window_seconds=5 * DAY)
    assert service.failing_checks() == []


def test_the_base_rate_has_no_point_for_days_whose_items_have_all_retired(service):
    create_slot(service)
    for day in range(5):
        service.reward_many(service.choose_many(1000 if day > 1 else 100)[::2])
        service.clock.advance(DAY)
        service.drain()
        for number in range(3 * (day == 1)):
            replace_item(service, number)
    assert [point["rate"] for point in service.report()["base_rate"]] == pytest.approx([0.5] * 3, abs=0.01)
