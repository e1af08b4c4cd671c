"""What simulated trials earn, and when the service hears of it."""

import numpy as np

from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Floats
from whicharm.stats import delay
from whicharm.stats.delay import Cohorts
from whicharm.stats.sums import Sums

# The service's clock, if it made ten decisions a second.
DECISION_MS = 100


class Outcomes:
    """Arrays are (runs, segments, K), and times are counted in decisions."""

    def __init__(
        self, scenario: Scenario, shape: tuple[int, ...], window: float, rng: np.random.Generator
    ) -> None:
        self._scenario, self._shape, self._window, self._rng = scenario, shape, window, rng
        self._mean_delays = np.broadcast_to(scenario.delay, shape[-1]) * scenario.decisions
        self._on_their_way = np.zeros((4, 0))  # rows: when decided, delay, place in the arrays, reward
        self._late = np.zeros(shape)
        self.cohorts = Cohorts(shape)

    def add(self, at: float, trials: Floats, successes: Floats) -> Sums:
        """Adds trials decided at that time. Returns their sums as they will be once the window has closed."""
        self.cohorts.open(np.array([at * DECISION_MS]), at * DECISION_MS)
        newest, matured = self.cohorts.sums, Sums(trials, successes, successes)
        newest.trials[-1] += trials
        if self._scenario.orders is not None or self._mean_delays.any():
            places = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
            variants = places % self._shape[-1]
            delays = self._rng.exponential(self._mean_delays[variants])
            rewards, in_time = self._scenario.worth(variants, self._rng), delays <= self._window
            by_place = Sums.by_variant(places[in_time], rewards[in_time], successes.size)
            matured = Sums(trials, by_place.total.reshape(self._shape), by_place.squares.reshape(self._shape))
            if self._mean_delays.any():
                sent = [np.full(len(places), at), delays, places, rewards]
                self._on_their_way = np.hstack([self._on_their_way, sent])
                return matured
        newest.total[-1] += matured.total
        newest.squares[-1] += matured.squares
        self.cohorts.counted_delays[:, 0] += successes.sum((-2, -1))
        return matured

    def deliver(self, now: float) -> None:
        """Counts the rewards that have arrived by now: in the cohorts, or as late."""
        arrived = self._on_their_way[0] + self._on_their_way[1] <= now
        if arrived.any():
            is_late = self._on_their_way[1] > self._window
            np.add.at(self._late.ravel(), self._on_their_way[2, arrived & is_late].astype(int), 1)
            decided, delays, places, rewards = self._on_their_way[:, arrived & ~is_late]
            self._on_their_way = self._on_their_way[:, ~arrived]
            runs, *rest = np.unravel_index(places.astype(int), self._shape)
            cells = self.cohorts.index_of(decided * DECISION_MS), runs, *rest
            np.add.at(self.cohorts.sums.total, cells, rewards)
            np.add.at(self.cohorts.sums.squares, cells, rewards**2)
            np.add.at(self.cohorts.counted_delays, (runs, delay.bucket_of(delays * DECISION_MS)), 1)
        # Merging copies every cohort, so it waits until there are a few to merge.
        if len(self.cohorts.starts_ms) % 8 == 0:
            self.cohorts.merge(now * DECISION_MS)

    def late_rewards(self) -> Floats:
        """Returns the worth of each variant's late rewards so far, (runs, K), at the mean reward each."""
        mean = self.cohorts.sums.total.sum((0, 2, 3)) / np.maximum(self.cohorts.counted_delays.sum(-1), 1)
        worth: Floats = mean[:, None] * self._late.sum(1)
        return worth
