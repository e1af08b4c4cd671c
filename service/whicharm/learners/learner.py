"""The interface of every learner: fit, allocate, estimate, and feed the sequential test.

Arrays have the variant's slot as their last axis, of length K. Any leading axes are simulated runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.model import Model
from whicharm.learners.floors import required_floors, with_floors
from whicharm.learners.snapshot import Reading, Snapshot, Timeline
from whicharm.model.requests import Value
from whicharm.policies import Bools, Floats, Proposal, probability_best
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.frame import Frame
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Counts, Extremes

ALL_STRATA = slice(None)
# Rewards whose variance is under this share of their mean square differ only by the rounding of their sums.
_ROUNDING = 1e-12


class Knowledge(NamedTuple):
    """What is known of one metric at one moment. Each learner reads only the parts that it needs."""

    counts: Counts = Counts(*np.zeros((len(Counts._fields), 0, 0)))
    snapshot: Snapshot = Snapshot()  # from `Learner.fit`
    readings: Sequence[Reading] = ()  # of the running sums since the snapshot, ending with the present
    beaten: Bools | bool = False  # the variants that the sequential test has shown to be worse
    model: Model | None = None  # the context model, which is too slow to fit with the snapshot
    # Returns each variant's rate on the judged trials, and its variance. Used when there is no model.
    judged_rates: Callable[[], tuple[Floats, Floats]] | None = None

    extremes: Extremes = Extremes(0.0, 0.0)  # as of `counts`


class AllocationRequest(NamedTuple):
    """The visitors that an allocation is wanted for."""

    offered: Bools  # the variants that they may get; a row for each visitor if there are `contexts`
    segment: int | slice = 0  # the number of their stratum
    decisions: int = 1  # how many draws the allocation will serve
    contexts: Sequence[Sequence[Value]] = ()


class Allocation(NamedTuple):
    """The probability of each arm. An arm is what a draw picks: a variant, or in a duel an ordered pair."""

    shares: Floats  # (..., K): the sum over each variant's arms; NaN where it is not on offer
    arms: Floats  # (..., K, arms of one variant)


@dataclass(frozen=True)
class Estimate:
    """What a learner believes of each variant's rate."""

    posterior: Beta  # on `scale`
    scale: Scale  # lined up with the posterior's arrays
    has_rate: Bools  # false where the posterior is only a prior
    enabled: Bools
    # (..., 1): the excess that every trial has had, or NaN once two differ. Until then nothing tells how much
    # rewards vary, and so the posterior means little.
    constant: Floats
    # A posterior that assumes less. `interval` takes in its interval too.
    cautious: Beta | None = field(default=None, kw_only=True)

    @property
    def has_leader(self) -> bool:
        """Whether there is anything to rank the variants by."""
        return bool(np.isnan(self.constant).all() and self.has_rate.any())

    @property
    def rates(self) -> Floats:
        """Each variant's rate, as excess. It is only a prior's where `has_rate` is false."""
        return np.where(np.isnan(self.constant), self.scale.excess(self.posterior.rates), self.constant)

    @property
    def variances(self) -> Floats:
        """The posterior variance of each of `rates`."""
        trials = self.posterior.trials
        return np.asarray(self.scale.span**2 * self.posterior.precision / trials / (trials + 1))

    @property
    def interval(self) -> tuple[Floats, Floats]:
        """The ends of each rate's 95% interval, as excess. They are NaN while all rewards are equal."""
        low, high = self.posterior.interval
        if self.cautious:
            lowest, highest = self.cautious.interval
            low, high = np.minimum(low, lowest), np.maximum(high, highest)
        low, high = np.where(np.isnan(self.constant), self.scale.excess(np.array([low, high])), np.nan)
        return low, high

    @property
    def probability_best(self) -> Floats:
        """Each enabled variant's chance of being the best. The array leaves out the disabled variants."""
        return probability_best(*(counts[self.enabled] for counts in self.posterior))

    def sharpened(self, rates: Floats, variances: Floats) -> "Estimate":
        """Returns the estimate from other `rates` with smaller `variances`, or else itself.

        They are pulled towards the typical rate, as a learner's are. Their errors may have a part in common,
        which `variances` leave out. So each rate's own interval stays as wide as it was.
        """
        is_known = ~np.isnan(rates)
        if not variances[is_known].sum() < self.variances[is_known].sum():
            return self
        prior = replace(self, posterior=self.posterior.learned_prior())
        pull = variances / (variances + prior.variances)
        rates = np.where(is_known, rates + pull * (prior.rates - rates), self.rates)
        variances = np.where(is_known, variances * (1 - pull), self.variances)
        widest = np.maximum(
            self.variances, replace(self, posterior=self.cautious or self.posterior).variances
        )
        posterior, cautious = (belief_of(self.scale, rates, each) for each in (variances, widest))
        return replace(self, posterior=posterior, cautious=cautious)

    def chance_above(self, one: int, other: int) -> float:
        """Returns the chance that the variant in slot `one` is better than the variant in slot `other`."""
        return float(probability_best(*(counts[[one, other]] for counts in self.posterior))[0])

    def highest_rate(self, among: Bools) -> int:
        """Returns the slot in `among` with the highest rate. Slots without `has_rate` rank last."""
        return int(np.where(among, np.where(self.has_rate, self.scale.rescale(self.rates), -1), -2).argmax())

    def leader(self, among: Bools) -> int:
        return self.highest_rate(among)


def belief_of(scale: Scale, rates: Floats, variances: Floats) -> Beta:
    """Returns the Beta on `scale` with these means and variances of excess. It is flat where they are NaN."""
    means = np.clip(np.nan_to_num(scale.rescale(rates), nan=0.5), 1e-6, 1 - 1e-6)
    variances = variances / scale.span**2
    trials = np.where(variances > 0, means * (1 - means) / np.where(variances > 0, variances, 1), 0)
    return Beta(means, 1 - means).times(np.clip(trials, 2, 1e12))


class Learner(ABC):
    """Allocates and estimates from fixed `Knowledge`. List each subclass in `registry.py`."""

    # The reason shown to users, if outcomes are not earnings and so a lift, gain or loss would mean nothing.
    earns_nothing_because: ClassVar[str | None] = None
    # The reason shown to users, if there is no single best variant to measure regret against.
    no_regret_because: ClassVar[str | None] = None

    def __init__(self, config: LearnerConfig, knowledge: Knowledge) -> None:
        self.config = config
        self.knowledge = knowledge

    @classmethod
    def fit(
        cls,
        config: LearnerConfig,
        cohorts: Cohorts,
        counts: Counts,
        extremes: Extremes,
        now_ms: int,
        for_report: bool = False,
    ) -> Snapshot:
        """Returns the workers' snapshot: empty by default, but with delay-weighted sums if `for_report`."""
        if not for_report:
            return Snapshot()
        return Snapshot.of(config, cohorts, counts, config.scale(extremes), now_ms, with_filter=False)

    def allocate(self, request: AllocationRequest) -> Allocation:
        """Returns the probabilities to draw from: the learner's proposal, on top of the floors."""
        flat = with_floors(self._propose(request), self._required_floors(request.offered))
        arms = flat.reshape(*flat.shape[:-1], request.offered.shape[-1], -1)
        return Allocation(np.where(request.offered, arms.sum(-1), np.nan), arms)

    @abstractmethod
    def estimate(self, enabled: Bools, segment: int | None = None) -> Estimate:
        """Returns the posterior of the variants' rates in one segment, or over all if `segment` is None.

        Disabled variants get a posterior too, but only the `enabled` ones can be best, or rivals in a duel.
        """

    @classmethod
    def feed(cls, config: LearnerConfig, frame: Frame) -> Frame:
        """Returns the frame as the sequential test and the ledger should read it."""
        return frame

    def arm_strata(self, segment: int) -> Sequence[int]:
        """Returns the stratum of each of a variant's arms: `[segment]`, or in a duel one per rival."""
        return [segment]

    def outcomes(self, strata: slice, unrewarded: Floats) -> Beta:
        """Returns each variant's successes and failures on the declared range, summed over these strata.

        Besides the rewarded trials, it counts `unrewarded` (K,) trials. Under a mean it counts only events.
        """
        counts = Counts(*(array[strata].sum(0) for array in self.knowledge.counts))
        counted = counts.events if self.config.is_mean else counts.rewarded + unrewarded
        return self.config.declared.outcomes(counted, counts.total).clipped()

    def observed_rates(self, strata: slice) -> Floats:
        """Returns each variant's mean excess so far in these strata, or NaN if it has nothing to average."""
        trials, total, _ = (each[strata].sum(0) for each in self.config.sums(self.knowledge.counts))
        return np.asarray(total / np.where(trials > 0, trials, np.nan))

    def indices(self, strata: slice, enabled: Bools) -> Floats | None:
        """Returns the enabled variants' upper confidence bounds in each stratum, as excess, if any."""
        return None

    @cached_property
    def scale(self) -> Scale:
        return self.config.scale(self.knowledge.extremes)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.knowledge.snapshot, self.config, self.knowledge.readings)

    @abstractmethod
    def _propose(self, request: AllocationRequest) -> Proposal:
        """Returns each arm's weight and the learner's own floor. Both are 0 for an arm not on offer."""

    def _constant(self) -> Floats:
        """Returns `Estimate.constant`."""
        if self.config.is_mean:
            lowest, highest = self.knowledge.extremes
            return np.where(lowest < highest, np.nan, np.where(lowest == highest, lowest, 0.0))[..., None]
        trials, total, squares = (each.sum((-2, -1)) for each in self.knowledge.readings[-1].sums)
        mean = total / np.maximum(trials, 1)
        return np.where(squares - mean * total > _ROUNDING * np.abs(squares), np.nan, mean)[..., None]

    def _required_floors(self, offered: Bools) -> Floats:
        return required_floors(self.config, offered, self.knowledge.beaten)
