"""Tells a slot, whose variants come and go, from a test that has only dropped or replaced a few."""

import numpy as np

from whicharm.history import experiments, retired
from whicharm.reports.metric_results import MetricResults

# Only the latest retirements are read: this many for each live variant, and at least the second number.
_GENERATIONS, _LEAST_LOOKED_AT = 4, 50
# A slot has come to rest once no variant has retired for this many of its usual pauses. A weekend is three.
_PAUSES = 4


def has_newcomers(main: MetricResults) -> bool:
    """Returns whether some enabled variant was not on offer at the start."""
    first = experiments.original(main.connection, main.experiment).variants
    offered = {variant.name for variant in first if variant.enabled}
    return any(variant.enabled and variant.name not in offered for variant in main.roster.variants)


def is_turning_over(main: MetricResults) -> bool:
    """Returns whether variants keep being replaced: three times or more, and the next time is not overdue."""
    if not (count := len(main.experiment.retired_names)):
        return False
    limit = max(_GENERATIONS * len(main.roster), _LEAST_LOOKED_AT)
    times_ms = np.unique(
        [each.at_ms for each in retired.latest(main.connection, main.experiment, count, limit)]
    )
    if len(times_ms) < 3:
        return False
    # One change may take several calls, which make short pauses. A single long one shows no habit.
    usual_ms = np.sort(np.diff(times_ms))[-2]
    return bool(main.now_ms - times_ms[-1] <= _PAUSES * usual_ms) and has_newcomers(main)
