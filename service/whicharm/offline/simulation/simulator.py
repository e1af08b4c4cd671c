"""Plays many runs at once through the serving policies and the report's own analysis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from whicharm import policies
from whicharm.offline.simulation.judging import Judge
from whicharm.offline.simulation.outcomes import DECISION_MS, Outcomes
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.policies import Bools, Evidence, Floats
from whicharm.stats.evidence import ALL_SEGMENTS, Allocator, as_evidence
from whicharm.stats.regret import regret
from whicharm.stats.shifts import Shift, Shifts, shifts
from whicharm.stats.sums import Block, Sums

CURVE_POINTS = 50
# Runs are played in groups of about this many pairs of variants, which bounds the memory.
_PAIRS_AT_ONCE = 40_000


@dataclass(frozen=True)
class Runs:
    """Each array has a row for each run. Regret and gain are in rescaled rewards."""

    regret: Floats
    even_split_regret: Floats
    curve: Floats  # regret at `curve_decisions`
    verdict_at: Floats  # decisions until a winner was first named; infinite if none was
    wrong: Bools  # whether a variant that is not the one best was ever named
    gain_covered: Floats  # 1 or 0; NaN where the report would give no interval

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def correct(self) -> Bools:
        return np.isfinite(self.verdict_at) & ~self.wrong


def curve_decisions(decisions: int) -> Floats:
    return np.linspace(0, decisions, CURVE_POINTS + 1)[1:]


def simulate(
    scenario: Scenario,
    rules: Rules,
    runs: int,
    rng: np.random.Generator,
    analyse: bool = True,
    advance: Callable[[float], object] = lambda decisions: None,
) -> Runs:
    """Plays each experiment `runs` times. Without `analyse` it skips verdict and gain, and is quicker."""
    rates = np.repeat(scenario.rates, runs, axis=0)
    size = max(1, _PAIRS_AT_ONCE // (rates[0].size * rates.shape[-1]))
    groups = (rates[start : start + size] for start in range(0, len(rates), size))
    return Runs.joined([Play(scenario, each, rules, rng, analyse).run(advance) for each in groups])


class Play:
    """One group of runs, in step with each other. Arrays are (runs, segments, K)."""

    def __init__(
        self, scenario: Scenario, rates: Floats, rules: Rules, rng: np.random.Generator, analyse: bool = True
    ) -> None:
        self._scenario, self.rules, self._rng = scenario, rules, rng
        self._rates = rates.reshape(len(rates), -1, rates.shape[-1])
        self._analyse = analyse or rules.goal == "decide"
        delays = np.broadcast_to(scenario.delay, rates.shape[-1])
        window = 2 * delays.mean() if rules.window is None else rules.window
        self._window = float(window) * scenario.decisions
        self._in_time = -np.expm1(
            -np.divide(window, delays, out=np.full(len(delays), np.inf), where=delays > 0)
        )
        self.outcomes = Outcomes(scenario, self._rates.shape, self._window, rng)
        halves = [scenario.chances(self._rates, share * scenario.decisions) for share in (0.25, 0.75)]
        self.judge = Judge(rules, scenario.means(halves[0] + halves[1]), self.outcomes)
        self.allocation = np.zeros(self._rates.shape)
        self._regret, self._even_split_regret, self._true_gain = np.zeros((3, len(rates)))

    def run(self, advance: Callable[[float], object] = lambda decisions: None) -> Runs:
        decisions, judge, done, epoch_end = self._scenario.decisions, self.judge, 0, 0
        moments, regrets = [0], [self._regret.copy()]
        while done < decisions:
            if done == epoch_end:
                epoch_end += policies.epoch_length(done)
                self.outcomes.deliver(done)
                offered = self._scenario.offered(done, self._rng)
                self.allocation = self.allocate(done, offered, epoch_end - done)
            # Cut short so that drift is felt within an epoch.
            end = min(epoch_end, decisions, done + max(1, decisions // 100))
            end = min(end, judge.checkpoint) if self._analyse else end
            self._serve(done, end)
            advance((end - done) * len(self._rates))
            done = end
            moments.append(done)
            regrets.append(self._regret.copy())
            if done == decisions:  # The last trials are judged one window later.
                self.outcomes.deliver(done + self._window)
            judge.mature(done - self._window if done < decisions else done, self._scenario.enabled(done))
        curve = np.array([np.interp(curve_decisions(decisions), moments, run) for run in np.array(regrets).T])
        return Runs(
            self._regret, self._even_split_regret, curve, judge.verdict_at, judge.wrong, judge.gain_covered
        )

    def at_most(self) -> Floats:
        """Returns the bound on regret that each run's report would give at its end."""
        sums = Sums(*np.moveaxis(np.array(self.judge.test.served), 1, -2))
        sure, unsure = shifts(self.judge.test)
        evidence, bounds = as_evidence(sums, 0, match_variance=True), []
        for run, own in enumerate(zip(evidence.successes, evidence.trials, strict=True)):
            own_shifts = Shifts(Shift(sure.rate[run], sure.unmatched[run]), unsure[run])
            bounds.append(regret(Evidence(*own), sums.trials[run], own_shifts, self._rng).at_most)
        return np.array(bounds)

    def allocate(self, now: int, offered: Bools, decisions: int) -> Floats:
        """Returns the allocation that the service would compute for the next decisions."""
        rules = self.rules
        half_life_ms = rules.half_life and rules.half_life * self._scenario.decisions * DECISION_MS
        weighed = self.outcomes.cohorts.weigh(now * DECISION_MS, self._window * DECISION_MS, half_life_ms)
        beaten = self.judge.test.beaten(self._scenario.enabled(now))[:, None]
        allocator = Allocator(
            rules.policy,
            weighed.sums,
            self.judge.shift,
            goal=rules.goal,
            min_share=rules.min_share,
            beaten=beaten,
        )
        return allocator.allocate(ALL_SEGMENTS, offered, decisions)

    def _serve(self, start: int, end: int) -> None:
        (runs, segments, _), offered = self._rates.shape, ~np.isnan(self.allocation[0, 0])
        chances = self._scenario.chances(self._rates, (start + end) / 2)
        visitors = self._rng.multinomial(end - start, np.full(segments, 1 / segments), runs)
        trials = np.zeros(self._rates.shape)
        trials[..., offered] = self._rng.multinomial(visitors, self.allocation[..., offered])
        successes = self._rng.binomial(trials.astype(int), chances).astype(float)
        matured = self.outcomes.add((start + end) / 2, trials, successes)
        means, served = self._scenario.means(chances)[..., offered], trials[..., offered]
        gaps, counted = means.max(-1, keepdims=True) - means, means * self._in_time[offered]
        self._regret += (gaps * served).sum((1, 2))
        self._even_split_regret += (gaps.mean(-1) * visitors).sum(-1)
        if self._analyse:
            gains = (counted - counted.mean(-1, keepdims=True)) * served
            self._true_gain = self._true_gain + gains.sum((1, 2))
            blocks = [
                Block(self.allocation[:, at], Sums(*(sums[:, at] for sums in matured)), at)
                for at in range(segments)
            ]
            self.judge.add(end, blocks, self._true_gain)
