"""Plays many runs at once through the serving policies and the report's own analysis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from whicharm import policies
from whicharm.analysis import gain
from whicharm.analysis.blocks import Block
from whicharm.analysis.ledger import Ledger
from whicharm.offline.scenario import Scenario
from whicharm.policies import Evidence, Floats, Goal, Policy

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
    wrong: NDArray[np.bool_]  # whether a variant that is not the one best was ever named
    gain_covered: Floats  # 1 or 0; NaN where the report would give no interval

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.isfinite(self.verdict_at) & ~self.wrong


def curve_decisions(decisions: int) -> Floats:
    return np.linspace(0, decisions, CURVE_POINTS + 1)[1:]


def simulate(
    scenario: Scenario,
    policy: Policy,
    runs: int,
    rng: np.random.Generator,
    goal: Goal = "earn",
    min_share: float = 0.0,
    analyse: bool = True,
    advance: Callable[[float], object] = lambda decisions: None,
) -> Runs:
    """`runs` of each experiment. Without `analyse` no verdict or gain is worked out, which is quicker."""
    rates = np.repeat(scenario.rates, runs, axis=0)
    size = max(1, _PAIRS_AT_ONCE // rates.shape[-1] ** 2)
    groups = (rates[start : start + size] for start in range(0, len(rates), size))
    return Runs.joined(
        [Play(scenario, each, policy, rng, goal, min_share, analyse).run(advance) for each in groups]
    )


class Play:
    """One group of runs, in step with each other."""

    def __init__(
        self,
        scenario: Scenario,
        rates: Floats,
        policy: Policy,
        rng: np.random.Generator,
        goal: Goal = "earn",
        min_share: float = 0.0,
        analyse: bool = True,
    ) -> None:
        self._scenario, self._rates, self._policy, self._rng = scenario, rates, policy, rng
        self._goal, self._min_share, self._analyse = goal, min_share, analyse or goal == "decide"
        runs, variants = rates.shape
        self._enabled = np.ones(variants, bool)
        self.evidence = Evidence(*np.zeros((2, runs, variants)))
        self.ledger = Ledger(variants, (runs,))
        self._regret, self._even_split_regret = np.zeros((2, runs))
        self._verdict_at, self._wrong = np.full(runs, np.inf), np.zeros(runs, bool)

    def run(self, advance: Callable[[float], object] = lambda decisions: None) -> Runs:
        decisions, done, epoch_end = self._scenario.decisions, 0, 0
        moments, regrets, judged = [0], [self._regret.copy()], self._gain_covered()
        while done < decisions:
            if done == epoch_end:
                epoch_end += policies.epoch_length(done)
                allocation = self._allocate(epoch_end - done)
            # Cut short so that drift is felt within an epoch.
            end = min(epoch_end, decisions, done + max(1, decisions // 100))
            end = min(end, self.ledger.checkpoint) if self._analyse else end
            block = self._serve(allocation, done, end)
            advance((end - done) * len(self._rates))
            done = end
            moments.append(done)
            regrets.append(self._regret.copy())
            if self._analyse:
                self.ledger.add(block)
                if done == self.ledger.checkpoint:
                    self._judge(done)
                    judged = self._gain_covered()
        curve = np.array([np.interp(curve_decisions(decisions), moments, run) for run in np.array(regrets).T])
        return Runs(self._regret, self._even_split_regret, curve, self._verdict_at, self._wrong, judged)

    def _allocate(self, decisions: int) -> Floats:
        minimum = policies.minimum_shares(self._min_share, self._goal, self.ledger.beaten(self._enabled))
        return policies.allocate(self._policy, self.evidence, decisions, minimum)

    def _serve(self, allocation: Floats, start: int, end: int) -> Block:
        chances = self._scenario.chances(self._rates, (start + end) / 2)
        trials = self._rng.multinomial(end - start, allocation)
        successes, squares = self._scenario.worth(
            self._rng.binomial(trials, chances).astype(float), self._rng
        )
        self.evidence = Evidence(self.evidence.successes + successes, self.evidence.trials + trials)
        means = self._scenario.means(chances)
        gaps = means.max(-1, keepdims=True) - means
        self._regret += (gaps * trials).sum(-1)
        self._even_split_regret += gaps.mean(-1) * (end - start)
        return Block(allocation, trials.astype(float), successes, squares)

    def _judge(self, done: int) -> None:
        self.ledger.judge()
        winners, means = self.ledger.winners(self._enabled), self._scenario.means(self._rates)
        best = means == means.max(-1, keepdims=True)
        self._wrong |= (winners & ~(best & (best.sum(-1, keepdims=True) == 1))).any(-1)
        self._verdict_at[winners.any(-1) & np.isinf(self._verdict_at)] = done

    def _gain_covered(self) -> Floats:
        sums, promised = self.ledger.gain, policies.promised_share(self._policy, self._min_share)
        error = np.abs(sums.estimate - (self._even_split_regret - self._regret))
        given = self.ledger.gain_has_floor(promised) & self.ledger.gain_has_rewards()
        return np.where(given, error <= gain.margin(sums.variance) + 1e-9, np.nan)
