"""The simulator's loop: allocate for an epoch, serve it, deliver rewards, and judge at checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.scorer import Scorer, Stretch
from whicharm.offline.simulation.world import World
from whicharm.policies import Bools, Floats

CURVE_POINTS = 50
# Runs are played in groups of about this many pairs of variants, which bounds the memory.
_PAIRS_AT_ONCE = 40_000

# A progress callback. It gets the number of decisions played since its last call.
Advance = Callable[[float], object] | None


class Runs(NamedTuple):
    """The results of simulated runs. Each array has a row for each run. Regret is a sum of rewards."""

    regret: Floats
    even_split_regret: Floats
    curve: Floats  # regret at `curve_decisions`
    verdict_at: Floats  # decisions until a winner was first named; infinite if none was
    wrong: Bools  # whether any variant but the true winner was ever named
    gain_covered: Floats  # 1 if the gain's interval holds the truth, else 0; NaN if there is no interval

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def correct(self) -> Bools:
        return np.isfinite(self.verdict_at) & ~self.wrong


def curve_decisions(decisions: int) -> Floats:
    """Returns the evenly spaced numbers of decisions at which a run's regret is recorded."""
    return np.linspace(0, decisions, CURVE_POINTS + 1)[1:]


class Simulation:
    """Plays all of a world's runs together. Scores verdict and gain only if `analyse` or `goal: decide`."""

    def __init__(self, world: World, analyse: bool = True) -> None:
        self.world = world
        self.scorer = Scorer(world)
        self._analyse = analyse or world.config.goal == "decide"  # this goal allocates by the verdicts
        self._curve = np.zeros((world.runs, CURVE_POINTS))
        self._curve_at = curve_decisions(world.scenario.decisions)

    def run(self, advance: Advance = None) -> Runs:
        for stretch in self.stretches():
            if advance:
                advance((stretch.end - stretch.start) * self.world.runs)
        return self.results()

    def stretches(self) -> Iterator[Stretch]:
        """Plays the runs, and yields each stretch of decisions after any judging at its end.

        To follow a simulation, loop over this and read `learner`, `allocation`, `scorer` and `world`.
        """
        world, scorer = self.world, self.scorer
        start = epoch_end = 0
        while start < world.scenario.decisions:
            if start == epoch_end:
                epoch_end = world.epoch_end(start)
                world.deliver(start)
                self.learner = world.learner(start, scorer.test.beaten(world.enabled(start)))
                self.allocation = self.learner.allocate(world.request(start, epoch_end))
            end = min(epoch_end, world.steady_until(start), scorer.checkpoint if self._analyse else epoch_end)
            stretch = self._serve(start, end)
            is_last = end == world.scenario.decisions
            now = end + is_last * world.ages[-1]  # the last trials are judged one window later
            if is_last:
                world.deliver(now)
            if self._analyse:
                scorer.add(stretch)
                if stretch.is_checkpoint or is_last:
                    scorer.judge(now)
            yield stretch
            start = end

    def results(self) -> Runs:
        world, scorer = self.world, self.scorer
        verdicts = scorer.verdict_at, scorer.wrong, scorer.gain_covered()
        return Runs(world.regret, world.even_split_regret, self._curve, *verdicts)

    def _serve(self, start: int, end: int) -> Stretch:
        """Serves these decisions, and fills in the points of the regret curve that lie among them."""
        world = self.world
        before = world.regret.copy()
        served = world.serve(start, end, self.allocation)
        for point in range(*self._curve_at.searchsorted([start, end], "right")):
            share = (self._curve_at[point] - start) / (end - start)
            self._curve[:, point] = before + share * (world.regret - before)
        is_checkpoint = self._analyse and end == self.scorer.checkpoint
        return Stretch(start, end, served, is_checkpoint)


def simulate(
    scenario: Scenario,
    config: LearnerConfig,
    runs: int,
    rng: np.random.Generator,
    analyse: bool = True,
    advance: Advance = None,
) -> Runs:
    """Plays each of the scenario's experiments `runs` times on its rates."""
    rates = np.repeat(scenario.rates, runs, axis=0)
    size = max(1, _PAIRS_AT_ONCE // (rates[0].size * rates.shape[-1]))
    groups = (replace(scenario, rates=rates[start : start + size]) for start in range(0, len(rates), size))
    return Runs.joined(Simulation(RatesWorld(each, config, 1, rng), analyse).run(advance) for each in groups)
