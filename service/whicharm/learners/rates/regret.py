"""Estimates regret, Σ trials · (best rate − rate), from posterior draws."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.beta import Beta

MIN_DRAWS, MAX_DRAWS = 200, 10_000
# Bounds the cost with many variants: 400 draws of 1,000.
MAX_DRAWN_RATES = 400_000
# The estimate takes the best of this many leading variants. Among hundreds that are barely tried, the best
# draw would only reflect the prior's tail.
_LEADERS = 4


@dataclass(frozen=True)
class RegretEstimate:
    """An experiment's regret, on the scale of the beliefs that it comes from."""

    estimate: float
    at_most: float  # the 97.5% quantile
    even_split: float  # had each segment's trials been split evenly among its tried variants
    gaps: Floats  # (segments, K): the mean loss on a variant's own trials, 0 where there are none


class Beliefs(NamedTuple):
    """Three posteriors of the rates, each (..., segments, K), from which regret is estimated."""

    posterior: Beta
    cautious: Beta  # under a prior so weak that a barely tried variant may be far from the rest
    as_observed: Beta  # at the base rates that each variant met


def estimate_regret(beliefs: Beliefs, served: Floats, rng: np.random.Generator) -> RegretEstimate:
    """Returns the regret against the best variant that was tried in each offer and segment.

    `served` has the numbers of trials, (offers, segments, K).
    """
    used, lost, even_split = served.any((0, 2)), np.zeros(served.shape[1:]), 0.0
    if not used.any():
        return RegretEstimate(0.0, 0.0, 0.0, lost)
    posterior, cautious, observed = (Beta(*np.array(belief)[:, used]) for belief in beliefs)
    likely, possible = _draw(posterior, rng), _draw(cautious, rng)
    means, totals = likely.mean(0), np.zeros(len(possible))
    for trials in served[:, used]:
        # An untried variant's posterior is only its prior, which would pass for the best rate.
        tried = trials > 0
        leads = tried & (np.where(tried, -means, 1).argsort().argsort() < _LEADERS)
        best = likely.max(-1, keepdims=True, where=leads, initial=0).mean(0)
        stakes = _stakes(best, means, observed.rates)
        gaps = np.maximum(best - means, 0) * tried  # rounding could leave the best below itself
        lost[used] += trials * gaps * stakes
        even_split += gaps.sum(-1) / np.maximum(tried.sum(-1), 1) @ trials.sum(-1)
        best = possible.max(-1, keepdims=True, where=tried, initial=0)
        # A variant that is worse than it seems may also have met better times than it seems.
        stakes = np.maximum(stakes, _stakes(best, possible, observed.rates))
        totals += np.tensordot((best - possible) * stakes, trials)
    estimate = float(lost.sum())
    at_most = max(estimate, float(np.quantile(totals, 0.975)))
    return RegretEstimate(estimate, at_most, float(even_split), lost / np.maximum(served.sum(0), 1))


def _stakes(best: Floats, rates: Floats, observed: Floats) -> Floats:
    """Returns the factor that turns each gap, `best` − `rates`, into the gap during that variant's trials.

    `rates` are adjusted for the base rate, and `observed` are not. A fixed gap in log odds is a gap in rates
    proportional to p · (1 − p), where p is midway between the two rates.
    """
    midway = np.clip((best + rates) / 2, 1e-12, 1 - 1e-12)
    met = np.clip(midway + observed - rates, 0, 1)
    stakes: Floats = met * (1 - met) / (midway * (1 - midway))
    return stakes


def _draw(posterior: Beta, rng: np.random.Generator) -> Floats:
    draws = np.clip(MAX_DRAWN_RATES // posterior.successes.size, MIN_DRAWS, MAX_DRAWS)
    rates = rng.beta(*posterior, (draws, *posterior.successes.shape))
    if rates.shape[1] == 1:
        return rates
    # Segments that borrow share their errors, so a variant is drawn at the same quantile in all of them.
    return np.take_along_axis(np.sort(rates, 0), rates[:, :1].argsort(0), 0)
