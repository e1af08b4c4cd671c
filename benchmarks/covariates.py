"""How many trials attributes save, and that they make no false winners. Each run is judged with and without.

Usage: python -m benchmarks.covariates [PART ...]. RUNS sets the runs a case, in fifties.
"""

import os
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.answers import DECIDE, HALF_SLOW, HOUR, THREE_TIMES_AS_SLOW, UNIFORM, paying_on_day
from whicharm.learners.context.observations import MISSING, NUMBER, Contexts
from whicharm.offline.simulation.predictions import RunPredictions
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Delays, Scenario
from whicharm.offline.simulation.scorer import Scorer
from whicharm.offline.simulation.simulator import Simulation
from whicharm.offline.simulation.world import Served
from whicharm.stats.frame import Block, Moments, Predicted
from whicharm.stats.sums import Sums

RUNS = int(os.environ.get("RUNS", 200))
RUNS_AT_ONCE = 50
POLICIES = {"uniform": UNIFORM, "decide": DECIDE}


class People(NamedTuple):
    """Attributes and amounts are lognormal with σ = 1. Only the first attribute can tell of the amount."""

    correlation: float = 0.7  # Pearson's, before values go missing
    attributes: int = 1
    missing: float = 0.0
    most: float = 50  # the range, as a multiple of the median amount
    clicks: bool = False  # whether the amount is only the chance of a click, at 10% on average

    def draw(self, count, rng):
        inner = np.log1p(self.correlation * (np.e - 1))
        normal = rng.standard_normal((1 + self.attributes, count))
        amounts = np.exp(inner * normal[1] + np.sqrt(1 - inner**2) * normal[0])
        is_missing = rng.random((self.attributes, count)) < self.missing
        numbers = np.where(is_missing, np.nan, 60 * np.exp(normal[1:]))
        contexts = Contexts(np.where(is_missing, MISSING, NUMBER), numbers, [{}] * self.attributes)
        return contexts, amounts * (0.1 / np.exp(0.5) if self.clicks else 1 / self.most)


class PeopleWorld(RatesWorld):
    """Two variants, whose `rates` multiply each person's amount. The policy gets every reward at once."""

    has_predictions = True

    def __init__(self, people, scenario, config, runs, rng):
        super().__init__(scenario, config, runs, rng)
        self.has_gain, self._clicks = False, people.clicks
        contexts, amounts = zip(*(people.draw(scenario.decisions, rng) for _ in range(runs)), strict=True)
        self._amounts, self._served = np.array(amounts), 0
        self._rewards, self._delays = np.zeros((2, *self._amounts.shape))
        self._predictions = [
            RunPredictions(*each, self.ages, is_mean=False)
            for each in zip(contexts, self._rewards, self._delays, strict=True)
        ]

    def learner(self, now, beaten):
        return super().learner(now, beaten & False)  # so that one judge's verdict does not starve the other

    def late_rewards(self):
        return None

    def outcomes(self, at, shares, trials):
        start, count = self._served, round(trials[0].sum())
        rows, self._served = np.s_[:, start : start + count], start + count
        variants = (np.arange(count) >= trials[:, :, 0]).astype(int)
        rewards = np.minimum(
            self._amounts[rows] * 4 * self.scenario.chances(self.rates, at)[0, 0, variants], 1
        )
        rewards = (self.rng.random(rewards.shape) < rewards).astype(float) if self._clicks else rewards
        delays = self.scenario.draw_delays(variants.ravel(), 2, self.rng).reshape(variants.shape)
        self._rewards[rows], self._delays[rows] = rewards, delays
        predictions = np.array([each.of(start, start + count) for each in self._predictions])
        cells = (2 * np.arange(self.runs)[:, None] + variants).ravel()

        def summed(figures):
            return (np.bincount(cells, each.ravel(), 2 * self.runs).reshape(-1, 2) for each in figures)

        def block(counts, age):
            gained = rewards * counts
            moments = Moments(np.ones(gained.shape), gained, gained**2, gained**2, counts, gained, counts)
            predicted = Predicted(*summed(Predicted.of(predictions[:, age], moments)))
            return Block(shares[:, 0], Sums(*summed(moments[:3])), predicted=predicted)

        ages = np.searchsorted(self.ages, delays)
        final = block(ages < len(self.ages), -1)
        self.service.add_extremes(np.arange(self.runs), rewards.max(1))
        sums = Sums(*np.array(final.sums)[:, :, None])
        self.service.add_trials(at, np.ones(2, bool), sums, np.count_nonzero(rewards, 1))
        return Served([final], [[block(ages == age, age)] for age in range(len(self.ages))])


def play(people, config, lift, decisions, **conditions):
    """Returns each run's trials to a winner, without and with attributes, and the variance they removed."""
    scenario = Scenario(np.array([[0.25, 0.25 * (1 + lift)]]), decisions, **conditions)
    scenario.rates[:] /= scenario.share_in_time(2)
    rng, results = np.random.default_rng(22), []
    for _ in range(RUNS // RUNS_AT_ONCE):
        world = PeopleWorld(people, scenario, config, RUNS_AT_ONCE, rng)
        simulation = Simulation(world)
        world.has_predictions = False
        plain, adjusted = Scorer(world), simulation.scorer
        for stretch in simulation.stretches():
            plain.add(stretch)
            if stretch.is_checkpoint:
                plain.judge(stretch.end)
                removed = adjusted.test.against_all(0).variance_removed[:, 1]
                at = np.array([plain.verdict_at, adjusted.verdict_at])
                if lift and np.isfinite(at).mean(1).min() > 0.75:  # which is enough for the medians
                    break
        results.append([*at, removed])
    return np.hstack(results)


def print_saving(name, *case, **conditions):
    plain, adjusted, removed = np.median(play(*case, **conditions), axis=1)
    print(
        f"{name}: {plain:,.0f} trials, and {adjusted:,.0f} with attributes: {1 - adjusted / plain:.1%} saved;"
        f" {removed:.1%} of the variance removed",
        flush=True,
    )


def saving():
    cases = {"correlation 0.7": People(), "ten useless": People(correlation=0, attributes=10)}
    for name, people in cases.items():
        for policy, config in POLICIES.items():
            print_saving(f"{name}, {policy}", people, config, 0.07, 50_000)


def limits():
    print_saving("30% missing", People(missing=0.3), UNIFORM, 0.07, 50_000)
    print_saving("among nine useless", People(attributes=10), UNIFORM, 0.07, 50_000)
    print_saving("clicks", People(clicks=True), UNIFORM, 0.15, 50_000)
    print_saving("a range of 200 medians, uniform", People(most=200), UNIFORM, 0.07, 60_000)
    print_saving("a range of 200 medians, decide", People(most=200), DECIDE, 0.07, 80_000)
    for name, delays in (("half slow", HALF_SLOW), ("all on day 6", Delays([1], [6 * 24 * HOUR], [0.01]))):
        print_saving(name, People(), UNIFORM, 0.07, 40_000, per_day=700, delays=delays)


def print_false_winners(name, people, config, **conditions):
    plain, adjusted = np.isfinite(play(people, config, 0, 30_000, **conditions)[:2]).mean(1)
    print(f"false winners, {name}: {plain:.1%}, and {adjusted:.1%} with attributes", flush=True)


def false_winners():
    for policy, config in POLICIES.items():
        print_false_winners(policy, People(), config)
    print_false_winners("decide, ten useless", People(correlation=0, attributes=10), DECIDE)


def false_winners_under_drift():
    print_false_winners("decide, clicks that double", People(clicks=True), DECIDE, drift="step")
    for name, delays in (
        ("is three times as slow", THREE_TIMES_AS_SLOW),
        ("pays on day 3", paying_on_day(3)),
    ):
        slowly = {"per_day": 1200, "drift": "falling", "delays": delays}
        print_false_winners(f"falling, one {name}", People(), UNIFORM, **slowly)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (saving, false_winners, limits, false_winners_under_drift)}
    for part in sys.argv[1:] or parts:
        parts[part]()
