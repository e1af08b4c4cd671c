"""What simulated trials earn, and when the service hears of it."""

import numpy as np

from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Floats
from whicharm.stats import delay
from whicharm.stats.delay import Cohorts

# The service's clock, if it made ten decisions a second.
DECISION_MS = 100


class Outcomes:
    """Arrays are (runs, segments, K), and times are counted in decisions."""

    def __init__(
        self, scenario: Scenario, shape: tuple[int, ...], window: float, rng: np.random.Generator
    ) -> None:
        self._scenario, self._shape, self._window, self._rng = scenario, shape, window, rng
        self._mean_delays = np.broadcast_to(scenario.delay, shape[-1]) * scenario.decisions
        self._on_their_way = np.zeros((4, 0))  # when decided, delay, place in the arrays, reward
        self.cohorts = Cohorts(shape)

    def add(self, at: float, trials: Floats, successes: Floats) -> tuple[Floats, Floats]:
        """Gives the sums of the rewards that will come within the window, and of their squares."""
        self.cohorts.open(np.array([at * DECISION_MS]), at * DECISION_MS)
        newest = self.cohorts.sums
        newest.trials[-1] += trials
        sums = squares = successes
        if self._scenario.orders is not None or self._mean_delays.any():
            places = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
            variants = places % self._shape[-1]
            delays = self._rng.exponential(self._mean_delays[variants])
            each = np.array(
                [np.full(len(places), at), delays, places, self._scenario.worth(variants, self._rng)]
            )
            each = each[:, delays <= self._window]
            sums, squares = (
                np.bincount(each[2].astype(int), each[3] ** power, successes.size)
                .reshape(self._shape)
                .astype(float)
                for power in (1, 2)
            )
            if self._mean_delays.any():
                self._on_their_way = np.hstack([self._on_their_way, each])
                return sums, squares
        newest.total[-1] += sums
        newest.squares[-1] += squares
        self.cohorts.counted_delays[:, 0] += successes.sum((-2, -1))
        return sums, squares

    def deliver(self, now: float) -> None:
        arrived = self._on_their_way[0] + self._on_their_way[1] <= now
        if arrived.any():
            decided, delays, places, rewards = self._on_their_way[:, arrived]
            self._on_their_way = self._on_their_way[:, ~arrived]
            cells, cohorts = (
                np.unravel_index(places.astype(int), self._shape),
                self.cohorts.index_of(decided * DECISION_MS),
            )
            for sums, amounts in (
                (self.cohorts.sums.total, rewards),
                (self.cohorts.sums.squares, rewards**2),
            ):
                np.add.at(sums, (cohorts, *cells), amounts)
            np.add.at(self.cohorts.counted_delays, (cells[0], delay.bucket_of(delays * DECISION_MS)), 1)
        # Merging copies every cohort, so it waits until there are a few to merge.
        if len(self.cohorts.starts_ms) % 8 == 0:
            self.cohorts.merge(now * DECISION_MS)
