"""Plays experiments whose split a person changes, or whose segments differ in size, as the service would."""

from typing import NamedTuple

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import ALL_STRATA, AllocationRequest
from whicharm.offline.rehearsal import Rehearsal
from whicharm.policies import Policy, epoch_length, probability_best
from whicharm.stats.sums import Sums

DEFAULT = Policy("tuned_thompson")


class Phase(NamedTuple):
    trials: int
    weights: tuple[float, ...] | None = None  # of a fixed split, with 0 for disabled; else the default policy
    levels: tuple[float, float] = (1, 1)  # multiply the rates, at its start and at its end


class Played:
    """`rates` are (K,) or (segments, K). With `amounts`, a success is worth a lognormal amount of mean 1."""

    def __init__(self, rates, phases, runs, sizes=(1.0,), amounts=False):
        rates, self._rng = np.atleast_2d(rates), np.random.default_rng(0)
        policy = Policy("uniform") if all(phase.weights for phase in phases) else DEFAULT
        self._service = Rehearsal((runs, *rates.shape), LearnerConfig(policy))
        now = level_sum = 0
        for phase in phases:
            start, stop = now, now + phase.trials
            if start:
                self._service.add_change(start)
            while now < stop:
                end = min(stop, now + (epoch_length(now) if phase.weights is None else phase.trials // 45))
                level = np.interp((now + end) / 2, [start, stop], phase.levels)
                visitors = self._rng.multinomial(end - now, sizes, runs)
                self._serve(now, visitors, phase.weights, rates * level, amounts)
                now, level_sum = end, level_sum + level * (end - now)
        self.truth = rates * level_sum / now  # had each variant been given to every trial of the segment
        self.overall_truth = sizes @ self.truth
        self.learner = self._service.learner(now, for_report=True)

    def estimate(self, segment=None):
        return self.learner.estimate(np.ones(self.truth.shape[-1], bool), segment)

    def covers(self, segment=None):
        """Returns each variant's share of the runs in which its interval holds its true rate."""
        low, high = self.estimate(segment).interval
        truth = self.overall_truth if segment is None else self.truth[segment]
        return ((low <= truth) & (truth <= high)).mean(0)

    def ratio(self):
        """Returns the geometric mean of the last variant's rate over the first's, as a share of the truth."""
        errors = np.log(self.estimate().rates / self.overall_truth)
        return np.exp((errors[:, -1] - errors[:, 0]).mean())

    def chances_best(self):
        return probability_best(*self.estimate().posterior)

    def _serve(self, now, visitors, weights, chances, amounts):
        service, rng = self._service, self._rng
        if weights is None:
            offered = np.ones(chances.shape[-1], bool)
            request = AllocationRequest(offered, ALL_STRATA, int(visitors[0].sum()))
            shares = service.learner(now).allocate(request).shares
        else:
            offered, shares = np.array(weights) > 0, np.divide(weights, sum(weights))
        trials = rng.multinomial(visitors, shares)
        successes = rng.binomial(trials, chances)
        places = np.repeat(np.arange(trials.size), successes.ravel())
        rewards = rng.lognormal(-0.125, 0.5, len(places)) if amounts else np.ones(len(places))
        _, total, squares = (
            each.reshape(trials.shape) for each in Sums.by_variant(places, rewards, trials.size)
        )
        service.add_extremes(places // trials[0].size, rewards)
        service.add_trials(now, offered, Sums(trials.astype(float), total, squares), successes.sum((1, 2)))
