import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.inference.ages import ages_ms, has_too_many_pairs
from whicharm.inference.guardrails import Harm
from whicharm.inference.lift import lifts_over
from whicharm.inference.pairwise import PairwiseSums
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.model.metric import Metric
from whicharm.stats.frame import Block, Frame, Moments
from whicharm.stats.sums import Extremes, Sums

BOTH = np.ones(2, bool)
EVEN = np.array([0.5, 0.5])


def new_test(variants=2, ends=(0.0, 1.0), extremes=None, **shape):
    return SequentialTest(PairwiseSums(variants, **shape), Terms(ends), Extremes(*extremes or ends))


def binary(allocation, trials, successes):
    return Block(np.array(allocation, float), Sums(*np.array([trials, successes, successes], float)))


def add_paths(test, variants, totals, events, reached):
    """Adds single trials, given their sum and number of rewards at each age, and the ages reached."""
    totals, events = (np.vstack([0 * each[0], each]) for each in (totals, events))
    for age in range(len(totals) - 1):
        moments = Moments.between((totals[age], events[age]), (totals[age + 1], events[age + 1]))
        moments = np.array(moments._replace(trials=np.ones(len(variants))))[:, reached > age]
        rows = np.zeros(moments.shape[1], int)
        test.pairs.add_frame(Frame(variants[reached > age], rows, rows + age, moments, rows, EVEN[None]))
    whole = Moments.between((totals[0], events[0]), (totals[-1], events[-1]))
    moments = np.array(whole._replace(trials=np.ones(len(variants))))[:, reached > age]
    test.pairs.add_frame(Frame(variants[reached > age], rows, rows + age + 1, moments, rows, EVEN[None]))


def test_a_comparison_worked_by_hand():
    test = new_test()
    test.pairs.add_block(binary([0.8, 0.2], [800, 200], [400, 20]))
    test.judge()
    # The overlap is 1/(1/800 + 1/200) = 160. About the pooled 0.42, the spreads are 0.2564 and 0.1924.
    variance = 160**2 * max(0.2564 / 800 + 0.1924 / 200, 0.1924 / 800 + 0.2564 / 200)
    margin = np.sqrt((variance + 25) * np.log((variance + 25) / (25 * 0.05**2))) / 160
    contrast = test.contrast().at((0, 1))
    assert (contrast.own, contrast.other, contrast.margin(0.05)) == pytest.approx((0.5, 0.1, margin))
    assert test.proven[0, 1] == pytest.approx(0.4 - margin)
    assert test.winners(BOTH).tolist() == [True, False]


def test_each_age_is_averaged_over_the_trials_that_have_reached_it():
    test = new_test(ages=2)
    test.pairs.add_block(binary(EVEN, [9000, 9000], [900, 1800]), age=0)
    test.pairs.add_block(binary(EVEN, [1000, 1000], [50, 100]), age=1)
    contrast = test.contrast().at((0, 1))
    assert (contrast.own, contrast.other, contrast.has_head_start) == pytest.approx((0.15, 0.3, False))


def test_only_final_trials_are_compared_where_one_variant_pays_sooner():
    test = new_test(ages=2)
    test.pairs.add_block(binary(EVEN, [9000, 9000], [500, 50]), age=0)  # the base rate has fallen
    test.pairs.add_block(binary(EVEN, [1000, 1000], [0, 90]), age=1)
    test.pairs.add_block(binary(EVEN, [1000, 1000], [100, 100]), age=2)
    test.judge()
    contrast = test.contrast().at((0, 1))
    assert (contrast.own, contrast.other) == pytest.approx((0.1, 0.1))
    assert contrast.is_whole and contrast.has_head_start and not test.beats.any()
    assert np.ptp(test.own_rates()[0]) == pytest.approx(0)


@pytest.mark.parametrize(("final_trials", "is_whole"), [(0, False), (200, False), (400, True)])
def test_a_winner_needs_the_whole_window_to_have_been_seen(final_trials, is_whole):
    test = new_test(ages=2)
    test.pairs.add_block(binary(EVEN, [10_000, 10_000], [3000, 1000]), age=0)
    test.pairs.add_block(binary(EVEN, [final_trials] * 2, [0, 0]), age=1)
    test.pairs.add_block(binary(EVEN, [final_trials] * 2, np.multiply([0.3, 0.1], final_trials)), age=2)
    test.judge()
    lifts = lifts_over(1, test, Metric(), np.array([0.3, 0.1]))
    assert lifts.lift.low[0] > 1
    assert (lifts.is_whole[0], test.beats[0, 1]) == (is_whole, is_whole)


def test_the_ages_double_up_to_the_window_unless_the_experiment_is_wide():
    assert ages_ms(60_000, has_too_many_pairs(2, 100)).tolist() == [7500, 15_000, 30_000, 60_000]
    assert ages_ms(1000).tolist() == [1000]
    assert ages_ms(60_000, has_too_many_pairs(2, 101)).tolist() == [60_000]


def test_variants_never_served_side_by_side_are_not_compared():
    test = new_test()
    for block in (binary([1, np.nan], [9000, 0], [900, 0]), binary([0, 1], [0, 9000], [0, 8000])):
        test.pairs.add_block(block)
        test.judge()
    lifts = lifts_over(0, test, Metric(), np.array([0.1, 0.9]))
    assert np.isnan(np.array([*lifts.lift, *lifts.difference])[:, 1]).all()
    assert not test.winners(BOTH).any()


def test_equal_constant_rewards_differ_by_nothing():
    test, rng = new_test(ends=(-1000, 1000), extremes=(0, 0.3)), np.random.default_rng(0)
    for _ in range(300):
        trials = rng.multinomial(1000, [0.9, 0.1]).astype(float)
        test.pairs.add_block(Block(np.array([0.9, 0.1]), Sums(trials, 0.3 * trials, 0.09 * trials)))
        test.judge()
    assert not test.beats.any()
    assert test.contrast().difference == pytest.approx(0, abs=1e-12)


def test_only_the_proof_allows_for_the_range():
    tests = [new_test(ends=(0, high), extremes=(0, 100)) for high in (100, 1e9)]
    for test in tests:
        test.pairs.add_block(Block(EVEN, Sums(*np.array([[1e4, 1e4], [3.5e4, 7e4], [3.5e6, 7e6]]))))
        test.judge()
    tight, wide = (lifts_over(0, test, Metric(0, 100), np.array([3.5, 7])) for test in tests)
    np.testing.assert_array_equal(tight.lift, wide.lift)
    assert tight.lift.low[1] > 0.5
    assert [test.beats.any() for test in tests] == [True, False]


@pytest.mark.parametrize("kind", ["first", "repeats", "refunds", "mean"])
def test_the_variance_is_that_of_the_estimate_though_few_trials_are_old(kind):
    rng, differences, variances = np.random.default_rng(1), [], []
    reached = np.repeat([3, 2, 1], [300, 700, 1000])
    for _ in range(250):
        variants, keen = rng.integers(2, size=2000), rng.random(2000) < 0.4
        if kind == "first":
            counts = (rng.integers(3, size=2000) == np.arange(3)[:, None]) * keen
        else:
            counts = (rng.random((3, 2000)) < 0.7) * keen
        amounts = counts * rng.gamma(4, 5, 2000)
        if kind == "refunds":
            amounts[1:] = 0 * amounts[0], -amounts[0] * counts[2]
        aggregate = kind if kind in ("first", "mean") else "sum"
        test = new_test(ends=(0, 200), ages=3, aggregate=aggregate)
        add_paths(test, variants, amounts.cumsum(0), counts.cumsum(0) * 1.0, reached)
        contrast = test.contrast().at((0, 1))
        differences.append(contrast.difference), variances.append(contrast.variance)
    # A mean's several events in one trial are allowed for by a bound, so its variance may be too large.
    assert 0.85 < np.mean(variances) / np.var(differences) < (2.2 if kind == "mean" else 1.3)
    assert abs(np.mean(differences)) < 3 * np.std(differences) / 250**0.5


def test_a_guardrail_waits_while_the_control_may_only_be_slower():
    metric = Metric(direction="lower", tolerance=0)
    for errors, is_shown in (([[100, 6000], [0, 0]], True), ([[100, 300], [200, 150]], False)):
        test = new_test(ends=metric.ends, ages=3)
        for age, counts in enumerate(np.array(errors, float) * 100):
            test.pairs.add_block(Block(EVEN, Sums(np.full(2, 1e6), -counts, counts)), age)
        harm = Harm(test, metric, 0, 1)
        assert harm.shown.tolist() == [False, is_shown]
        assert harm.suspected[1] and not harm.ruled_out.any() and not harm.refutes(1).any()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(seed=st.integers(0, 10**6), variants=st.integers(2, 5))
def test_intervals_agree_with_beats_and_hold_their_estimates_even_as_rates_change(seed, variants):
    rng, test = np.random.default_rng(seed), new_test(variants)
    for _ in range(8):
        allocation = rng.dirichlet(np.ones(variants))
        trials = rng.multinomial(rng.integers(1, 3000), allocation)
        test.pairs.add_block(binary(allocation, trials, rng.binomial(trials, rng.random(variants))))
        test.judge()
        contrast = test.against_all(0)
        own = np.nan_to_num(lifts_over(0, test, Metric(), None).difference)
        agrees = np.sign(contrast.difference) != np.sign(test.proven[:, 0] - test.proven[0])
        assert ((own[1] > 0) == test.beats[:, 0])[agrees].all()
        assert ((own[2] < 0) == test.beats[0])[agrees].all()
        lifts = lifts_over(0, test, Metric(), rng.random(variants))
        for estimate, low, high in (lifts.difference, lifts.lift):
            assert not ((low > estimate) | (estimate > high)).any()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    seed=st.integers(0, 10**6), unit=st.sampled_from([1e-9, 1e9]), aggregate=st.sampled_from(["sum", "mean"])
)
def test_a_comparison_follows_the_units_the_order_and_the_direction(seed, unit, aggregate):
    rng = np.random.default_rng(seed)
    variants, reached = rng.integers(2, size=400), rng.integers(1, 4, 400)
    counts = rng.poisson(0.3, (3, 400)).cumsum(0) * 1.0
    totals = counts * rng.lognormal(size=400)

    def figures(factor, order):
        extremes = sorted([0, factor * totals.max()])
        test = new_test(ends=tuple(extremes), ages=3, aggregate=aggregate)
        add_paths(test, np.array(order)[variants], factor * totals, counts, reached)
        contrast = test.contrast().at(order)
        return contrast.difference / factor, contrast.margin(0.05) / abs(factor)

    for factor, order in ((unit, (0, 1)), (1, (1, 0)), (-1, (0, 1))):
        assert figures(factor, order) == pytest.approx(figures(1, (0, 1)))
