"""How often `stopped_rewards` blames one variant wrongly, and how soon it finds one whose rewards stop."""

from dataclasses import dataclass

import numpy as np

from benchmarks.decisions import DEFAULT, DRIFTS, of_run
from whicharm.inference.silence import Events
from whicharm.learners.config import LearnerConfig
from whicharm.model.metric import Metric
from whicharm.offline.rehearsal import DECISION_MS
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy

RUNS, DECISIONS, FALLS_AT = 200, 12_000, 4000


@dataclass(frozen=True)
class Fall(Scenario):
    left: float = 1.0  # the share of its rate that the last variant keeps from `FALLS_AT` on

    def chances(self, rates, decision):
        chances = super().chances(rates, decision)
        chances[..., -1] *= self.left if decision >= FALLS_AT else 1
        return chances


def watch(rates, policy=DEFAULT, **conditions):
    """Returns the trials at each run's first alarm and at its first winner, read at each 5% more trials."""
    scenario = Fall(np.array([rates]), DECISIONS, **conditions)
    simulation = Simulation(RatesWorld(scenario, LearnerConfig(policy), RUNS, np.random.default_rng(17)))
    alarm_at, read_at, enabled = np.full(RUNS, np.inf), 100, np.ones(len(rates), bool)
    for stretch in simulation.stretches():
        if stretch.end > 1.05 * read_at:
            read_at = stretch.end
            for run in np.flatnonzero(np.isinf(alarm_at)):
                cohorts = of_run(simulation.world.service.cohorts, run)
                if Events(cohorts, Metric(), read_at * DECISION_MS).stopped_alone(enabled):
                    alarm_at[run] = read_at
    return alarm_at, simulation.results().verdict_at


if __name__ == "__main__":
    healthy = [([0.1, 0.09], {"drift": drift}) for drift in DRIFTS]
    healthy += [([0.1, 0.01], {}), ([0.1, 0.05, 0.02, 0.002], {})]
    healthy += [([0.1, 0.1], {"left": left}) for left in (0.5, 0.2)]
    for rates, conditions in healthy:
        print(f"{rates} {conditions}: an alarm in {np.isfinite(watch(rates, **conditions)[0]).mean():.1%}")
    for policy in (Policy("uniform"), DEFAULT):
        for rate in (0.1, 0.03):
            alarm_at, winner_at = watch([rate, rate], policy, left=0)
            is_early = (winner_at > FALLS_AT) & (winner_at < alarm_at)
            print(
                f"{policy.name}, {rate:.0%}: a stop is found in {np.isfinite(alarm_at).mean():.1%},"
                f" a median of {np.median(alarm_at) - FALLS_AT:,.0f} trials later;"
                f" a winner is named before that in {is_early.mean():.1%}"
            )
