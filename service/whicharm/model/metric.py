"""What a metric's rewards mean, and what one trial's rewards add up to."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Aggregate = Literal["first", "sum", "mean"]
Direction = Literal["higher", "lower"]

# A duel's reward is 1 if the first variant is preferred, 0 if its rival is, and this for a tie.
TIE = 0.5
# A reward stamped just inside the window may take this long to reach Redis.
IN_FLIGHT_MS = 500


@dataclass(frozen=True)
class Metric:
    """What one kind of reward means. The statistics see each trial's `outcome`."""

    low: float = 0.0
    high: float = 1.0
    missing_reward: float = 0.0  # what a trial with no reward is worth
    window_ms: int = 0
    aggregate: Aggregate = "first"
    clips: bool = False  # whether a reward outside the range is capped, or else refused
    direction: Direction = "higher"
    name: str = "reward"
    position: int = 0  # 0 for the main metric, which the policy learns from
    since_ms: int = 0  # it covers the trials decided from this time on
    is_public: bool = True
    tolerance: float | None = None  # set if it is a guardrail
    planned_trials: int | None = None  # when its test takes one fixed-horizon look
    delivery_ms: int = 0  # how long after the window a reward that occurred inside it may still arrive

    @property
    def is_guardrail(self) -> bool:
        return self.tolerance is not None

    @cached_property
    def is_main(self) -> bool:
        return self.position == 0

    @cached_property
    def adds_up(self) -> bool:
        """Whether a trial takes many rewards, told apart by their event ids, and not just its first."""
        return self.aggregate != "first"

    @cached_property
    def is_share(self) -> bool:
        """Whether its rates are shares of the trials, as for clicks, and not amounts."""
        return (self.low, self.high) == (0, 1) and not self.is_mean

    @cached_property
    def is_mean(self) -> bool:
        """Whether the metric's rate is a mean for each event, and not for each trial."""
        return self.aggregate == "mean"

    @cached_property
    def sign(self) -> int:
        return 1 if self.direction == "higher" else -1

    def excess(self, value: Any) -> Any:
        """Returns how much better a value is than the missing reward, in the user's units. Takes arrays."""
        return self.sign * (value - self.missing_reward)

    def from_excess(self, excess: Any) -> Any:
        """Undoes `excess`."""
        return self.missing_reward + self.sign * excess

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The excess of the worst reward that the range allows, and of the best."""
        return self.excess(self.worst), self.excess(self.best)

    @cached_property
    def final_age_ms(self) -> int:
        """The age of a trial after which no reward for it can count."""
        return self.window_ms + self.delivery_ms

    @cached_property
    def span(self) -> float:
        return self.high - self.low

    @cached_property
    def worst(self) -> float:
        return self.low if self.direction == "higher" else self.high

    @cached_property
    def best(self) -> float:
        return self.high if self.direction == "higher" else self.low

    @property
    def mark_ms(self) -> int:
        """How long Redis keeps a trial's reward mark: past its final age, since nodes' clocks differ."""
        return self.final_age_ms + min(self.final_age_ms, 60_000)

    @property
    def closing_ms(self) -> int:
        """How long after its draw Redis may still see a deferred decision exposed."""
        return self.window_ms + IN_FLIGHT_MS

    @property
    def maturing_ms(self) -> int:
        """How long after its decision a trial's outcome is final."""
        return self.final_age_ms + IN_FLIGHT_MS

    def is_in_time(self, decided_at_ms: Any, rewarded_at_ms: Any, occurred_at_ms: Any) -> Any:
        """Returns whether a reward counts, or else is late. Takes numbers, or SQL columns.

        A reward that does not say when it occurred did so as it arrived. `reward.lua` has the same rule.
        """
        closes_ms = decided_at_ms + self.window_ms
        in_window = rewarded_at_ms <= closes_ms
        if not self.delivery_ms:
            return in_window
        return in_window | ((occurred_at_ms <= closes_ms) & (rewarded_at_ms <= closes_ms + self.delivery_ms))

    def cap(self, reward: float) -> float:
        return min(max(reward, self.low), self.high)

    def is_outside(self, amount: float) -> bool:
        """Returns whether the range caps an amount, by more than a sum of decimals is off from rounding."""
        if self.low <= amount <= self.high:
            return False
        return not math.isclose(self.cap(amount), amount, rel_tol=1e-9, abs_tol=1e-9 * min(self.span, 1))

    def events(self, tally: "Tally") -> int:
        """Returns how many events a trial adds to a mean. It is 0 under any other metric."""
        return tally.counted_rewards if self.is_mean else 0

    def value(self, tally: "Tally") -> float:
        """Returns what a trial with these rewards is worth, in the user's units: under a mean, their mean."""
        if tally.reward is None:
            return self.missing_reward
        return tally.capped_sum / tally.counted_rewards if self.is_mean else self.cap(tally.reward)

    def outcome(self, tally: "Tally") -> float:
        """Returns the excess of a trial with these rewards: under a mean, the sum of its events' excesses."""
        if tally.reward is None:
            return 0.0
        if self.is_mean:
            return self.sign * (tally.capped_sum - self.missing_reward * tally.counted_rewards)
        return self.sign * (self.cap(tally.reward) - self.missing_reward)

    def extremes(self, excesses: Iterable[float]) -> tuple[float, float]:
        """Returns the fields of `Extremes`, given excesses that were seen, perhaps under a wider range."""
        worst, best = self.ends
        seen = [min(max(excess, worst), best) for excess in excesses] + ([] if self.is_mean else [0.0])
        return min(seen, default=math.inf), max(seen, default=-math.inf)

    def counts_like(self, other: "Metric") -> bool:
        """Returns whether both metrics take the same rewards and cap them alike."""
        same_times = (self.window_ms, self.delivery_ms) == (other.window_ms, other.delivery_ms)
        return same_times and self.caps_like(other)

    def caps_like(self, other: "Metric") -> bool:
        return (self.low, self.high) == (other.low, other.high)

    def outwaits(self, other: "Metric") -> bool:
        """Returns whether a reward can count in this metric that is late in the other."""
        return self.window_ms > other.window_ms or self.final_age_ms > other.final_age_ms


class Tally(NamedTuple):
    """One trial's rewards, summed and counted, with late ones apart. In the user's units."""

    reward: float | None = None  # the uncapped sum of the rewards that count
    rewarded_at_ms: int | None = None  # of the last of them
    counted_rewards: int = 0
    late_reward: float | None = None
    late_rewards: int = 0
    # Only under a mean, which caps each reward by itself:
    capped_sum: float = 0.0
    has_capped: bool = False

    def plus(self, metric: Metric, reward: float, at_ms: int, *, is_late: bool) -> "Tally":
        total, latest_ms, counted, late, late_rewards, capped_sum, has_capped = self
        if is_late:
            late, late_rewards = (late or 0) + reward, late_rewards + 1
        else:
            total, latest_ms, counted = (total or 0) + reward, max(latest_ms or 0, at_ms), counted + 1
            if metric.is_mean:
                capped = metric.cap(reward)
                capped_sum, has_capped = capped_sum + capped, has_capped or capped != reward
        return Tally(total, latest_ms, counted, late, late_rewards, capped_sum, has_capped)

    @property
    def rewards(self) -> int:
        return self.counted_rewards + self.late_rewards

    @property
    def only_late(self) -> bool:
        return self.reward is None and self.late_reward is not None
