"""The audit behind `whicharm check`: compares the counts in Redis and SQL, without stopping traffic."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np
from msgspec import Struct

from whicharm.history import dead_letters, experiments, jobs, links, tables, totals, visitors
from whicharm.history.database import Connection, Database
from whicharm.history.shards import last_link, lock_shard
from whicharm.history.trials import count_rows
from whicharm.live import link_shard, servers
from whicharm.live.shards import LiveCounts, Shard
from whicharm.live.store import Store
from whicharm.model.experiment import LINK_SHARD, Experiment
from whicharm.reports import retention
from whicharm.writer.ingest import Intake
from whicharm.writer.shards import Shards


class Audit(Struct, omit_defaults=True):
    ok: bool
    experiments: int
    faults: list[str]
    warnings: list[str]
    trials_since: dict[str, datetime] = {}  # of each experiment that has pruned trials


def audit(database: Database, store: Store, shards: Shards) -> Audit:
    faults, warnings = servers.inspect(store)
    checked, trials_since = 0, {}
    for number, shard in enumerate(shards.live):
        with database.writing() as connection:
            row = lock_shard(connection, number)
            in_sql = experiments.in_shard(connection, number)
            checked += len(in_sql)
            for each in in_sql:
                if since := retention.trials_since(connection, each):
                    trials_since[each.name] = since
            shard.advance(row.cursor, or_close=False)
            status, has_links = shard.peek(), last_link(connection) > 0
            if status.cursor != row.cursor:
                names = ["Links"] if number == LINK_SHARD and has_links else [each.name for each in in_sql]
                faults += [f"{name}: Redis is empty, or from another time than SQL." for name in names]
            elif number == LINK_SHARD:
                faults += _compare_links(connection, shard, row.cursor)
            else:
                faults += _compare_all(connection, shard, row.cursor, in_sql)
                if has_links and not status.expects_links:
                    faults += [f"{each.name}: Redis does not follow links in it." for each in in_sql]
            # The events were ingested only for the comparison: storing them is the writer's job.
            connection.rollback()
    with database.reading() as connection:
        for name, job, error in jobs.read_failures(connection):
            subject = name or "A deleted experiment"
            faults.append(f"{subject}: the job `{job}` fails with {error}. The writer's log has the cause.")
        for reason, events in dead_letters.by_reason(connection, limit=10).items():
            warnings.append(f"Set aside, in the table `set_aside`: {events:,} refused with “{reason}”.")
    return Audit(not faults, checked, faults, warnings, trials_since)


def _compare_links(connection: Connection, shard: Shard, cursor: str) -> Iterator[str]:
    last_id, in_redis = link_shard.count_ids(shard.store)
    Intake(connection, shard, cursor).take_through(last_id)
    if in_redis != (in_sql := links.count_ids(connection)):
        yield f"Links: linked ids differ; Redis has {in_redis:,} and SQL {in_sql:,}."


def _compare_all(
    connection: Connection, shard: Shard, cursor: str, in_sql: list[Experiment]
) -> Iterator[str]:
    stamps, loads = shard.stamps(), shard.loads()
    intake = Intake(connection, shard, cursor)
    for experiment in in_sql:
        if stamps.get(experiment.name) != experiment.stamp:
            yield f"{experiment.name}: Redis lacks the current definition."
        # An experiment that is being reloaded, as after a widening, may rightly differ from SQL.
        elif experiment.definition.state != "archived" and experiment.id not in loads:
            yield from _compare(connection, experiment, intake.catch_up_to(experiment))


def _compare(connection: Connection, experiment: Experiment, live: LiveCounts) -> Iterator[str]:
    name, stored = experiment.name, totals.read(connection, experiment)
    counts, extremes = stored.counts, stored.extremes
    rows, people = count_rows(connection, experiment, tables.trials), visitors.count(connection, experiment)
    # The stores add in different orders, so their sums differ by rounding: a little for each reward.
    rewards, size = stored.counted_rewards.sum(), max(-extremes.lowest, extremes.highest, 0)
    rounding = 1e-11 + np.finfo(float).eps * rewards
    compared = {  # what Redis has, what SQL has, and the size of one term
        "trials": (live.counts.trials, counts.trials, 0),
        "rewards": (live.counts.rewarded, counts.rewarded, 0),
        "events": (live.counts.events, counts.events, 0),
        "sums of rewards": (live.counts.total, counts.total, size),
        "sums of squared rewards": (live.counts.squares, counts.squares, size**2),
        "sums of rewards times events": (live.counts.products, counts.products, size),
        "sums of squared events": (live.counts.event_squares, counts.event_squares, 0),
        "worst rewards": (np.array(live.extremes.lowest), np.array(extremes.lowest), size),
        "best rewards": (np.array(live.extremes.highest), np.array(extremes.highest), size),
    }
    for field, *sizes in zip(people._fields, live.visitors, people, strict=True):
        compared[field.replace("_", " ")] = np.array(sizes[0]), np.array(sizes[1]), 0
    for what, (in_redis, in_sql, term) in compared.items():
        if not np.allclose(in_redis, in_sql, rtol=rounding if term else 0, atol=1e-11 * term * rewards):
            yield f"{name}: {what} differ; Redis has {in_redis.sum():,.10g} and SQL {in_sql.sum():,.10g}."
    pruned = totals.count_pruned(connection, experiment.id, experiment.metric)
    if rows + pruned != (trials := counts.trials.sum() + stored.retired.trials):
        gone = f" and has pruned {pruned:,}" if pruned else ""
        yield f"{name}: SQL's totals have {trials:,.0f} trials, but it holds {rows:,} rows{gone}."
