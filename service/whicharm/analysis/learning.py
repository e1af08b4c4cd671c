"""From weighed sums to the evidence that a policy is handed. Arrays are (..., segments, K)."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

from whicharm.analysis.posterior import dispersion
from whicharm.policies import Evidence, Floats, Policy

# How many successes' worth of the other segments' counts a segment may borrow.
_BORROWINGS = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 1e18])


def evidence(
    policy: Policy,
    sums: Floats,
    missing: float = 0.0,
    priors: Floats | None = None,
    shifts: Floats | None = None,
) -> Evidence:
    # The index policies' guarantees rest on the range alone.
    own = counted(sums, missing, match_variance=policy.name in ("thompson", "tuned_thompson"))
    successes, trials = borrow(*shifted(own.successes, own.trials, shifts))
    return Evidence(successes, trials, priors, own.experiment_trials)


def counted(sums: Floats, missing: float, match_variance: bool) -> Evidence:
    """Rewards that use little of their range vary less than a Beta expects, and so count as more trials."""
    trials, excess, squares = sums
    # Rewards can outrun the trials that were due to have them.
    trials = np.maximum(
        trials, np.abs(excess) / np.where(excess > 0, max(1 - missing, 1e-9), max(missing, 1e-9))
    )
    successes = np.clip(missing * trials + excess, 0, trials)
    total = _pooled(trials)
    if match_variance:
        scale = 1 / _spread(successes, missing**2 * trials + 2 * missing * excess + squares, trials)
        successes, trials = successes * scale, trials * scale
    return Evidence(successes, trials, experiment_trials=total)


def _spread(successes: Floats, squares: Floats, trials: Floats) -> Floats:
    """For each variant. A reward at the far end of the range is added, as one may not have come yet."""
    pooled = dispersion(_pooled(successes), _pooled(squares), _pooled(trials))
    successes, squares, trials = (each.sum(-2, keepdims=True) for each in (successes, squares, trials))
    far_end = successes < trials / 2
    return np.maximum(dispersion(successes + far_end, squares + far_end, trials + 1), pooled)


def shifted(successes: Floats, trials: Floats, shifts: Floats | None) -> tuple[Floats, Floats]:
    """By the sure shifts, which leave a variant only as many trials as it had side by side."""
    if shifts is None:
        return successes, trials
    kept = 1 - shifts[1]
    return kept * np.clip(successes + shifts[0] * trials, 0, trials), kept * trials


def borrow(successes: Floats, trials: Floats) -> tuple[Floats, Floats]:
    """Adds the other segments' counts to each one's, as far as they have predicted its results."""
    if trials.shape[-2] == 1:
        return successes, trials
    failures = trials - successes
    other_successes = np.maximum(successes.sum(-2, keepdims=True) - successes, 0)
    other_failures = np.maximum(failures.sum(-2, keepdims=True) - failures, 0)
    rate = (_pooled(successes) + 1) / (_pooled(trials) + 2)
    rarer = np.minimum(rate, 1 - rate)
    on_hand = np.maximum(rarer * (other_successes + other_failures), 1e-9)
    limits = _BORROWINGS.reshape(-1, *[1] * trials.ndim)
    shares = np.minimum(limits / on_hand, 1)
    alpha, beta = rate / rarer + shares * other_successes, (1 - rate) / rarer + shares * other_failures
    likelihood = _pooled(betaln(alpha + successes, beta + failures) - betaln(alpha, beta))
    share = np.minimum(_BORROWINGS[likelihood.argmax(0)] / on_hand, 1)
    return successes + share * other_successes, trials + share * (other_successes + other_failures)


def restrict(whole: Evidence, segment: int | slice, offered: NDArray[np.bool_]) -> Evidence:
    successes, trials = (each[..., segment, :][..., offered] for each in (whole.successes, whole.trials))
    total = whole.experiment_trials
    return Evidence(
        successes,
        trials,
        None if whole.priors is None else whole.priors[offered],
        total if total is None or isinstance(segment, slice) else total[..., 0, :],
    )


def _pooled(array: Floats) -> Floats:
    total: Floats = array.sum((-2, -1), keepdims=True)
    return total
