"""How often a breakdown `differs` by mistake, how often it finds a true difference, and what it costs.

Usage: python -m benchmarks.breakdowns [PART ...]. RUNS sets the runs a case.
"""

import os
import sys
import tempfile
import time
from contextlib import closing

import numpy as np

from tests.support.servers import redis_server
from tests.support.service import Service
from whicharm.inference.breakdown import compare_groups, differ, log_evidence
from whicharm.inference.group_sums import GroupSums, sum_by_group
from whicharm.inference.sequential_test import Terms
from whicharm.learners.config import LearnerConfig
from whicharm.live.store import connect
from whicharm.model.metric import Metric
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.offline.simulation.world import Served
from whicharm.policies import Policy
from whicharm.stats.frame import Frame
from whicharm.stats.sums import Extremes, Sums
from whicharm.writer.jobs import runner

RUNS, RUNS_AT_ONCE, TRIALS = int(os.environ.get("RUNS", 400)), 50, 50_000
UNIFORM, DEFAULT = LearnerConfig(Policy("uniform")), LearnerConfig(Policy("tuned_thompson"))
# The groups of ten attributes. Those of the first three are equally large, and the others' fall off as 1/n.
SIZES = np.array([2, 4, 8, 2, 3, 4, 5, 8, 9, 10])
STARTS = SIZES.cumsum() - SIZES
SHARES = [np.ones(size) if at < 3 else 1 / np.arange(1, size + 1) for at, size in enumerate(SIZES)]
# For each attribute, the group of each of 1,024 equally likely kinds of visitor.
GROUP_OF = np.array(
    [(each.cumsum() / each.sum()).searchsorted((np.arange(1024) + 0.5) / 1024) for each in SHARES]
)
LOOK_GROWTH = 1.05
LARGEST_ORDER = 1000


class GroupsWorld(RatesWorld):
    """Single visitors with attributes. `chance` takes their groups and variants, and the share of the run."""

    def __init__(self, config, variants, chance, has_amounts, seed):
        rates = np.full((1, variants), 0.1)
        orders = {"orders": np.full(variants, 0.01)} if has_amounts else {}
        super().__init__(Scenario(rates, TRIALS, **orders), config, RUNS_AT_ONCE, np.random.default_rng(seed))
        self.chance, self.has_amounts = chance, has_amounts
        self.sums = GroupSums.empty([0], "first", self.runs * SIZES.sum(), variants).sums

    def outcomes(self, at, shares, trials):
        cells = np.repeat(np.arange(trials.size), trials.astype(int).ravel())
        runs, variants = np.divmod(cells, self.variants)
        groups = np.take_along_axis(GROUP_OF, self.rng.integers(1024, size=(len(SIZES), len(cells))), 1)
        rewards = 1.0 * (self.rng.random(len(cells)) < self.chance(groups, variants, at / TRIALS))
        paid = np.flatnonzero(rewards)
        if self.has_amounts:  # one attribute's groups spend more, as well as more often
            amounts = self.rng.lognormal(1 + groups[1, paid] / 2, 1.5)
            rewards[paid] = np.minimum(amounts / LARGEST_ORDER, 1)
        sums = Sums._make(each.reshape(trials.shape) for each in Sums.by_variant(cells, rewards, trials.size))
        self.service.add_extremes(runs[paid], rewards[paid])
        self.service.add_trials(
            at, np.ones(self.variants, bool), sums, np.bincount(runs[paid], None, self.runs)
        )

        groups += STARTS[:, None] + runs * SIZES.sum()
        moments = np.array([np.ones(len(cells)), rewards, rewards**2])
        for rows, wanted in ((slice(None), slice(1)), (paid, slice(1, 3))):
            own = moments[wanted, rows]
            frame = Frame(variants[rows], 0 * runs[rows], 0 * runs[rows], own, runs[rows], shares[:, 0])
            shape = len(own), *self.sums.shape[2:4]
            self.sums[:, wanted] += sum_by_group(frame, groups[:, rows], range(self.variants), shape)
        return Served([], [])

    def look(self):
        """Returns whether each run's attributes differ, and the lifts."""
        extremes = Extremes(*(each.repeat(SIZES.sum())[:, None] for each in self.extremes))
        results = compare_groups(self.sums, Metric(), extremes, Terms(metrics=self.variants - 1))
        attributes = np.repeat(np.arange(self.runs * len(SIZES)), np.tile(SIZES, self.runs))
        evidence = log_evidence(results.contrast, Metric(), attributes, attributes[-1] + 1, self.variants - 1)
        return differ(evidence.reshape(self.runs, -1)), results.lift


def looks(config, chance, has_amounts=False, variants=2):
    """Yields, for each batch of runs, its looks: one each time that the trials have grown a little."""
    for seed in range(RUNS // RUNS_AT_ONCE):
        world, due, seen = GroupsWorld(config, variants, chance, has_amounts, seed), 100, []
        for stretch in Simulation(world, analyse=False).stretches():
            if stretch.end >= min(due, TRIALS):
                seen.append(world.look())
                due = LOOK_GROWTH * stretch.end
        yield seen


def unlike_bases(lift, has_step=False):
    """Base rates from 1.5% to 17%, by three attributes. With `has_step`, they double early in the run."""

    def chance(groups, variants, elapsed):
        base = 0.015 * 2 ** groups[0] * 1.3 ** groups[1] * 1.11 ** groups[9]
        return base * (1 + lift * (variants == 1)) * (1 + has_step * (elapsed > 0.2))

    return chance


def false_differences():
    cases = [
        (f"{kind}, a lift of {lift:.0%}, {name}", lift, config, unlike_bases(lift), kind == "amounts", 2)
        for kind in ("clicks", "amounts")
        for lift in (0, 0.3)
        for name, config in (("uniform", UNIFORM), ("the default", DEFAULT))
    ]
    cases += [
        ("clicks, a lift of 200%, uniform", 2, UNIFORM, unlike_bases(2), False, 2),
        (
            "four variants, one 10% better, a step, the default",
            0.1,
            DEFAULT,
            unlike_bases(0.1, True),
            False,
            4,
        ),
    ]
    for name, lift, *case in cases:
        differs, missed = [], []
        for seen in looks(*case):
            differs += np.any([each for each, _ in seen], (0, 2)).tolist()
            is_out = [(each.low[:, 1] > lift) | (each.high[:, 1] < lift) for _, each in seen]
            missed += np.any(is_out, 0).tolist()
        print(
            f"{name}: some `differs` in {np.mean(differs):.1%} of {len(differs)} runs of {len(seen)} looks;"
            f" {np.mean(missed):.1%} of the groups' intervals ever miss",
            flush=True,
        )


def power():
    for at, size in enumerate(SIZES[:3]):

        def chance(groups, variants, _, at=at, size=size):
            return 0.1 + 0.03 * variants * (groups[at] < size / 2)

        differs = np.concatenate([[each for each, _ in seen] for seen in looks(UNIFORM, chance)], 1)
        print(
            f"+30% in half of {size} groups: found in {differs[-1, :, at].mean():.1%} at the end,"
            f" and {differs[:, :, at].any(0).mean():.1%} at some look",
            flush=True,
        )


def costs():
    """Times the job and a report in a service, over nine days of trials with eight attributes."""
    rng, names, seconds = np.random.default_rng(0), [f"a{n}" for n in range(8)], {}

    def timed(job):
        def run(turn):
            started = time.process_time()
            job.run(turn)
            seconds[job.name] = seconds.get(job.name, 0) + time.process_time() - started

        return job._replace(run=run)

    def context():
        return {name: rng.random() if at % 2 else f"v{rng.zipf(2)}" for at, name in enumerate(names)}

    runner.JOBS = tuple(map(timed, runner.JOBS))
    with redis_server() as url, tempfile.TemporaryDirectory() as folder, closing(connect(url)) as store:
        service = Service(f"sqlite:///{folder}/history.db", store)
        service.create(policy="uniform", attributes=names)
        for _ in range(18):
            for _ in range(5):
                requests = [{"experiment": "test", "context": context()} for _ in range(1000)]
                service.reward_many(
                    service.ok("POST", "/choose/batch", {"requests": requests})["results"][::10]
                )
            service.clock.advance(12 * 3600)
            service.drain()
        print(
            f"`break_down` takes {seconds['break_down'] / seconds['compare']:.2f} times what `compare` does"
        )
        print(f"{seconds['break_down'] / 90_000 * 1e6:.1f} µs a trial")
        ((size,),) = service.sql("SELECT length(figures) + length(work) FROM breakdowns")
        reports = []
        for attributes in (names, []):
            service.patch(attributes=attributes)
            service.drain()
            started = time.process_time()
            for _ in range(20):
                service.parts.reports.report("test")
            reports.append(time.process_time() - started)
        print(f"{size / 1000:.0f} kB stored; a report takes {reports[0] / reports[1]:.2f} times a plain one")
        service.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (false_differences, power, costs)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
