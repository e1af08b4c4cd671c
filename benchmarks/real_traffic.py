"""The default policy's regret, and the honesty of its reports, on traffic that is not the textbook's.

Name some of the parts to run only those; all take about half an hour. Unless a case has a reward delay, its
window outlasts the run, so that no trial matures while it is allocated.
"""

import sys
from dataclasses import replace

import numpy as np

from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.simulator import Play
from whicharm.policies import Policy

DEFAULT, TEXTBOOK = Policy("tuned_thompson"), Policy("thompson")
RUNS = 1000
DRIFTS = ("none", "rising", "falling", "sine", "step", "burst")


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


def play(scenario, policy=DEFAULT, analyse=True, runs=RUNS, **rules):
    rules = Rules(policy, **({} if np.any(scenario.delay) else {"window": 1}) | rules)
    group = Play(scenario, np.repeat(scenario.rates, runs, 0), rules, np.random.default_rng(0), analyse)
    return group, group.run()


def spread(regret):
    return f"{regret.mean():.1f} ± {regret.std() / len(regret) ** 0.5:.1f} ({np.quantile(regret, 0.95):.0f})"


def compare(label, scenario, **rules):
    """Prints both policies' regret, with its 95th percentile, and returns the two means."""
    (group, ours), (_, textbook) = play(scenario, **rules), play(scenario, TEXTBOOK, False, **rules)
    line = f"{label}: {spread(ours.regret)}, thompson {spread(textbook.regret)}"
    line += f"; false winners {ours.wrong.mean():.1%}, gain {np.nanmean(ours.gain_covered):.1%}"
    if "half_life" not in rules:  # no variant is best for the whole run
        report = group.reported()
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
    compare("a worse variant for keen visitors alone", Members(np.array([[0.1, 0.1, 0.08]]), 100_000))
    compare("offers at random", Stock(np.array([[0.04, 0.04, 0.05]]), 100_000, eligible=0.7))
    joins = Scenario(np.array([[0.05, 0.04, 0.04]]), 100_000, "rising", last_joins=0.5)
    compare("a worse variant joins, rising", joins)
    compare("the best variant joins, falling", replace(joins, rates=joins.rates[:, ::-1], drift="falling"))


class Swap(Scenario):
    """The variants swap halfway, whatever the drift."""

    def chances(self, rates, decision):
        return super().chances(rates if decision < self.decisions / 2 else rates[..., ::-1], decision)


def steady_and_step(label, scenario, **rules):
    for drift in ("none", "step"):
        compare(f"{label}, {drift}", replace(scenario, drift=drift), **rules)


def rewards():
    steady_and_step("late rewards", Scenario(np.array([[0.015, 0.015, 0.015, 0.022]]), 100_000, delay=0.3))
    steady_and_step("swap", Swap(np.array([[0.06, 0.04]]), 200_000), half_life=0.05)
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
        group, runs = play(Scenario(rates[None], 40_000), analyse=False, runs=20)
        report = group.reported()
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
        runs = play(scenario, goal="decide", window=window)[1]
        print(f"{label}: false winners {runs.wrong.mean():.1%}, gain {np.nanmean(runs.gain_covered):.1%}")
    rates = np.array([[0.015, 0.015, 0.015, 0.022, 0.005]])
    group, _ = play(Scenario(rates, 100_000, delay=0.3, last_joins=0.5), analyse=False)
    print(f"a bad variant joins, with late rewards: leads in {(group.allocation.argmax(-1) == 4).mean():.1%}")


PARTS = {part.__name__: part for part in (base_rates, offers, rewards, segments, wide, false_winners)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"No part is named {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
