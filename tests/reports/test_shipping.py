"""Nothing advises or ships a variant that a guardrail has caught, cannot see, or has not judged."""

import json
import re

import numpy as np
import pytest

from tests.support.pages import Inputs, page_of, words
from tests.support.traffic import play
from whicharm.model.clock import to_datetime

DAY = 86_400
CLICKS = {"a": 0.1, "b": 0.3}
HARMLESS, HARMFUL, SILENT = {"a": 0.05, "b": 0.05}, {"a": 0.02, "b": 0.4}, {"a": 0, "b": 0}
WAIT, FIX, SHIP = ("wait", None), ("fix_setup", None), ("ship", "b")

SET_UPS = {
    "default": {},
    "uniform": {"policy": "uniform"},
    "decide": {"goal": "decide"},
    "planned": {"policy": "uniform", "planned_trials": 1500},
    "segments": {"segments": ["phone", "desktop"]},
    "features": {"features": ["device"]},
    "lower": {"direction": "lower"},
    "amounts": {"reward_range": [0, 100]},
}


def refunds(**fields):
    return [{"name": "refund", "direction": "lower", "guardrail": True} | fields]


def guarded(service, window=10, **fields):
    service.create(
        **{"policy": "uniform", "window_seconds": 4} | fields, metrics=refunds(window_seconds=window)
    )


def visit(service, count, refund, seed=0, clicks=CLICKS, experiment="test", set_up="default"):
    """`b` is the better on the main metric."""
    if set_up == "lower":
        clicks = {"a": clicks["b"], "b": clicks["a"]}
    reward = 40 if set_up == "amounts" else 1
    for part, device in enumerate(["phone", "desktop"] * (count // 200)):
        fields = {"segments": {"segment": device}, "features": {"context": {"device": device}}}.get(
            set_up, {}
        )
        play(service, clicks, 100, [seed, part], experiment, reward, metrics={"refund": refund}, **fields)


def after(service, seconds, name="test"):
    service.clock.advance(seconds)
    return service.advice(name)


def message(service):
    return service.report()["recommendation"]["message"]


def winner(service, name="test"):
    service.drain()
    return service.ok("GET", f"/admin/experiments/{name}")["winner"]


def end_now(service, name="test"):
    service.patch(name, ends_at=to_datetime(service.clock() + 1).isoformat())
    service.clock.advance(0.002)
    return winner(service, name)


def reason(service):
    return service.read("changes")["changes"][-1]["reason"]


def preselected(service, name="test"):
    return Inputs(page_of(service, f"/experiments/{name}/conclude")).values.get("winner")


def listen(service):
    """Has webhooks written, and returns a function that lists the advice in them."""
    service.sql(f"INSERT INTO receivers VALUES ('receiver', {service.clock()})")

    def announced():
        service.drain()
        sent = [json.loads(body) for (body,) in service.sql("SELECT body FROM outbox ORDER BY created_at_ms")]
        return [
            (each["data"]["action"], each["data"]["variant"]) for each in sent if "action" in each["data"]
        ]

    return announced


def send_zero(service, variant=None):
    decision = next(each for each in service.choose_many(40) if variant in (None, each["variant"]))
    assert service.reward(decision, metric="refund", reward=0) == "counted"


class TestUnjudged:
    @pytest.mark.parametrize("set_up", SET_UPS)
    @pytest.mark.parametrize(("refund", "concluded_on"), [(HARMFUL, None), (HARMLESS, "b")])
    def test_auto_conclude_waits_for_a_longer_window(self, service, set_up, refund, concluded_on):
        service.create(
            window_seconds=4, auto_conclude=True, metrics=refunds(window_seconds=30), **SET_UPS[set_up]
        )
        visit(service, 2000, refund, set_up=set_up)
        assert after(service, 5) == WAIT
        assert (service.report()["verdict"]["winner"], winner(service)) == ("b", None)
        service.clock.advance(26)
        assert (winner(service), service.column("enabled")[1]) == (concluded_on, bool(concluded_on))

    @pytest.mark.parametrize(("rate", "concluded_on"), [(0.4, None), (0.02, "b")])
    def test_refunds_at_the_end_of_their_window_are_waited_for_under_steady_traffic(
        self, service, rate, concluded_on
    ):
        guarded(service, 30, auto_conclude=True)
        rng, batches = np.random.default_rng(0), []
        for second in range(50):
            batches.append(service.choose_many(50))
            service.reward_many([each for each in batches[-1] if rng.random() < CLICKS[each["variant"]]])
            if second >= 29:
                rates = {"a": 0.02, "b": rate}
                due = [each for each in batches[-30] if rng.random() < rates.get(each["variant"], 0)]
                service.reward_many(due, metric="refund")
            service.clock.advance(1)
            if winner(service):
                break
        assert (winner(service), service.column("enabled")[1]) == (concluded_on, bool(concluded_on))
        assert second > 33

    def test_the_first_few_judged_trials_are_not_enough_for_a_lead_that_took_many(self, service):
        guarded(service, 100)
        clicks = {"a": 0.2, "b": 0.25}
        visit(service, 400, HARMLESS, clicks=clicks)
        service.clock.advance(50)
        visit(service, 8000, HARMLESS, 1, clicks)
        assert after(service, 51) == WAIT
        assert service.report()["metrics"][0]["matured_trials"] == 400
        assert after(service, 50) == SHIP

    def test_safe_to_ship_waits_too_and_the_wait_is_foretold(self, service):
        service.create(policy="uniform", tolerated_loss=0.01, metrics=refunds(window_seconds=30 * DAY))
        visit(service, 2000, HARMLESS, clicks={"a": 0.2, "b": 0.23})
        assert after(service, 8 * DAY) == WAIT
        said = service.report()["recommendation"]
        assert "“refund”" in said["message"] and said["days_left"] == pytest.approx(22, abs=0.1)
        assert after(service, 22.1 * DAY) == ("safe_to_ship", "b")

    def test_a_guardrail_that_is_added_or_widened_is_waited_for(self, service):
        service.create(policy="uniform", window_seconds=4)
        play(service, CLICKS, 3000)
        assert after(service, 5) == SHIP
        service.patch(metrics=refunds())
        assert after(service, 60) == WAIT
        visit(service, 1000, HARMLESS)
        assert after(service, 5) == SHIP
        service.patch(metrics=[{"name": "refund", "window_seconds": 60}])
        assert after(service, 1) == WAIT
        assert after(service, 60) == SHIP

    def test_a_webhook_advises_shipping_once_the_guardrail_has_judged(self, service):
        announced = listen(service)
        guarded(service, 30)
        visit(service, 1000, HARMLESS)
        service.clock.advance(20)
        assert announced() == []
        service.clock.advance(11)
        assert announced() == [SHIP]

    def test_the_control_needs_no_judging(self, service):
        guarded(service, 30, auto_conclude=True)
        visit(service, 1000, HARMLESS, clicks={"a": 0.3, "b": 0.1})
        service.clock.advance(5)
        assert winner(service) == "a"


class TestBlind:
    @pytest.mark.parametrize("direction", ["lower", "higher"])
    def test_events_that_never_come_until_one_reward_of_0(self, service, direction):
        service.create(auto_conclude=True, metrics=refunds(direction=direction, guardrail={"tolerance": 0.5}))
        visit(service, 2000, SILENT)
        assert (after(service, 6.9 * DAY), service.failing_checks()) == (WAIT, [])
        assert (after(service, 0.2 * DAY), service.failing_checks()) == (FIX, ["metric_rewards"])
        assert "“refund”" in message(service) and "one reward of 0" in message(service)
        assert (service.report()["metrics"][0]["cleared"], winner(service)) == ([], None)
        send_zero(service)
        service.clock.advance(31)
        assert (winner(service), service.failing_checks()) == ("b", [])

    def test_before_they_are_overdue_there_is_no_alarm_and_no_shipping(self, service):
        guarded(service)
        visit(service, 400, SILENT, clicks={"a": 0.1, "b": 0.6})
        assert (after(service, 11), service.failing_checks()) == (WAIT, [])
        assert "one reward of 0" in message(service)
        send_zero(service)
        assert service.advice() == SHIP

    @pytest.mark.parametrize("set_up", ["default", "uniform", "segments", "features"])
    @pytest.mark.parametrize("broken", ["ab", "b", "a"])
    def test_events_that_stop_midway(self, service, broken, set_up):
        service.create(metrics=refunds(guardrail={"tolerance": 5}), **SET_UPS[set_up])
        visit(service, 2000, {"a": 0.1, "b": 0.1}, set_up=set_up)
        assert after(service, 7.1 * DAY) == SHIP
        visit(service, 2000, {name: 0.1 * (name not in broken) for name in "ab"}, 1, set_up=set_up)
        assert after(service, 60) == FIX
        assert "stopped" in message(service) and (f"of “{broken}”" in message(service)) == (broken != "ab")
        assert service.report()["metrics"][0]["cleared"] == []
        visit(service, 400, {"a": 0.1, "b": 0.1}, 2, set_up=set_up)
        assert after(service, 60) == SHIP

    def test_events_that_never_come_for_one_variant_need_a_zero_of_its_own(self, service):
        guarded(service)
        visit(service, 2000, {"a": 0.05, "b": 0})
        assert (after(service, 11), service.report()["metrics"][0]["cleared"]) == (FIX, [])
        assert "for “b”" in message(service)
        send_zero(service, "a")
        assert service.advice() == FIX
        send_zero(service, "b")
        assert (service.advice(), service.report()["metrics"][0]["cleared"]) == (SHIP, ["b"])

    @pytest.mark.storage
    def test_events_that_have_truly_ended_take_one_zero_from_within_the_silence(self, service):
        guarded(service)
        for _ in range(10):
            decisions = service.choose_many(100)
            service.reward_many(decisions[:10], metric="refund", reward=1)
            service.reward_many(decisions[10:], metric="refund", reward=0)
            service.clock.advance(0.01)
        visit(service, 2000, SILENT)
        assert after(service, 11) == FIX
        send_zero(service)
        visit(service, 2000, SILENT, 1)
        assert after(service, 11) == SHIP

    @pytest.mark.parametrize("count", [3, 100])
    def test_events_that_all_come_late_until_the_window_is_widened(self, service, count):
        guarded(service)
        decisions = service.choose_many(1000)
        service.reward_many([each for each in decisions if each["variant"] == "b"][::2])
        service.clock.advance(11)
        assert set(service.reward_many(decisions[:count], metric="refund")) == {"late"}
        assert service.advice() == FIX and "came too late" in message(service)
        service.patch(metrics=[{"name": "refund", "window_seconds": 20}])
        assert after(service, 10) == SHIP

    def test_amounts_in_the_wrong_unit(self, service):
        service.create(
            window_seconds=4, metrics=refunds(reward_range=[0, 100], missing_reward=0, clip_rewards=True)
        )
        service.reward_many(service.choose_many(100)[:20], metric="refund", reward=4000)
        assert service.advice() == FIX

    def test_a_surge_in_one_variant_is_no_silence_of_the_other(self, service):
        service.create(policy="uniform", metrics=refunds(guardrail={"tolerance": 10}))
        visit(service, 2000, {"a": 0.01, "b": 0.01})
        visit(service, 200, {"a": 0, "b": 0.9}, 1)
        assert (after(service, 60), service.failing_checks()) == (WAIT, [])

    def test_a_variant_whose_events_are_slower_has_not_stopped(self, service):
        service.create(policy="uniform", metrics=refunds())
        batches = []
        for day in range(10):
            batches.append(service.choose_many(600))
            for variant, delay in (("a", 0), ("b", 3)):
                own = (
                    [each for each in batches[day - delay] if each["variant"] == variant]
                    if day >= delay
                    else []
                )
                service.reward_many(own[::5], metric="refund")
            service.reward_many(batches[-1][::10])
            service.clock.advance(DAY)
            assert service.failing_checks() == []


class TestCaught:
    @pytest.fixture(autouse=True)
    def enabled_again(self, service):
        self.announced = listen(service)
        guarded(service, variants=["a", "b", "c"])
        visit(service, 2000, HARMFUL | {"c": 0.02}, clicks=CLICKS | {"c": 0.1})
        service.clock.advance(11)
        assert service.column("enabled") == [True, False, True]
        service.patch(variants=[{"name": "b", "enabled": True}], auto_conclude=True)

    def test_it_is_never_advised(self, service):
        assert (service.report()["verdict"]["winner"], service.advice()) == ("b", WAIT)
        assert message(service).startswith("Do not ship “b”: a guardrail has shown that it harms “refund”")
        assert preselected(service) == "a" and "b" not in dict(self.announced()).values()
        assert "“b” did better, but may not be shipped" in words(
            page_of(service, "/experiments/test/conclude")
        )
        assert 'class="badge good"' not in page_of(service, "/") and 'good">winner' not in page_of(service)
        assert "Guardrail overruled" in page_of(service, "/")
        assert not re.search("(Ship|Give everyone) “b”", words(page_of(service)))
        assert end_now(service) == "a"
        assert "harms “refund”" in reason(service) and "harms “refund”" in message(service)

    def test_nor_as_the_control(self, service):
        service.patch(variants=[{"name": "a", "enabled": False}])
        assert (service.advice(), preselected(service), end_now(service)) == (WAIT, "c", "c")

    def test_removing_the_guardrail_lifts_that(self, service):
        service.patch(metrics=[{"name": "refund", "guardrail": False}])
        assert winner(service) == "b"


class TestEndsAt:
    @pytest.mark.parametrize("kind", ["single", "duel"])
    @pytest.mark.parametrize(("state", "concluded_on"), [("paused", "a"), ("running", "b")])
    def test_a_paused_test_ends_on_the_control(self, service, kind, state, concluded_on):
        service.create(kind=kind, policy="uniform", window_seconds=4)
        if kind == "duel":
            service.reward_many(service.choose_many(300), preferred="b")
        else:
            play(service, CLICKS, 1000)
        service.patch(state=state)
        assert after(service, 5) == SHIP
        assert end_now(service) == concluded_on

    @pytest.mark.parametrize(
        ("refund", "days", "concluded_on", "why"),
        [
            (HARMLESS, 8, "b", "was proven best"),
            (HARMLESS, 6, "a", "too few of its visitors have had time"),
            (SILENT, 8, "a", "a failed check"),
            ({"a": 0.05, "b": 0.085}, 8, "a", "looks worse"),
        ],
    )
    def test_it_ships_past_no_guardrail(self, service, refund, days, concluded_on, why):
        service.create(policy="uniform", metrics=refunds())
        visit(service, 1400, refund)
        service.clock.advance(days * DAY)
        assert (preselected(service), end_now(service)) == (concluded_on, concluded_on)
        assert why in reason(service) and service.report()["metrics"][0]["harmed"] == []

    @pytest.mark.parametrize(("tolerance", "concluded_on"), [(0.1, "a"), (2, "b")])
    def test_harm_in_open_windows_counts_in_amounts_too(self, service, tolerance, concluded_on):
        service.create(
            policy="uniform",
            metrics=refunds(reward_range=[0, 1e6], missing_reward=0, guardrail={"tolerance": tolerance}),
        )
        for amounts, days in (({"a": 20, "b": 20}, 7.1), ({"a": 20, "b": 50}, 0.1)):
            decisions = service.choose_many(1000)
            for variant, amount in amounts.items():
                own = [each for each in decisions if each["variant"] == variant]
                service.reward_many(own[:: 10 if variant == "a" else 2])
                service.reward_many(own[::5], metric="refund", reward=amount)
            service.clock.advance(days * DAY)
        assert end_now(service) == concluded_on

    def test_it_ships_past_no_failed_check_of_the_main_metric(self, service):
        service.create(policy="uniform", window_seconds=4)
        play(service, CLICKS, 1000)
        play(service, SILENT, 3000)
        assert (after(service, 5), end_now(service)) == (FIX, "a")


def test_no_mixture_of_states_ships_a_variant_that_is_unjudged_blind_or_caught(service):
    rng, shipped = np.random.default_rng(0), 0
    troubles = {
        "none": (HARMLESS, HARMLESS),
        "unjudged": (HARMLESS, HARMLESS),
        "added": (HARMLESS, HARMLESS),
        "never": (SILENT, SILENT),
        "never for b": [{"a": 0.2, "b": 0}] * 2,
        "stopped": ({"a": 0.2, "b": 0.2}, SILENT),
        "stopped for b": ({"a": 0.2, "b": 0.2}, {"a": 0.2, "b": 0}),
        "caught": (HARMFUL, HARMFUL),
    }
    for seed, trouble in enumerate([*troubles, "none"] * 2):
        name, set_up = f"test{seed}", str(rng.choice(list(SET_UPS)))
        window, is_paused = int(rng.choice([10, 7 * DAY])), rng.random() < 0.25
        metrics = refunds(
            window_seconds=window * (3 if trouble == "unjudged" else 1), guardrail={"tolerance": 0.5}
        )
        service.create(
            name,
            window_seconds=window,
            metrics=metrics,
            tolerated_loss=rng.choice([0, 0.5]),
            **SET_UPS[set_up],
        )
        for half, refund in enumerate(troubles[trouble]):
            visit(service, 800, refund, 2 * seed + half, experiment=name, set_up=set_up)
        if trouble == "added":
            service.patch(name, metrics=refunds(name="error"))
        service.clock.advance(window + 1)
        service.drain()
        state = "paused" if is_paused else "running"
        service.patch(name, variants=[{"name": "b", "enabled": True}], state=state)
        advised = service.advice(name)[1], preselected(service, name)
        service.patch(name, auto_conclude=bool(rng.integers(2)))
        ended_on = winner(service, name) or end_now(service, name)
        case = trouble, set_up, window, state
        if trouble == "none":
            assert (*advised, ended_on) == ("b", "b", "a" if is_paused else "b"), case
            shipped += not is_paused
        else:
            assert "b" not in advised and ended_on == "a", case
    assert shipped >= 2
