"""What a report says of how long rewards take."""

import math
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.model.clock import in_words
from whicharm.model.definition import MAX_WINDOW_SECONDS
from whicharm.model.validation import means
from whicharm.reports.metric_results import MetricResults

_MIN_REWARDS = 20
_COVERED_SHARE = 0.99


class DelayPoint(Struct):
    seconds: float
    share: float


class Delay(Struct):
    curve: Annotated[list[DelayPoint], means("The share of the rewards that have come by each time.")]
    median_seconds: float | None
    suggested_window_seconds: Annotated[int | None, means("Null with `delivery_seconds`, or few rewards.")]
    message: str


def describe_delay(main: MetricResults) -> Delay:
    experiment, cohorts = main.experiment, main.cohorts
    if not (rewards := cohorts.counted_delays.sum() + cohorts.late_delays.sum()):
        return Delay([], None, None, "No rewards yet.")
    ages_ms, shares = cohorts.curve(main.now_ms)
    seconds = ages_ms / 1000
    # Show the curve from the last age with no rewards to the first with all of them.
    shown = slice(max(int((shares > 0).argmax()) - 1, 0), int((shares >= shares[-1]).argmax()) + 1)
    curve = list(map(DelayPoint, seconds[shown].tolist(), shares[shown].tolist()))
    median = float(np.interp(0.5, shares[shown], seconds[shown]))
    if rewards < _MIN_REWARDS:
        return Delay(curve, median, None, "Too few rewards to say how long to wait for them.")
    suggested = min(math.ceil(seconds[(shares >= _COVERED_SHARE).argmax()]), MAX_WINDOW_SECONDS)
    message = f"Half of the rewards come within {in_words(median)}, and 99% within {in_words(suggested)}."
    late = cohorts.late_delays.sum()
    if experiment.metric.delivery_ms:
        # The window is about when rewards occur, and the cohorts know only when they arrived.
        message += " That includes their delivery."
        if late > (1 - _COVERED_SHARE) * rewards:
            message += (
                " To count the late ones too, send their `occurred_at`. Lengthen `window_seconds` if that"
                " is too late, and otherwise `delivery_seconds`."
            )
        return Delay(curve, median, None, message)
    if late and suggested > experiment.definition.window_seconds:
        message += " A longer `window_seconds` would count the late ones too."
    elif 2 * suggested > seconds[-1]:
        message += " The experiment is too young to have seen longer delays."
    elif 4 * suggested < experiment.definition.window_seconds and not (late or main.winners.withheld.any()):
        message += " A shorter `window_seconds` would give the next experiment its answer sooner."
    return Delay(curve, median, suggested, message)
