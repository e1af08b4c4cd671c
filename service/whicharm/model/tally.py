"""What a trial's rewards come to."""

from typing import NamedTuple


class Tally(NamedTuple):
    """In the user's units, and whole: the range applies only to learning."""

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
