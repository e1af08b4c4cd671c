"""The job `refine`: rebuilds the cohorts of an experiment from schema 0001, some trials at a time.

Those cohorts are too long to show how the base rate moved, and do not tell offers apart. The experiment
goes on from them until the job has replaced them.
"""

from whicharm.history import progress
from whicharm.history.cohorts import read_cohorts, write_cohorts
from whicharm.history.trials import all_outcomes, allocations_of, end_of, first_time, last_time
from whicharm.stats.cohorts import UPDATE_MS, UpdateKind, encode_update, stratum
from whicharm.stats.offers import Offers
from whicharm.writer.jobs.turn import Turn

_TRIALS_AT_ONCE = 10_000


def refine(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    state, metric = progress.read(connection, experiment), experiment.metric
    from_ms = state.refine_from_ms or 0
    stop_ms = first_time(connection, experiment, from_ms - 1, skip=_TRIALS_AT_ONCE)
    to_ms = stop_ms and stop_ms - stop_ms % UPDATE_MS + UPDATE_MS
    through_ms = to_ms - 1 if to_ms else last_time(connection, experiment)
    outcomes = list(all_outcomes(connection, experiment, end_of(from_ms - 1), through_ms))
    known, updates = Offers(experiment.shape, state.offers), []
    offers = known.numbers(
        allocations_of(connection, experiment, (trial.allocation_id for trial, _ in outcomes))
    )
    for trial, tally in outcomes:
        at_ms, excess = trial.decided_at_ms, metric.outcome(tally) - metric.missing
        place = at_ms - at_ms % UPDATE_MS, stratum(offers[trial.allocation_id], trial.stratum), trial.variant
        updates.append(encode_update(*place, 1, excess, excess**2, 0, UpdateKind.TRIALS))
    by_metric = read_cohorts(connection, experiment, state, turn.now_ms)
    by_metric[0].refine(b"".join(updates), from_ms, to_ms, turn.now_ms)
    write_cohorts(connection, state, by_metric)
    state.offers, state.refine_from_ms = known.to_text(), to_ms
    progress.write(connection, state)
    if to_ms is None:
        progress.weigh_soon(connection, experiment)
