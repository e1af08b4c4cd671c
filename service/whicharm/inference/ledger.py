"""One metric's ledger: the running sums of its matured trials, kept by separate accumulators."""

from whicharm.inference.gain import MIN_REWARDS, GainSums
from whicharm.inference.personalisation import PersonalisationSums
from whicharm.inference.sequential_test import SequentialTest
from whicharm.policies import Bools
from whicharm.stats.frame import Block, Frame


class Ledger:
    """Adds the same trials to every accumulator. Callers must call `test.judge` at each `test.checkpoint`."""

    def __init__(
        self, variants: int, runs: tuple[int, ...] = (), segments: int = 1, planned: int | None = None
    ) -> None:
        self.test = SequentialTest(variants, runs, segments, planned)
        self.gain = GainSums(runs)
        self.personalisation = PersonalisationSums(variants)

    def add(self, trials: Block | Frame) -> None:
        self.test.add(trials)
        self.gain.add(trials, self.test.forecast)
        self.personalisation.add(trials, self.test.forecast)

    def gain_has_floor(self, promised: float) -> Bools:
        """Returns whether the logged probabilities and the `promised` floor allow the gain an interval."""
        return self.gain.has_floor(promised, self.test.variants)

    def has_enough_rewards(self) -> Bools:
        """Returns whether the sums are close enough to normal for a fixed-horizon interval."""
        return self.test.rarer_outcomes >= MIN_REWARDS
