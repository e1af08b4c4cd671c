"""Creating, changing and deleting experiments: first in SQL, then in Redis, and only then acknowledged."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from whicharm.history import experiments, forgetting, records, revisions, totals
from whicharm.history.database import Database, lock_shard
from whicharm.history.experiments import Author
from whicharm.live import keys, loading
from whicharm.live.choosing import assigned
from whicharm.live.store import Store, Unavailable
from whicharm.model import amendments
from whicharm.model.clock import Clock
from whicharm.model.decisions import Decision
from whicharm.model.definition import Definition, define, same_setup
from whicharm.model.experiment import Experiment, new_id, new_token, shard_of_name
from whicharm.model.ids import Signer
from whicharm.problems import Problem, invalid, unavailable
from whicharm.sync.shards import Shards

_PUBLISH_SECONDS = 20


class Admin:
    def __init__(
        self, database: Database, store: Store, shards: Shards, signer: Signer, clock: Clock
    ) -> None:
        self._database = database
        self._store = store
        self._shards = shards
        self._signer = signer
        self._clock = clock

    def create(self, body: Any, key_fingerprint: str) -> tuple[Definition, bool]:
        """Gives the definition in force, and whether this call made it."""
        definition = define(body)
        with self._changing(definition.name) as connection:
            if existing := experiments.find(connection, definition.name):
                known = (existing.definition, experiments.original(connection, existing))
                if any(same_setup(definition, each) for each in known):
                    return existing.definition, False
                detail = f"{definition.name!r} exists with another definition. PATCH it, or pick a new name."
                raise Problem(409, "name_taken", detail, "name")
            if definition.state == "archived":
                raise invalid("state", "cannot start as archived.")
            amendments.check_end(definition, self._clock())
            experiment = Experiment(
                new_id(definition.name), new_token(), new_token(), definition, self._clock()
            )
            experiments.add(connection, experiment, Author(key_fingerprint))
        return definition, True

    def update(self, name: str, patch: Any, key_fingerprint: str) -> Definition:
        with self._changing(name) as connection:
            old, now_ms = experiments.get(connection, name), self._clock()
            definition = amendments.amend(old.definition, patch, now_ms)
            if not amendments.differences(old.definition, definition):
                return old.definition
            if objection := amendments.objection(old.definition, definition):
                self._require_no_trials(connection, old, objection)
            revisions.revise(connection, old, definition, now_ms, Author(key_fingerprint))
        return definition

    def delete(self, name: str) -> None:
        self._shards.publish(shard_of_name(name), _PUBLISH_SECONDS)  # nothing goes while Redis is away
        while self._shorten(name):
            time.sleep(0.1)  # on SQLite, the writer's turn
        with self._changing(name) as connection:
            experiment = experiments.get(connection, name)
            if experiment.definition.state != "archived":
                detail = 'The experiment has trials. Archive it first: PATCH {"state": "archived"}.'
                self._require_no_trials(connection, experiment, Problem(409, "has_trials", detail))
            experiments.remove(connection, experiment)

    def decision_of(self, name: str, user_id: str) -> Decision:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            record = None if "\0" in user_id else records.of_user(connection, experiment, user_id)
        # Redis knows of a user before the history does.
        users = keys.of_experiment(experiment.id).users
        assignment = (
            record.assignment
            if record
            else self._store.command("HGET", users, self._signer.user_hash(user_id))
        )
        if assignment is None:
            raise Problem(404, "not_enrolled", "This user has no trial in this experiment.", "user_id")
        return assigned(experiment, self._signer, assignment, "sticky")

    def _shorten(self, name: str) -> bool:
        with self._database.writing() as connection:
            lock_shard(connection, shard_of_name(name))
            experiment = experiments.get(connection, name)
            return experiment.definition.state == "archived" and forgetting.delete_oldest(
                connection, experiment
            )

    @contextmanager
    def _changing(self, name: str) -> Iterator[Connection]:
        number = shard_of_name(name)
        # Also first, so that nothing changes while Redis is away, and its counts can be trusted.
        self._shards.publish(number, _PUBLISH_SECONDS)
        with self._database.writing() as connection:
            lock_shard(connection, number)
            yield connection
        try:
            self._shards.publish(number, _PUBLISH_SECONDS)
        except Unavailable as error:
            raise unavailable(f"The change is saved, and holds once Redis has it: {error}.") from error

    def _require_no_trials(self, connection: Connection, experiment: Experiment, refusal: Problem) -> None:
        """Suspends the experiment, so that no trial slips in between this check and the change."""
        if totals.read(connection, experiment).counts.trials.any():
            raise refusal
        if not loading.suspend(self._store, experiment, only_if_no_trials=True):
            raise refusal
