"""Thompson sampling (Thompson 1933), as probabilities, and a tuned form of it."""

import numpy as np

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Evidence, Floats, Kind

# The tuned prior is centred on the pooled rate, with this pseudo-count for the rarer outcome.
PRIOR_OUTCOMES = 10
# These come from a search on the tuning half of benchmarks/upworthy.py. Near them, a lower mean regret
# costs a heavier tail.
OPTIMISM = 1.2  # in standard deviations
OPTIMISM_FADE_OUTCOMES = 50
NARROWING = 3  # divides the variance


def posterior(
    evidence: Evidence, alpha: Floats | float = 1.0, beta: Floats | float = 1.0
) -> tuple[Floats, Floats]:
    """Returns the posterior alpha and beta, from each variant's own prior or else Beta(alpha, beta)."""
    if evidence.priors is not None:
        own_alpha, own_beta = evidence.priors.T
        alpha = np.where(np.isnan(own_alpha), alpha, own_alpha)
        beta = np.where(np.isnan(own_beta), beta, own_beta)
    return alpha + evidence.successes, beta + evidence.failures


def _weights(evidence: Evidence, decisions: int) -> Floats:
    return probability_best(*posterior(evidence))


def _tuned_weights(evidence: Evidence, decisions: int) -> Floats:
    """Returns P(best)² under optimistic, narrowed posteriors, which waste fewer trials on clear losers."""
    successes = evidence.successes.sum(-1, keepdims=True) + 1
    failures = evidence.failures.sum(-1, keepdims=True) + 1
    rarer = np.minimum(successes, failures)
    alpha, beta = posterior(evidence, PRIOR_OUTCOMES * successes / rarer, PRIOR_OUTCOMES * failures / rarer)
    optimism = OPTIMISM / (1 + rarer / (OPTIMISM_FADE_OUTCOMES * alpha.shape[-1])) ** 0.25
    # The root is the standard deviation of the log odds.
    optimistic_alpha = alpha * (1 + optimism * np.sqrt(1 / alpha + 1 / beta))
    return probability_best(NARROWING * optimistic_alpha, NARROWING * beta) ** 2


def _tuned_floor(evidence: Evidence) -> Floats:
    """Returns min(1/K, 2/√(Kt)), written so that t may be 0."""
    count = evidence.trials.shape[-1]
    total = evidence.experiment_trials
    total = evidence.trials.sum(-1, keepdims=True) if total is None else total
    floor: Floats = 2 / np.sqrt(count * np.maximum(total, 4 * count))
    return floor


TEXTBOOK = Kind("thompson", _weights, matches_variance=True)
TUNED = Kind("tuned_thompson", _tuned_weights, _tuned_floor, matches_variance=True)
