"""Thompson sampling (Thompson 1933), as probabilities, and a tuned form of it."""

import numpy as np

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Evidence, Floats, Kind

# These come from a search on the tuning half of benchmarks/upworthy.py. Near them, a lower mean regret
# costs a heavier tail.
OPTIMISM = 1.7  # in standard deviations
OPTIMISM_FADE_OUTCOMES = 50
NARROWING = 2.4  # divides the variance
# A variant that trails by this many standard deviations of one reward has a floor of 1/√(Kt).
_CLOSE_DEVIATIONS = 0.4


def posterior(evidence: Evidence) -> tuple[Floats, Floats]:
    """Returns the posterior alpha and beta, from each variant's prior or else Beta(1, 1)."""
    priors = np.ones(2) if evidence.priors is None else np.nan_to_num(evidence.priors, nan=1)
    return priors[..., 0] + evidence.successes, priors[..., 1] + evidence.failures


def _weights(evidence: Evidence, decisions: int) -> Floats:
    return probability_best(*posterior(evidence))


def _tuned_weights(evidence: Evidence, decisions: int) -> Floats:
    """Returns P(best)² under optimistic, narrowed posteriors, which waste fewer trials on clear losers."""
    alpha, beta = posterior(evidence)
    rarer = (
        np.minimum(evidence.successes.sum(-1, keepdims=True), evidence.failures.sum(-1, keepdims=True)) + 1
    )
    optimism = OPTIMISM / (1 + rarer / (OPTIMISM_FADE_OUTCOMES * alpha.shape[-1])) ** 0.25
    # The root is the standard deviation of the log odds.
    optimistic_alpha = alpha * (1 + optimism * np.sqrt(1 / alpha + 1 / beta))
    return probability_best(NARROWING * optimistic_alpha, NARROWING * beta) ** 2


def shrinking_floor(evidence: Evidence) -> Floats:
    """Returns min(1/K, c/√(Kt)), where c falls from 2 to ½ for a variant that is far behind."""
    alpha, beta = posterior(evidence)
    count, shrunk = alpha.shape[-1], alpha / (alpha + beta)
    # A variant on the floor has too few trials to outweigh its prior, so the gap goes by its counts.
    rates, best = (evidence.successes + shrunk) / (evidence.trials + 1), shrunk.max(-1, keepdims=True)
    deviation = np.sqrt(evidence.dispersion * best * (1 - best))
    # A winner has to beat the hopeless variants too, which takes trials of them.
    scale = (
        2
        if evidence.wants_verdict
        else np.clip(_CLOSE_DEVIATIONS * deviation / np.maximum(best - rates, 1e-100), 0.5, 2)
    )
    total = evidence.experiment_trials
    total = evidence.trials.sum(-1, keepdims=True) if total is None else total
    floor: Floats = np.minimum(1 / count, scale / np.sqrt(count * np.maximum(total, 1e-9)))
    return floor


TEXTBOOK = Kind("thompson", _weights, matches_variance=True)
TUNED = Kind("tuned_thompson", _tuned_weights, shrinking_floor, reads_posterior=True)
