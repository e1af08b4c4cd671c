"""The stopping rule: the expected loss from shipping an unproven leader, and the trials still needed.

It reads only the side-by-side comparisons, which no drift biases. Leading axes, if any, are simulated runs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from whicharm.inference.contrast import RHO, Contrast, boundary
from whicharm.inference.sequential_test import FALSE_WINNER_RATE, SequentialTest
from whicharm.model.definition import TOLERATED_LOSS
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats, Goal, Policy

# The rarer outcomes needed in all, for each enabled variant. A bandit needs more, since it starves a variant
# that starts unluckily.
_OUTCOMES, _BANDIT_OUTCOMES = 50, 200
_FORECAST_OUTCOMES = 20
# The multiples of the present evidence at which a forecast tries the rule.
_GROWTHS = 1.02 * 1.1 ** np.arange(75)
_CLEAR_RATE = 0.025

# A quadrature on [0, 1] with most of its nodes near 0, where a narrow posterior needs them.
_ROOTS, _ROOT_WEIGHTS = np.polynomial.legendre.leggauss(48)
_NODES, _WEIGHTS = ((_ROOTS + 1) / 2) ** 2, _ROOT_WEIGHTS * (_ROOTS + 1) / 2


class StoppingRule(NamedTuple):
    """The settings from an experiment's definition that the stopping rule uses."""

    metric: Metric
    enabled: Bools
    policy: Policy
    goal: Goal = "earn"
    tolerated_loss: float = TOLERATED_LOSS
    planned_trials: int | None = None

    @property
    def outcomes_needed(self) -> int:
        return int(self.enabled.sum()) * (_BANDIT_OUTCOMES if self.policy.kind.learns else _OUTCOMES)


class _Gaps(NamedTuple):
    """The leader's lead over each variant, as a normal distribution. Arrays are (..., K)."""

    mean: Floats  # infinite for the leader and disabled variants; NaN if never served beside the leader
    error: Floats  # standard error
    rate: Floats  # the leader's, in the user's units; NaN unless positive

    def expected_loss(self) -> Floats:
        """Returns the expected loss from shipping the leader, as a share of the leader's rate.

        It takes the gaps to be independent, which can only raise the result.
        """
        mean, error = np.where(np.isinf(self.mean), np.inf, self.mean / self.rate), self.error / self.rate
        error = np.where(np.isinf(mean), 1, error + 1e-12)
        reach = np.clip((5 * error - mean).max(-1, keepdims=True), 0, 1)  # no more than all can be lost
        none_ahead = ndtr(((reach * _NODES)[..., None] + mean[..., None, :]) / error[..., None, :]).prod(-1)
        return np.asarray(reach[..., 0] * ((1 - none_ahead) @ _WEIGHTS))

    def projected(self, growth: float) -> "_Gaps":
        """Returns the gaps to expect once there is `growth` times as much evidence.

        Each variance is divided by `growth`, and the variance removed is added to the squared mean.
        """
        error = np.where(np.isinf(self.mean), 0, self.error)
        return _Gaps(np.sqrt(self.mean**2 + error**2 * (1 - 1 / growth)), error / growth**0.5, self.rate)


def trials_to_decide(rule: StoppingRule, rate: float, lift: float, spread: float = 1) -> float:
    """Forecasts, before an experiment starts, the trials until its leader is proven or safe to ship.

    It assumes an even split, with one variant at `rate` × (1 + `lift`) and the rest at `rate`. `spread` is
    the rewards' variance divided by rate × (1 − rate), so 1 for 0-or-1 rewards.
    """
    count, gap = int(rule.enabled.sum()), rate * lift
    trials = 10 * 1.05 ** np.arange(600)
    variance, overlaps = spread * rate * (1 - rate), trials / count / 2
    size_squared = max(spread**2, min(16 * variance, 1))
    errors = np.sqrt(variance / overlaps)[:, None] * np.ones(count - 1)
    losses = _Gaps(np.full(errors.shape, gap), errors, np.array(rate)).expected_loss()
    is_safe = (losses < rule.tolerated_loss) & (trials * variance / size_squared >= rule.outcomes_needed)
    margins = boundary(variance * overlaps, RHO * size_squared, FALSE_WINNER_RATE / (count - 1))
    return float(trials[is_safe | (gap * overlaps > margins)].min(initial=np.inf))


class Outlook:
    """Whether the variant in slot `leader` is safe to ship now, and how many trials a decision needs."""

    def __init__(self, rule: StoppingRule, test: SequentialTest, leader: int | NDArray[np.intp]) -> None:
        self._rule, self._test = rule, test
        self._is_rival = rule.enabled & (np.arange(len(rule.enabled)) != np.asarray(leader)[..., None])
        row = np.asarray(leader - np.min(leader))[..., None, None]
        of_rows = test.contrast(slice(np.min(leader), np.max(leader) + 1))
        self.contrast = contrast = Contrast._make(
            np.take_along_axis(field, row, -2)[..., 0, :] for field in of_rows
        )
        # A leader with no error at all has a rate of 0, so a loss is a share of the higher rate.
        rate = np.maximum(*map(rule.metric.from_excess, (contrast.own, contrast.other)))
        rate = np.where(rate > 1e-9 * contrast.seen_span, rate, np.nan)
        gap = np.where(self._is_rival, contrast.difference, np.inf)
        self._gaps = _Gaps(gap, np.sqrt(contrast.variance), rate)
        self.expected_loss = self._gaps.expected_loss()
        self.is_whole: Bools = (contrast.is_whole | ~self._is_rival).all(-1)
        self._trials = test.trials.sum(-1)
        self._outcomes = self._trials * np.where(self._is_rival, contrast.outcomes_a_trial, 0).max(-1)

    @property
    def is_safe(self) -> Bools:
        rule = self._rule
        is_past_look = self._test.judged_trials >= (rule.planned_trials or 0)
        has_evidence = self.is_whole & (self._outcomes >= rule.outcomes_needed) & is_past_look
        return np.asarray(has_evidence & (self.expected_loss < rule.tolerated_loss))

    def trials_needed(self) -> Floats:
        """Forecasts the total trials at which the leader is proven or safe. NaN if unknown."""
        rule, alpha, contrast = self._rule, self._test.alpha, self.contrast
        # A bandit's trailing variants get about the square root of the trials.
        power = 2 if rule.policy.kind.learns and rule.goal == "earn" else 1
        unseen = contrast.unseen(alpha, self._test.terms.ends)
        safe_at, proven_at = np.full((2, *self.expected_loss.shape), np.inf)
        for growth in _GROWTHS[_GROWTHS**power <= _GROWTHS[-1]]:
            gaps, trials = self._gaps.projected(growth), self._trials * growth**power
            is_safe = gaps.expected_loss() < rule.tolerated_loss
            margin = np.maximum(contrast.grown(growth).margin(alpha), unseen / growth)
            is_proven = (gaps.mean > margin) | ~self._is_rival
            safe_at = np.where(is_safe, np.minimum(safe_at, trials), safe_at)
            proven_at = np.where(is_proven.all(-1), np.minimum(proven_at, trials), proven_at)
            if np.isfinite(np.minimum(safe_at, proven_at)).all():
                break
        enough_at = self._trials * rule.outcomes_needed / np.maximum(self._outcomes, 1)
        needed = np.minimum(np.maximum(safe_at, enough_at), proven_at)
        return np.where(np.isfinite(needed) & (self._outcomes >= _FORECAST_OUTCOMES), needed, np.nan)


def segments_differ(test: SequentialTest, enabled: Bools, leader: int) -> bool:
    """Returns whether some rival is clearly ahead of the leader in one segment, and behind in another."""
    used = np.flatnonzero(test.pairs.trials[0].any(-1)).tolist()
    if len(used) < 2:
        return False
    contrast = Contrast._make(
        map(np.array, zip(*(test.against_all(leader, each) for each in used), strict=True))
    )
    margin = -ndtri(_CLEAR_RATE / ((len(used) - 1) * test.rivals)) * np.sqrt(contrast.variance)
    lead = contrast.difference
    return bool(((lead > margin).any(0) & (lead < -margin).any(0) & enabled).any())
