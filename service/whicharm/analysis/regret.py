"""Regret, Σ trials · (best rate − rate), from posterior draws: it has no unbiased estimate."""

from dataclasses import dataclass

import numpy as np

from whicharm.analysis.posterior import posterior
from whicharm.policies import Evidence, Floats

MAX_DRAWS = 10_000
# Bounds the cost with many variants: 400 draws of 1,000.
MAX_DRAWN_RATES = 400_000


@dataclass(frozen=True)
class Regret:
    """In rescaled rewards."""

    estimate: float
    at_most: float  # the 97.5% quantile
    even_split: float  # had the same trials been split evenly among the tried variants
    gaps: Floats  # (K,), NaN for a variant without trials
    by_variant: Floats  # (K,)
    curve: Floats  # (P,)


def regret(
    evidence: Evidence,
    curve_trials: Floats,
    rng: np.random.Generator,
    corrections: Floats | None = None,
    served: Floats | None = None,
) -> Regret:
    """For one experiment. `curve_trials` is (P, K): each variant's trials so far, at P moments.

    Under drift a variant's rate also reflects when it was served, so `at_most` is the larger of two
    figures: from the rates as they are, and with `corrections` added to the successes.
    `served` is the real trials, where the evidence has been scaled.
    """
    # An untried variant's posterior is only its prior, which would pass for the best rate.
    tried = evidence.trials > 0
    trials = (evidence.trials if served is None else served)[tried]
    gaps, by_variant = np.full(tried.shape, np.nan), np.zeros(tried.shape)
    if not trials.size:
        return Regret(0.0, 0.0, 0.0, gaps, by_variant, np.zeros(len(curve_trials)))
    # A flat prior would let any barely tried variant pass for the best. This one is at the pooled rate.
    pooled = np.array([evidence.successes.sum(), evidence.failures.sum()]) + 1
    alpha, beta = posterior(evidence, *(pooled / pooled.min()))
    draws = min(MAX_DRAWS, MAX_DRAWN_RATES // trials.size)
    rates = rng.beta(alpha[tried], beta[tried], (draws, trials.size))
    drawn_gaps = rates.max(-1, keepdims=True) - rates
    gaps[tried] = drawn_gaps.mean(0)
    by_variant[tried] = gaps[tried] * trials
    corrected = rates if corrections is None else rates + corrections[tried] / trials
    losses = (drawn_gaps @ trials, (corrected.max(-1, keepdims=True) - corrected) @ trials)
    return Regret(
        estimate=float(by_variant.sum()),
        at_most=float(np.quantile(losses, 0.975, axis=1).max()),
        even_split=float(gaps[tried].mean() * trials.sum()),
        gaps=gaps,
        by_variant=by_variant,
        curve=curve_trials.reshape(-1, tried.size)[:, tried] @ gaps[tried],
    )
