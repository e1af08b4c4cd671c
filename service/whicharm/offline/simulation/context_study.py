"""Compares the context model with policies that see no context, on one audience."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from msgspec import Struct

from whicharm.learners.context.describing import Finding
from whicharm.offline.simulation.audiences import Audience
from whicharm.offline.simulation.contexts import gains_without_context, play
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.study import RegretSummary
from whicharm.policies import Floats, Policy


class Blind(Struct):
    policy: str
    regret: RegretSummary


class ContextSummary(Struct):
    """Regret is measured against the best variant for each visitor."""

    regret: RegretSummary
    without_features: list[Blind]
    even_split_regret: float
    findings: list[Finding]  # of the first run


def compare(
    audience: Audience,
    scenario: Scenario,
    rules: Rules,
    policies: Mapping[str, Policy],
    runs: int,
    seed: int,
    advance: Callable[[float], object] = lambda decisions: None,
) -> ContextSummary:
    """Plays the model, and then each of the policies, `runs` times."""
    regrets, even_splits, found = [], [], []
    for run in range(runs):
        played = play(audience, scenario, rules, np.random.default_rng([seed, run]), advance)
        regrets.append(played.regret)
        even_splits.append(played.even_split_regret)
        if run == 0:
            found = played.model.findings(audience.features, audience.variants)
    even_split, blind = float(np.mean(even_splits)), []
    for name, policy in policies.items():
        rng = np.random.default_rng(seed)
        gains = gains_without_context(audience, scenario, replace(rules, policy=policy), runs, rng, advance)
        blind.append(Blind(name, _summary(even_split - gains)))
    return ContextSummary(_summary(np.array(regrets)), blind, even_split, found)


def _summary(regrets: Floats) -> RegretSummary:
    error = float(regrets.std(ddof=1) / len(regrets) ** 0.5) if len(regrets) > 1 else None
    return RegretSummary(float(regrets.mean()), error, *np.quantile(regrets, [0.95, 0.99]).tolist())
