"""Stores experiments, and logs each change to one."""

import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any

import msgspec
from cachetools import LRUCache
from sqlalchemy import delete, func, insert, or_, select, tuple_, update

from whicharm.history import changes, contexts, listings, lookups, progress, recaps, tables
from whicharm.history.changes import Author
from whicharm.history.database import Condition, Connection
from whicharm.history.shards import revise_shard
from whicharm.history.tables import experiments
from whicharm.model.access import Scope
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment, stamp
from whicharm.model.overrides import without_ids
from whicharm.problems import unknown_experiment

_COLUMNS = [experiments.c[name] for name in Experiment.__struct_fields__]
# Decoded experiments and their sizes, by id and version. The writer reads the same ones in every round.
_cache = LRUCache[tuple[int, int], tuple[Experiment, int]](32 * 1024 * 1024, itemgetter(1))
_cache_lock = threading.Lock()
_BYTES_A_VARIANT = 500
_ROWS_AT_ONCE = 5000
_PAGE_BYTES = 16 * 1024 * 1024


def with_ids(connection: Connection, ids: Collection[int]) -> list[Experiment]:
    return _where(connection, experiments.c.id.in_(ids))


def in_shard(connection: Connection, shard: int) -> list[Experiment]:
    return _where(connection, experiments.c.shard == shard)


def ids_in(connection: Connection, shards: Collection[int]) -> list[int]:
    return list(connection.scalars(select(experiments.c.id).where(experiments.c.shard.in_(shards))))


def lock_layer(connection: Connection, name: str) -> list[Experiment]:
    """Locks a layer (of mutually exclusive experiments) for the transaction, and returns its experiments."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"whicharm layer {name}"))))
    return _where(connection, experiments.c.layer == name)


def _where(connection: Connection, condition: Condition) -> list[Experiment]:
    return [experiment for experiment, _ in _with_sizes(connection, condition)]


def _with_sizes(
    connection: Connection, condition: Condition, limit: int | None = None
) -> Iterator[tuple[Experiment, int]]:
    """Yields each experiment with about how many bytes it takes. A cached definition is not read again."""
    versions = select(experiments.c.id, experiments.c.version).where(condition).order_by(experiments.c.name)
    for experiment_id, version in connection.execute(versions.limit(limit)).all():
        with _cache_lock:
            entry = _cache.get((experiment_id, version))
        if entry is None:
            row = connection.execute(select(*_COLUMNS).where(experiments.c.id == experiment_id)).one()
            definition = msgspec.json.decode(row.definition.encode(), type=Definition)
            since_ms = msgspec.json.decode(row.metrics_since_ms, type=tuple[int, ...])
            rest = definition, row.state_since_ms, since_ms, row.retired, row.has_one_age
            experiment = Experiment(row.id, row.generation, row.version, *rest)
            size = len(row.definition) + 2 * len(row.retired or b"")
            entry = experiment, size + _BYTES_A_VARIANT * len(definition.variants)
            with _cache_lock, suppress(ValueError):  # larger than the whole cache
                _cache[experiment.id, experiment.version] = entry
        yield entry


def find(connection: Connection, reference: str | int) -> Experiment | None:
    """Returns the experiment with that name or id, if there is one."""
    if "\0" in str(reference):  # which PostgreSQL would refuse
        return None
    column = experiments.c.name if isinstance(reference, str) else experiments.c.id
    return next(iter(_where(connection, column == reference)), None)


def get(connection: Connection, reference: str | int) -> Experiment:
    experiment = find(connection, reference)
    if experiment is None:
        raise unknown_experiment(str(reference))
    return experiment


def page(
    connection: Connection, scope: Scope, state: str, text: str, after: str, limit: int
) -> tuple[list[Experiment], str | None]:
    """Returns up to `limit` matching experiments with names past `after`, and the next `after` or None."""
    matching = listings.matching(connection, scope, state, text)
    wanted = (experiments.c.name > after) & experiments.c.id.in_(matching)
    listed: list[Experiment] = []
    total_bytes = 0
    for experiment, size in _with_sizes(connection, wanted, limit + 1):
        total_bytes += size
        if len(listed) == limit or (listed and total_bytes > _PAGE_BYTES):
            return listed, listed[-1].name
        listed.append(experiment)
    return listed, None


def original(connection: Connection, experiment: Experiment) -> Definition:
    query = select(experiments.c.original).filter_by(id=experiment.id)
    return msgspec.json.decode(connection.execute(query).scalar_one(), type=Definition)


def overriding(connection: Connection, user_ids: frozenset[str]) -> list[int]:
    """Returns the ids of the experiments whose current or original overrides list any of these users."""
    texts = experiments.c.definition, experiments.c.original
    has_some = or_(*(text.contains('"overrides":{"') for text in texts))
    return [
        experiment.id
        for experiment in _where(connection, has_some)
        if not user_ids.isdisjoint(
            experiment.definition.overrides | original(connection, experiment).overrides
        )
    ]


def erase_from_original(connection: Connection, experiment: Experiment, user_ids: frozenset[str]) -> None:
    """Removes the users' overrides from the original definition. Counts them, with the current one's."""
    first = original(connection, experiment)
    erased = len(user_ids.intersection(first.overrides | experiment.definition.overrides))
    values = {
        "original": _json(without_ids(first, user_ids)),
        "erased_overrides": experiments.c.erased_overrides + erased,
    }
    connection.execute(update(experiments).filter_by(id=experiment.id).values(values))


def erased_overrides(connection: Connection, experiment: Experiment) -> int:
    return connection.scalar(select(experiments.c.erased_overrides).filter_by(id=experiment.id)) or 0


def stamps(connection: Connection, shard: int) -> dict[str, tuple[int, str]]:
    """Returns the id and stamp of each experiment in the shard, by name."""
    columns = (experiments.c.name, experiments.c.id, experiments.c.generation, experiments.c.version)
    rows = connection.execute(select(*columns).where(experiments.c.shard == shard))
    return {row.name: (row.id, stamp(row.id, row.generation, row.version)) for row in rows}


def add(connection: Connection, experiment: Experiment, author: Author) -> None:
    row = _row(experiment)
    connection.execute(insert(experiments), row | {"original": row["definition"]})
    progress.start(connection, experiment)
    contexts.start_model(connection, experiment)
    lookups.write(connection, experiment)
    listings.add(connection, experiment)
    recaps.start(connection, experiment)
    changes.log_creation(connection, experiment, author)
    revise_shard(connection, experiment.shard)


def replace(connection: Connection, old: Experiment, new: Experiment, at_ms: int, author: Author) -> None:
    connection.execute(update(experiments).where(experiments.c.id == new.id), _row(new))
    contexts.start_model(connection, new)
    lookups.write(connection, new)
    listings.replace(connection, new)
    recaps.discard(connection, new.id)
    changes.log_update(connection, old, new, at_ms, author)
    revise_shard(connection, new.shard)


def schedule_review(connection: Connection, experiment: Experiment, at_ms: int | None) -> None:
    """Sets when the job `end` next checks whether to conclude or archive the experiment."""
    connection.execute(update(experiments).filter_by(id=experiment.id).values(review_at_ms=at_ms))


def remove(connection: Connection, experiment: Experiment, at_ms: int, author: Author) -> None:
    """Deletes the experiment at once. The job `purge` removes its history afterwards, apart from the log."""
    changes.log_deletion(connection, experiment, at_ms, author)
    for table in tables.DELETED_AT_ONCE:
        connection.execute(delete(table).where(table.c.experiment_id == experiment.id))
    connection.execute(insert(tables.deletions).values((experiment.id, experiment.shard)))
    connection.execute(delete(experiments).where(experiments.c.id == experiment.id))
    revise_shard(connection, experiment.shard)


def is_purging(connection: Connection, shard: int) -> bool:
    return connection.execute(select(tables.deletions).filter_by(shard=shard).limit(1)).first() is not None


def purge(connection: Connection, experiment_id: int) -> None:
    """Deletes one batch of a deleted experiment's rows, and after the last batch its row in `deletions`."""
    for table in tables.PURGED:
        of_experiment = table.c.experiment_id == experiment_id
        key = [column for column in table.primary_key if column.name != "experiment_id"]
        last = select(*key).where(of_experiment).order_by(*key).offset(_ROWS_AT_ONCE).limit(1)
        if key and (row := connection.execute(last).first()):
            connection.execute(delete(table).where(of_experiment, tuple_(*key) <= tuple(row)))
            return
        connection.execute(delete(table).where(of_experiment))
    connection.execute(delete(tables.deletions).filter_by(experiment_id=experiment_id))


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _row(experiment: Experiment) -> dict[str, Any]:
    layer = experiment.definition.layer
    return msgspec.structs.asdict(experiment) | {
        "name": experiment.name,
        "shard": experiment.shard,
        "state": experiment.definition.state,
        "review_at_ms": experiment.ending_at_ms,
        "layer": layer.name if layer and experiment.definition.state != "archived" else None,
        "simulated": experiment.definition.simulated,
        "reward_range": _json(experiment.definition.reward_range),
        "definition": _json(experiment.definition),
        "metrics_since_ms": _json(experiment.metrics_since_ms),
    }
