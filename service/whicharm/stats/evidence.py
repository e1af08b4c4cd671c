"""The one pipeline from sums to an allocation. Arrays are (..., segments, K).

The sums arrive weighted by delay and age. `Allocator` then matches their variance, corrects biased
rates (see `shifts`), lets segments borrow from each other, and hands the result to the policy.
"""

from typing import Self

import numpy as np
from msgspec import Struct
from scipy.special import betaln

from whicharm import policies
from whicharm.model.experiment import Experiment
from whicharm.policies import Bools, Evidence, Floats, Goal, Policy
from whicharm.stats.delay import fade, passed
from whicharm.stats.estimates import dispersion
from whicharm.stats.shifts import Shift, shifted
from whicharm.stats.sums import Counts, Packed, Sums

ALL_SEGMENTS = slice(None)
# Candidate limits on what a segment borrows from the others, in counts of the rarer outcome.
_BORROWINGS = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 1e18])


class DelayAdjustedSums(Struct, frozen=True):
    """An experiment's sums at one moment, weighted by reward delay and age."""

    as_of_ms: int
    covered: Packed  # the unweighted sums; what Redis holds beyond them is newer than the snapshot
    sums: Packed
    undue: Packed
    arrivals: Packed


class EvidenceSnapshot(Struct, frozen=True):
    """What an allocation needs from the history. The writer puts it in Redis, in the field `advice`."""

    beaten: list[int] = []
    weights: DelayAdjustedSums | None = None
    shifts: Packed | None = None

    def shift(self, experiment: Experiment) -> Shift | None:
        return None if self.shifts is None else Shift(*self.shifts.unpack(*experiment.shape))

    def sums(self, experiment: Experiment, counts: Counts, now_ms: int) -> Sums:
        """Returns the weighted sums as of now, including everything counted since the snapshot."""
        live, weights, shape = counts.sums(experiment.metric.missing), self.weights, experiment.shape
        if weights is None:
            return live
        since_ms = max(now_ms - weights.as_of_ms, 0)
        # Trials counted since the snapshot are taken to be half as old as it is.
        ages_ms = np.array([since_ms, since_ms / 2])
        lived = passed(np.minimum(ages_ms, experiment.metric.window_ms))
        older_due, newer_due = np.minimum(lived @ weights.arrivals.unpack(), 1)
        older, newer = Sums(*weights.sums.unpack(*shape)), Sums(*(live - weights.covered.unpack(*shape)))
        older = older._replace(trials=older.trials + older_due * weights.undue.unpack(*shape))
        newer = newer._replace(trials=newer.trials * newer_due)
        older_left, newer_left = fade(ages_ms, experiment.half_life_ms)
        return Sums(*(older_left * old + newer_left * new for old, new in zip(older, newer, strict=True)))


class Allocator:
    """Turns one moment's sums into evidence, and that into an allocation for any segment and offer."""

    def __init__(
        self,
        policy: Policy,
        sums: Sums,
        shift: Shift | None = None,
        *,
        missing: float = 0.0,
        priors: Floats | None = None,
        goal: Goal = "earn",
        min_share: float = 0.0,
        beaten: Bools | None = None,
    ) -> None:
        self._policy, self._goal, self._min_share = policy, goal, min_share
        self._beaten = np.zeros(sums.trials.shape[-1], bool) if beaten is None else beaten
        self.sums, self.shift = sums, shift
        raw = as_evidence(sums, missing, policy.kind.matches_variance)
        successes, trials = borrow(*shifted(raw.successes, raw.trials, shift))
        self._evidence = Evidence(successes, trials, priors, raw.experiment_trials)

    @classmethod
    def of(cls, experiment: Experiment, counts: Counts, snapshot: EvidenceSnapshot, now_ms: int) -> Self:
        definition, beaten = experiment.definition, np.zeros(len(experiment.enabled), bool)
        beaten[snapshot.beaten] = True
        return cls(
            definition.policy,
            snapshot.sums(experiment, counts, now_ms),
            snapshot.shift(experiment),
            missing=experiment.metric.missing,
            priors=experiment.priors,
            goal=definition.goal,
            min_share=definition.min_share,
            beaten=beaten,
        )

    def evidence(self, segment: int | slice, offered: Bools) -> Evidence:
        """Returns what the policy sees of the variants on offer, in one segment or in several."""
        whole, total = self._evidence, self._evidence.experiment_trials
        return Evidence(
            whole.successes[..., segment, :][..., offered],
            whole.trials[..., segment, :][..., offered],
            None if whole.priors is None else whole.priors[offered],
            total if total is None or isinstance(segment, slice) else total[..., 0, :],
        )

    def allocate(self, segment: int | slice, offered: Bools, decisions: int) -> Floats:
        """Returns each variant's probability for the next decisions; NaN where it is not on offer."""
        minimum = policies.minimum_shares(self._min_share, self._goal, self._beaten[..., offered])
        shares = policies.allocate(self._policy, self.evidence(segment, offered), decisions, minimum)
        probabilities = np.full((*shares.shape[:-1], len(offered)), np.nan)
        probabilities[..., offered] = shares
        return probabilities


def as_evidence(sums: Sums, missing: float, match_variance: bool) -> Evidence:
    """Returns successes and trials, with a trial that has no reward worth the missing reward.

    Rewards that use little of their range vary less than a Beta expects. With `match_variance` they count
    as more trials to make up for it.
    """
    trials, excess, squares = sums
    # Rewards can arrive sooner than expected, so raise the delay-weighted trials to cover them.
    reach = np.where(excess > 0, max(1 - missing, 1e-9), max(missing, 1e-9))
    trials = np.maximum(trials, np.abs(excess) / reach)
    successes = np.clip(missing * trials + excess, 0, trials)
    total = _pooled(trials)
    if match_variance:
        reward_squares = missing**2 * trials + 2 * missing * excess + squares
        scale = 1 / _dispersions(Sums(trials, successes, reward_squares))
        successes, trials = successes * scale, trials * scale
    return Evidence(successes, trials, experiment_trials=total)


def _dispersions(sums: Sums) -> Floats:
    """Returns each variant's dispersion, or the pooled one if that is larger.

    Each gets one more reward at the far end of the range, since such a reward may simply not have come yet.
    """
    trials, total, squares = (array.sum(-2, keepdims=True) for array in sums)
    far_end = total < trials / 2
    by_variant = dispersion(Sums(trials + 1, total + far_end, squares + far_end))
    return np.maximum(by_variant, dispersion(Sums(*map(_pooled, sums))))


def borrow(successes: Floats, trials: Floats) -> tuple[Floats, Floats]:
    """Adds the other segments' counts to each one's, as far as they predict its results (empirical Bayes)."""
    if trials.shape[-2] == 1:
        return successes, trials
    failures = trials - successes
    other_successes = np.maximum(successes.sum(-2, keepdims=True) - successes, 0)
    other_failures = np.maximum(failures.sum(-2, keepdims=True) - failures, 0)
    rate = (_pooled(successes) + 1) / (_pooled(trials) + 2)
    rarer = np.minimum(rate, 1 - rate)
    on_hand = np.maximum(rarer * (other_successes + other_failures), 1e-9)
    limits = _BORROWINGS.reshape(-1, *[1] * trials.ndim)
    shares = np.minimum(limits / on_hand, 1)
    alpha, beta = rate / rarer + shares * other_successes, (1 - rate) / rarer + shares * other_failures
    likelihood = _pooled(betaln(alpha + successes, beta + failures) - betaln(alpha, beta))
    share = np.minimum(_BORROWINGS[likelihood.argmax(0)] / on_hand, 1)
    return successes + share * other_successes, trials + share * (other_successes + other_failures)


def _pooled(array: Floats) -> Floats:
    total: Floats = array.sum((-2, -1), keepdims=True)
    return total
