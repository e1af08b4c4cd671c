"""The stopping rule: the expected loss from shipping an unproven leader, and the trials still needed.

The loss is that of the rates which a report shows. Leading axes, if any, are simulated runs.
"""

from collections.abc import Callable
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
_OUTCOMES, _BANDIT_OUTCOMES = 50, 280
_FORECAST_OUTCOMES = 20
# The multiples of the present evidence at which a forecast tries the rule.
_GROWTHS = np.append(1, 1.02 * 1.1 ** np.arange(75))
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


class _Beliefs(NamedTuple):
    """The rates, as independent normal distributions. Arrays are (..., K); the leader's (..., 1)."""

    gaps: Floats  # by how much each trails the leader; infinite for the leader and disabled variants
    errors: Floats  # standard errors
    leader_error: Floats
    leader_rate: Floats  # in the user's units; NaN unless positive

    def expected_loss(self) -> Floats:
        """Returns the mean of (best rate − leader's rate), as a share of the leader's rate.

        That mean is the integral over x of P(leader's rate < x < best rate).
        """
        low = -5 * self.leader_error
        width = np.maximum((5 * self.errors - self.gaps).max(-1, keepdims=True) - low, 0)
        x = low + width * _NODES
        none_above = ndtr((x[..., None] + self.gaps[..., None, :]) / self.errors[..., None, :]).prod(-1)
        between = ndtr(x / self.leader_error) * (1 - none_above)
        return np.asarray((width / self.leader_rate)[..., 0] * (between @ _WEIGHTS))

    def projected(self, growth: Floats) -> "_Beliefs":
        """Returns the beliefs to expect once there is `growth` times as much evidence."""
        gaps = _projected(self.gaps, self.errors**2 + self.leader_error**2, growth)
        return _Beliefs(gaps, self.errors / growth**0.5, self.leader_error / growth**0.5, self.leader_rate)


def _projected(gaps: Floats, variances: Floats, growth: Floats) -> Floats:
    """Returns the typical size of gaps on `growth` times the evidence: the variance removed adds to them."""
    return np.sqrt(gaps**2 + variances * (1 - 1 / growth))


def _least(growths: Floats, holds: Callable[[Floats], Bools], runs: tuple[int, ...]) -> Floats:
    """Finds by bisection, for each run, the least of `growths` at which something holds. NaN if at none."""
    low, high = np.zeros(runs, int), np.full(runs, len(growths))
    while (low < high).any():
        middle = np.minimum((low + high) // 2, len(growths) - 1)
        is_enough = holds(growths[middle][..., None])
        low, high = np.where(is_enough, low, middle + 1), np.where(is_enough, middle, high)
    return np.asarray(np.append(growths, np.nan)[high])


def trials_to_decide(rule: StoppingRule, rate: float, lift: float, spread: float = 1) -> float:
    """Forecasts, before an experiment starts, the trials until its leader is proven or safe to ship.

    It assumes an even split, with one variant at `rate` × (1 + `lift`) and the rest at `rate`. `spread` is
    the rewards' variance divided by rate × (1 − rate), so 1 for 0-or-1 rewards.
    """
    count, gap = int(rule.enabled.sum()), rate * lift
    trials = 10 * 1.05 ** np.arange(600)
    variance, overlaps = spread * rate * (1 - rate), trials / count / 2
    size_squared = max(spread**2, 4 * variance)
    error = np.sqrt(variance * count / trials)[:, None]
    losses = _Beliefs(
        np.full(count - 1, gap), error * np.ones(count - 1), error, np.array(rate)
    ).expected_loss()
    is_safe = (losses < rule.tolerated_loss) & (trials * variance / size_squared >= rule.outcomes_needed)
    margins = boundary(variance * overlaps, RHO * size_squared, FALSE_WINNER_RATE / (count - 1))
    return float(trials[is_safe | (gap * overlaps > margins)].min(initial=np.inf))


class Outlook:
    """Whether the variant in slot `leader` is safe to ship now, and how many trials a decision needs."""

    def __init__(
        self,
        rule: StoppingRule,
        test: SequentialTest,
        rates: Floats,
        variances: Floats,
        leader: int | NDArray[np.intp],
    ) -> None:
        """`rates` and `variances` are the posterior's, as excess."""
        self._rule, self._test = rule, test
        leaders = np.asarray(leader)[..., None]
        self._is_rival = rule.enabled & (np.arange(len(rule.enabled)) != leaders)
        of_rows = test.contrast(slice(leaders.min(), leaders.max() + 1))
        row = (leaders - leaders.min())[..., None]
        contrast = Contrast._make(np.take_along_axis(field, row, -2)[..., 0, :] for field in of_rows)
        self._contrast = contrast
        own, own_variance = (np.take_along_axis(each, leaders, -1) for each in (rates, variances))
        rate = rule.metric.from_excess(own)
        self._beliefs = _Beliefs(
            np.where(self._is_rival, own - rates, np.inf),
            np.sqrt(variances),
            np.sqrt(own_variance),
            np.where(rate > 1e-9 * contrast.seen_span[..., :1], rate, np.nan),
        )
        self.expected_loss = self._beliefs.expected_loss()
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
        rule, alpha, contrast = self._rule, self._test.alpha, self._contrast
        # A proof must beat trailing variants too, which a bandit gives about the square root of the trials.
        power = 2 if rule.policy.kind.learns and rule.goal == "earn" else 1
        unseen = contrast.unseen(alpha, self._test.terms.ends)

        def is_safe(growth: Floats) -> Bools:
            return self._beliefs.projected(growth).expected_loss() < rule.tolerated_loss

        def is_proven(growth: Floats) -> Bools:
            margin = np.maximum(contrast.grown(growth).margin(alpha), unseen / growth)
            is_beaten = _projected(contrast.difference, contrast.variance, growth) > margin
            return np.asarray((is_beaten | ~self._is_rival).all(-1))

        runs, growths = self.expected_loss.shape, _GROWTHS[_GROWTHS**power <= _GROWTHS[-1]]
        safe_at = self._trials * _least(_GROWTHS, is_safe, runs)
        proven_at = self._trials * _least(growths, is_proven, runs) ** power
        enough_at = self._trials * rule.outcomes_needed / np.maximum(self._outcomes, 1)
        needed = np.fmin(np.maximum(safe_at, enough_at), proven_at)
        return np.where(self._outcomes >= _FORECAST_OUTCOMES, needed, np.nan)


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
