"""What an experiment's rewards mean, and what one trial's rewards add up to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Aggregate = Literal["first", "sum"]

# A reward stamped just inside the window may take this long to reach Redis.
IN_FLIGHT_MS = 500


@dataclass(frozen=True)
class Metric:
    """The rules of one kind of reward. The statistics see rewards rescaled from its range to [0, 1]."""

    low: float
    high: float
    missing_reward: float  # what a trial with no reward is worth
    window_ms: int
    aggregate: Aggregate
    clips: bool  # whether a reward outside the range is capped, or else refused

    @cached_property
    def span(self) -> float:
        return self.high - self.low

    @cached_property
    def missing(self) -> float:
        """The missing reward, rescaled."""
        return self.rescale(self.missing_reward)

    @property
    def mark_ms(self) -> int:
        """How long Redis remembers a reward: longer than the window, since nodes' clocks differ."""
        return self.window_ms + min(self.window_ms, 60_000)

    @property
    def maturing_ms(self) -> int:
        """How long after its decision a trial's outcome is final."""
        return self.window_ms + IN_FLIGHT_MS

    def cap(self, reward: float) -> float:
        return min(max(reward, self.low), self.high)

    def rescale(self, reward: float) -> float:
        return (self.cap(reward) - self.low) / self.span

    def outcome(self, tally: "Tally") -> float:
        """Returns what a trial with these rewards is worth, rescaled."""
        return self.missing if tally.reward is None else self.rescale(tally.reward)

    def in_units(self, rescaled: float) -> float:
        return self.low + float(rescaled) * self.span


class Tally(NamedTuple):
    """The sum of one trial's rewards, in the user's units and not capped."""

    reward: float | None = None
    rewarded_at_ms: int | None = None  # of the last reward that counted
    late_reward: float | None = None
    rewards: int = 0  # how many, late ones included

    def plus(self, reward: float, at_ms: int, closes_ms: int) -> "Tally":
        total, latest_ms, late, rewards = self
        if at_ms > closes_ms:
            return Tally(total, latest_ms, (late or 0) + reward, rewards + 1)
        return Tally((total or 0) + reward, max(latest_ms or 0, at_ms), late, rewards + 1)

    @property
    def only_late(self) -> bool:
        return self.reward is None and self.late_reward is not None
