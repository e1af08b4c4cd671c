import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, norm

from tests.support.logs import answer, refusal, run
from whicharm.inference import bounds
from whicharm.offline import planning
from whicharm.policies import Policy


def test_hoeffding_goes_both_ways_in_any_range():
    assert answer("plan", "--tolerance", 0.01, "--delta", 0.05)["hoeffding_samples"] == 14_979
    assert "14,979" in run("plan", "--tolerance", 5, "--reward-range", "-100,400").stdout
    assert answer("plan", "--samples", 14_979)["hoeffding_tolerance"] == pytest.approx(0.01, rel=1e-4)


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(0, 1), st.floats(0.001, 0.5), st.floats(0.001, 0.5))
def test_kl_sizes_hold_and_are_never_looser_than_hoeffdings(rate, tolerance, delta):
    samples = bounds.kl_samples(rate, tolerance, delta)
    assert samples <= bounds.hoeffding_samples(tolerance, delta)
    assert bounds.kl_tolerance(rate, samples, delta) <= tolerance + 1e-9
    if rate > 1e-9:
        assert binom.sf(samples * (rate + tolerance), samples, rate) <= delta
        assert binom.cdf(samples * (rate - tolerance), samples, rate) <= delta


def test_regret_bounds_are_the_textbooks():
    rates, at = np.array([0.5] + [0.4] * 9), np.array([1e4])
    assert bounds.regret_bound(Policy("ucb1"), rates, at) == pytest.approx(0.9 * (7369 + math.pi**2 / 3))
    ucb = bounds.regret_bound(Policy("ucb", horizon=10_000), rates, at)
    assert ucb == pytest.approx(9 * (160 * math.log(1e4) + 0.3))
    assert bounds.regret_bound(Policy("thompson"), rates, at) is None
    assert bounds.lai_robbins(rates, at) == pytest.approx(411.7, abs=0.1)


def test_deciding_names_a_winner_sooner_than_earning():
    plan = answer("plan", "--rates", "0.04,0.06", "--decisions", 30_000)
    earn, decide, even = plan["time_to_verdict"]
    assert decide["correct"] > max(0.9, earn["correct"])
    assert decide["regret"] < even["regret"] == pytest.approx(plan["regret_bounds"]["even_split"], rel=0.01)
    assert plan["kl_samples"] < plan["hoeffding_samples"] == 14_979


def test_equal_rates_have_no_time_to_a_verdict():
    plan = answer("plan", "--rates", "0.1,0.1", "--decisions", 100)
    assert [one["median_decisions"] for one in plan["time_to_verdict"]] == [None] * 3


@pytest.mark.parametrize(
    "words",
    [
        "--tolerance 0",
        "--tolerance nan",
        "--tolerance 2",
        "--delta nan --samples 5",
        "--delta 1",
        "--power 0.8",
        "--power 0.8 --rates 0.1,0.1",
        "--power 80 --rates 0.1,0.2",
        "--power nan --rates 0.1,0.2",
        "--rates 4,6",
        "--visitors-per-day 0 --samples 5",
        "--visitors-per-day inf --samples 5",
        "--reward-range 1,1",
    ],
)
def test_bad_figures_are_refused_by_name(words):
    assert words.split()[0] in refusal("plan", *words.split())


def test_visitors_a_day_turn_sizes_into_days():
    assert answer("plan", "--tolerance", 0.01, "--visitors-per-day", 1000)["hoeffding_days"] == 30
    words = (
        "plan",
        "--rates",
        "0.1,0.2,0.5",
        "--samples",
        100,
        "--decisions",
        2000,
        "--visitors-per-day",
        70,
    )
    plan = answer(*words)
    assert (plan["samples_days"], plan["kl_days"]) == (5, math.ceil(3 * plan["kl_samples"] / 70))
    even = plan["time_to_verdict"][-1]
    assert even["median_days"] == math.ceil(even["median_decisions"] / 70) <= even["p90_days"]
    assert f"{even['median_decisions']:,} (day {even['median_days']})" in run(*words).stdout


def test_power_gives_the_classic_sample_size():
    words = "plan", "--rates", "0.10,0.12", "--power", 0.8, "--decisions", 2, "--visitors-per-day", 1000
    test = answer(*words)["classic_test"]
    assert (test["samples"], test["planned_trials"], test["days"]) == (3841, 7682, 8)
    assert test["look_power"] == pytest.approx(0.772, abs=0.001)
    assert "3,841" in run(*words).stdout
    assert planning.classic_test([0.10, 0.12], 0.83).look_power > 0.8


@pytest.mark.parametrize("rates", [[0.1, 0.12], [0.5, 0.2, 0.6], [0.9, 0.95, 0.95, 0.1]], ids=str)
def test_a_test_of_the_planned_size_has_the_stated_powers(rates):
    test, rng = planning.classic_test(rates, 0.8), np.random.default_rng(1)
    second, best = (
        rng.binomial(test.samples, rate, 50_000) / test.samples for rate in sorted(set(rates))[-2:]
    )
    z = (best - second) / np.sqrt((best + second) * (1 - (best + second) / 2) / test.samples)
    for alpha, power in ((test.alpha, test.power), (test.look_alpha, test.look_power)):
        assert (z > norm.isf(alpha / 2)).mean() == pytest.approx(power, abs=0.015)
