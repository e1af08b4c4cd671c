"""The job `recap`: stores the parts of a report that lists and the view `variant_results` show."""

from msgspec import json

from whicharm.history import listings, recaps
from whicharm.model.definition import DAY_SECONDS
from whicharm.model.experiment import Experiment
from whicharm.reports.recap import describe_recap, describe_variant_recaps
from whicharm.reports.report import Results
from whicharm.writer.jobs import Turn

# With nothing new, a report moves only as its trials age, which matters less the older the last one is.
# So the pause is this share of that trial's age. Evidence that fades moves faster.
_PAUSE_SHARE, _FADING_PAUSE_SHARE = 0.01, 0.001
# After the longer of these, age changes nothing more.
_SETTLED_MS, _FADED_HALF_LIVES = 365 * DAY_SECONDS * 1000, 40


def recap(turn: Turn) -> None:
    connection, experiment, now_ms = turn.connection, turn.read_experiment(), turn.now_ms
    results = Results(connection, experiment, now_ms)
    described = describe_recap(results)
    recaps.write(
        connection,
        experiment,
        describe_variant_recaps(results),
        as_of_ms=now_ms,
        due_at_ms=_next_due_ms(experiment, results.main.traffic.last_ms, now_ms),
        action=described.recommendation.action,
        recommended_variant=described.recommendation.variant,
        recap=json.encode(described).decode(),
    )
    listings.write_rank(connection, experiment, described.rank)


def _next_due_ms(experiment: Experiment, last_trial_ms: int, now_ms: int) -> int | None:
    """Returns when to renew the recap if nothing outdates it, or None if time alone cannot change it."""
    age_ms, share, settled_ms = now_ms - last_trial_ms, _PAUSE_SHARE, float(_SETTLED_MS)
    if experiment.half_life_ms:
        share, settled_ms = _FADING_PAUSE_SHARE, max(settled_ms, _FADED_HALF_LIVES * experiment.half_life_ms)
    elif experiment.definition.state in ("concluded", "archived"):  # its message says nothing of traffic
        settled_ms = max(metric.maturing_ms for metric in experiment.metrics)
    if not last_trial_ms or age_ms > settled_ms:
        return None
    return now_ms + int(max(share * age_ms, recaps.PAUSE_MS))
