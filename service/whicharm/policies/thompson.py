"""Thompson sampling (Thompson 1933), as probabilities, and a tuned form of it."""

import numpy as np

from whicharm.policies.best import probability_best
from whicharm.policies.kind import Evidence, Floats, Kind

# These come from a search on the tuning half of benchmarks/upworthy.py, and on close rates that drift.
OPTIMISM = 1.7  # in standard deviations
_MATURING_OUTCOMES = 50  # of the rarer kind, for each variant
# These divide the variance. Early luck is the hardest to undo once the base rate has moved, so the start is
# slow. A narrower end would leave the closest rivals untried in a run of millions.
_FIRST_NARROWING, _LAST_NARROWING = 3, 6
# A variant that trails by this many standard deviations of one reward has a floor of 1/√(Kt).
_CLOSE_DEVIATIONS = 0.4
# So does one whose share of the trials so far is this many times that floor.
_AMPLE_SHARE = 9


def posterior(evidence: Evidence) -> tuple[Floats, Floats]:
    """Returns the posterior alpha and beta, from each variant's prior or else Beta(1, 1)."""
    priors = np.ones(2) if evidence.priors is None else np.nan_to_num(evidence.priors, nan=1)
    return priors[..., 0] + evidence.successes, priors[..., 1] + evidence.failures


def _weights(evidence: Evidence, decisions: int) -> Floats:
    return probability_best(*posterior(evidence))


def _tuned_weights(evidence: Evidence, decisions: int) -> Floats:
    """Returns P(best) under optimistic, narrowed posteriors, which waste fewer trials on clear losers."""
    alpha, beta = posterior(evidence)
    rarer = np.minimum(evidence.successes.sum(-1, keepdims=True), evidence.failures.sum(-1, keepdims=True))
    # Retiring variants does not make an experiment young again.
    youth = np.minimum(_youth(rarer, alpha.shape[-1]), evidence.live_share)
    narrowing = 1 / (youth / _FIRST_NARROWING + (1 - youth) / _LAST_NARROWING)
    # Exploring a variant pays only for as long as it stays, and the older ones tend to retire first.
    deviations = _optimism(youth) * (1 - evidence.seniority)
    # The root is the standard deviation of the log odds.
    optimistic_alpha = alpha * (1 + deviations * np.sqrt(1 / alpha + 1 / beta))
    return probability_best(narrowing * optimistic_alpha, narrowing * beta)


def optimism(rarer: Floats | float, variants: Floats | int, at_first: Floats | float = OPTIMISM) -> Floats:
    """Returns how many standard deviations to add to estimates: about `at_first` with no data, then fewer."""
    return _optimism(_youth(rarer, variants), at_first)


def _optimism(youth: Floats, at_first: Floats | float = OPTIMISM) -> Floats:
    return np.asarray(at_first * youth**0.25)


def _youth(rarer: Floats | float, variants: Floats | int) -> Floats:
    """Falls from about 1 towards 0 as `rarer / variants`, the rarer outcomes for each variant, grows."""
    return np.asarray(1 / (1 + (rarer + 1) / (_MATURING_OUTCOMES * variants)))


def shrinking_floor(evidence: Evidence) -> Floats:
    """Returns each variant's least probability, which shrinks as the trials grow. See `floor_by_gap`."""
    alpha, beta = posterior(evidence)
    shrunk = alpha / (alpha + beta)
    best = shrunk.max(-1, keepdims=True)
    # A variant on the floor has too few trials to outweigh its prior, so the gap goes by its counts.
    gaps = best - (evidence.successes + shrunk) / (evidence.trials + 1)
    deviation = np.sqrt(evidence.dispersion * best * (1 - best))
    own_total = evidence.trials.sum(-1, keepdims=True)
    total = own_total if evidence.experiment_trials is None else evidence.experiment_trials
    shares = evidence.trials / np.maximum(own_total, 1e-9)
    with_retired = total / evidence.live_share
    return floor_by_gap(gaps, deviation, alpha.shape[-1], with_retired, shares, evidence.wants_verdict)


def floor_by_gap(
    gaps: Floats,
    deviation: Floats | float,
    variants: Floats | int,
    trials: Floats | float,
    shares: Floats | float = 0.0,
    wants_verdict: bool = False,
) -> Floats:
    """Returns each variant's floor, min(1/K, c/√(Kt)), for K variants after t trials.

    c falls from 2 to ½ as the gap to the best rate grows against `deviation`, a reward's standard deviation:
    a close rival costs less and needs more trials. It falls too as the variant's part of the trials so far,
    `shares`, outgrows the floor, whose few more trials could then hardly overturn them. With `wants_verdict`,
    c stays at 2, because a winner has to beat every variant.
    """
    unit = 1 / np.sqrt(variants * np.maximum(trials, 1e-9))
    closeness = _CLOSE_DEVIATIONS * deviation / np.maximum(gaps, 1e-100)
    scarcity = _AMPLE_SHARE * unit / np.maximum(shares, 1e-100)
    scale = np.clip(np.minimum(closeness, scarcity), 2 if wants_verdict else 0.5, 2)
    return np.asarray(np.minimum(1 / variants, scale * unit))


TEXTBOOK = Kind("thompson", _weights, matches_variance=True)
TUNED = Kind("tuned_thompson", _tuned_weights, shrinking_floor, reads_posterior=True)
