"""Puts into words by how much one variant is better than another."""

import math

import numpy as np

from whicharm.reports.metric_results import MetricResults

_WIDEST_LIFT = 10


class Lead:
    """By how much the variant in the slot `better` leads the one in `worse`. It is negative if it trails.

    The amount is a lift that the report shows, or else a difference. So where `better` is the control, it is
    the other's lift, and says by how much that one is worse.
    """

    def __init__(self, results: MetricResults, better: int, worse: int) -> None:
        metric = results.metric
        self.is_of_worse = better == results.roster.control
        slot, versus, sign = (worse, better, -1) if self.is_of_worse else (better, worse, 1)
        lifts = results.lifts_over(versus)
        self._is_lift = bool(np.isfinite(lifts.lift.estimate[slot]))
        self._is_share = metric.is_share
        bounded = lifts.lift if self._is_lift else lifts.difference
        self._estimate, *ends = (float(sign * metric.sign * each[slot]) for each in bounded)
        self._low, self._high = sorted(ends)
        self.is_whole = bool(lifts.is_whole[slot])
        self.horizon_ms = results.ages_ms[lifts.horizon[slot]]
        self.is_known, self.is_ahead = math.isfinite(self._estimate), self._estimate > 0
        self.is_clear = 0 < self._low <= self._high < math.inf

    @property
    def is_vague(self) -> bool:
        """Whether the interval is missing, or includes 0 and is too wide to tell a reader anything."""
        widest = _WIDEST_LIFT if self._is_lift else 1 if self._is_share else math.inf
        return not self.is_clear and not self._high - self._low < widest

    @property
    def estimate(self) -> str:
        return self._amount(self._estimate)

    @property
    def least(self) -> str:
        """The lower end of a clear lead, rounded down so that it holds."""
        step = min(10 ** (math.floor(math.log10(self._low)) - 1), 1 / self._factor)
        return self._amount(math.floor(self._low / step + 1e-9) * step)

    @property
    def most(self) -> str:
        return self._amount(self._high)

    @property
    def range(self) -> str:
        """The interval of a lead that is not clear, as it applies to the variant that the amount is of."""
        behind = self._amount(-self._low)
        worse, better = (self.most, behind) if self.is_of_worse else (behind, self.most)
        return f"from {worse} worse to {better} better"

    @property
    def _factor(self) -> int:
        return 100 if self._is_lift or self._is_share else 1

    def _amount(self, value: float) -> str:
        scaled = value * self._factor + 0.0
        digits = np.format_float_positional(scaled, 2, fractional=False, trim="-")
        digits = f"{scaled:,.0f}" if scaled >= 10 else digits
        points = " point" if digits == "1" else " points"
        return digits + ("%" if self._is_lift else points * self._is_share)
