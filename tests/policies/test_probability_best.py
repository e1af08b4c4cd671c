import numpy as np
import pytest
from scipy.special import betaincinv, betaln

from whicharm.policies import probability_best

TOLERANCE = 0.002


def monte_carlo(alpha, beta, draws):
    """Draws logits as differences of log-gammas: a plain Beta draw rounds to 0 or 1 under tiny priors."""
    rng = np.random.default_rng(0)
    size = (draws, len(alpha))

    def log_gamma(shape):
        return np.log(rng.gamma(shape + 1, size=size)) - rng.exponential(size=size) / shape

    return np.bincount((log_gamma(alpha) - log_gamma(beta)).argmax(-1), minlength=len(alpha)) / draws


def assert_matches_monte_carlo(alpha, beta, draws):
    expected = monte_carlo(alpha, beta, draws)
    noise = 4 * np.sqrt(expected * (1 - expected) / draws)
    np.testing.assert_array_less(np.abs(probability_best(alpha, beta) - expected), TOLERANCE + noise)


CASES = {
    "no trials against a few": [(1, 1), (2, 3), (1, 6)],
    "hundreds": [(21, 381), (37, 565), (5, 97)],
    "a billion": [(4e7, 9.6e8), (4.0005e7, 9.59995e8), (3.9996e7, 9.60004e8)],
    "a billion against none": [(3e8, 7e8), (1, 1), (4, 12)],
    "rare successes in a billion": [(1, 1e9), (3, 1e9), (6, 2e9)],
    "rare failures in a billion": [(1e9, 1), (1e9, 3), (2e9, 6)],
    "three scales": [(5e7, 9.5e8), (500, 9500), (5, 95)],
    "priors of a half": [(0.5, 0.5), (0.5, 10.5), (1.5, 0.5)],
    "tiny alphas": [(0.01, 10), (0.01, 1e4), (0.02, 1e9)],
    "tiny betas": [(1.6e7, 0.042), (1.1, 0.024)],
    "tiny both": [(0.018, 0.038), (5, 0.013)],
}


@pytest.mark.parametrize("case", CASES)
def test_it_matches_monte_carlo(case):
    assert_matches_monte_carlo(*np.array(CASES[case], dtype=float).T, draws=400_000)


@pytest.mark.parametrize("most_trials", [30, 1e4, 1e9])
def test_it_matches_monte_carlo_with_a_thousand_variants(most_trials):
    rng = np.random.default_rng(1)
    trials = np.floor(most_trials ** rng.uniform(0.5, 1, 1000))
    successes = rng.binomial(trials.astype(int), 0.05)
    assert_matches_monte_carlo(successes + 1.0, trials - successes + 1, draws=5_000)


@pytest.mark.parametrize("count", [5, 30, 1000])
@pytest.mark.parametrize("rivals", [(1, 1), (4, 4), (300, 4), (4, 300), (10, 10), (18, 18)])
def test_a_known_rate_wins_as_often_as_a_whole_crowd_falls_below_it(count, rivals):
    alpha, beta = np.tile(np.array(rivals, float), (count, 1)).T
    rate = betaincinv(*rivals, 0.37 ** (1 / (count - 1)))
    alpha[0], beta[0] = rate * 1e9, (1 - rate) * 1e9
    assert probability_best(alpha, beta)[0] == pytest.approx(0.37, abs=TOLERANCE)


def test_a_cliff_between_two_long_tails_is_resolved():
    alpha, beta = np.array([0.20384103, 0.05315279]), np.array([0.0185829, 3.31992749])
    assert_matches_monte_carlo(alpha, beta, draws=1_000_000)


def test_it_matches_the_closed_form_over_the_whole_range_of_parameters():
    # Beta(a, 1) has the CDF xᵃ, so a rival wins with probability E[Xᵃ].
    alpha, beta, power = 10 ** np.random.default_rng(2).uniform(-2, [9, 9, 4], (3000, 3)).T
    expected = np.exp(betaln(alpha + power, beta) - betaln(alpha, beta))
    found = probability_best(np.stack([alpha, power], -1), np.stack([beta, np.ones(3000)], -1))
    np.testing.assert_allclose(found[:, 0], expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.01, 0.01), (40.0, 960.0), (1e9, 1e9)])
def test_identical_variants_get_identical_probabilities(count, alpha, beta):
    best = probability_best(np.full(count, alpha), np.full(count, beta))
    assert len(set(best)) == 1
    assert best[0] == pytest.approx(1 / count, rel=1e-12)
