"""Simulates a set of experiments under one policy, and sums the runs up."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from whicharm.inference import bounds
from whicharm.offline.files.rates import Rates
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.simulator import Runs, curve_decisions, simulate
from whicharm.policies import Floats, Goal, Policy


class RegretSummary(Struct):
    mean: float
    se: float | None
    p95: float
    p99: float


class Verdicts(Struct):
    correct: float
    wrong: float
    median_decisions: int | None  # null unless over half of the runs had a verdict


class Summary(Struct):
    policy: str
    regret: RegretSummary
    even_split_regret: float
    bound: float | None
    verdicts: Verdicts
    gain_coverage: float | None


@dataclass(frozen=True)
class Study:
    """A comparison of policies: the scenarios, seed and rules that they share."""

    scenarios: list[Scenario]
    runs: int
    seed: int
    goal: Goal = "earn"
    min_share: float = 0.0
    half_life: float | None = None

    @property
    def decisions(self) -> int:
        return self.scenarios[0].decisions

    @property
    def experiments(self) -> Iterable[Floats]:
        return (rates for scenario in self.scenarios for rates in scenario.rates)

    def play(self, policy: Policy, advance: Callable[[float], object] = lambda decisions: None) -> Runs:
        rng = np.random.default_rng(self.seed)
        rules = Rules(policy, self.goal, self.min_share, self.half_life)
        return Runs.joined([simulate(each, rules, self.runs, rng, True, advance) for each in self.scenarios])

    def bound(self, policy: Policy) -> Floats | None:
        """Returns the proved regret bound, averaged over the experiments; None under a floor or drift."""
        if (
            self.goal == "decide"
            or self.min_share
            or self.half_life
            or not all(each.is_textbook for each in self.scenarios)
        ):
            return None
        each = [
            bounds.regret_bound(policy, rates, curve_decisions(self.decisions)) for rates in self.experiments
        ]
        known = [bound for bound in each if bound is not None]
        return np.mean(known, axis=0) if len(known) == len(each) else None

    def summarise(self, name: str, policy: Policy, runs: Runs) -> Summary:
        regret, bound = runs.regret, self.bound(policy)
        median = np.quantile(runs.verdict_at, 0.5, method="higher")
        given = runs.gain_covered[~np.isnan(runs.gain_covered)]
        return Summary(
            policy=name,
            regret=RegretSummary(
                float(regret.mean()),
                float(regret.std(ddof=1) / len(regret) ** 0.5) if len(regret) > 1 else None,
                *np.quantile(regret, [0.95, 0.99]).tolist(),
            ),
            even_split_regret=float(runs.even_split_regret.mean()),
            bound=None if bound is None else float(bound[-1]),
            verdicts=Verdicts(
                float(runs.correct.mean()),
                float(runs.wrong.mean()),
                int(median) if np.isfinite(median) else None,
            ),
            gain_coverage=float(given.mean()) if given.size else None,
        )


def by_size(experiments: Iterable[Rates], template: Scenario) -> list[Scenario]:
    """Steady experiments with as many variants can be played together."""
    groups, moving = defaultdict(list), []
    for rates in experiments:
        if len(rates.shares) > 1:
            moving.append(replace(template, rates=rates.overall[None], periods=rates))
        else:
            groups[len(rates.names)].append(rates.overall)
    return [replace(template, rates=np.array(group)) for _, group in sorted(groups.items())] + moving
