"""Brings an experiment's rollups to a wider window or range, a page of rewards at a time.

The rollups take the new scale at once. Until the recount reaches a trial, they go on counting its rewards
within the old window and range.
"""

from sqlalchemy import Connection, delete, insert, update

from whicharm.analysis.cohorts import EXCESS, SQUARES
from whicharm.history import advice, maturing, progress, recent, records, rewards, rollups
from whicharm.history.rollups import Limits, Rollups
from whicharm.history.tables import recounts, totals
from whicharm.model.experiment import Experiment
from whicharm.problems import unavailable


def is_under_way(connection: Connection, experiment: Experiment) -> bool:
    return bool(rollups.recounts_of(connection, [experiment.id]))


def start(connection: Connection, old: Experiment, new: Experiment, now_ms: int) -> None:
    done = progress.read(connection, new)
    if not done.trials:
        return
    if is_under_way(connection, new):
        raise unavailable("The history is still being recounted for an earlier widening. Try again shortly.")
    scale, offset = old.span / new.span, new.rescale(old.definition.reward_range[0])
    sums = totals.c
    rescaled = {
        "successes": scale * sums.successes + offset * sums.rewarded,
        "squares": scale**2 * sums.squares + 2 * scale * offset * sums.successes + offset**2 * sums.rewarded,
    }
    connection.execute(update(totals).where(sums.experiment_id == new.id).values(rescaled))
    cohorts = advice.cohorts_of(connection, new, done, now_ms)
    cohorts.sums[:, EXCESS] *= scale
    cohorts.sums[:, SQUARES] *= scale**2
    advice.store(connection, new, cohorts)
    recent.clear(connection, done)
    maturing.rewind(connection, done)
    progress.write(connection, [done])
    connection.execute(insert(recounts).values((new.id, new.shard, *Limits.of(old), *records.START)))


def advance(connection: Connection, experiment: Experiment) -> None:
    changes, own = Rollups(connection, {experiment.id: experiment}), recounts.c.experiment_id == experiment.id
    under_way = changes.recounts[experiment.id]
    page = rewards.page(connection, experiment, under_way.after)
    changes.widen(experiment, page, under_way.old)
    # Under traffic there is always one more reward by the next slice, so it ends with the last page.
    if not rewards.is_last(page):
        after_ms, after_nonce = page[-1].position
        connection.execute(update(recounts).where(own).values(after_ms=after_ms, after_nonce=after_nonce))
    else:
        connection.execute(delete(recounts).where(own))
    changes.store()
    advice.renew_soon(connection, experiment)
