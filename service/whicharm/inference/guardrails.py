"""Tests whether a variant is worse than the control on a guardrail metric, by more than its tolerance."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.inference.pairwise import RHO, Scores, boundary
from whicharm.inference.sequential_test import SequentialTest
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.stats.cohorts import Cohorts

# Shared among an experiment's guardrails and variants.
FALSE_STOP_RATE = 0.05
# How often a harmless variant may look harmed at any one time. Shared among the guardrails.
_FALSE_SUSPICION_RATE = 0.05
# A guardrail has not judged a variant on fewer matured trials than this, of it and of the control.
LEAST_TRIALS = 100
# The largest share of the main metric's overlap that a guardrail needs: with a longer window, it always lags.
MOST_SHARE = 0.5
_SHARES = MOST_SHARE * 0.9 ** np.arange(130)[:, None]


class Harm(NamedTuple):
    """Masks (..., K) of the variants for which harm beyond the tolerance is proven, or is disproven."""

    shown: Bools
    ruled_out: Bools


def harm(test: SequentialTest, metric: Metric, control: int, guardrails: int) -> Harm:
    """Tests each variant against the slot `control`, allowing for the guardrail's tolerance.

    It reads the confidence sequence of variant − (1 ± tolerance) × control from the guardrail's `test`.
    The error rate is split among the experiment's `guardrails` guardrails and the variants.
    """
    rows = slice(control, control + 1)
    scores = test.pairs.totals(rows)
    excess, variance = _past_tolerance(scores, metric)
    alpha = FALSE_STOP_RATE / (guardrails * (test.variants - 1))
    margin = test.pairs.margin(variance, test.dispersion, alpha, rows)
    is_compared = (scores.overlap > 0) & (np.arange(excess.shape[-1]) != control)
    return Harm(*((is_compared & (side * excess > margin))[..., 0, :] for side in (1, -1)))


def looks_harmed(
    test: SequentialTest, cohorts: Cohorts, metric: Metric, control: int, guardrails: int
) -> Bools:
    """Returns a mask of the variants that a one-sided z-test finds worse than the tolerance allows.

    It tests the judged trials, and separately all trials so far; either may find harm. A repeated z-test is
    no proof, so the result only delays shipping a variant, and never disables it.
    """
    views = _against(test, control), _so_far(cohorts, metric, control)
    z = -ndtri(_FALSE_SUSPICION_RATE / (len(views) * guardrails))
    excess, variance = _past_tolerance(Scores(*np.stack(views, 1)), metric)
    # Where all outcomes are alike, the excess is a rounding error.
    is_worse = (excess > z * np.sqrt(variance)) & (variance > 1e-24)
    return np.asarray(is_worse.any(0) & (np.arange(excess.shape[-1]) != control))


def share_judged(test: SequentialTest, main: SequentialTest, control: int) -> Floats:
    """Returns each variant's evidence in the guardrail's `test`, as a share of what it needs (1 is enough).

    Evidence is `Scores.overlap` with the control. A variant needs as much as would prove its lead in `main`,
    the main metric's test, capped at `MOST_SHARE` of what it has there.
    The variant and the control also need `LEAST_TRIALS` trials each.
    """
    score, variance, overlap, _ = _against(main, control)
    proves = -score * _SHARES > boundary(variance * _SHARES, RHO * main.dispersion**2, main.alpha)
    needed = overlap * np.where(proves, _SHARES, MOST_SHARE).min(0)
    side_by_side = _against(test, control).overlap / np.maximum(needed, 1e-9)
    return np.asarray(np.minimum(side_by_side, np.minimum(test.trials, test.trials[control]) / LEAST_TRIALS))


def _against(test: SequentialTest, control: int) -> Scores:
    """Returns `Scores` with i the control and j each variant: a positive score means the control leads."""
    return Scores(*(sums[0] for sums in test.pairs.totals(slice(control, control + 1))))


def _so_far(cohorts: Cohorts, metric: Metric, control: int) -> Scores:
    """Returns `Scores` like `_against`, but by Mantel-Haenszel on all trials, matured or not.

    Trials are compared only within one cohort, offer and segment, so they have had equal time for a reward.
    """
    theirs = np.reshape(cohorts.sums, (3, -1, cohorts.sums.trials.shape[-1]))
    own = theirs[..., control, None]
    trials, total, squares = own + theirs
    own_share, their_share = own[0] / np.maximum(trials, 1), theirs[0] / np.maximum(trials, 1)
    overlap = own[0] * their_share
    spread = np.maximum(squares - total**2 / np.maximum(trials, 1), 0) / np.maximum(trials - 1, 1)
    score, level = own[1] * their_share - theirs[1] * own_share, own[1] * their_share
    return Scores(*np.sum([score, overlap * spread, overlap, level + overlap * metric.missing], 1))


def _past_tolerance(scores: Scores, metric: Metric) -> tuple[Floats, Floats]:
    """Returns the control's score less the score that the tolerance allows, and that excess's variance.

    The excess is a sum over trials, not a rate: about overlap × (control's lead − tolerated lead).
    """
    tolerance = metric.tolerance or 0
    # The control's rate times the overlap, measured from the user's 0. It is negative where more is worse.
    level = scores.level + scores.overlap * metric.worst / metric.unit
    variance = scores.variance * np.where(level < 0, 1 + tolerance, 1) ** 2
    return scores.score - tolerance * np.abs(level), variance
