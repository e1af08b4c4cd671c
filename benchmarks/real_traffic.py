"""The default policy's regret, and the honesty of its reports, on traffic that is not the textbook's.

Name some of the parts to run only those; all take about half an hour. Unless a case has a reward delay, its
window outlasts the run, so that no trial matures while it is allocated.

Usage: python -m benchmarks.real_traffic [PART...]. RUNS sets the runs a case.
"""

import os
import sys
from dataclasses import replace

import numpy as np

from tests.support.report_scores import play_and_score
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, AllocationRequest
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy

DEFAULT, TEXTBOOK = Policy("tuned_thompson"), Policy("thompson")
RUNS = int(os.environ.get("RUNS", 1000))
DRIFTS = ("none", "rising", "falling", "sine", "step", "burst")


class KeenMembers(Scenario):
    """The visitors are five times as keen in the epochs of `Members`."""

    members = False

    def chances(self, rates, decision):
        return rates if self.members else rates / 5


class Members(RatesWorld):
    """Every other epoch is for members, who are offered the last variant too."""

    def request(self, start, end):
        KeenMembers.members = not KeenMembers.members
        return AllocationRequest(np.array([True, True, KeenMembers.members]), ALL_STRATA, end - start)


class Stock(RatesWorld):
    """Offers that have nothing to do with the visitors, and are the same for each policy compared."""

    def request(self, start, end):
        offered = np.random.default_rng(start).random(self.variants) < self.scenario.eligible
        return AllocationRequest(offered if offered.any() else ~offered, ALL_STRATA, end - start)


def world_of(scenario, policy=DEFAULT, runs=RUNS, goal="earn", kind=RatesWorld):
    if scenario.window is None and not np.any(scenario.delay):
        scenario = replace(scenario, window=1)
    return kind(scenario, LearnerConfig(policy, goal), runs, np.random.default_rng(0))


def spread(regret):
    return f"{regret.mean():.1f} ± {regret.std() / len(regret) ** 0.5:.1f} ({np.quantile(regret, 0.95):.0f})"


def compare(label, scenario, kind=RatesWorld):
    """Prints both policies' regret, with its 95th percentile, and returns the two means."""
    ours, report = play_and_score(world_of(scenario, kind=kind))
    textbook = Simulation(world_of(scenario, TEXTBOOK, kind=kind), analyse=False).run()
    line = f"{label}: {spread(ours.regret)}, thompson {spread(textbook.regret)}"
    line += f"; false winners {ours.wrong.mean():.1%}, gain {np.nanmean(ours.gain_covered):.1%}"
    if scenario.half_life is None:  # with one, no variant is best for the whole run
        line += f", interval {report.interval_covers.mean():.1%}"
        line += f", at_most {(ours.regret <= report.at_most).mean():.1%}"
        line += f", P(best) under 1% {(report.probability_best < 0.01).mean():.1%}"
    print(line, flush=True)
    return ours.regret.mean(), textbook.regret.mean()


def base_rates():
    scenario = Scenario(np.array([[0.05, 0.04, 0.04, 0.04]]), 100_000)
    ours, textbook = np.sum([compare(drift, replace(scenario, drift=drift)) for drift in DRIFTS], axis=0)
    print(f"sum: {ours:.0f} against {textbook:.0f}, {ours / textbook:.2f}x")
    compare("90% against 80%", Scenario(np.array([[0.9, 0.8]]), 10_000))


def offers():
    compare(
        "a worse variant for keen visitors alone", KeenMembers(np.array([[0.1, 0.1, 0.08]]), 100_000), Members
    )
    compare("offers at random", Scenario(np.array([[0.04, 0.04, 0.05]]), 100_000, eligible=0.7), Stock)
    joins = Scenario(np.array([[0.05, 0.04, 0.04]]), 100_000, "rising", last_joins=0.5)
    compare("a worse variant joins, rising", joins)
    compare("the best variant joins, falling", replace(joins, rates=joins.rates[:, ::-1], drift="falling"))


class Swap(Scenario):
    """The variants swap halfway, whatever the drift."""

    def chances(self, rates, decision):
        return super().chances(rates if decision < self.decisions / 2 else rates[..., ::-1], decision)


def steady_and_step(label, scenario):
    for drift in ("none", "step"):
        compare(f"{label}, {drift}", replace(scenario, drift=drift))


def rewards():
    steady_and_step("late rewards", Scenario(np.array([[0.015, 0.015, 0.015, 0.022]]), 100_000, delay=0.3))
    steady_and_step("swap", Swap(np.array([[0.06, 0.04]]), 200_000, half_life=0.05))
    revenue = Scenario(np.array([[0.03, 0.03]]), 200_000, orders=np.array([60, 72]) / 500)
    steady_and_step("revenue, in ranges of 500", revenue)


def segments():
    alike = np.array([[[0.04, 0.04, 0.04, 0.05]] * 8])
    steady_and_step("segments alike", Scenario(alike, 100_000))
    steady_and_step("segments differing", Scenario(0.04 + 0.02 * np.eye(4)[None, np.arange(8) % 4], 100_000))
    compare(
        "segments with their own base rates", Scenario(alike * np.linspace(0.4, 1.6, 8)[:, None], 100_000)
    )


def wide():
    """The regret estimate with hundreds of barely tried variants."""
    lognormal = np.exp(np.random.default_rng(0).normal(np.log(0.05), 0.4, 500))
    for label, rates in (
        ("1% to 30%", np.linspace(0.01, 0.3, 1000)),
        ("4% to 6%", np.linspace(0.04, 0.06, 500)),
        ("lognormal", lognormal),
    ):
        runs, report = play_and_score(world_of(Scenario(rates[None], 40_000), runs=20), analyse=False)
        ratio, covered = report.regret.mean() / runs.regret.mean(), (runs.regret <= report.at_most).mean()
        line = f"{len(rates)} variants, {label}: estimate {ratio:.2f}x, at_most {covered:.0%}"
        print(f"{line}, interval {report.interval_covers.mean():.0%}")


def false_winners():
    equal = np.array([[0.05, 0.05]])
    cases = [
        ("one twice as slow", Scenario(equal, 100_000, delay=np.array([0.02, 0.04])), 0.3),
        ("one four times as slow", Scenario(equal, 100_000, delay=np.array([0.01, 0.04])), 0.04),
        (
            "three on offer at random, rising",
            Scenario(np.full((1, 3), 0.05), 100_000, "rising", eligible=0.7),
            0,
        ),
        ("segments that cancel out", Scenario(np.array([[[0.08, 0.05], *[[0.05, 0.06]] * 3]]), 100_000), 0),
    ]
    for label, scenario, window in cases:
        runs = Simulation(world_of(replace(scenario, window=window), goal="decide")).run()
        print(f"{label}: false winners {runs.wrong.mean():.1%}, gain {np.nanmean(runs.gain_covered):.1%}")
    rates = np.array([[0.015, 0.015, 0.015, 0.022, 0.005]])
    simulation = Simulation(world_of(Scenario(rates, 100_000, delay=0.3, last_joins=0.5)), analyse=False)
    simulation.run()
    leads = simulation.allocation.shares.argmax(-1) == 4
    print(f"a bad variant joins, with late rewards: leads in {leads.mean():.1%}")


PARTS = {part.__name__: part for part in (base_rates, offers, rewards, segments, wide, false_winners)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"No part is named {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
