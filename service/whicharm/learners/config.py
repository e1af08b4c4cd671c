"""What a learner needs to know of an experiment's definition, and how it therefore reads the sums."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from whicharm.model.definition import Prior
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.policies import Floats, Goal, Policy
from whicharm.stats.beta import Beta, trial_worth
from whicharm.stats.cohorts import Cohorts, WeighedCohorts
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Counts, Extremes, Sums


class LearnerConfig(NamedTuple):
    """A learner's settings, from a definition or from the simulator. Arrays are indexed by variant slot."""

    policy: Policy
    goal: Goal = "earn"
    min_share: float = 0.0
    declared: Scale = Scale()  # the metric's range, on which `priors` are stated
    window_ms: float = 0.0  # the age of a trial up to which a reward can arrive and count
    half_life_ms: float | None = None
    priors: Floats | None = None  # (K, 2): each variant's own alpha and beta, or NaN
    guardrail_control: int | None = None  # the control's slot, if guardrails compare the others with it
    weights: Floats | float = 1.0  # each variant's weight in a fixed split
    rival_strata: Sequence[int] = ()  # in a duel, the stratum in which each variant is the rival
    is_mean: bool = (
        False  # whether the rate is a mean for each event, so that events take the place of trials
    )

    @classmethod
    def of(cls, experiment: Experiment, metric: Metric) -> Self:
        definition, roster = experiment.definition, experiment.roster
        has_priors = metric is experiment.metric and any(variant.prior for variant in roster.variants)
        stratum_of = {stratum.rival: number for number, stratum in enumerate(experiment.strata)}
        return cls(
            definition.policy,
            definition.goal,
            definition.min_share,
            Scale(*metric.ends),
            metric.final_age_ms,
            experiment.half_life_ms,
            np.array([_alpha_and_beta(variant.prior) for variant in roster.variants]) if has_priors else None,
            roster.control if experiment.guardrails else None,
            np.array([variant.weight for variant in roster.variants]),
            [stratum_of[rival] for rival in roster.ids if rival in stratum_of],
            metric.is_mean,
        )

    @property
    def wait_ms(self) -> float:
        """The age up to which a trial is weighted for reward delay. An event counts in full at once."""
        return 0.0 if self.is_mean else self.window_ms

    def scale(self, extremes: Extremes) -> Scale:
        """Returns the scale that a learner works on: that of the rewards seen, and of any `priors`."""
        scale = Scale.seen(extremes, self.declared)
        if self.priors is None:
            return scale
        return scale.holding(Beta(*self.priors[~np.isnan(self.priors[:, 0])].T), self.declared)

    def sums(self, source: Counts | Cohorts) -> Sums:
        """Returns the unweighted sums that a learner goes by."""
        if isinstance(source, Cohorts):
            return (source.by_event() if self.is_mean else source).totals()
        return Sums(source.events, source.total, source.squares) if self.is_mean else source.sums

    def weigh(self, cohorts: Cohorts, now_ms: float) -> WeighedCohorts:
        """Returns the periods that a learner goes by, weighted by reward delay and age."""
        return (cohorts.by_event() if self.is_mean else cohorts).weigh(
            now_ms, self.wait_ms, self.half_life_ms
        )

    def worth(self, weighted: Sums, counts: Counts, scale: Scale) -> Floats:
        """Returns how many 0-or-1 trials each variant's trial, or under a mean its event, is worth.

        Only the `counts` tell how alike the events of one trial are, so a mean goes by those.
        """
        sums, size = counts.independent_events() if self.is_mean else (weighted, 1.0)
        return trial_worth(scale.with_axes(2).sums(sums)) / size


def _alpha_and_beta(prior: Prior | None) -> tuple[float, float]:
    return (prior.alpha, prior.beta) if prior else (np.nan, np.nan)
