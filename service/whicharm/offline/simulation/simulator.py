"""Plays many runs at once through the serving policies and the report's own analysis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from whicharm import policies
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, AllocationRequest
from whicharm.learners.rates.regret import Beliefs, estimate_regret
from whicharm.offline.rehearsal import DECISION_MS, Rehearsal
from whicharm.offline.simulation.judging import Judge
from whicharm.offline.simulation.outcomes import Outcomes
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.policies import Bools, Floats
from whicharm.stats.beta import Beta
from whicharm.stats.frame import Block
from whicharm.stats.sums import Sums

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


class Reported(NamedTuple):
    """How each run's last report compares with the truth."""

    probability_best: Floats  # that it gives the variants which are best
    interval_covers: Bools  # (runs, K)
    regret: Floats  # its estimate, and bound, scaled up for the rewards that come after the window
    at_most: Floats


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
        half_life_ms = rules.half_life and rules.half_life * scenario.decisions * DECISION_MS
        config = LearnerConfig(
            rules.policy,
            rules.goal,
            rules.min_share,
            window_ms=self._window * DECISION_MS,
            half_life_ms=half_life_ms,
            guardrail_control=0 if rules.has_guardrails else None,
        )
        self.service = Rehearsal(self._rates.shape, config)
        self.outcomes = Outcomes(scenario, self.service, self._window, rng)
        moments = (np.arange(200) + 0.5) / 200 * scenario.decisions
        chances = np.sum([scenario.chances(self._rates, moment) for moment in moments], axis=0)
        self.judge = Judge(rules, scenario.means(chances), self.outcomes)
        self.allocation = np.zeros(self._rates.shape)
        self._true_rates = np.zeros(self._rates.shape)  # had each variant been given to every trial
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
            end = min(epoch_end, self._scenario.steady_until(done))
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

    def reported(self) -> Reported:
        """Scores the reports of runs that have been played, once their last rewards are in."""
        wait = self._window if np.any(self._scenario.delay) else 0
        learner = self.service.learner(self._scenario.decisions + wait, for_report=True)
        truth = self._true_rates.mean(1)
        overall = learner.estimate(np.ones(truth.shape[-1], bool)).posterior
        low, high = overall.interval
        is_best = np.isclose(truth, truth.max(-1, keepdims=True), rtol=1e-9, atol=0)
        by_run = zip(
            np.moveaxis(np.array(learner.beliefs()), 2, 0),
            self.service.cohorts.sums.trials.sum(0),
            strict=True,
        )
        regrets = [
            estimate_regret(Beliefs(*(Beta(*each) for each in run)), trials, self._rng)
            for run, trials in by_run
        ]
        return Reported(
            (policies.probability_best(*overall) * is_best).sum(-1),
            (low <= truth) & (truth <= high),
            *np.array([(each.estimate, each.at_most) for each in regrets]).T / self._in_time.mean(),
        )

    def allocate(self, now: int, offered: Bools, decisions: int) -> Floats:
        """Returns the allocation that the service would compute for the next decisions."""
        beaten = self.judge.test.beaten(self._scenario.enabled(now))[:, None]
        self.learner = self.service.learner(now, beaten)
        return self.learner.allocate(AllocationRequest(offered, ALL_STRATA, decisions)).shares

    def _serve(self, start: int, end: int) -> None:
        (runs, segments, _), offered = self._rates.shape, ~np.isnan(self.allocation[0, 0])
        chances = self._scenario.chances(self._rates, (start + end) / 2)
        visitors = self._rng.multinomial(end - start, np.full(segments, 1 / segments), runs)
        trials = np.zeros(self._rates.shape)
        trials[..., offered] = self._rng.multinomial(visitors, self.allocation[..., offered])
        successes = self._rng.binomial(trials.astype(int), chances).astype(float)
        matured = self.outcomes.add((start + end) / 2, self.allocation, trials, successes)
        means, served = self._scenario.means(chances)[..., offered], trials[..., offered]
        gaps, counted = means.max(-1, keepdims=True) - means, means * self._in_time[offered]
        self._true_rates += (
            self._scenario.means(chances) * self._in_time * (end - start) / self._scenario.decisions
        )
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
