"""Late rewards, change, revenue and segments, each against the policy without that feature.

With a rates FILE as its argument, it also measures what weighing by delay costs where there is none.
"""

import sys
from pathlib import Path

import numpy as np

from whicharm.offline.files.rates import read_experiments
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.simulator import Play
from whicharm.offline.simulation.study import by_size
from whicharm.policies import Evidence, Policy, allocate

DEFAULT = Policy("tuned_thompson")
RUNS = 500


class Plain(Play):
    """A pending trial is a failure, the Beta is plain, and each segment is a bandit of its own."""

    def allocate(self, now, offered, decisions):
        trials, successes = (self.merged(sums.sum(0)) for sums in self.outcomes.cohorts.sums[:2])
        return allocate(DEFAULT, Evidence(successes, trials), decisions)

    def merged(self, by_segment):
        return by_segment


class Pooled(Plain):
    def merged(self, by_segment):
        return np.broadcast_to(by_segment.sum(1, keepdims=True), by_segment.shape)


class Members(Scenario):
    """In every other epoch the last variant is on offer too, and the visitors are five times as keen."""

    members = False

    def offered(self, decision, rng):
        Members.members = not Members.members
        return np.array([True, True, self.members])

    def chances(self, rates, decision):
        return rates if self.members else rates / 5


class Stock(Scenario):
    """Offers that have nothing to do with the visitors, and are the same for each policy compared."""

    def offered(self, decision, rng):
        return super().offered(decision, np.random.default_rng(decision))


def play(kind, scenario, runs=RUNS, analyse=False, **rules):
    group = kind(
        scenario,
        np.repeat(scenario.rates, runs, 0),
        Rules(DEFAULT, **rules),
        np.random.default_rng(0),
        analyse,
    )
    return group, group.run()


def compare(label, scenario, baseline, **rules):
    """The baseline judges no trials, so none of its rates is shifted."""
    (group, ours), theirs = (
        play(Play, scenario, analyse=True, **rules),
        play(baseline, scenario)[1].regret.mean(),
    )
    bounded = "" if "half_life" in rules else f", at_most {(ours.regret <= group.at_most()).mean():.1%}"
    regret, covered = ours.regret.mean(), np.nanmean(ours.gain_covered)
    print(
        f"{label}: {regret:.1f} against {theirs:.1f}, {regret / theirs:.2f}x;"
        f" wrong {ours.wrong.mean():.1%}, gain {covered:.1%}{bounded}"
    )


def wrong(label, scenario, **rules):
    runs = play(Play, scenario, 1000, goal="decide", **rules)[1]
    print(f"{label}: false winners {runs.wrong.mean():.1%}, gain {np.nanmean(runs.gain_covered):.1%}")


def without_delay(path):
    """The window stays open for the whole run, so the curve has to be learned."""
    for decisions in (20_000, 200_000):
        scenarios = by_size(read_experiments(TextFile(path)), Scenario(np.empty(0), decisions))
        ours, plain = (
            np.concatenate([play(kind, each, 10, window=1)[1].regret for each in scenarios]).mean()
            for kind in (Play, Plain)
        )
        print(f"no delay, {decisions:,}: {ours:.2f} against {plain:.2f}, {ours / plain:.3f}x")


def main():
    rates = [0.015, 0.015, 0.015, 0.022]
    compare("late rewards", Scenario(np.array([rates]), 100_000, delay=0.3), Plain)
    group, _ = play(Play, Scenario(np.array([[*rates, 0.005]]), 100_000, delay=0.3, last_joins=0.5), 1000)
    locked = (group.allocation.argmax(-1) == 4).mean()
    print(f"bad variant added halfway: locked on it in {locked:.1%} of runs")
    equal = np.array([[0.05, 0.05]])
    wrong("one twice as slow", Scenario(equal, 100_000, delay=np.array([0.02, 0.04])), window=0.3)
    wrong("one four times as slow", Scenario(equal, 100_000, delay=np.array([0.01, 0.04])), window=0.04)
    wrong(
        "three equal, each on offer 70% of the time, rising",
        Scenario(np.full((1, 3), 0.05), 100_000, "rising", eligible=0.7),
    )
    wrong("segments that cancel out", Scenario(np.array([[[0.08, 0.05], *[[0.05, 0.06]] * 3]]), 100_000))
    compare("a worse variant for keen visitors alone", Members(np.array([[0.1, 0.1, 0.08]]), 100_000), Play)
    compare("offers at random", Stock(np.array([[0.04, 0.04, 0.05]]), 100_000, eligible=0.7), Play)
    late_best = Scenario(np.array([[0.04, 0.04, 0.05]]), 100_000, "falling", last_joins=0.5)
    compare("the best variant added halfway, falling", late_best, Play)
    compare("swap", Scenario(np.array([[0.06, 0.04]]), 200_000, "swap"), Play, half_life=0.05)
    compare("revenue", Scenario(np.array([[0.03, 0.03]]), 200_000, orders=np.array([60, 72]) / 500), Plain)
    compare(
        "segments alike, against pooling",
        Scenario(np.array([[[0.04, 0.04, 0.04, 0.05]] * 8]), 100_000),
        Pooled,
    )
    differing = 0.04 + 0.02 * np.eye(4)[np.arange(8) % 4]
    compare("segments differing, against separate", Scenario(differing[None], 100_000), Plain)


if __name__ == "__main__":
    without_delay(Path(sys.argv[1])) if sys.argv[1:] else main()
