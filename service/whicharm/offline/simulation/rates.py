"""The world of plain experiments: each variant has a rate in each segment, which may drift."""

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, Allocation, AllocationRequest, Learner
from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.world import Served, World, sole_best
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Moments
from whicharm.stats.sums import Extremes, Sums


class RatesWorld(World):
    """Plays each of the scenario's experiments `runs` times. Arrays are (all runs, segments, variants)."""

    def __init__(
        self, scenario: Scenario, config: LearnerConfig, runs: int, rng: np.random.Generator
    ) -> None:
        rates = np.repeat(scenario.rates, runs, axis=0)
        super().__init__(scenario, config, len(rates), rates.shape[-1], rng)
        self.rates = rates.reshape(self.runs, -1, self.variants)
        self.segments = self.rates.shape[1]
        self.service = Rehearsal(self.rates.shape, self.config, scenario.decision_ms)
        self.has_gain = scenario.aggregate != "mean"
        moments = (np.arange(200) + 0.5) / 200 * scenario.decisions
        chances = np.sum([scenario.chances(self.rates, moment) for moment in moments], axis=0)
        self.true_winner = sole_best(scenario.means(chances).mean(1))
        # A column for each reward. Rows: decision time, delay, offer, flat index, reward, 1 / probability.
        self._on_their_way = np.zeros((6, 0))
        self.late = np.zeros(self.rates.shape)  # how many rewards have arrived after their window

    @property
    def extremes(self) -> Extremes:
        return self.service.extremes

    def steady_until(self, now: int) -> int:
        return self.scenario.steady_until(now)

    def enabled(self, now: float) -> Bools:
        enabled = super().enabled(now)
        enabled[-1] = now >= self.scenario.last_joins * self.scenario.decisions
        return enabled

    def learner(self, now: int, beaten: Bools) -> Learner:
        if self.scenario.last_joins and self.enabled(now)[-1] and not self.service.cohorts.changes_ms:
            self.service.add_change(now)
        return self.service.learner(now, beaten[:, None])

    def request(self, start: int, end: int) -> AllocationRequest:
        enabled = self.enabled(start)
        offered = enabled & (self.rng.random(self.variants) < self.scenario.eligible)
        return AllocationRequest(offered if offered.any() else enabled, ALL_STRATA, end - start)

    def serve(self, start: int, end: int, allocation: Allocation) -> Served:
        shares, midpoint = allocation.shares, (start + end) / 2
        offered = ~np.isnan(shares[0, 0])
        chances = self.scenario.chances(self.rates, midpoint)
        visitors = self.rng.multinomial(end - start, np.full(self.segments, 1 / self.segments), self.runs)
        trials = np.zeros(self.rates.shape)
        trials[..., offered] = self.rng.multinomial(visitors, shares[..., offered])

        means, served = self.scenario.means(chances)[..., offered], trials[..., offered]
        gaps = means.max(-1, keepdims=True) - means
        self.regret += (gaps * served).sum((1, 2))
        self.even_split_regret += (gaps.mean(-1) * visitors).sum(-1)
        counted = means * self.in_time[offered]
        self.true_gain += ((counted - counted.mean(-1, keepdims=True)) * served).sum((1, 2))
        return self.outcomes(midpoint, shares, trials)

    def outcomes(self, at: float, shares: Floats, trials: Floats) -> Served:
        """Draws the rewards of trials decided at time `at`, and adds both to the `Rehearsal`.

        It keeps any delayed rewards for `deliver`.
        """
        scenario, shape, offered = self.scenario, trials.shape, ~np.isnan(shares[0, 0])
        successes = self.rng.binomial(trials.astype(int), scenario.chances(self.rates, at)).astype(float)
        inverses = np.divide(1, shares, out=np.zeros(shape), where=trials > 0)
        by_age = np.zeros((len(self.ages), 3, *shape))  # the rewards' number, sum and squares
        comes_apart = scenario.is_delayed or self.config.is_mean  # whether rewards follow their trials
        if scenario.orders is None and not comes_apart:
            by_age[0] = successes
            places = np.flatnonzero(successes)
            rewards = np.ones(len(places))
        else:
            places = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
            delays = scenario.draw_delays(places % self.variants, self.variants, self.rng)
            rewards = scenario.worth(places % self.variants, self.rng)
            in_time = delays <= self.window
            cells = np.searchsorted(self.ages, delays[in_time]) * trials.size + places[in_time]
            sums = Sums.by_variant(cells, rewards[in_time], len(self.ages) * trials.size)
            by_age = np.reshape(sums, (3, -1, *shape)).swapaxes(0, 1)
        final = by_age.sum(0)
        if comes_apart:
            unrewarded = Sums(trials, *np.zeros((2, *shape)))
            offer = self.service.add_trials(at, offered, unrewarded, np.zeros(self.runs), inverses)
            sent = np.broadcast_arrays(at, delays, offer, places, rewards, inverses.ravel()[places])
            self._on_their_way = np.hstack([self._on_their_way, sent])
        else:
            self.service.add_extremes(places // trials[0].size, rewards)
            self.service.add_trials(at, offered, Sums(trials, *final[1:]), successes.sum((-2, -1)), inverses)
        return Served(_blocks(shares, trials, final), [_blocks(shares, trials, each) for each in by_age])

    def deliver(self, now: float) -> None:
        decided, delays, _, places, *_ = self._on_their_way
        arrived = decided + delays <= now
        if arrived.any():
            is_late = delays > self.window
            np.add.at(self.late.ravel(), places[arrived & is_late].astype(int), 1)
            decided, delays, offers, places, *worth = self._on_their_way[:, arrived & ~is_late]
            self._on_their_way = self._on_their_way[:, ~arrived]
            self.service.add_rewards(decided, delays, offers.astype(int), places.astype(int), *worth)

    def late_rewards(self) -> Floats | None:
        if not self.scenario.is_delayed or self.aggregate == "mean":
            return None
        counted = self.service.cohorts.counted_delays.sum(-1)
        mean_reward = self.service.sums.total.sum((1, 2)) / np.maximum(counted, 1)
        return np.asarray(mean_reward[:, None] * self.late.sum(1))


def _blocks(shares: Floats, trials: Floats, rewards: Floats) -> list[Block]:
    """Returns a block for each segment, given the rewards' number, sum and squares, one a trial."""
    events, total, squares = rewards
    moments = trials, total, squares, squares, events, total, events
    return [
        Block(shares[:, segment], Moments._make(each[:, segment] for each in moments), segment)
        for segment in range(trials.shape[1])
    ]
