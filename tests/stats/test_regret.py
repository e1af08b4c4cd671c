import numpy as np
import pytest

from whicharm.learners.rates.regret import Beliefs, estimate_regret
from whicharm.stats.beta import Beta


def regret_of(successes, trials, served=None):
    successes, trials = np.atleast_2d(successes).astype(float), np.atleast_2d(trials).astype(float)
    posterior = Beta(successes + 1, trials - successes + 19)
    return estimate_regret(
        Beliefs(*[posterior] * 3), trials[None] if served is None else served, np.random.default_rng(0)
    )


def test_with_well_known_rates_regret_is_gaps_times_trials():
    found = regret_of([4e5, 1.8e6], [1e7, 3e7])
    assert found.gaps[0] == pytest.approx([0.02, 0], rel=1e-3)
    assert found.estimate == pytest.approx(2e5, rel=1e-3)
    assert found.even_split == pytest.approx(4e5, rel=1e-3)
    deviation = 1e7 * np.sqrt(0.04 * 0.96 / 1e7 + 0.06 * 0.94 / 3e7)
    # It also allows for a lower rate meaning that its trials met a higher base rate.
    assert 1.96 * deviation < found.at_most - found.estimate < 2.7 * deviation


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


def test_a_variant_costs_nothing_while_a_better_one_is_not_on_offer():
    found = regret_of([1e5, 3e5], [1e6, 1e6], served=np.array([[[9e5, 0]], [[1e5, 1e6]]]))
    assert (found.estimate, found.even_split) == pytest.approx((0.2 * 1e5, 0.1 * 1.1e6), rel=1e-2)


@pytest.mark.parametrize("trials", range(1, 9))
def test_a_lone_variant_has_no_regret_and_never_a_negative_one(trials):
    found = regret_of([1, 0], [trials, 0])
    assert 0 <= min(found.estimate, found.even_split) <= found.at_most < 1e-9
