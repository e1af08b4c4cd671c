"""What simulated trials earn, and when the service hears of it."""

import numpy as np

from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.scenario import Scenario
from whicharm.policies import Floats
from whicharm.stats.sums import Sums


class Outcomes:
    """Arrays are (runs, segments, K), and times are counted in decisions."""

    def __init__(
        self, scenario: Scenario, service: Rehearsal, window: float, rng: np.random.Generator
    ) -> None:
        self._scenario, self._service, self._window, self._rng = scenario, service, window, rng
        self._shape = service.sums.trials.shape
        self._mean_delays = np.broadcast_to(scenario.delay, self._shape[-1]) * scenario.decisions
        # Rows: when decided, delay, offer, place in the arrays, reward, 1 over the probability.
        self._on_their_way = np.zeros((6, 0))
        self._late = np.zeros(self._shape)

    def add(self, at: float, allocation: Floats, trials: Floats, successes: Floats) -> Sums:
        """Adds trials decided at that time. Returns their sums as they will be once the window has closed."""
        matured, offered = Sums(trials, successes, successes), ~np.isnan(allocation[0, 0])
        inverses = np.divide(1, allocation, out=np.zeros(self._shape), where=trials > 0)
        if self._scenario.orders is not None or self._mean_delays.any():
            places = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
            variants = places % self._shape[-1]
            delays = self._rng.exponential(self._mean_delays[variants])
            rewards, in_time = self._scenario.worth(variants, self._rng), delays <= self._window
            by_place = Sums.by_variant(places[in_time], rewards[in_time], successes.size)
            matured = Sums(trials, by_place.total.reshape(self._shape), by_place.squares.reshape(self._shape))
            if self._mean_delays.any():
                unrewarded = Sums(trials, *np.zeros((2, *self._shape)))
                offer = self._service.add_trials(at, offered, unrewarded, np.zeros(len(trials)), inverses)
                sent = np.broadcast_arrays(at, delays, offer, places, rewards, inverses.ravel()[places])
                self._on_their_way = np.hstack([self._on_their_way, sent])
                return matured
        self._service.add_trials(at, offered, matured, successes.sum((-2, -1)), inverses)
        return matured

    def deliver(self, now: float) -> None:
        """Counts the rewards that have arrived by now: in the service, or as late."""
        arrived = self._on_their_way[0] + self._on_their_way[1] <= now
        if arrived.any():
            is_late = self._on_their_way[1] > self._window
            np.add.at(self._late.ravel(), self._on_their_way[3, arrived & is_late].astype(int), 1)
            decided, delays, offers, places, *worth = self._on_their_way[:, arrived & ~is_late]
            self._on_their_way = self._on_their_way[:, ~arrived]
            self._service.add_rewards(decided, delays, offers.astype(int), places.astype(int), *worth)

    def late_rewards(self) -> Floats:
        """Returns the worth of each variant's late rewards so far, (runs, K), at the mean reward each."""
        counted = self._service.cohorts.counted_delays.sum(-1)
        mean = self._service.sums.total.sum((1, 2)) / np.maximum(counted, 1)
        worth: Floats = mean[:, None] * self._late.sum(1)
        return worth
