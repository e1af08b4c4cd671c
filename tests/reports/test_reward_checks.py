"""Silences of one variant, faults that are mended, rewards that are delivered, and unequal reporting."""

import numpy as np
import pytest

from tests.support.pages import page_of
from tests.support.traffic import play
from whicharm.inference import health
from whicharm.inference.silence import Events
from whicharm.model.metric import Metric
from whicharm.stats.cohorts import Cohorts

DAY = 86_400
FIX = ("fix_setup", None)
BOTH = np.ones(2, bool)


def of(variant, decisions):
    return [each for each in decisions if each["variant"] == variant]


def message(service):
    return service.report()["recommendation"]["message"]


def cohorts_of(trials, events, size=1.0):
    """Each row is a second's trials. Rewards come at once, and are all of that size."""
    cohorts = Cohorts((1, 2))
    for second, (served, rewarded) in enumerate(zip(trials, np.array(events), strict=True)):
        cohorts.open(np.array([1000.0 * second]), np.ones(1), 1000.0 * second)
        cohorts.sums.trials[-1] += served
        cohorts.sums.total[-1] += rewarded * size
        cohorts.sums.squares[-1] += rewarded * size**2
        cohorts.counted_delays[0] += rewarded.sum()
    return cohorts


class TestOneVariantStops:
    @pytest.mark.parametrize("policy", ["uniform", "tuned_thompson"])
    def test_it_is_named_before_the_other_wins(self, service, policy):
        service.create(policy=policy, window_seconds=1, auto_conclude=True)
        play(service, {"a": 0.1, "b": 0.1}, 2000)
        for seed in range(1, 5):
            play(service, {"a": 0.1, "b": 0}, 500, seed)
            service.clock.advance(31)
            assert service.advice()[0] != "ship"
        assert (service.advice(), service.failing_checks()) == (FIX, ["stopped_rewards"])
        assert "Rewards of “b” have stopped" in message(service)

    def test_it_stays_named_while_the_default_policy_starves_it(self, service):
        service.create(window_seconds=1, auto_conclude=True)
        play(service, {"a": 0.1, "b": 0.1}, 4000)
        for seed in range(1, 5):
            play(service, {"a": 0.1, "b": 0}, 2000, seed)
            service.clock.advance(31)
            assert (service.advice(), service.report()["verdict"]["winner"]) == (FIX, None)
        assert "Rewards of “b” have stopped" in message(service)

    def test_a_variant_that_never_earns_is_only_bad(self, service):
        service.create(policy="uniform", window_seconds=1)
        play(service, {"a": 0.2, "b": 0}, 1000)
        service.clock.advance(2)
        assert (service.advice(), service.failing_checks()) == (("ship", "a"), [])

    @pytest.mark.storage
    def test_errors_that_stop_for_one_are_serious_until_it_sends_a_zero(self, service):
        service.create(policy="uniform", direction="lower", window_seconds=1)
        play(service, {"a": 0.2, "b": 0.2}, 500)
        play(service, {"a": 0.2, "b": 0}, 1000, 1)
        service.clock.advance(2)
        assert service.advice() == FIX and "reward of 0 for a new visitor of “b”" in message(service)
        service.reward(service.choose(eligible=["b"]), reward=0)
        assert (service.advice(), service.failing_checks()) == (("ship", "b"), [])

    @pytest.mark.parametrize("size", [1e-9, 1e-6, -1, 1e9])
    def test_in_any_units(self, size):
        cohorts = cohorts_of([[100, 100]] * 8, [[20, 20]] * 4 + [[20, 0]] * 4, size)
        (silence,) = Events(cohorts, Metric(window_ms=1000), 10_000).stopped_alone(BOTH)
        assert (silence.variant, silence.trials) == (1, 400)

    def test_a_rate_that_fades_has_not_stopped(self):
        events = [[200, own] for own in (200, 200, 200, 100, 50, 25, 12, 6, 6, 3, 3, 0)]
        cohorts = cohorts_of([[1000, 1000]] * 12, events)
        assert Events(cohorts, Metric(window_ms=1000), 20_000).stopped_alone(BOTH) == []


@pytest.mark.parametrize("high", [1e-6, 1, 1e9])
def test_which_silence_is_best_does_not_depend_on_the_units(high):
    assert health.is_silence_best(Metric(high=high, direction="lower"))
    assert not health.is_silence_best(Metric(high=high))
    assert not health.is_silence_best(Metric(high=high, direction="lower", aggregate="mean"))


@pytest.mark.parametrize("silent", [[0, 0], [20, 0]])
def test_nothing_has_stopped_before_it_can_have_been_delivered(silent):
    cohorts = cohorts_of([[100, 100]] * 20, [[20, 20]] * 4 + [silent] * 16)

    def is_silent(delivery_ms, now_ms):
        events = Events(cohorts, Metric(window_ms=1000, delivery_ms=delivery_ms), now_ms)
        return bool(events.stopped() or events.stopped_alone(BOTH))

    assert [is_silent(0, 50_000), is_silent(60_000, 50_000), is_silent(60_000, 90_000)] == [True, False, True]


def test_delays_that_include_a_delivery_suggest_no_window(service):
    service.create(window_seconds=30 * DAY, delivery_seconds=DAY)
    decisions = service.choose_many(100)
    service.clock.advance(DAY)
    service.reward_many(decisions)
    service.clock.advance(5 * DAY)
    delay = service.report()["delay"]
    assert delay["suggested_window_seconds"] is None and "delivery" in delay["message"]


class TestMended:
    def send_late(self, service, late="ab"):
        service.create(policy="uniform", window_seconds=10)
        decisions = service.choose_many(600)[::2]
        service.reward_many([each for each in decisions if each["variant"] not in late])
        service.clock.advance(11)
        service.reward_many([each for each in decisions if each["variant"] in late])
        assert service.advice() == FIX

    def test_by_widening(self, service):
        self.send_late(service)
        assert "`delivery_seconds`" in message(service) and "`occurred_at`" in message(service)
        service.patch(window_seconds=20)
        assert service.failing_checks() == [] and "No reward has come yet" not in page_of(service)

    @pytest.mark.storage
    @pytest.mark.parametrize(("late", "failing"), [("ab", []), ("b", ["late_rewards"])])
    def test_in_the_application_unless_they_tilt_the_comparison(self, service, late, failing):
        self.send_late(service, late)
        play(service, {"a": 0.5, "b": 0.5}, 600)
        assert service.advice() == FIX  # these trials may yet have late rewards too
        service.clock.advance(20)
        assert service.failing_checks() == failing

    def test_rewards_that_are_still_late_keep_failing(self, service):
        service.create(policy="uniform", window_seconds=10)
        for _ in range(4):
            decisions = service.choose_many(300)
            service.reward_many(decisions[:250])
            service.clock.advance(11)
            service.reward_many(decisions[250:])
            assert service.failing_checks() == ["late_rewards"]

    @pytest.mark.parametrize(("wrong", "failing"), [("ab", []), ("b", ["capped_rewards"])])
    def test_capped_rewards(self, service, wrong, failing):
        service.create(policy="uniform", reward_range=[0, 500], clip_rewards=True)
        decisions = service.choose_many(400)
        for variant in "ab":
            service.reward_many(of(variant, decisions), reward=5000 if variant in wrong else 50)
        service.clock.advance(1)
        assert service.advice() == FIX
        play(service, {"a": 1, "b": 1}, 300, reward=50)
        service.clock.advance(1)
        assert service.failing_checks() == failing

    def test_a_starved_variant_was_hit_like_the_leader(self):
        trials, rewards = np.array([[1000, 1000], [20_000, 200]]), np.array([2100, 60])
        assert health.hit_alike(np.array([104, 46]), rewards, trials)
        assert not health.hit_alike(np.array([0, 46]), rewards, trials)


class TestEqualReporting:
    def check(self, trials, events):
        expected = Events(cohorts_of(trials, events, 1100), Metric(aggregate="mean"), 1e6).expected(BOTH)
        return health.equal_reporting(["old", "new"], BOTH, np.sum(trials, 0), np.sum(events, 0), expected)

    def test_unequal_shares_warn(self):
        check = self.check([[300, 300]], [[285, 120]])
        assert (check.ok, check.is_serious) == (False, False)
        assert check.message.startswith(
            "95% of the visitors of “old” have an event, and 40% of those of “new”"
        )

    def test_a_variant_whose_trials_are_younger_reports_no_less(self):
        assert self.check([[9000, 1000], [1000, 9000]], [[8100, 900], [100, 900]]).ok

    def test_equals_pass_at_every_reading_under_any_allocation_and_drift(self):
        rng = np.random.default_rng(0)
        for _ in range(20):
            trials = rng.multinomial(300, rng.dirichlet([0.5, 0.5], 12))
            events = rng.binomial(trials, rng.random((12, 1)))
            assert all(self.check(trials[:end], events[:end]).ok for end in range(1, 13))

    @pytest.mark.parametrize("metric", ["reward", "load"])
    def test_in_the_report(self, service, metric):
        fields = {"aggregate": "mean", "direction": "lower", "reward_range": [0, 10_000]}
        own = fields if metric == "reward" else {"metrics": [{"name": metric} | fields]}
        service.create(policy="uniform", **own)
        decisions = service.choose_many(600)
        reporting = of("a", decisions) + of("b", decisions)[::3]
        service.reward_many(reporting, metric=metric, reward=1100, event_id="page")
        assert service.failing_checks() == ["equal_reporting" if metric == "reward" else "metric_rewards"]
        assert service.advice() != FIX
