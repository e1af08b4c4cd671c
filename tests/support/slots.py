"""Plays a slot whose variants come and go each day, through the simulator's loop."""

from typing import NamedTuple

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Delays, Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy

# Half of the clicks come within a minute, and 99% within ten.
_CLICKS = Delays(np.ones(1), np.array([60.0]), np.ones(1))
# The service renews its allocation and its snapshot within seconds, which would take days to play.
_EPOCHS_A_DAY, _EPOCHS_WITH_A_SNAPSHOT = 40, (1, 2, 4, 7, 12, 19, 28)


class Slot(NamedTuple):
    visitors: int = 20_000  # a day
    live: int = 20
    new: int = 5  # a day, and as many retire
    daily_sigma: float = 0.0  # of the logarithm of each day's base rate
    retires_oldest: bool = True
    lasting: int = 0  # how many of the live variants never retire

    def play(self, days, runs):
        """Returns its gain over an even split, and that of serving the best. Each is (days, runs)."""
        world = SlotWorld(self, days, runs)
        totals = [
            np.array([world.even_split_regret - world.regret, world.even_split_regret])
            for stretch in Simulation(world, analyse=False).stretches()
            if stretch.end % self.visitors == 0
        ]
        return np.diff(totals, axis=0, prepend=0).swapaxes(0, 1)


class SlotWorld(RatesWorld):
    def __init__(self, slot, days, runs):
        # Rates have a generator of their own, so that a change to the learner meets the same variants.
        self._slot, self._luck = slot, np.random.default_rng(1)
        self._own_rates = self._draw(runs, slot.live)
        scenario = Scenario(self._own_rates, days * slot.visitors, per_day=slot.visitors, delays=_CLICKS)
        super().__init__(scenario, LearnerConfig(Policy("tuned_thompson")), 1, np.random.default_rng(0))

    def steady_until(self, now):
        return self._next(now, 1)

    def epoch_end(self, start):
        return min(super().epoch_end(start), self._next(start, _EPOCHS_A_DAY))

    def learner(self, now, beaten):
        day, today = divmod(now, self._slot.visitors)
        if day and not today:
            self._turn_over(now)
        if today * _EPOCHS_A_DAY / self._slot.visitors in _EPOCHS_WITH_A_SNAPSHOT:
            self.service.renew_snapshot()
        return super().learner(now, beaten)

    def _turn_over(self, now):
        slot = self._slot
        passing = np.arange(slot.lasting, slot.live)
        order = passing if slot.retires_oldest else self._luck.permutation(passing)
        kept = np.delete(np.arange(slot.live), order[: slot.new])
        self._own_rates = np.hstack([self._own_rates[:, kept], self._draw(self.runs, slot.new)])
        self.rates = self._own_rates[:, None] * self._luck.lognormal(0, slot.daily_sigma, (self.runs, 1, 1))
        offers = self.service.replace_variants(now, kept.tolist())

        # The rewards that are on their way follow their variant to its new slot, if it has one.
        rewards = self._on_their_way[:, np.isin(self._on_their_way[3] % slot.live, kept)]
        old = rewards[3] % slot.live
        rewards[2] = np.take(offers, rewards[2].astype(int))
        rewards[3] += kept.searchsorted(old) - old
        self._on_their_way = rewards

    def _draw(self, *shape):
        return self._luck.lognormal(np.log(0.014), 0.27, shape)

    def _next(self, now, times_a_day):
        step = self._slot.visitors // times_a_day
        return (now // step + 1) * step
