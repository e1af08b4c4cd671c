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
    """The truth behind a group of runs, and what the service has heard of it. Times count decisions."""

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
        """Draws these decisions and adds to the totals. Returns the trials as they will be once matured."""

    def new_ledger(self) -> Ledger:
        return Ledger(self.variants, (self.runs,), planned=self.scenario.planned_trials)

    def epoch_end(self, start: int) -> int:
        """Returns when an allocation that is computed at `start` has to be replaced."""
        return start + epoch_length(start)

    def steady_until(self, now: int) -> int:
        """Returns the furthest decision that one call of `serve` may reach."""
        return self.scenario.decisions

    def enabled(self, now: int) -> Bools:
        return np.ones(self.variants, bool)

    def deliver(self, now: float) -> None:  # noqa: B027
        """Tells the service of the rewards that have arrived by now, if the world holds any back."""

    def late_rewards(self) -> Floats | None:
        """Returns the worth of each variant's rewards that came after their window; None if none can."""
        return None


def sole_best(means: Floats) -> Bools:
    """Marks the variant with the highest mean, or none if several tie for it."""
    best = np.isclose(means, means.max(-1, keepdims=True), rtol=1e-9, atol=0)
    return np.asarray(best & (best.sum(-1, keepdims=True) == 1))
