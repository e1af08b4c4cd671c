"""Estimates regret, Σ trials · (best rate − rate), from posterior draws, since no estimator is unbiased."""

from dataclasses import dataclass

import numpy as np

from whicharm.policies import Bools, Evidence, Floats
from whicharm.policies.thompson import posterior
from whicharm.stats.evidence import borrow
from whicharm.stats.shifts import Shift, Shifts, shifted

MIN_DRAWS, MAX_DRAWS = 200, 10_000
# Bounds the cost with many variants: 400 draws of 1,000.
MAX_DRAWN_RATES = 400_000


@dataclass(frozen=True)
class Regret:
    """An experiment's regret, in rescaled rewards."""

    estimate: float
    at_most: float  # the 97.5% quantile
    even_split: float  # had each segment's trials been split evenly among its tried variants
    gaps: Floats  # (segments, K), 0 where there are no trials


def regret(evidence: Evidence, served: Floats, shifts: Shifts, rng: np.random.Generator) -> Regret:
    """Returns one experiment's regret. Arrays are (segments, K); `served` is the unscaled trial counts.

    `at_most` is the larger of the bounds from the raw rates and from the shifted ones. Segments do not
    borrow for it, since that would count each trial once for every segment.
    """
    used, gaps = served.any(-1), np.zeros(served.shape)
    if not used.any():
        return Regret(0.0, 0.0, 0.0, gaps)
    counts, trials = (evidence.successes[used], evidence.trials[used]), served[used]
    # An untried variant's posterior is only its prior, which would pass for the best rate.
    tried = trials > 0
    rates = _draw(Evidence(*counts, evidence.priors), rng)
    possible_shift = shifts.sure.rate[used] + shifts.unsure_successes[used] / np.maximum(trials, 1)
    losses = [(_gaps(draws, tried) * trials).sum((1, 2)) for draws in (rates, rates + possible_shift)]
    if len(trials) > 1 or shifts.sure.moves_any:
        borrowed = borrow(*shifted(*counts, Shift(*(array[used] for array in shifts.sure))))
        rates = _draw(Evidence(*borrowed, evidence.priors), rng)
    gaps[used] = _gaps(rates, tried).mean(0)
    estimate = float((gaps * served).sum())
    at_most = max(estimate, float(np.quantile(losses, 0.975, axis=1).max()))
    even_split = float(gaps[used].sum(-1) / tried.sum(-1) @ trials.sum(-1))
    return Regret(estimate, at_most, even_split, gaps)


def _draw(evidence: Evidence, rng: np.random.Generator) -> Floats:
    # A flat prior would let any barely tried variant pass for the best. This one is at the pooled rate.
    pooled = np.array([evidence.successes, evidence.failures]).sum(-1, keepdims=True) + 1
    alpha, beta = posterior(evidence, *(pooled / pooled.min(0)))
    draws = np.clip(MAX_DRAWN_RATES // alpha.size, MIN_DRAWS, MAX_DRAWS)
    return rng.beta(alpha, beta, (draws, *alpha.shape))


def _gaps(rates: Floats, tried: Bools) -> Floats:
    return np.where(tried, rates.max(-1, keepdims=True, where=tried, initial=-np.inf) - rates, 0)
