import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from whicharm.inference.fixed_horizon import Sample, holm, split_p_value, two_proportions, welch

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@SEEDED
@given(st.lists(st.integers(1, 10**6), min_size=4, max_size=4))
def test_proportions_agree_with_scipy(counts):
    table = np.reshape(counts, (2, 2))
    result = two_proportions(*(Sample.of_successes(float(row.sum()), float(row[0])) for row in table))
    assert result.p_value == pytest.approx(stats.chi2_contingency(table, correction=False).pvalue, abs=1e-9)
    if result.lift_interval:
        assert np.sign(result.lift_interval).tolist() == np.sign(result.interval).tolist()
    assert split_p_value(table[0], np.full(2, table[0].mean())) == pytest.approx(
        stats.chisquare(table[0]).pvalue
    )


@SEEDED
@given(st.integers(0, 10**6), st.integers(2, 300), st.integers(2, 300), st.sampled_from([0, -50, 1e9]))
def test_amounts_agree_with_scipy_however_they_are_split(seed, size, other_size, offset):
    rng = np.random.default_rng(seed)
    ours, theirs = offset + rng.lognormal(3, 1, size), offset + rng.lognormal(3, 0.5, other_size)
    cut = rng.integers(size + 1)
    result = welch(Sample.of(ours[:cut]).merged(Sample.of(ours[cut:])), Sample.of(theirs))
    expected, students = (stats.ttest_ind(ours, theirs, equal_var=pools) for pools in (False, True))
    is_uneven = max(size, other_size) > 1.5 * min(size, other_size)
    if is_uneven and abs(students.statistic) < abs(expected.statistic):
        pooled = abs(result.difference / students.statistic) / np.sqrt(1 / size + 1 / other_size)
        summaries = result.difference, pooled, size, 0, pooled, other_size
        p_value = stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue
        assert result.p_value == pytest.approx(p_value, rel=1e-4)
    else:
        assert result.p_value == pytest.approx(expected.pvalue, rel=1e-5)
        assert result.interval == pytest.approx(tuple(expected.confidence_interval()), abs=1e-4)


@pytest.mark.parametrize(("size", "lift"), [(60, 0), (300, 0), (300, 0.5), (300, -0.4), (1100, 0)])
def test_skewed_amounts_at_an_uneven_split_are_covered(size, lift):
    rng = np.random.default_rng(0)

    def spend(users, chance):
        buyers = rng.binomial(users, chance)
        return Sample.of(rng.lognormal(3, 1, buyers)).merged(Sample(users - buyers))

    found = [welch(spend(size, 0.05 * (1 + lift)), spend(3000 - size, 0.05)).interval for _ in range(1000)]
    assert np.mean([low <= 0.05 * lift * np.exp(3.5) <= high for low, high in found]) >= 0.95


def test_the_lifts_interval_covers_the_true_lift():
    draws = np.random.default_rng(0).binomial(5000, [0.15, 0.1], (2000, 2)).tolist()
    ends = [two_proportions(*(Sample.of_successes(5000, n) for n in pair)).lift_interval for pair in draws]
    assert np.mean([low <= 0.5 <= high for low, high in ends]) == pytest.approx(0.95, abs=0.015)


def test_outcomes_without_spread_give_no_p_value():
    assert two_proportions(Sample(50, 0), Sample(60, 0)) == (0, None, None, None, None)
    assert welch(Sample.of(np.full(7, 9.99)), Sample.of(np.full(31, 9.99))).p_value is None
    assert welch(Sample(1, 5), Sample(9, 9, 4)) == (4, None, 4, None, None)


def test_holm_steps_down():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@SEEDED
@given(st.integers(1, 40), st.integers(1, 40), st.data())
def test_the_intervals_of_rates_hold_only_possible_values(trials, other_trials, data):
    own, base = (Sample.of_successes(n, data.draw(st.integers(0, n))) for n in (trials, other_trials))
    result = two_proportions(own, base)
    if result.p_value is None:
        assert own.mean == base.mean
        return
    assert -1 <= result.interval[0] <= result.difference <= result.interval[1] <= 1
    if base.total:
        assert -1 <= result.lift_interval[0] <= result.lift <= result.lift_interval[1]


def test_the_interval_of_a_difference_in_rates_is_built_from_wilsons():
    own, base = (stats.binomtest(k, n).proportion_ci(method="wilson") for k, n in ((56, 70), (48, 80)))
    expected = 0.2 - np.hypot(0.8 - own.low, base.high - 0.6), 0.2 + np.hypot(own.high - 0.8, 0.6 - base.low)
    result = two_proportions(Sample.of_successes(70, 56), Sample.of_successes(80, 48))
    assert result.interval == pytest.approx(expected)


def test_the_interval_covers_a_difference_near_its_limit():
    draws = np.random.default_rng(0).binomial(20, [0.97, 0.05], (2000, 2)).tolist()
    ends = [two_proportions(*(Sample.of_successes(20, n) for n in pair)).interval for pair in draws]
    assert np.mean([low <= 0.92 <= high for low, high in ends]) > 0.92
