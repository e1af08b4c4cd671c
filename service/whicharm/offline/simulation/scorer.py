"""Compares simulated trials as they age, and scores the verdicts and the gain against the truth."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from whicharm import policies
from whicharm.inference import gain
from whicharm.inference.ledger import Ledger, next_checkpoint
from whicharm.inference.pairwise import PairwiseSums, places_for
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.inference.verdict import winners
from whicharm.offline.simulation.world import Served, World
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Frame


class Stretch(NamedTuple):
    """Consecutive decisions within one epoch. A checkpoint can fall only at their end."""

    start: int
    end: int
    served: Served
    is_checkpoint: bool  # whether the test is run at `end`


class AgeingTrials:
    """Holds trials back until they reach each of a world's ages, and then adds them to `pairs`."""

    def __init__(self, world: World, ages: Sequence[float]) -> None:
        self.pairs = PairwiseSums(
            world.variants, world.run_axes, world.segments, len(ages), world.aggregate, world.has_predictions
        )
        self._ages = [*ages, ages[-1]][: places_for(len(ages))]
        self._waiting = [deque[tuple[int, Iterable[Block | Frame]]]() for _ in self._ages]

    def add(self, end: int, served: Served) -> None:
        """Queues trials that were decided up to the time `end`."""
        for waiting, trials in zip(self._waiting, [*served.by_age, served.final], strict=False):
            waiting.append((end, trials))

    def advance(self, now: float) -> None:
        for number, (age, waiting) in enumerate(zip(self._ages, self._waiting, strict=True)):
            while waiting and waiting[0][0] + age <= now:
                for trials in waiting.popleft()[1]:
                    if isinstance(trials, Frame):
                        self.pairs.add_frame(trials)
                    else:
                        self.pairs.add_block(trials, number)


class Scorer:
    """Keeps the sequential test and ledger of a world's runs, and records whether each run's were right."""

    def __init__(self, world: World) -> None:
        self._world, self._planned = world, world.scenario.planned_trials or 0
        self._ageing = AgeingTrials(world, world.ages)
        self._planned_trials = AgeingTrials(world, world.ages[-1:]) if self._planned else None
        terms = Terms(world.ends, bool(self._planned), rho=world.rho)
        self.test = SequentialTest(self._ageing.pairs, terms, world.extremes)
        self.ledger = Ledger(world.variants, world.run_axes)
        self.checkpoint = self._next_checkpoint(0)
        self.named = np.zeros((world.runs, world.variants), bool)  # each run's winner at the last checkpoint
        self.verdict_at = np.full(world.runs, np.inf)
        self.wrong = np.zeros(world.runs, bool)

    def add(self, stretch: Stretch) -> None:
        """Takes in a stretch that has just been served."""
        self._ageing.add(stretch.end, stretch.served)
        if self._planned_trials and stretch.end <= self._planned:
            self._planned_trials.add(stretch.end, stretch.served._replace(by_age=[]))
        if self._world.has_gain:
            for trials in stretch.served.final:
                self.ledger.add(trials)
        if stretch.is_checkpoint:
            self.ledger.take_stock()
            self.checkpoint = self._next_checkpoint(stretch.end)

    def judge(self, now: float) -> None:
        """Runs the test on the trials as they stand at the time `now`, and scores any winner."""
        world, test = self._world, self.test
        self._ageing.advance(now)
        test.extremes = world.extremes
        test.judge()
        if self._planned_trials and test.judged_trials >= self._planned:
            self._planned_trials.advance(now)
            test.take_planned_look(self._planned_trials.pairs)
            self._planned_trials = None
        if (enabled := world.enabled(now)).all():
            if (late := world.late_rewards()) is None:
                self.named[:] = test.winners(enabled) & (world.half_life is None)
            else:
                self.named[:] = winners(test, enabled, world.half_life is None, late).named
            self.wrong |= (self.named & ~world.true_winner).any(-1)
            is_first = self.named.any(-1) & np.isinf(self.verdict_at)
            self.verdict_at[is_first] = min(now, world.scenario.decisions)

    def gain_covered(self) -> Floats:
        """Returns 1 for each run whose gain's interval holds the truth, else 0; NaN with no interval."""
        world, ledger = self._world, self.ledger
        promised = policies.promised_share(world.config.policy, world.config.min_share)
        has_interval: Bools = ledger.gain_has_floor(promised) & ledger.has_enough_rewards(world.extremes)
        covered = np.abs(ledger.gain.estimate - world.true_gain) <= gain.margin(ledger.gain.variance) + 1e-9
        return np.where(has_interval, covered, np.nan)

    def _next_checkpoint(self, decisions: int) -> int:
        checkpoint = next_checkpoint(decisions, self._world.variants)
        return self._planned if decisions < self._planned < checkpoint else checkpoint
