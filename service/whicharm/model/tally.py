"""What a trial's rewards come to."""

from typing import NamedTuple


class Tally(NamedTuple):
    """In the user's units, and whole: the range applies only to learning."""

    reward: float | None = None
    rewarded_at_ms: int | None = None  # of the last reward that counted
    late_reward: float | None = None

    def plus(self, reward: float, at_ms: int, closes_ms: int) -> "Tally":
        if at_ms > closes_ms:
            return self._replace(late_reward=(self.late_reward or 0) + reward)
        return Tally((self.reward or 0) + reward, max(self.rewarded_at_ms or 0, at_ms), self.late_reward)

    @property
    def only_late(self) -> bool:
        return self.reward is None and self.late_reward is not None
