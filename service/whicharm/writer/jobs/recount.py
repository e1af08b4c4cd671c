"""The job `recount`: counts a metric's rewards again after its times or range are widened, page by page.

Until the recount reaches a trial, its rewards are still judged late by the old window and delivery time, and
capped to the old range. Narrowing needs no recount, since it is refused if a counted reward would not fit.
"""

from whicharm.history import jobs, progress, rewards, totals
from whicharm.history.database import Connection
from whicharm.history.trials import START
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.problems import unavailable
from whicharm.writer.jobs import Turn
from whicharm.writer.rollups import Rollups


def start_recount(connection: Connection, old: Experiment, experiment: Experiment, now_ms: int) -> None:
    """Schedules `recount` for each changed metric whose sums may differ now.

    Judging of every changed metric starts over. Raises a 503 Problem if an earlier recount is unfinished.
    """
    if progress.read_recounts(connection, experiment):
        raise unavailable("The history is still being recounted for an earlier widening. Try again shortly.")
    state = progress.read(connection, experiment)
    if state.sweep_at_ms:
        state.sweep_at_ms = now_ms  # a shorter window makes deferred decisions expire sooner
    for before, metric in zip(old.metrics, experiment.metrics, strict=False):
        if state.trials and not metric.counts_like(before):
            totals.rescale_successes(connection, experiment, metric)
            progress.rewind(connection, state, metric)
            if metric.outwaits(before) or _uncaps(connection, experiment, before, metric):
                progress.write_recount(connection, experiment, before, START)
    progress.write(connection, state)


def _uncaps(connection: Connection, experiment: Experiment, old: Metric, new: Metric) -> bool:
    """Returns whether the new range changes the worth of a reward that the old one capped."""
    if new.caps_like(old) or not totals.has_capped(connection, experiment, old):
        return False
    return any(old.cap(each) != new.cap(each) for each in rewards.amount_bounds(connection, experiment, old))


def recount(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    rollups = Rollups(connection, experiment)
    old, after = rollups.recounts[min(rollups.recounts)]
    page = rewards.read_page(connection, experiment, old, after)
    rollups.recount(experiment, page.trials, old)
    rollups.store()
    progress.write_recount(connection, experiment, old, page.last)
    jobs.request(connection, experiment, "weigh")
