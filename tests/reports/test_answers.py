"""What a team is told in the cases that it meets, with default settings wherever the case allows."""

import re

import numpy as np
import pytest

from tests.reports.reading import DAY, HOUR, clicks, failing, listen, read, said, send, visit
from whicharm.model.clock import to_datetime

WEEK = 7 * DAY + 60
ERRORS = [{"name": "error", "direction": "lower", "guardrail": True}]
EVEN = clicks(a=0.1, b=0.1, c=0.1)


def revenue(variant, rng):
    return rng.uniform(5, 30) * (1 if variant == "a" else 2) if rng.random() < 0.2 else None


def end_now(service):
    service.patch(ends_at=to_datetime(service.clock() + 1).isoformat())
    read(service, 1)
    return service.ok("GET", "/admin/experiments/test")["winner"]


class TestGuardrails:
    @pytest.mark.parametrize("past", ["none", "others", "trickle", "sound trickle"])
    def test_60_percent_errors_are_stopped_and_announced_within_a_minute(self, service, past):
        sent, bad = listen(service), "c" if past == "others" else "b"
        errors = {"error": clicks(**{"a": 0.01, "b": 0.01} | {bad: 0.6})}
        service.create(metrics=ERRORS)
        for week in range(3 * (past != "none")):
            earlier = {"error": clicks(a=0.01, b=0.01)} if past == "sound trickle" else errors
            visit(service, 1000 if past == "others" else 10, EVEN, week, metrics=earlier)
            assert all(each["enabled"] for each in read(service, WEEK)["variants"])
        if past == "others":
            service.patch(variants=["c"])
        for seconds in range(0, 60, 5):
            visit(service, 100, EVEN, 10 + seconds, metrics=errors)
            service.clock.advance(5)
            service.drain()
            if sent("guardrail_tripped"):
                break
        report, (tripped,) = read(service), sent("guardrail_tripped")
        assert tripped["data"] == {"experiment": "test", "metric": "error", "variant": bad, "disabled": True}
        assert report["metrics"][0]["harmed"] == [bad] and f"“error” stopped “{bad}”" in said(report)[2]
        assert bad not in {each["variant"] for each in service.choose_many(50)}

    def test_a_stop_that_the_whole_window_does_not_bear_out_is_retracted(self, service):
        sent = listen(service)
        service.create(metrics=ERRORS)
        decisions = service.choose_many(600)
        a, b = ([(each["decision_id"], 1) for each in decisions if each["variant"] == name] for name in "ab")
        send(service, b[::2], "error")
        send(service, a[::7] + b[::7])
        assert re.fullmatch(
            "Keep “a”: it is the only enabled variant. The guardrail “error” stopped “b”, which was worse"
            r" than “a” by at least \d+ points on it. End the test, or add a variant.",
            said(read(service, 30))[2],
        )
        service.clock.advance(3 * DAY)
        send(service, a[::2], "error")
        assert (read(service, DAY)["metrics"][0]["harmed"], sent("guardrail_retracted")) == (["b"], [])
        report, (retracted,) = read(service, 3 * DAY), sent("guardrail_retracted")
        assert (report["metrics"][0]["harmed"], report["metrics"][0]["retracted"]) == ([], ["b"])
        assert all(each.endswith("You can enable it again.") for each in (retracted["text"], said(report)[2]))
        service.patch(variants=[{"name": "b", "enabled": True}])
        assert "guardrail" not in said(read(service, 60))[2] and len(sent("guardrail_tripped")) == 1

    def test_one_added_later_is_waited_for_and_the_wait_is_foretold(self, service):
        service.create(policy="uniform")
        visit(service, 1000, clicks(a=0.1, b=0.3))
        assert said(read(service, WEEK))[0] == "ship"
        service.patch(metrics=ERRORS)
        assert "It cannot be shipped yet" in said(read(service, 1))[2]
        visit(service, 1000, clicks(a=0.1, b=0.3), 1, metrics={"error": EVEN})
        assert read(service, DAY)["recommendation"]["days_left"] == pytest.approx(6, abs=0.1)
        assert said(read(service, 6.01 * DAY))[:2] == ("ship", "b")

    def test_a_range_that_holds_up_a_stop_is_named(self, service):
        service.create(metrics=[ERRORS[0] | {"aggregate": "sum", "reward_range": [0, 1e9]}])
        visit(service, 2000, EVEN, metrics={"error": revenue})
        assert "the guardrail “error” must allow for" in failing(read(service, HOUR))["reward_range"]
        service.patch(metrics=[{"name": "error", "reward_range": [0, 100]}])
        report = read(service, 1)
        assert (report["metrics"][0]["harmed"], failing(report)) == (["b"], {})


class TestLift:
    def test_it_is_there_in_the_first_hour_and_a_winner_takes_the_window(self, service):
        service.create(policy="uniform")
        visit(service, 4000, clicks(a=0.05, b=0.1))
        report = read(service, HOUR)
        low, high = report["variants"][1]["lift_interval"]
        assert 0 < low < 1 < high and HOUR / 2 < report["verdict"]["horizon_seconds"] <= HOUR
        assert re.match(r"Wait: “b” is ahead of “a” by at least \d+% so far. That is not", said(report)[2])
        assert report["recommendation"]["days_left"] == pytest.approx(7 - 1 / 24, abs=0.01)
        report = read(service, 7 * DAY)
        assert re.fullmatch(
            r"Ship “b”: it is proven better than “a” by at least [\d.]+%."
            r" On “reward”, it is most likely [\d.]+% better.",
            said(report)[2],
        )
        assert report["verdict"]["horizon_seconds"] == 7 * DAY

    def test_a_bandit_has_one_in_the_first_hour_too(self, service):
        service.create()
        for seed in range(6):
            visit(service, 500, clicks(a=0.05, b=0.1), seed)
            report = read(service, 600)
        low, high = report["variants"][1]["lift_interval"]
        assert low < 1 < high

    def test_revenue_in_a_generous_range_is_right_and_is_proven_once_that_is_narrowed(self, service):
        service.create(policy="uniform", reward_range=[0, 1e9])
        visit(service, 4000, revenue)
        wide = read(service, WEEK)
        assert [each["rate"] for each in wide["variants"]] == pytest.approx([3.5, 7], rel=0.2)
        assert said(wide)[:2] == ("safe_to_ship", "b") and failing(wide)["reward_range"] in said(wide)[2]
        service.patch(reward_range=[0, 100])
        narrow = read(service, 1)
        assert (said(narrow)[:2], failing(narrow)) == (("ship", "b"), {})
        assert narrow["variants"][1]["lift_interval"] == pytest.approx(wide["variants"][1]["lift_interval"])

    def test_ends_at_ships_the_better_revenue_in_a_generous_range(self, service):
        service.create(reward_range=[0, 1e9])
        visit(service, 4000, revenue)
        assert [each["rate"] for each in read(service, DAY)["variants"]] == pytest.approx([3.5, 7], rel=0.2)
        assert end_now(service) == "b"

    def test_a_constant_reward_gives_no_difference_and_no_leader(self, service):
        for name, reward in (("none", 0), ("some", 700)):
            service.create(name, reward_range=[0, 2000])
            visit(service, 600, lambda *_, reward=reward: reward, name=name)
            for wait in (HOUR, WEEK):
                report = read(service, wait, name)
                assert report["verdict"]["comparisons"][0]["difference"] == 0
                assert (report["verdict"]["leader"], report["recommendation"]["expected_loss"]) == (
                    None,
                    None,
                )
                assert "the rewards do not tell the variants apart" in said(report)[2]

    def test_a_slower_page_that_reports_less_loses_and_fails_a_check(self, service):
        def load_time(variant, rng):
            mean, reporting = (1100, 0.95) if variant == "a" else (1600, 0.4)
            return rng.normal(mean, 200) if rng.random() < reporting else None

        service.create(aggregate="mean", direction="lower", reward_range=[0, 5000])
        visit(service, 1000, load_time)
        report = read(service, WEEK)
        assert re.match(
            r"Keep “a”: it is proven better than “b”, which is worse by at least [23]\d%", said(report)[2]
        )
        assert list(failing(report)) == ["equal_reporting"]

    def test_rare_large_rewards_that_have_not_come_yet_make_no_winner(self, service):
        service.create(goal="decide", reward_range=[0, 20])
        visit(service, 400, lambda variant, rng: 0.4 if variant == "b" and rng.random() < 0.5 else None)
        assert read(service, WEEK)["verdict"]["winner"] is None


class TestMessage:
    def test_it_says_what_is_proven_and_which_variants_the_winner_is_best_among(self, service):
        service.create(variants=["a", "b", "c", "d"], policy="uniform")
        visit(service, 3000, clicks(a=0.1, b=0.31, c=0.3, d=0.6))
        assert "proven better than every other variant, and beats “a” by" in said(read(service, WEEK))[2]
        service.patch(variants=[{"name": "d", "enabled": False}])
        assert re.search(r"than “a” by at least \d+%, but not yet proven better than", said(read(service))[2])
        service.patch(variants=[{"name": "c", "enabled": False}])
        action, variant, message = said(read(service))
        assert (action, variant) == ("ship", "b")
        assert "only the best of those enabled: it is proven worse than “d”" in message

    @pytest.mark.parametrize(("best", "words"), [("b", "it is worse than “a” by"), ("a", "“b” is better by")])
    def test_it_names_a_further_metric_on_which_the_leader_loses(self, service, best, words):
        service.create(policy="uniform", metrics=[{"name": "revenue", "reward_range": [0, 100]}])
        halved = {"revenue": lambda variant, rng: revenue("a" if variant == best else "b", rng)}
        visit(service, 2000, clicks(**{"a": 0.1, "b": 0.1} | {best: 0.3}), metrics=halved)
        for wait, action in ((HOUR, "wait"), (WEEK, "ship")):
            advice = said(read(service, wait))
            assert advice[0] == action and f"But on “revenue”, {words}" in advice[2]

    @pytest.mark.parametrize("count", [10, 20])
    def test_further_metrics_share_one_error_rate(self, service, count):
        """One metric has a lead that would be proven if it were alone."""
        for name, metrics in (("alone", 1), ("among", count)):
            service.create(name, policy="uniform", metrics=[f"m{n}" for n in range(metrics)])
            drawn = service.choose_many(1000, name, defer=True)
            for variant, rewarded in (("a", 100), ("b", 152)):
                ids = [each["decision_id"] for each in drawn if each["variant"] == variant][:450]
                service.ok("POST", "/expose/batch", {"requests": [{"decision_id": each} for each in ids]})
                send(service, [(each, 1) for each in ids[:rewarded]], "m0")
            pairs = read(service, WEEK, name)["metrics"][0]["comparisons"]
            assert pairs[0]["beats"] == (pairs[0]["interval"][0] > 0) == (name == "alone")

    def test_variants_that_are_never_offered_together_are_not_compared_or_shipped(self, service):
        service.create()
        for name in "ab":
            visit(service, 500, clicks(a=0.05, b=0.15), eligible=[name])
        report = read(service, WEEK)
        assert "never been on offer together, so they cannot be compared" in said(report)[2]
        assert (report["variants"][1]["lift"], report["recommendation"]["days_left"]) == (None, None)
        assert end_now(service) == "a"

    def test_a_node_whose_clock_is_behind_every_trial_still_reports(self, service):
        service.create(policy="uniform", planned_trials=10_000)
        visit(service, 2000, EVEN)
        service.drain()
        service.clock.advance(-2 * HOUR)
        report = service.report()
        assert (report["trials"], report["recommendation"]["days_left"]) == (2000, None)

    def test_a_new_variant_is_not_said_to_be_apart_and_has_its_own_window_to_wait_for(self, service):
        service.create(policy="uniform")
        visit(service, 1000, clicks(a=0.1, b=0.3))
        read(service, 2 * WEEK)
        service.patch(variants=["c"])
        service.drain()
        service.choose(eligible=["a", "c"])
        drawn = service.choose_many(30, defer=True)
        service.ok(
            "POST", "/expose", {"decision_id": next(d for d in drawn if d["variant"] == "c")["decision_id"]}
        )
        assert "together" not in said(read(service, 10))[2]
        visit(service, 1000, clicks(a=0.1, b=0.3, c=0.1), 1)
        report = read(service, DAY)
        assert "No visitor of “c” has had their full time yet" in said(report)[2]
        assert report["recommendation"]["days_left"] == pytest.approx(6, abs=0.1)

    @pytest.mark.parametrize(
        ("wins", "words"),
        [
            (("ab", "bc", "ca"), "Keep it running: the preferences form a ring"),
            (("ba", "bc", "ca"), r"Ship “b”: it is proven .* by at least \d+ points"),
            (("ab", "bc", "ac"), r"Keep “a”: it is proven .* is worse by at least \d+ points"),
        ],
    )
    def test_a_duel(self, service, wins, words):
        service.create(variants=["a", "b", "c"], kind="duel")
        answers = [
            {
                "decision_id": each["decision_id"],
                "preferred": each["variant" if each["variant"] + each["rival"] in wins else "rival"],
            }
            for each in service.choose_many(600)
            if each["rival"]
        ]
        service.ok("POST", "/reward/batch", {"requests": answers})
        read(service, HOUR)
        assert re.match(words, said(read(service, WEEK))[2])

    def test_it_names_the_segment_that_has_another_winner(self, service):
        service.create(policy="uniform", segments=["phone", "desktop"])
        visit(service, 2000, clicks(a=0.1, b=0.3), segment="phone")
        visit(service, 400, clicks(a=0.3, b=0.1), segment="desktop")
        message = said(read(service, WEEK))[2]
        assert "“a” is better in the segment “desktop”" in message and "On average, “b” is proven" in message

    def test_a_half_life_names_no_winner(self, service):
        service.create(half_life_seconds=30 * DAY)
        visit(service, 1000, clicks(a=0.1, b=0.3))
        report = read(service, WEEK)
        assert (said(report)[0], report["verdict"]["winner"]) == ("keep_running", None)
        assert "“b” is ahead for now" in said(report)[2]

    def test_a_planned_look_is_foretold_and_then_reported(self, service):
        service.create(policy="uniform", planned_trials=1000)
        for day in range(5):
            visit(service, 250, EVEN, day)
            report = read(service, DAY)
        assert "The planned look at 1,000 visitors is about 6 days away" in said(report)[2]
        assert "The planned look at 1,000 visitors found no winner" in said(read(service, 6 * DAY))[2]

    @pytest.mark.parametrize("slow", "ab")
    def test_a_window_too_short_for_the_slower_variant_names_no_winner(self, service, slow):
        service.create(policy="uniform")
        rng, decisions = np.random.default_rng(0), service.choose_many(1000) + service.choose_many(1000)
        delays = [rng.exponential(14 if each["variant"] == slow else 0.1) for each in decisions[::2]]
        for day in range(7):
            due = [each for each, delay in zip(decisions[::2], delays, strict=True) if int(delay) == day]
            service.clock.advance(DAY - 1)
            service.reward_many(due)
        report = read(service, HOUR)
        assert (said(report)[0], report["verdict"]["winner"]) == ("wait", None)
        assert "Lengthen `window_seconds`" in said(report)[2] and "shorter" not in report["delay"]["message"]


class TestChecks:
    def test_one_variants_rewards_stop(self, service):
        service.create()
        for seed in range(6):
            visit(service, 1000, clicks(a=0.1, b=0.1 * (seed < 2)), seed)
            report = read(service, 2 * DAY)
        assert said(report)[0] == "fix_setup" and "Rewards of “b” have stopped" in said(report)[2]

    @pytest.mark.parametrize("mended_by", ["widening", "the application"])
    def test_checks_clear_once_late_rewards_are_mended(self, service, mended_by):
        service.create(policy="uniform")
        decisions = service.choose_many(1000)
        service.clock.advance(WEEK)
        service.reward_many(decisions[::5])
        assert said(read(service))[0] == "fix_setup"
        if mended_by == "widening":
            service.patch(window_seconds=8 * DAY)
        else:
            visit(service, 2000, clicks(a=0.2, b=0.2))
        report = read(service, 10 * DAY)
        assert failing(report) == {} and "No reward" not in str(report)
        assert "Lengthen" not in report["delay"]["message"]


class TestTraffic:
    def steady(self, service, days, count, rates=EVEN):
        for part in range(2 * days):
            visit(service, count // 2, rates, service.clock() + part)
            service.clock.advance(DAY / 2)
            service.drain()
        return read(service)["recommendation"]

    def test_the_pace_is_that_of_the_last_week_or_since_a_cut_and_a_stop_is_said(self, service):
        service.create(policy="uniform", planned_trials=20_000)
        self.steady(service, 8, 400)
        assert self.steady(service, 8, 200)["days_left"] - 7 == pytest.approx(15_200 / 200, rel=0.08)
        service.patch(traffic=0.1)
        for day in range(2):
            service.choose_many(1000, users=f"{day}-")
            report = read(service, DAY / 2)
        pace = report["trials"] - 4800
        assert report["recommendation"]["days_left"] - 7 == pytest.approx(15_200 / pace - 1, rel=0.05)
        assert said(report)[2].endswith("It enrols only 10% of the visitors.")
        report = read(service, 2 * DAY)
        assert "No visitor has come for 2.5 days" in said(report)[2]
        assert report["recommendation"]["days_left"] is None

    def test_a_decision_that_needs_no_more_trials_is_foretold_although_none_come(self, service):
        service.create()
        visit(service, 1000, clicks(a=0.1, b=0.3))
        report = read(service, 3 * DAY)
        assert report["recommendation"]["days_left"] == pytest.approx(4, abs=0.01)
        assert "No visitor has come for 3 days" in said(report)[2]
        assert said(read(service, 4 * DAY + 60))[0] == "ship"

    @pytest.mark.storage
    def test_days_left_is_near_the_truth_where_a_decision_waits_for_traffic(self, service):
        service.create(policy="uniform", tolerated_loss=0)
        days_left = []
        while 0 not in days_left and len(days_left) < 40:
            drawn = service.choose_many(200)
            for variant, rate in (("a", 0.2), ("b", 0.25)):
                own = [each for each in drawn if each["variant"] == variant]
                service.reward_many(own[: round(rate * len(own))])
            days_left.append(read(service, DAY - 60)["recommendation"]["days_left"])
        assert 12 < len(days_left) < 40
        for day in (7, 10):
            assert days_left[day] == pytest.approx(len(days_left) - 1 - day, rel=0.35), days_left


def test_a_better_variant_that_pays_on_day_3_has_its_true_lift_while_trials_are_young(service):
    service.create(policy="uniform")
    waiting = []
    for day in range(9):
        decisions = service.choose_many(1000)
        a, b = ([(each["decision_id"], 1) for each in decisions if each["variant"] == name] for name in "ab")
        send(service, a[: len(a) // 4])
        waiting.append(b[: len(b) * 3 // 8])
        if day >= 3:
            send(service, waiting.pop(0))
        service.clock.advance(DAY - 60)
        service.drain()
    report = read(service)
    assert [each["rate"] for each in report["variants"]] == pytest.approx([0.25, 0.375], abs=0.005)
    assert said(report)[:2] == ("ship", "b") and not failing(report)


def test_a_variant_added_to_an_old_experiment_with_segments_is_stopped_at_once(service):
    service.create(metrics=ERRORS, policy="uniform", segments=["web"])
    visit(service, 3000, EVEN, metrics={"error": clicks(a=0.01, b=0.01)}, segment="web")
    read(service, WEEK)
    service.patch(variants=["c"])
    for count, wait in ((9, 2 * DAY), (1500, 60)):
        visit(service, count, EVEN, 1, metrics={"error": clicks(a=0.01, b=0.01, c=0.6)}, segment="web")
        report = read(service, wait)
    assert report["metrics"][0]["harmed"] == ["c"]


def test_a_harm_that_later_events_only_drown_is_not_retracted(service):
    service.create(policy="uniform", metrics=[ERRORS[0] | {"aggregate": "sum", "reward_range": [0, 20]}])
    decisions = service.choose_many(400)
    a, b = ([each["decision_id"] for each in decisions if each["variant"] == name] for name in "ab")
    send(service, [(each, 1) for each in b[::2]], "error")
    send(service, [(each, 1) for each in a[::9] + b[::9]])
    assert read(service, 60)["metrics"][0]["harmed"] == ["b"]
    for decision in a[::3] + b[::3]:
        service.reward(decision_id=decision, metric="error", reward=15, event_id="2")
    report = read(service, WEEK)
    assert (report["metrics"][0]["harmed"], report["metrics"][0]["retracted"]) == (["b"], [])
    assert "are too few to rule it out" in said(report)[2]


def test_nothing_is_safe_to_ship_for_paying_sooner_than_a_control_that_the_window_cuts_off(service):
    service.create(policy="uniform")
    rng, due, actions = np.random.default_rng(1), {}, set()
    for turn in range(34):
        for each in service.choose_many(250):
            if rng.random() < 0.2:
                delay = 0 if each["variant"] == "b" else int(rng.exponential(20))
                due.setdefault(turn + delay, []).append((each["decision_id"], 1))
        send(service, due.pop(turn))
        service.clock.advance(6 * HOUR + 1)
        actions.add(said(read(service))[0] if turn > 26 else "wait")
    assert not actions & {"ship", "safe_to_ship"} and end_now(service) == "a"
