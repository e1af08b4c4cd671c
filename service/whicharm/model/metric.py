"""What a metric's rewards mean, and what one trial's rewards add up to."""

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
    """What one kind of reward means. The statistics see rewards rescaled, so that 0 is worst and 1 best."""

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

    @cached_property
    def unit(self) -> float:
        """The factor that turns a rescaled difference into the user's units. Negative if lower is better."""
        return self.best - self.worst

    @cached_property
    def missing(self) -> float:
        """The outcome of a trial with no reward: `missing_reward`, rescaled."""
        return self.rescale(self.missing_reward)

    @property
    def mark_ms(self) -> int:
        """How long Redis keeps a trial's reward mark: longer than the window, since nodes' clocks differ."""
        return self.window_ms + min(self.window_ms, 60_000)

    @property
    def maturing_ms(self) -> int:
        """How long after its decision a trial's outcome is final."""
        return self.window_ms + IN_FLIGHT_MS

    def is_late(self, decided_at_ms: Any, rewarded_at_ms: Any) -> Any:
        """Returns whether a reward came after its trial's window closed. Takes numbers, or SQL columns."""
        return rewarded_at_ms > decided_at_ms + self.window_ms

    def cap(self, reward: float) -> float:
        return min(max(reward, self.low), self.high)

    def rescale(self, reward: float) -> float:
        return abs(self.cap(reward) - self.worst) / self.span

    def value(self, tally: "Tally") -> float:
        """Returns what a trial with these rewards is worth, in the user's units."""
        return self.missing_reward if tally.reward is None else self.cap(tally.reward)

    def outcome(self, tally: "Tally") -> float:
        """Returns what a trial with these rewards is worth, rescaled."""
        return self.rescale(self.value(tally))

    def in_units(self, rescaled: float) -> float:
        return self.worst + float(rescaled) * self.unit

    def interval_in_units(self, low: float, high: float) -> tuple[float, float]:
        ends = self.in_units(low), self.in_units(high)
        return min(ends), max(ends)

    def counts_like(self, other: "Metric") -> bool:
        """Returns whether both metrics have the same range and window, and so give the same rollups."""
        return (self.low, self.high, self.window_ms) == (other.low, other.high, other.window_ms)


class Tally(NamedTuple):
    """One trial's rewards, summed and counted, with late ones summed apart. In the user's units, uncapped."""

    reward: float | None = None  # of the rewards that came within the window
    rewarded_at_ms: int | None = None  # of the last reward that counted
    late_reward: float | None = None
    rewards: int = 0  # their number, including late rewards
    late_rewards: int = 0

    def plus(self, reward: float, at_ms: int, *, is_late: bool) -> "Tally":
        total, latest_ms, late, rewards, late_rewards = self
        if is_late:
            return Tally(total, latest_ms, (late or 0) + reward, rewards + 1, late_rewards + 1)
        return Tally((total or 0) + reward, max(latest_ms or 0, at_ms), late, rewards + 1, late_rewards)

    @property
    def only_late(self) -> bool:
        return self.reward is None and self.late_reward is not None
