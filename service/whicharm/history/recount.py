"""Works an experiment's rollups out again from its trials and rewards, once its window or range is wider."""

from sqlalchemy import Connection, delete

from whicharm.analysis.cohorts import Cohorts
from whicharm.history import advice, maturing, recent, records, rewards, tables
from whicharm.history.rollups import Rollups
from whicharm.model.experiment import Experiment


def recount(connection: Connection, experiment: Experiment, now_ms: int) -> None:
    connection.execute(delete(tables.totals).where(tables.totals.c.experiment_id == experiment.id))
    rollups, cohorts = Rollups(connection, {experiment.id: experiment}), Cohorts(experiment.shape)
    done = rollups.progress[experiment.id]
    maturing.rewind(connection, done)
    recent.clear(connection, done)
    for page in records.pages(connection, experiment):
        rollups.count_trials(
            experiment.id, [(each.decided_at_ms, each.segment, each.variant) for each in page]
        )
        cells = {each.position: (each.segment, each.variant) for each in page}
        found = rewards.between(connection, experiment, page[0].decided_at_ms, page[-1].decided_at_ms)
        rollups.add_rewards(experiment, [each for each in found if each.position in cells], cells, [])
        recent.fold(cohorts, rollups.take_notes(experiment.id), now_ms)
    advice.store(connection, experiment, cohorts)
    rollups.store()
    maturing.catch_up(connection, experiment, now_ms)
