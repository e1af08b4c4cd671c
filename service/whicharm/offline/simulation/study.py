"""Compares policies on the same simulated experiments, and summarises the runs of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Self

import numpy as np
from msgspec import Struct

from whicharm.inference import bounds
from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.describing import Finding
from whicharm.offline.files.rates import Rates
from whicharm.offline.simulation.audiences import Audience
from whicharm.offline.simulation.contexts import ContextWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Advance, Runs, Simulation, curve_decisions, simulate
from whicharm.policies import Floats

# An audience's average rates are taken from this many visitors.
_CENSUS = 200_000


class RegretSummary(Struct):
    mean: float
    se: float | None
    p95: float
    p99: float

    @classmethod
    def of(cls, regrets: Floats) -> Self:
        error = float(regrets.std(ddof=1) / len(regrets) ** 0.5) if len(regrets) > 1 else None
        return cls(float(regrets.mean()), error, *np.quantile(regrets, [0.95, 0.99]).tolist())


class Verdicts(Struct):
    correct: float
    wrong: float
    median_decisions: int | None  # null unless over half of the runs had a verdict
    median_days: float | None = None  # in calendar time; null unless those came before the traffic ended

    @classmethod
    def of(cls, runs: Runs, scenario: Scenario | None = None) -> Self:
        median = float(np.quantile(runs.verdict_at, 0.5, method="higher"))
        verdicts = cls(
            float(runs.correct.mean()), float(runs.wrong.mean()), int(median) if median < np.inf else None
        )
        # After its last decision a run is judged only once, a whole window later, so that dates no verdict.
        if scenario and scenario.per_day and median < scenario.decisions:
            verdicts.median_days = median / scenario.per_day
        return verdicts


class PolicyRegret(Struct):
    policy: str
    regret: RegretSummary


class PolicySummary(PolicyRegret):
    """What `simulate` prints of one policy on known rates."""

    even_split_regret: float
    bound: float | None
    verdicts: Verdicts
    gain_coverage: float | None

    @classmethod
    def of(cls, policy: str, runs: Runs, bound: Floats | None, scenario: Scenario) -> Self:
        covered = runs.gain_covered[~np.isnan(runs.gain_covered)]
        return cls(
            policy=policy,
            regret=RegretSummary.of(runs.regret),
            even_split_regret=float(runs.even_split_regret.mean()),
            bound=None if bound is None else float(bound[-1]),
            verdicts=Verdicts.of(runs, scenario),
            gain_coverage=float(covered.mean()) if covered.size else None,
        )


class DuelSummary(Struct):
    """What `simulate` prints of one policy in duels."""

    policy: str
    regret: float | None  # the mean; null where every variant loses to another
    correct: float
    wrong: float

    @classmethod
    def of(cls, policy: str, runs: Runs) -> Self:
        regret, verdicts = float(runs.regret.mean()), Verdicts.of(runs)
        return cls(policy, None if np.isnan(regret) else regret, verdicts.correct, verdicts.wrong)


class ContextSummary(Struct):
    """What `simulate` prints of an audience. Regret is measured against the best variant for each visitor."""

    regret: RegretSummary
    without_features: list[PolicyRegret]
    even_split_regret: float
    findings: list[Finding]  # of the first run


def by_size(experiments: Iterable[Rates], template: Scenario) -> list[Scenario]:
    """Groups experiments into scenarios by number of variants. One whose rates change gets its own."""
    groups, moving = defaultdict(list), []
    for rates in experiments:
        if len(rates.shares) > 1:
            moving.append(replace(template, rates=rates.overall[None], periods=rates))
        else:
            groups[len(rates.names)].append(rates.overall)
    return [replace(template, rates=np.array(group)) for _, group in sorted(groups.items())] + moving


def proved_bound(scenarios: list[Scenario], config: LearnerConfig) -> Floats | None:
    """Returns the proved bound on the regret curve, averaged over the experiments, if one applies."""
    if config.goal == "decide" or config.min_share:
        return None
    if any(scenario.half_life or not scenario.is_textbook for scenario in scenarios):
        return None
    decisions = curve_decisions(scenarios[0].decisions)
    curves = [
        bounds.regret_bound(config.policy, rates, decisions) for each in scenarios for rates in each.rates
    ]
    known = [curve for curve in curves if curve is not None]
    return np.mean(known, axis=0) if len(known) == len(curves) else None


def compare_with_features(
    audience: Audience,
    scenario: Scenario,
    config: LearnerConfig,
    blind: Mapping[str, LearnerConfig],
    runs: int,
    seed: int,
    advance: Advance = None,
) -> ContextSummary:
    """Plays the context model `runs` times, and then each of the `blind` policies, which see no features."""
    parts, findings = [], []
    for run in range(runs):
        world = ContextWorld(audience, scenario, config, np.random.default_rng([seed, run]))
        parts.append(Simulation(world, analyse=False).run(advance))
        if run == 0 and world.model:
            findings = world.model.findings(audience.features, audience.variants)
    played = Runs.joined(parts)
    summary = ContextSummary(
        RegretSummary.of(played.regret), [], float(played.even_split_regret.mean()), findings
    )
    for name, each in blind.items():
        gains = gains_without_features(audience, scenario, each, runs, np.random.default_rng(seed), advance)
        summary.without_features.append(
            PolicyRegret(name, RegretSummary.of(summary.even_split_regret - gains))
        )
    return summary


def gains_without_features(
    audience: Audience,
    scenario: Scenario,
    config: LearnerConfig,
    runs: int,
    rng: np.random.Generator,
    advance: Advance = None,
) -> Floats:
    """Returns what each run of a policy that sees no features gains over an even split.

    To such a policy all visitors are alike, so it is played on the audience's average rates.
    """
    average = audience.draw(_CENSUS, rng).chances.mean(0, keepdims=True)
    played = simulate(replace(scenario, rates=average), config, runs, rng, False, advance)
    return played.even_split_regret - played.regret
