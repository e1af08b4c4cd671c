"""Refuses a change to a metric that would need its pruned trials to be counted again."""

from dataclasses import replace

from whicharm.history import progress, totals
from whicharm.history.database import Connection
from whicharm.model.clock import in_minutes
from whicharm.model.definition import Definition, metric_path
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.problems import Problem

_NEEDS_DELAYS = "every reward would have to be counted again"


def check_recounts(connection: Connection, old: Experiment, new: Definition) -> None:
    """Raises a 409 unless every pruned trial is known to count under `new` as it did."""
    state = progress.read(connection, old)
    for metric, fields in zip(old.metrics, new.all_metrics, strict=False):
        if not state.has_pruned(metric):
            continue
        causes = {
            "window_seconds": 1000 * fields.window_seconds != metric.window_ms and _NEEDS_DELAYS,
            "delivery_seconds": 1000 * fields.delivery_seconds != metric.delivery_ms and _NEEDS_DELAYS,
            "reward_range": _obstacle(connection, old, metric, *fields.reward_range),
        }
        for field, cause in causes.items():
            if cause:
                path, since = metric_path(metric.position) + field, in_minutes(state.pruned_through_ms)
                fact = f"`{path}` cannot change so: {cause}, and the trials up to {since} have been pruned."
                remedy = "Create a new experiment" if metric.is_main else "Add a new metric"
                raise Problem(409, "pruned", f"{fact} {remedy} instead.", path)


def _obstacle(
    connection: Connection, experiment: Experiment, old: Metric, low: float, high: float
) -> str | None:
    """Returns why the metric cannot take that range without its rows, as a clause, or None."""
    if (new := replace(old, low=low, high=high)).caps_like(old):
        return None
    if totals.has_capped(connection, experiment, old):
        return "the rewards that were capped would have to be counted again"
    if old.planned_trials and (low < old.low or high > old.high):
        return "the planned look would have to be taken again"
    lowest, highest = totals.read(connection, experiment, old).extremes
    for amount in map(old.from_excess, (lowest, highest) if lowest <= highest else ()):
        if new.is_outside(amount):
            return f"an outcome of {amount:.15g} lies outside it"
    return None
