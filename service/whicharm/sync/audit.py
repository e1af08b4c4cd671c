"""Compares Redis with SQL, exactly, while traffic flows."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from sqlalchemy import Connection, func, select

from whicharm.history import experiments, failures, set_aside, tables, totals
from whicharm.history.database import Database, lock_shard
from whicharm.live import server_settings
from whicharm.live.shards import Shard, Snapshot
from whicharm.live.store import Store
from whicharm.model.experiment import Experiment
from whicharm.sync.intake import Intake
from whicharm.sync.shards import Shards


class Audit(Struct):
    ok: bool
    experiments: int
    faults: list[str]
    warnings: list[str]


def audit(database: Database, store: Store, shards: Shards) -> Audit:
    (faults, warnings), checked = server_settings.inspect(store), 0
    for number, shard in enumerate(shards.live):
        with database.writing() as connection:
            stored = lock_shard(connection, number)
            own = experiments.where(connection, tables.experiments.c.shard == number)
            checked += len(own)
            shard.advance(stored.cursor, or_close=False)
            if shard.peek().cursor == stored.cursor:
                faults += _compare_all(connection, shard, stored.cursor, own)
            else:
                faults += [f"{each.name}: Redis is empty, or from another time than SQL." for each in own]
            # The events went in only to be counted: storing them is the writer's job.
            connection.rollback()
    with database.reading() as connection:
        faults += failures.described(connection)
        for reason, events in set_aside.by_reason(connection, limit=10).items():
            warnings.append(f"Set aside, in the table `set_aside`: {events:,} refused with “{reason}”.")
    return Audit(not faults, checked, faults, warnings)


def _compare_all(connection: Connection, shard: Shard, cursor: str, own: list[Experiment]) -> Iterator[str]:
    stamps, loads, intake = shard.stamps(), shard.loads(), Intake(connection, shard, cursor)
    for experiment in own:
        if stamps.get(experiment.name) != experiment.stamp:
            yield f"{experiment.name}: Redis lacks the current definition."
        # While a widening is recounted, the two count by different rules.
        elif experiment.definition.state != "archived" and experiment.id not in loads:
            yield from _compare(connection, experiment, intake.level_with(experiment))


def _compare(connection: Connection, experiment: Experiment, live: Snapshot) -> Iterator[str]:
    name, counts, trials = experiment.name, totals.read(connection, experiment).counts, tables.trials
    rows, users = connection.execute(
        select(func.count(), func.count(trials.c.user_id)).where(trials.c.experiment_id == experiment.id)
    ).one()
    pairs = {
        "trials": (live.counts.trials, counts.trials),
        "rewards": (live.counts.rewarded, counts.rewarded),
        "successes": (live.counts.successes, counts.successes),
        "sticky users": (np.array(live.users), np.array(users)),
    }
    for what, (in_redis, in_sql) in pairs.items():
        if not np.allclose(in_redis, in_sql, rtol=1e-11, atol=1e-6):
            yield f"{name}: {what} differ; Redis has {in_redis.sum():,.10g} and SQL {in_sql.sum():,.10g}."
    if rows != counts.trials.sum():
        yield f"{name}: SQL's totals have {counts.trials.sum():,.0f} trials, but it holds {rows:,} rows."
