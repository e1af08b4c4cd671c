"""The job `recount`: brings an experiment's rollups to a wider window or range, a page of rewards at a time.

The rollups take the new scale at once. Until the recount reaches a trial, they go on counting its rewards
within the old window and range.
"""

from whicharm.history import progress, rewards, totals
from whicharm.history.cohorts import read_cohorts, write_cohorts
from whicharm.history.database import Connection
from whicharm.history.progress import Recount
from whicharm.history.trials import START
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.problems import unavailable
from whicharm.writer.jobs.turn import Turn
from whicharm.writer.rollups import Rollups


def start_recount(connection: Connection, experiment: Experiment, old: Metric, now_ms: int) -> None:
    if not (state := progress.read(connection, experiment)).trials:
        return
    if progress.read_recounts(connection, experiment):
        raise unavailable("The history is still being recounted for an earlier widening. Try again shortly.")
    scale = old.span / experiment.metric.span
    totals.rescale(connection, experiment, scale, offset=experiment.metric.rescale(old.low))
    cohorts = read_cohorts(connection, experiment, state, now_ms)
    cohorts.sums.total[...] *= scale
    cohorts.sums.squares[...] *= scale**2
    write_cohorts(connection, state, cohorts)
    progress.rewind(connection, state)
    progress.write(connection, state)
    progress.write_recount(connection, experiment, Recount(old, START))


def recount(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    rollups = Rollups(connection, experiment)
    old, after = rollups.recounts[experiment.id]
    page = rewards.read_page(connection, experiment, after)
    rollups.widen(experiment, page, old)
    rollups.store()
    # Stop at a short page, not an empty one: under traffic there is always one more reward.
    remaining = None if rewards.is_last(page) else Recount(old, page[-1].position)
    progress.write_recount(connection, experiment, remaining)
    progress.weigh_soon(connection, experiment)
