"""What a report says of how the base rate has moved."""

from datetime import datetime
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.learners.rates.learner import RatesLearner
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.validation import means
from whicharm.reports.variants import interval_in_units
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts, mean_times

_MOST_POINTS = 20
# A point needs about this many of the rarer outcome to be more than noise.
_POINT_OUTCOMES = 40


class BaseRatePoint(Struct):
    at: Annotated[datetime, means("The mean time of the trials that this point stands for.")]
    rate: Annotated[float, means("What they would have earned with the whole run's mix of variants.")]
    interval: Annotated[tuple[float, float], means("At 95%, for `rate`.")]


def describe_base_rate(
    experiment: Experiment, cohorts: Cohorts, learner: RatesLearner, now_ms: int
) -> list[BaseRatePoint]:
    """Returns the base rate over time. Each point covers about as many trials. Empty if data is scarce."""
    metric, scale = experiment.metric, learner.scale
    if not cohorts.counted_delays.any():
        return []
    weighed = learner.config._replace(half_life_ms=None).weigh(cohorts, now_ms)
    trials, total, _ = weighed.periods
    periods = scale.outcomes(trials, total).sum(-3).take(0, -3).times(learner.worth)
    totals = periods.sum().sum(-2).take(0, -1).take(0, -1)
    if (count := min(int(totals.sum().rarer[0] / _POINT_OUTCOMES), _MOST_POINTS)) < 2:
        return []
    sizes = np.abs(totals.trials) + 1e-9
    _, firsts = np.unique(
        ((np.cumsum(sizes) - sizes / 2) * count / sizes.sum()).astype(int), return_index=True
    )
    # The oldest periods may have had only variants that are now retired.
    firsts = firsts[np.add.reduceat(totals.trials, firsts) > 0]
    if len(firsts) < 2:
        return []
    times_ms = mean_times(weighed.times_ms, sizes, firsts.tolist())
    points = Beta(*(np.add.reduceat(each, firsts) for each in periods))
    rates = _base_rates(points, learner)
    centres, lows, highs = scale.excess(np.array([rates.rates, *rates.interval]))
    return [
        BaseRatePoint(
            to_datetime(round(at_ms)), float(metric.from_excess(centre)), interval_in_units(metric, low, high)
        )
        for at_ms, centre, low, high in zip(times_ms, centres, lows, highs, strict=True)
    ]


def _base_rates(points: Beta, learner: RatesLearner) -> Beta:
    """Returns each point's successes and failures, adjusted to the whole experiment's mix of variants.

    `points` holds the unadjusted counts, with shape (points, segments, variants).
    """
    rates, trials = learner.posterior.rates, points.trials.clip(0)
    mix = trials.sum(0) + 1e-9
    average = (mix * rates).sum(-1, keepdims=True) / mix.sum(-1, keepdims=True)
    served, usual = ((trials * each).sum((1, 2)) / trials.sum((1, 2)) for each in (rates, average))
    earned = Beta(*(each.sum((1, 2)) for each in points)).clipped().plus((0.5, 0.5))
    return earned.moved(usual / (1 - usual) * (1 - served) / served, earned.rates)
