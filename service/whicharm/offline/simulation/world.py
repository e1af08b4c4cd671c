"""The interface between the simulator's loop and what it plays: rates, visitors with contexts, or duels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from whicharm.inference.ages import ages_ms, has_too_many_pairs
from whicharm.inference.contrast import RHO
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import Allocation, AllocationRequest, Learner
from whicharm.model.metric import Aggregate
from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Bools, Floats, epoch_length
from whicharm.stats.frame import Block, Frame
from whicharm.stats.sums import Extremes


class Served(NamedTuple):
    """Some trials, with their outcomes. A duel's are made one at a time, to save memory, and read once."""

    final: Iterable[Block | Frame]  # as they will be once the window has closed
    by_age: Sequence[Iterable[Block | Frame]]  # with what they gain at each of the world's ages


class World(ABC):
    """The true rates of a group of runs, and the data that their learner has. Times are in decisions."""

    true_winner: Bools  # (..., K): marks the variant that is better than every other, if there is one
    segments = 1
    ends = (0.0, 1.0)  # of the range of rewards, as excess
    rho = RHO
    has_gain = True
    has_predictions = False  # whether its trials come with `predicted`

    def __init__(
        self, scenario: Scenario, config: LearnerConfig, runs: int, variants: int, rng: np.random.Generator
    ) -> None:
        self.scenario, self.runs, self.variants, self.rng = scenario, runs, variants, rng
        self.run_axes: tuple[int, ...] = (runs,)  # the axes that its trials' sums have before the variants'
        self.aggregate: Aggregate = scenario.aggregate
        self.window = scenario.window_decisions
        self.in_time = scenario.share_in_time(variants)
        self.half_life = scenario.half_life and scenario.half_life * scenario.decisions
        self.config = config._replace(
            is_mean=scenario.aggregate == "mean",
            window_ms=self.window * scenario.decision_ms,
            half_life_ms=self.half_life and self.half_life * scenario.decision_ms,
        )
        # Each run's totals so far. The gain counts only rewards within the window.
        self.regret, self.even_split_regret, self.true_gain = np.zeros((3, runs))

    @abstractmethod
    def learner(self, now: int, beaten: Bools) -> Learner:
        """Returns the learner that a worker would have now, given the variants shown to be worse."""

    @abstractmethod
    def request(self, start: int, end: int) -> AllocationRequest:
        """Returns the visitors of the epoch from `start` to `end`, and the variants that they may get."""

    @abstractmethod
    def serve(self, start: int, end: int, allocation: Allocation) -> Served:
        """Plays these decisions, adding to regret and true gain."""

    @property
    def extremes(self) -> Extremes:
        """The lowest and the highest outcome so far."""
        return Extremes(*self.ends)

    @cached_property
    def ages(self) -> list[float]:
        """The ages at which the sequential test compares trials."""
        has_one_age = has_too_many_pairs(self.segments, self.variants)
        by_age = ages_ms(self.config.window_ms, has_one_age) / self.scenario.decision_ms
        return [*by_age[:-1], self.window]

    def epoch_end(self, start: int) -> int:
        """Returns the decision at which the epoch that begins at `start` ends."""
        return start + epoch_length(start)

    def steady_until(self, now: int) -> int:
        """Returns the decision up to which the rates are steady. One call of `serve` may not pass it."""
        return self.scenario.decisions

    def enabled(self, now: float) -> Bools:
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
