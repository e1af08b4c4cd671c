"""How soon and how surely tests are answered in calendar time, with the defaults and the 7-day window.

Usage: python -m benchmarks.answers [PART ...]. All parts take about ten minutes. RUNS sets the runs a case.
"""

import os
import sys
from dataclasses import replace

import numpy as np

from whicharm.inference.guardrails import Harm
from whicharm.inference.lift import lifts_over
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.inference.stopping import Outlook, StoppingRule
from whicharm.learners.config import LearnerConfig
from whicharm.model.metric import Metric
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Delays, Scenario
from whicharm.offline.simulation.scorer import AgeingTrials
from whicharm.offline.simulation.simulator import Simulation
from whicharm.offline.simulation.world import Served
from whicharm.policies import Policy
from whicharm.stats.frame import Block
from whicharm.stats.sums import Extremes

RUNS = int(os.environ.get("RUNS", 1000))
HOUR = 3600
DEFAULT, UNIFORM = LearnerConfig(Policy("tuned_thompson")), LearnerConfig(Policy("uniform"))
DECIDE = DEFAULT._replace(goal="decide")
DRIFTS = ("rising", "falling", "sine", "step", "burst")
QUICK = Delays([1], [180], [1.5])
HALF_SLOW = Delays([0.5, 0.5], [720, 30 * HOUR], [1.2, 1.2])
# In these the first variant is the slower.
THREE_TIMES_AS_SLOW = HALF_SLOW._replace(median_seconds=np.outer([3, 1], HALF_SLOW.median_seconds))


def paying_on_day(day):
    return Delays([[0.3, 0.7], [1, 0]], [180, day * 24 * HOUR], [1.5, 0.001])


class Ramp(RatesWorld):
    """A split of 9 to 1 that turns into 1 to 9 as the base rate steps up."""

    def serve(self, start, end, allocation):
        shares = [0.9, 0.1] if start < 0.15 * self.scenario.decisions else [0.1, 0.9]
        return super().serve(
            start, end, allocation._replace(shares=np.broadcast_to(shares, self.rates.shape))
        )


def world_of(rates, per_day, days, config, kind=RatesWorld, seed=21, **conditions):
    """`rates` are those of rewards within the window, so that a slower variant can still be an equal one."""
    scenario = Scenario(np.array([rates]), round(per_day * days), per_day=per_day, **conditions)
    scenario = replace(scenario, rates=scenario.rates / scenario.share_in_time(len(rates)))
    return kind(scenario, config, RUNS, np.random.default_rng(seed))


def speed():
    for name, delays in (("quick", QUICK), ("half of them slow", HALF_SLOW)):
        runs = Simulation(world_of([0.03, 0.036], 4000, 16, UNIFORM, delays=delays)).run()
        print(f"3% against 3.6%, {name}: ships at a median of {np.median(runs.verdict_at) / 4000:.1f} days")


def false_winners():
    equal, tight = [0.03, 0.03], {"orders": np.array([0.02, 1]), "order_sigma": 1e-9}
    means = {"orders": np.full(2, 0.05), "order_sigma": 0.7, "aggregate": "mean"}
    cases = [
        ("one three times as slow", equal, {"delays": THREE_TIMES_AS_SLOW}),
        ("one paying on day 3", equal, {"delays": paying_on_day(3)}),
        ("one paying on day 6", equal, {"delays": paying_on_day(6)}),
        *(
            (
                f"one paying on day 5, {drift}",
                equal,
                {"delays": paying_on_day(5), "drift": drift, "per_day": 12_000, "days": 12},
            )
            for drift in ("falling", "sine")
        ),
        *((drift, equal, {"drift": drift}) for drift in DRIFTS),
        ("a ramp", equal, {"drift": "step", "kind": Ramp}),
        ("50% pay 0.4 against 1% pay 20, of 20", [0.5, 0.01], {"per_day": 1000, "window": 0, **tight}),
        ("means, 95% against 40% reporting", [0.95, 0.4], {"per_day": 1000, **means}),
        ("means, 3% against 6% reporting", [0.03, 0.06], means),
    ]
    for name, rates, conditions in cases:
        conditions = {"per_day": 4000, "days": 25} | conditions
        wrong = [
            Simulation(world_of(rates, config=each, **conditions)).run().wrong for each in (UNIFORM, DECIDE)
        ]
        print(
            f"{name}: a false winner in {wrong[0].mean():.1%}, or {wrong[1].mean():.1%} under decide",
            flush=True,
        )


def negated(blocks):
    return [Block(each.allocation, each.sums._replace(total=-each.sums.total)) for each in blocks]


def watch_guardrail(error_rates, per_day, days, delays):
    """Plays the default policy beside a guardrail on errors, which stops nothing.

    Returns the days to each run's first stop, and whether that stop is retracted once its trials are final.
    """
    simulation = Simulation(
        world_of([0.03, 0.036], per_day, days, DEFAULT._replace(guardrail_control=0)), False
    )
    errors = world_of(error_rates, per_day, days, UNIFORM, seed=22, delays=delays)
    metric, ageing = Metric(direction="lower", tolerance=0), AgeingTrials(errors, errors.ages)
    test = SequentialTest(ageing.pairs, Terms(metric.ends), Extremes(*metric.ends))
    stop_at, harm_then = np.full(RUNS, np.inf), np.zeros((RUNS, 1))
    for stretch in simulation.stretches():
        (block,) = stretch.served.final
        trials = block.sums.trials * np.isinf(stop_at)[:, None]
        final, by_age = errors.outcomes(stretch.start, block.allocation[:, None], trials[:, None])
        ageing.add(stretch.end, Served(negated(final), list(map(negated, by_age))))
        ageing.advance(stretch.end)
        errors.deliver(stretch.end)
        harm = Harm(test, metric, 0, 1)
        stops = np.isinf(stop_at) & harm.shown[:, 1]
        stop_at[stops], harm_then[stops] = stretch.end / per_day, harm.past_tolerance[stops, 1:]
    ageing.advance(np.inf)
    return stop_at, Harm(test, metric, 0, 1).refutes(harm_then)[:, 1] & np.isfinite(stop_at)


def guardrails():
    for name, delays in (("errors", QUICK), ("refunds, half of them slow,", HALF_SLOW)):
        stop_at, retracted = watch_guardrail([0.02, 0.04], 12_000, 4, delays)
        print(
            f"{name} of 2% against 4%: stopped in {np.isfinite(stop_at).mean():.1%}, at a median of"
            f" {24 * np.median(stop_at):.1f} hours; retracted in {retracted.mean():.1%}"
        )
    for name, delays in (("three times as slow", THREE_TIMES_AS_SLOW), ("paying on day 3", paying_on_day(3))):
        for per_day in (12_000, 60_000):
            stop_at, retracted = watch_guardrail([0.03, 0.03], per_day, 10, delays)
            stopped = np.isfinite(stop_at)
            print(
                f"equal, the control {name}, {per_day:,} a day: stopped in {stopped.mean():.1%};"
                f" {retracted.sum()} of those {stopped.sum()} are retracted",
                flush=True,
            )


def ranges():
    """Revenue's regret under a well-chosen range, and under one that is 1,000 times too wide."""
    for sigma, decisions, high in ((0.5, 200_000, 500), (1, 400_000, 2000)):
        regrets = []
        for top in (high, 1000 * high):
            orders = {"orders": np.array([60, 72]) / top, "order_sigma": sigma}
            world = world_of([0.03, 0.03], 10_000, decisions / 10_000, DEFAULT, **orders)
            regrets.append(top * Simulation(world, analyse=False).run().regret.mean())
        print(
            f"revenue, σ of {sigma}: regret {regrets[0]:,.0f} up to {high:,};"
            f" {regrets[1]:,.0f} at 1,000 times"
        )


def first_recommendation(world):
    """Returns each run's days to `ship` or `safe_to_ship`, and the second variant's lift and its interval."""
    simulation, metric, everyone = Simulation(world), Metric(), np.ones(2, bool)
    rule = StoppingRule(metric, everyone, world.config.policy, world.config.goal)
    found = np.full((4, RUNS), np.nan)
    for stretch in simulation.stretches():
        test, named = simulation.scorer.test, simulation.scorer.named
        if not stretch.is_checkpoint or not test.judged_trials:
            continue
        estimate = simulation.learner.estimate(everyone)
        rates = estimate.rates
        leader = np.where(named.any(-1), named.argmax(-1), rates.argmax(-1))
        is_safe = Outlook(rule, test, rates, estimate.variances, leader).is_safe
        is_first = np.isnan(found[0]) & (named.any(-1) | is_safe)
        lifts = lifts_over(0, test, metric, rates)
        now = np.broadcast_arrays(stretch.end / world.scenario.per_day, *(each[:, 1] for each in lifts.lift))
        found[:, is_first] = np.array(now)[:, is_first]
    return found[:, ~np.isnan(found[0])]


def coverage():
    revenue = {"orders": np.array([0.03, 0.036]), "order_sigma": 1}
    for name, rates, lift, config, conditions in (
        ("uniform", [0.05, 0.0525], 0.05, UNIFORM, {}),
        ("uniform", [0.05, 0.1], 1, UNIFORM, {}),
        ("the default", [0.05, 0.06], 0.2, DEFAULT, {"delays": HALF_SLOW}),
        ("the default, rising", [0.05, 0.055], 0.1, DEFAULT, {"drift": "rising"}),
        ("decide, step", [0.05, 0.06], 0.2, DECIDE, {"drift": "step"}),
        ("the default, revenue", [0.03, 0.03], 0.2, DEFAULT, revenue),
        ("uniform, means", [0.03, 0.02], 0.2, UNIFORM, revenue | {"aggregate": "mean"}),
    ):
        days, _, low, high = first_recommendation(world_of(rates, 2000, 50, config, **conditions))
        print(
            f"{name}, a lift of {lift:.0%}: advised in {len(days) / RUNS:.0%},"
            f" at a median of {np.median(days):.1f} days;"
            f" `lift_interval` covers in {((low <= lift) & (lift <= high)).mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, false_winners, guardrails, ranges, coverage)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
