"""Takes an erased person's ids out of every experiment's overrides."""

from collections.abc import Collection

from whicharm.history import experiments
from whicharm.history.changes import Author
from whicharm.history.database import Database
from whicharm.history.shards import lock_shard, note_erasure
from whicharm.model.access import Caller
from whicharm.model.experiment import shard_of_id
from whicharm.model.overrides import without_ids
from whicharm.writer import amending
from whicharm.writer.shards import Shards

_PATIENCE_SECONDS = 30
_REASON = "An erasure removed a user's override."


def erase_overrides(
    database: Database, shards: Shards, user_ids: Collection[str], now_ms: int, caller: Caller
) -> None:
    """Removes the ids from the current and original definitions, in SQL and Redis, whatever their state."""
    ids = frozenset(user_ids)
    with database.reading() as connection:
        listing = experiments.overriding(connection, ids)
    for experiment_id in listing:
        with database.writing() as connection:
            lock_shard(connection, shard_of_id(experiment_id))
            if (experiment := experiments.find(connection, experiment_id)) is None:
                continue
            experiments.erase_from_original(connection, experiment, ids)
            if not ids.isdisjoint(experiment.definition.overrides):
                kept = without_ids(experiment.definition, ids)
                amending.amend(connection, experiment, kept, now_ms, Author(caller, _REASON))
        shards.publish(experiment.name, _PATIENCE_SECONDS)
        with database.writing() as connection:
            note_erasure(connection, experiment.shard)  # only now can the files be scrubbed
