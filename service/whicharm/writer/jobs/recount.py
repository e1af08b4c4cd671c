"""The job `recount`: counts a metric's rewards again after its window or range is widened, page by page.

The stored sums are rescaled to the new range at once. But until the recount reaches a trial, its rewards are
still judged late by the old window, and capped to the old range.
"""

from whicharm.history import jobs, progress, rewards, totals
from whicharm.history.cohorts import read_cohorts, write_cohorts
from whicharm.history.database import Connection
from whicharm.history.trials import START
from whicharm.model.experiment import Experiment
from whicharm.problems import unavailable
from whicharm.writer.jobs import Turn
from whicharm.writer.rollups import Rollups


def start_recount(connection: Connection, old: Experiment, experiment: Experiment, now_ms: int) -> None:
    """Rescales the sums of each metric whose window or range was widened, and schedules `recount`.

    Judging of those metrics starts over. Raises a 503 Problem if an earlier recount is unfinished.
    """
    if not (state := progress.read(connection, experiment)).trials:
        return
    if progress.read_recounts(connection, experiment):
        raise unavailable("The history is still being recounted for an earlier widening. Try again shortly.")
    by_metric = read_cohorts(connection, experiment, state, now_ms)
    for before, metric, cohorts in zip(old.metrics, experiment.metrics, by_metric, strict=False):
        if not metric.counts_like(before):
            scale = before.span / metric.span
            totals.rescale(connection, experiment, metric, scale, offset=metric.rescale(before.worst))
            cohorts.sums.total[...] *= scale
            cohorts.sums.squares[...] *= scale**2
            progress.rewind(connection, state, metric)
            progress.write_recount(connection, experiment, before, START)
    write_cohorts(connection, state, by_metric)
    progress.write(connection, state)


def recount(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    rollups = Rollups(connection, experiment)
    old, after = rollups.recounts[min(rollups.recounts)]
    page = rewards.read_page(connection, experiment, old, after)
    rollups.widen(experiment, page.trials, old)
    rollups.store()
    progress.write_recount(connection, experiment, old, page.last)
    jobs.request(connection, experiment, "weigh")
