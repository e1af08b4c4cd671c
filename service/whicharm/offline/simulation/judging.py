"""Judges simulated trials as they mature, and scores the verdicts and the gain against the truth."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whicharm import policies
from whicharm.inference import gain
from whicharm.inference.ledger import Ledger
from whicharm.inference.sequential_test import next_checkpoint
from whicharm.inference.verdict import winners
from whicharm.offline.simulation.outcomes import Outcomes
from whicharm.offline.simulation.scenario import Rules
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block


class _Step(NamedTuple):
    end: int
    blocks: list[Block]
    true_gain: Floats  # up to here
    is_checkpoint: bool


class Judge:
    def __init__(self, rules: Rules, means: Floats, outcomes: Outcomes) -> None:
        """`means` is (runs, segments, K): the true mean rewards over the run."""
        runs, segments, self._variants = means.shape
        self._rules, self._outcomes, self._waiting = rules, outcomes, deque[_Step]()
        overall = means.mean(1)
        best = np.isclose(overall, overall.max(-1, keepdims=True), rtol=1e-9, atol=0)
        self._sole_best = best & (best.sum(-1, keepdims=True) == 1)
        self.ledger = Ledger(self._variants, (runs,), segments, rules.planned_trials)
        self.test = self.ledger.test
        self.checkpoint = self.test.checkpoint
        self.verdict_at, self.wrong = np.full(runs, np.inf), np.zeros(runs, bool)
        self.gain_covered = np.full(runs, np.nan)
        self.named = np.zeros((runs, self._variants), bool)  # each run's winner at the last checkpoint
        self.at_checkpoint: Callable[[], object] = lambda: None

    def add(self, end: int, blocks: list[Block], true_gain: Floats) -> None:
        self._waiting.append(_Step(end, blocks, true_gain, end == self.checkpoint))
        if end == self.checkpoint:
            self.checkpoint = next_checkpoint(end, self._variants, self.test.planned)

    def mature(self, through: float, enabled: Bools) -> None:
        """Feeds the test the trials up to that decision, and scores each checkpoint among them."""
        while self._waiting and self._waiting[0].end <= through:
            step = self._waiting.popleft()
            for block in step.blocks:
                self.ledger.add(block)
            if step.is_checkpoint:
                self.test.judge()
                self._score(step, enabled)
                self.at_checkpoint()

    def _score(self, step: _Step, enabled: Bools) -> None:
        ledger, test, rules = self.ledger, self.test, self._rules
        if enabled.all():
            late_rewards = self._outcomes.late_rewards()
            named = self.named = winners(test, enabled, rules.half_life is None, late_rewards).named
            self.wrong |= (named & ~self._sole_best).any(-1)
            self.verdict_at[named.any(-1) & np.isinf(self.verdict_at)] = step.end
        has_floor = ledger.gain_has_floor(policies.promised_share(rules.policy, rules.min_share))
        covered = np.abs(ledger.gain.estimate - step.true_gain) <= gain.margin(ledger.gain.variance) + 1e-9
        self.gain_covered = np.where(has_floor & ledger.has_enough_rewards(), covered, np.nan)
