"""Judges simulated trials as they mature, and scores the verdicts and the gain against the truth."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from whicharm import policies
from whicharm.inference import gain
from whicharm.inference.sequential_test import next_checkpoint
from whicharm.inference.verdict import winners
from whicharm.offline.simulation.world import World
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Frame


class Stretch(NamedTuple):
    """Consecutive decisions within one epoch. A checkpoint can fall only at their end."""

    start: int
    end: int
    trials: Iterable[Block | Frame]  # a duel's are made one at a time, to save memory, and can be read once
    true_gain: Floats  # of each run, from its first decision to `end`; NaN if outcomes earn nothing
    is_checkpoint: bool  # whether the test is run at `end`, which happens one window later


class Scorer:
    """Keeps the ledger of a world's runs, and records for each run whether its report was right."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._unmatured = deque[Stretch]()
        self.ledger = world.new_ledger()
        self.test = self.ledger.test
        self.checkpoint = self.test.checkpoint  # the next to be served; the test is a window behind
        self.named = np.zeros((world.runs, world.variants), bool)  # each run's winner at the last checkpoint
        self.verdict_at = np.full(world.runs, np.inf)
        self.wrong = np.zeros(world.runs, bool)
        self.gain_covered = np.full(world.runs, np.nan)

    def add(self, stretch: Stretch) -> None:
        """Queues a stretch that has just been served, until `mature` takes it."""
        self._unmatured.append(stretch)
        if stretch.is_checkpoint:
            self.checkpoint = next_checkpoint(stretch.end, self._world.variants, self.test.planned)

    def mature(self, through: float, enabled: Bools) -> None:
        """Adds the trials up to decision `through` to the ledger, and scores each checkpoint among them."""
        while self._unmatured and self._unmatured[0].end <= through:
            stretch = self._unmatured.popleft()
            has_gain = not np.isnan(stretch.true_gain).any()
            for trials in stretch.trials:
                (self.ledger if has_gain else self.test).add(trials)
            if stretch.is_checkpoint:
                self.test.judge()
                if enabled.all():
                    self._score_verdict(stretch.end, enabled)
                if has_gain:
                    self._score_gain(stretch.true_gain)

    def _score_verdict(self, judged: int, enabled: Bools) -> None:
        world, late = self._world, self._world.late_rewards()
        if late is None:
            self.named[:] = self.test.winners(enabled)
        else:
            self.named[:] = winners(self.test, enabled, world.half_life is None, late).named
        self.wrong |= (self.named & ~world.true_winner).any(-1)
        self.verdict_at[self.named.any(-1) & np.isinf(self.verdict_at)] = judged

    def _score_gain(self, true_gain: Floats) -> None:
        ledger, config = self.ledger, self._world.config
        has_floor = ledger.gain_has_floor(policies.promised_share(config.policy, config.min_share))
        covered = np.abs(ledger.gain.estimate - true_gain) <= gain.margin(ledger.gain.variance) + 1e-9
        self.gain_covered = np.where(has_floor & ledger.has_enough_rewards(), covered, np.nan)
