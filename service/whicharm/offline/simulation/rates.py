"""The world of plain experiments: each variant has a rate in each segment, which may drift."""

import numpy as np

from whicharm.inference.ledger import Ledger
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, Allocation, AllocationRequest, Learner
from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.world import World, sole_best
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block
from whicharm.stats.sums import Sums


class RatesWorld(World):
    """Plays each of the scenario's experiments `runs` times. Arrays are (all runs, segments, variants)."""

    def __init__(
        self, scenario: Scenario, config: LearnerConfig, runs: int, rng: np.random.Generator
    ) -> None:
        rates = np.repeat(scenario.rates, runs, axis=0)
        super().__init__(scenario, config, len(rates), rates.shape[-1], rng)
        self.rates = rates.reshape(self.runs, -1, self.variants)
        self._segments = self.rates.shape[1]
        self.service = Rehearsal(self.rates.shape, self.config)
        moments = (np.arange(200) + 0.5) / 200 * scenario.decisions
        chances = np.sum([scenario.chances(self.rates, moment) for moment in moments], axis=0)
        self.true_winner = sole_best(scenario.means(chances).mean(1))
        # A column for each reward. Rows: decision time, delay, offer, flat index, reward, 1 / probability.
        self._on_their_way = np.zeros((6, 0))
        self.late = np.zeros(self.rates.shape)  # how many rewards have arrived after their window

    def new_ledger(self) -> Ledger:
        return Ledger(self.variants, (self.runs,), self._segments, self.scenario.planned_trials)

    def steady_until(self, now: int) -> int:
        return self.scenario.steady_until(now)

    def enabled(self, now: int) -> Bools:
        enabled = super().enabled(now)
        enabled[-1] = now >= self.scenario.last_joins * self.scenario.decisions
        return enabled

    def learner(self, now: int, beaten: Bools) -> Learner:
        return self.service.learner(now, beaten[:, None])

    def request(self, start: int, end: int) -> AllocationRequest:
        enabled = self.enabled(start)
        offered = enabled & (self.rng.random(self.variants) < self.scenario.eligible)
        return AllocationRequest(offered if offered.any() else enabled, ALL_STRATA, end - start)

    def serve(self, start: int, end: int, allocation: Allocation) -> list[Block]:
        shares, midpoint = allocation.shares, (start + end) / 2
        offered = ~np.isnan(shares[0, 0])
        chances = self.scenario.chances(self.rates, midpoint)
        visitors = self.rng.multinomial(end - start, np.full(self._segments, 1 / self._segments), self.runs)
        trials = np.zeros(self.rates.shape)
        trials[..., offered] = self.rng.multinomial(visitors, shares[..., offered])
        successes = self.rng.binomial(trials.astype(int), chances).astype(float)
        matured = self._record(midpoint, shares, trials, successes)

        means, served = self.scenario.means(chances)[..., offered], trials[..., offered]
        gaps = means.max(-1, keepdims=True) - means
        self.regret += (gaps * served).sum((1, 2))
        self.even_split_regret += (gaps.mean(-1) * visitors).sum(-1)
        counted = means * self.in_time[offered]
        self.true_gain += ((counted - counted.mean(-1, keepdims=True)) * served).sum((1, 2))
        return [
            Block(shares[:, segment], Sums(*(sums[:, segment] for sums in matured)), segment)
            for segment in range(self._segments)
        ]

    def _record(self, at: float, shares: Floats, trials: Floats, successes: Floats) -> Sums:
        """Adds trials decided at time `at` to the `Rehearsal`, and keeps any delayed rewards for `deliver`.

        Returns the trials' sums as they will be once the window has closed.
        """
        shape, offered = trials.shape, ~np.isnan(shares[0, 0])
        matured = Sums(trials, successes, successes)
        inverses = np.divide(1, shares, out=np.zeros(shape), where=trials > 0)
        if self.scenario.orders is not None or self.mean_delays.any():
            places = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
            variants = places % self.variants
            delays = self.rng.exponential(self.mean_delays[variants])
            rewards = self.scenario.worth(variants, self.rng)
            in_time = delays <= self.window
            by_place = Sums.by_variant(places[in_time], rewards[in_time], successes.size)
            matured = Sums(trials, by_place.total.reshape(shape), by_place.squares.reshape(shape))
            if self.mean_delays.any():
                unrewarded = Sums(trials, *np.zeros((2, *shape)))
                offer = self.service.add_trials(at, offered, unrewarded, np.zeros(self.runs), inverses)
                sent = np.broadcast_arrays(at, delays, offer, places, rewards, inverses.ravel()[places])
                self._on_their_way = np.hstack([self._on_their_way, sent])
                return matured
        self.service.add_trials(at, offered, matured, successes.sum((-2, -1)), inverses)
        return matured

    def deliver(self, now: float) -> None:
        decided, delays, _, places, *_ = self._on_their_way
        arrived = decided + delays <= now
        if arrived.any():
            is_late = delays > self.window
            np.add.at(self.late.ravel(), places[arrived & is_late].astype(int), 1)
            decided, delays, offers, places, *worth = self._on_their_way[:, arrived & ~is_late]
            self._on_their_way = self._on_their_way[:, ~arrived]
            self.service.add_rewards(decided, delays, offers.astype(int), places.astype(int), *worth)

    def late_rewards(self) -> Floats:
        counted = self.service.cohorts.counted_delays.sum(-1)
        mean_reward = self.service.sums.total.sum((1, 2)) / np.maximum(counted, 1)
        return np.asarray(mean_reward[:, None] * self.late.sum(1))
