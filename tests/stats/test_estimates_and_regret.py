import numpy as np
import pytest
from scipy.stats import binomtest

from whicharm.policies import Evidence
from whicharm.policies.thompson import posterior
from whicharm.stats import estimates
from whicharm.stats.estimates import rate_interval
from whicharm.stats.regret import regret
from whicharm.stats.shifts import Shift, Shifts


def evidence_of(successes, trials):
    return Evidence(*(np.atleast_2d(each).astype(float) for each in (successes, trials)))


def regret_of(successes, trials):
    evidence = evidence_of(successes, trials)
    none = np.zeros((3, *evidence.trials.shape))
    return regret(evidence, evidence.trials, Shifts(Shift(*none[:2]), none[2]), np.random.default_rng(0))


def test_the_posterior_starts_from_the_variants_prior_or_a_flat_one():
    priors = np.array([[np.nan, np.nan], [3, 97]])
    alpha, beta = posterior(Evidence(np.array([20, 1.5]), np.array([400.0, 10]), priors))
    assert (list(alpha), list(beta)) == ([21, 4.5], [381, 105.5])


@pytest.mark.parametrize(("successes", "trials"), [(20, 400), (0, 7), (7, 7), (1, 10**9)])
def test_the_interval_is_wilsons(successes, trials):
    low, high = rate_interval(np.array([successes], float), np.array([trials], float))
    assert (low[0], high[0]) == pytest.approx(binomtest(successes, trials).proportion_ci(method="wilson"))
    assert low[0] <= successes / trials <= high[0]


def test_without_trials_the_interval_holds_every_rate():
    assert np.ravel(rate_interval(np.zeros(1), np.zeros(1))) == pytest.approx([0, 1])


def test_with_well_known_rates_regret_is_gaps_times_trials():
    found = regret_of([4e5, 1.8e6], [1e7, 3e7])
    assert found.gaps[0] == pytest.approx([0.02, 0], rel=1e-3)
    assert found.estimate == pytest.approx(2e5, rel=1e-3)
    assert found.even_split == pytest.approx(4e5, rel=1e-3)
    deviation = 1e7 * np.sqrt(0.04 * 0.96 / 1e7 + 0.06 * 0.94 / 3e7)
    assert found.at_most - found.estimate == pytest.approx(1.96 * deviation, rel=0.05)


def test_an_untried_variant_changes_nothing():
    without, found = regret_of([40, 60], [1000, 1000]), regret_of([40, 0, 60], [1000, 0, 1000])
    for figure in ("estimate", "at_most", "even_split"):
        assert getattr(found, figure) == pytest.approx(getattr(without, figure), rel=0.03)
    assert found.gaps[0, 1] == 0


def test_without_trials_there_is_no_regret():
    found = regret_of([0, 0], [0, 0])
    assert (found.estimate, found.at_most, found.even_split) == (0, 0, 0)


def test_at_most_covers_the_true_regret():
    rng, rates, trials = np.random.default_rng(1), np.array([0.04, 0.05, 0.06]), np.array([500, 1500, 8000])
    bounds = np.array([regret_of(rng.binomial(trials, rates), trials).at_most for _ in range(200)])
    assert np.mean(bounds >= trials @ (rates.max() - rates)) >= 0.94


def test_each_segment_has_its_own_best_variant():
    found = regret_of([[3e5, 1e5], [0, 0], [1e5, 9e5]], [[1e6, 1e6], [0, 0], [1e6, 3e6]])
    assert found.gaps == pytest.approx(np.array([[0, 0.2], [0, 0], [0.2, 0]]), rel=1e-2)
    assert (found.estimate, found.even_split) == pytest.approx((4e5, 6e5), rel=1e-2)


def test_over_all_segments_each_counts_by_its_size():
    found = estimates.over_segments(
        evidence_of([[50, 540, 0], [270, 2, 0]], [[100, 900, 0], [900, 100, 0]]), np.array([7.0, 7.0])
    )
    assert found.trials == pytest.approx([360, 360, 0])
    assert found.successes == pytest.approx([0.4 * 360, 0.31 * 360, 0])
    alike = estimates.over_segments(
        evidence_of([[1, 27], [6, 50]], [[10, 90], [30, 270]]), np.array([1.0, 3.0])
    )
    assert (*alike.successes, *alike.trials) == pytest.approx((7, 77, 40, 360))


def test_a_variant_counts_as_average_in_a_segment_that_never_had_it():
    found = estimates.over_segments(evidence_of([[100, 0], [300, 200]], [[1000, 0], [500, 500]]), np.ones(2))
    assert (found.trials[1], found.successes[1]) == pytest.approx((500, 500 * (0.1 + 0.4) / 2))
