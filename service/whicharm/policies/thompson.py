"""Thompson sampling (Thompson 1933), as probabilities, and a tuned form of it."""

import numpy as np

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Evidence, Floats, Kind

# These come from a search on the tuning half of benchmarks/upworthy.py. Near them, a lower mean regret
# costs a heavier tail.
OPTIMISM = 1.7  # in standard deviations
_OPTIMISM_OUTCOMES = 50  # of the rarer kind, for each variant; optimism wanes on this scale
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
    rarer = np.minimum(evidence.successes.sum(-1, keepdims=True), evidence.failures.sum(-1, keepdims=True))
    # The root is the standard deviation of the log odds.
    optimistic_alpha = alpha * (1 + optimism(rarer, alpha.shape[-1]) * np.sqrt(1 / alpha + 1 / beta))
    return probability_best(NARROWING * optimistic_alpha, NARROWING * beta) ** 2


def optimism(rarer: Floats | float, variants: Floats | int, at_first: Floats | float = OPTIMISM) -> Floats:
    """Returns how many standard deviations to add to estimates: about `at_first` with no data.

    It falls as `rarer / variants`, the number of rarer outcomes for each variant, grows.
    """
    return np.asarray(at_first / (1 + (rarer + 1) / (_OPTIMISM_OUTCOMES * variants)) ** 0.25)


def shrinking_floor(evidence: Evidence) -> Floats:
    """Returns each variant's least probability, which shrinks as the trials grow. See `floor_by_gap`."""
    alpha, beta = posterior(evidence)
    shrunk = alpha / (alpha + beta)
    best = shrunk.max(-1, keepdims=True)
    # A variant on the floor has too few trials to outweigh its prior, so the gap goes by its counts.
    gaps = best - (evidence.successes + shrunk) / (evidence.trials + 1)
    deviation = np.sqrt(evidence.dispersion * best * (1 - best))
    total = evidence.experiment_trials
    total = evidence.trials.sum(-1, keepdims=True) if total is None else total
    return floor_by_gap(gaps, deviation, alpha.shape[-1], total, evidence.wants_verdict)


def floor_by_gap(
    gaps: Floats,
    deviation: Floats | float,
    variants: Floats | int,
    trials: Floats | float,
    wants_verdict: bool = False,
) -> Floats:
    """Returns each variant's floor, min(1/K, c/√(Kt)), for K variants after t trials.

    c falls from 2 to ½ as the gap to the best rate grows against `deviation`, a reward's standard deviation:
    a close rival costs less and needs more trials. With `wants_verdict`, c stays at 2, because a winner has
    to beat the hopeless variants too.
    """
    closeness = _CLOSE_DEVIATIONS * deviation / np.maximum(gaps, 1e-100)
    scale = np.clip(closeness, 2 if wants_verdict else 0.5, 2)
    return np.asarray(np.minimum(1 / variants, scale / np.sqrt(variants * np.maximum(trials, 1e-9))))


TEXTBOOK = Kind("thompson", _weights, matches_variance=True)
TUNED = Kind("tuned_thompson", _tuned_weights, shrinking_floor, reads_posterior=True)
