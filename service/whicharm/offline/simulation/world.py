"""The interface between the simulator's loop and what it plays: rates, visitors with contexts, or duels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from whicharm.inference.ledger import Ledger
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import Allocation, AllocationRequest, Learner
from whicharm.offline.rehearsal import DECISION_MS
from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Bools, Floats, epoch_length
from whicharm.stats.frame import Block, Frame


class World(ABC):
    """The true rates of a group of runs, and the data that their learner has. Times are in decisions."""

    true_winner: Bools  # (..., K): marks the variant that is better than every other, if there is one

    def __init__(
        self, scenario: Scenario, config: LearnerConfig, runs: int, variants: int, rng: np.random.Generator
    ) -> None:
        self.scenario, self.runs, self.variants, self.rng = scenario, runs, variants, rng
        delays = np.broadcast_to(scenario.delay, variants)
        window = 2 * delays.mean() if scenario.window is None else scenario.window
        self.window = float(window) * scenario.decisions
        self.mean_delays = delays * scenario.decisions
        # The share of each variant's rewards that arrive within the window.
        self.in_time = -np.expm1(-np.divide(window, delays, out=np.full(variants, np.inf), where=delays > 0))
        self.half_life = scenario.half_life and scenario.half_life * scenario.decisions
        self.config = config._replace(
            window_ms=self.window * DECISION_MS, half_life_ms=self.half_life and self.half_life * DECISION_MS
        )
        # Each run's totals so far, in rescaled rewards. The gain counts only rewards within the window.
        self.regret, self.even_split_regret, self.true_gain = np.zeros((3, runs))

    @abstractmethod
    def learner(self, now: int, beaten: Bools) -> Learner:
        """Returns the learner that a worker would have now, given the variants shown to be worse."""

    @abstractmethod
    def request(self, start: int, end: int) -> AllocationRequest:
        """Returns the visitors of the epoch from `start` to `end`, and the variants that they may get."""

    @abstractmethod
    def serve(self, start: int, end: int, allocation: Allocation) -> Iterable[Block | Frame]:
        """Plays these decisions, adding to regret and true gain. Returns the trials with final outcomes."""

    def new_ledger(self) -> Ledger:
        return Ledger(self.variants, (self.runs,), planned=self.scenario.planned_trials)

    def epoch_end(self, start: int) -> int:
        """Returns the decision at which the epoch that begins at `start` ends."""
        return start + epoch_length(start)

    def steady_until(self, now: int) -> int:
        """Returns the decision up to which the rates are steady. One call of `serve` may not pass it."""
        return self.scenario.decisions

    def enabled(self, now: int) -> Bools:
        return np.ones(self.variants, bool)

    def deliver(self, now: float) -> None:  # noqa: B027
        """Adds the delayed rewards that have arrived by `now` to the data that the learner sees."""

    def late_rewards(self) -> Floats | None:
        """Returns each variant's sum of rewards that missed the window; None if rewards cannot be delayed."""
        return None


def sole_best(means: Floats) -> Bools:
    """Marks the variant with the highest mean, or none if several tie for it."""
    best = np.isclose(means, means.max(-1, keepdims=True), rtol=1e-9, atol=0)
    return np.asarray(best & (best.sum(-1, keepdims=True) == 1))
