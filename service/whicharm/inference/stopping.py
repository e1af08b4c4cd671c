"""The stopping rule: the expected loss from shipping an unproven leader, and the trials still needed.

Everything here is on matured trials alone. Leading axes, if any, are simulated runs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, betaincinv, ndtr, ndtri

from whicharm.inference.pairwise import RHO, Scores, boundary
from whicharm.inference.sequential_test import FALSE_WINNER_RATE, SequentialTest
from whicharm.model.definition import TOLERATED_LOSS
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats, Goal, Policy
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts

# The rarer outcomes needed in all, for each enabled variant. A bandit needs more, since it starves a variant
# that starts unluckily.
_OUTCOMES, _BANDIT_OUTCOMES = 50, 200
# A slow rise flatters a bandit's leader before the posterior notices it. So the side-by-side comparison,
# which no drift biases but which is noisier, must agree to within this factor.
_SIDE_BY_SIDE_SLACK = 5
_FORECAST_OUTCOMES = 20
# The multiples of the present evidence at which a forecast tries the rule.
_GROWTHS = 1.02 * 1.1 ** np.arange(75)
_CLEAR_RATE = 0.025
# Traffic is taken to go on as over this time, which holds each weekday once.
_RECENT_MS = 7 * 86_400_000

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

    @property
    def outcomes_needed(self) -> int:
        return int(self.enabled.sum()) * (_BANDIT_OUTCOMES if self.policy.kind.learns else _OUTCOMES)


class _Gaps(NamedTuple):
    """The leader's lead over each variant, as a normal distribution. Arrays are (..., K), rescaled."""

    mean: Floats  # infinite for the leader and disabled variants; NaN if never served beside the leader
    error: Floats  # standard error
    rate: Floats  # the leader's, as `_from_zero` gives it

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
    errors = np.sqrt(variance / overlaps)[:, None] * np.ones(count - 1)
    losses = _Gaps(np.full(errors.shape, gap), errors, np.array(rate)).expected_loss()
    is_safe = (losses < rule.tolerated_loss) & (trials * min(rate, 1 - rate) >= spread * rule.outcomes_needed)
    is_proven = gap * overlaps > boundary(variance * overlaps, np.array(RHO), FALSE_WINNER_RATE / (count - 1))
    return float(trials[is_safe | is_proven].min(initial=np.inf))


class Outlook:
    """Whether the variant in slot `leader` is safe to ship now, and how many trials a decision needs."""

    def __init__(
        self, rule: StoppingRule, test: SequentialTest, posterior: Beta, leader: int | NDArray[np.intp]
    ) -> None:
        self._rule, self._test, self._posterior = rule, test, posterior
        self._is_leader = np.arange(len(rule.enabled)) == np.asarray(leader)[..., None]
        self._is_rival = rule.enabled & ~self._is_leader
        self._rate = _from_zero(rule.metric, self._leaders(posterior.rates))
        rows = slice(np.min(leader), np.max(leader) + 1)
        of_rows = test.pairs.totals(rows)
        scores = self._scores = Scores(
            *((sums * self._is_leader[..., rows, None]).sum(-2) for sums in of_rows)
        )
        gap, error, rate = map(scores.per_overlap, (scores.score, np.sqrt(scores.variance), scores.level))
        # A leader with no failure at all has a side-by-side rate of 0.
        rate = _from_zero(rule.metric, rate)
        rate = np.where(np.isnan(rate), self._rate, rate)
        self._side_by_side = _Gaps(np.where(self._is_rival, gap, np.inf), error, rate)
        self.expected_loss = self._expected_loss()
        # Where failures are rare, a bandit starves the variant that has them. So count them at its rate.
        worst = np.where(rule.enabled, posterior.rates, 1).min(-1)
        failures = np.maximum(test.judged_trials - test.successes.sum(-1), test.judged_trials * (1 - worst))
        self._outcomes = np.minimum(test.successes.sum(-1), failures) / test.dispersion[..., 0]

    @property
    def is_safe(self) -> Bools:
        is_small = self._is_tolerable(self.expected_loss, self._side_by_side)
        has_outcomes: Bools = self._outcomes >= self._rule.outcomes_needed
        is_past_look: bool = self._test.judged_trials >= (self._test.planned or 0)
        return is_small & has_outcomes & is_past_look

    def trials_needed(self) -> Floats:
        """Forecasts the total matured trials at which the leader is proven or safe. NaN if unknown."""
        rule, test, scores, rates = self._rule, self._test, self._scores, self._posterior.rates
        variances = rates * (1 - rates) / self._posterior.trials
        gaps = np.where(self._is_rival, self._leaders(rates) - rates, np.inf)
        believed = _Gaps(gaps, np.sqrt(variances + self._leaders(variances)), self._rate)
        # A bandit's trailing variants get about the square root of the trials.
        power = 2 if rule.policy.kind.learns and rule.goal == "earn" else 1
        safe_at, proven_at = np.full((2, *self.expected_loss.shape), np.inf)
        for growth in _GROWTHS[_GROWTHS**power <= _GROWTHS[-1]]:
            side_by_side, trials = self._side_by_side.projected(growth), test.judged_trials * growth**power
            is_safe = self._is_tolerable(believed.projected(growth).expected_loss(), side_by_side)
            margin = boundary(growth * scores.variance, RHO * test.dispersion**2, test.alpha)
            is_proven = (side_by_side.mean > scores.per_overlap(margin) / growth) | ~self._is_rival
            safe_at = np.where(is_safe, np.minimum(safe_at, trials), safe_at)
            proven_at = np.where(is_proven.all(-1), np.minimum(proven_at, trials), proven_at)
            if np.isfinite(np.minimum(safe_at, proven_at)).all():
                break
        enough_at = test.judged_trials * rule.outcomes_needed / np.maximum(self._outcomes, 1)
        needed = np.minimum(np.maximum(safe_at, enough_at), proven_at)
        return np.where(np.isfinite(needed) & (self._outcomes >= _FORECAST_OUTCOMES), needed, np.nan)

    def _is_tolerable(self, loss: Floats, side_by_side: _Gaps) -> Bools:
        return (
            np.maximum(loss, side_by_side.expected_loss() / _SIDE_BY_SIDE_SLACK) < self._rule.tolerated_loss
        )

    def _expected_loss(self) -> Floats:
        """Returns the posterior mean of (best rate − leader's rate), as a share of the leader's rate.

        That mean is the integral over x of P(leader's rate < x < best rate).
        """
        (alpha, beta), enabled = self._posterior, self._rule.enabled
        low = betaincinv(self._leaders(alpha), self._leaders(beta), 1e-6)
        high = np.where(self._is_rival, betaincinv(alpha, beta, 1 - 1e-6), 0).max(-1, keepdims=True)
        width = np.maximum(high - low, 0)
        below = betainc(
            alpha[..., None, enabled], beta[..., None, enabled], (low + width * _NODES)[..., None]
        )
        between = (below * self._is_leader[..., None, enabled]).sum(-1) - below.prod(-1)
        return np.asarray((width / self._rate)[..., 0] * (between @ _WEIGHTS))

    def _leaders(self, values: Floats) -> Floats:
        return np.asarray((values * self._is_leader).sum(-1, keepdims=True))


def _from_zero(metric: Metric, rates: Floats) -> Floats:
    """Converts rescaled rates to the user's units, divided by the range's width. NaN unless positive."""
    distances = (metric.worst + rates * metric.unit) / metric.span
    return np.where(distances > 1e-9, distances, np.nan)


def time_of_trial(cohorts: Cohorts, number: float, now_ms: float) -> float:
    """Estimates when (in ms) trial `number` was decided, or will be at recent traffic. inf if never."""
    times_ms, trials = cohorts.growth(now_ms)
    if number <= trials[-1]:
        return float(np.interp(number, trials, times_ms))
    recent_ms = min(now_ms - times_ms[0], _RECENT_MS)
    recent = trials[-1] - np.interp(now_ms - recent_ms, times_ms, trials)
    return float(now_ms + (number - trials[-1]) * recent_ms / recent) if recent >= 1 else np.inf


def segments_differ(test: SequentialTest, enabled: Bools, leader: int) -> bool:
    """Returns whether some rival is clearly ahead of the leader in one segment, and behind in another."""
    score, variance, overlap, _ = (sums[:, 0] for sums in test.pairs.by_segment(slice(leader, leader + 1)))
    tests = max(int((overlap > 0).any(-1).sum()) - 1, 1) * (test.variants - 1)
    margin = -ndtri(_CLEAR_RATE / tests) * np.sqrt(variance)
    return bool(((score > margin).any(0) & (score < -margin).any(0) & enabled).any())
