"""Creates, changes and deletes experiments. Each change is in SQL, then Redis, before its call returns."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from whicharm.admin.narrowing import check_narrowing, keeping_misfits_out
from whicharm.admin.recounts import check_recounts
from whicharm.history import experiments, people, progress, retired
from whicharm.history.changes import Author
from whicharm.history.database import OUTAGES, Connection, Database
from whicharm.history.shards import lock_shard
from whicharm.live import keys, links, loading
from whicharm.live.choosing import decision
from whicharm.live.store import Store, Unavailable
from whicharm.model import amendments, validation
from whicharm.model.access import Caller, Scope
from whicharm.model.clock import Clock, in_minutes
from whicharm.model.definition import (
    LAYER_DECIMALS,
    Definition,
    Name,
    check_missing_rewards,
    define,
    same_definition,
)
from whicharm.model.experiment import Experiment, new_id, new_token, shard_of_name
from whicharm.model.ids import Signer
from whicharm.model.names import check_new_names
from whicharm.model.overrides import as_after_erasures, check_overrides
from whicharm.model.requests import Decision
from whicharm.model.trial import Assignment
from whicharm.problems import Problem, changed, invalid, unavailable
from whicharm.writer import amending
from whicharm.writer.jobs.runner import JobRunner
from whicharm.writer.shards import SLICE_SECONDS, Shards

# Well within the minute that a proxy usually waits.
_PATIENCE_SECONDS = 20

# The ETags of an If-Match header: a change is made only if the experiment has one of them. None allows any.
Seen = Collection[str] | None


class Applied(Struct):
    action: Literal["created", "updated", "unchanged"]
    before: Definition | None
    after: Definition


class _Named(Struct):
    name: Name


class Admin:
    """Changes experiments, within the caller's scope. A `dry_run` makes every check, and stores nothing."""

    def __init__(
        self, database: Database, store: Store, shards: Shards, jobs: JobRunner, signer: Signer, clock: Clock
    ) -> None:
        self._database = database
        self._store = store
        self._shards = shards
        self._jobs = jobs
        self._signer = signer
        self._clock = clock

    def create(self, body: Any, caller: Caller, dry_run: bool = False) -> tuple[Definition, bool]:
        """Creates an experiment unless it exists. Returns the definition in force, and whether it is new.

        If it exists, raises a 409 unless the body matches its current or its original definition.
        """
        definition = define(body)
        with self._changing(definition.name, caller) as (connection, old):
            if old is None:
                return self._add(connection, definition, body, caller, dry_run), True
            known = (old.definition, experiments.original(connection, old))
            names_control = body.get("control") is not None
            erased = experiments.erased_overrides(connection, old)
            for other in known:
                submitted = as_after_erasures(definition, other, erased)
                if same_definition(submitted, other, names_control=names_control):
                    return old.definition, False
            detail = f"{definition.name!r} exists with another definition. PATCH it, or pick a new name."
            raise Problem(409, "name_taken", detail, "name")

    def update(
        self, name: str, patch: Any, caller: Caller, seen: Seen = None, dry_run: bool = False
    ) -> Experiment:
        with self._changing(name, caller, seen) as (connection, _):
            self._amend(connection, experiments.get(connection, name), patch, caller, dry_run)
            return experiments.get(connection, name)

    def apply(self, body: Any, caller: Caller, dry_run: bool, seen: Seen = None) -> Applied:
        """Creates the experiment, or makes it match the fields that the body names."""
        name = validation.convert(body, _Named).name
        with self._changing(name, caller, seen) as (connection, old):
            if old is None:
                return Applied("created", None, self._add(connection, define(body), body, caller, dry_run))
            patch = amendments.patch_to_match(old, body, partial(retired.named, connection, old))
            definition = self._amend(connection, old, patch, caller, dry_run)
        return Applied("unchanged" if definition == old.definition else "updated", old.definition, definition)

    def delete(self, name: str, caller: Caller, seen: Seen = None) -> None:
        with self._changing(name, caller, seen) as (connection, _):
            experiment = experiments.get(connection, name)
            if experiment.definition.state != "archived":
                detail = 'The experiment has trials. Archive it first: PATCH {"state": "archived"}.'
                self._require_no_trials(connection, experiment, Problem(409, "has_trials", detail))
            experiments.remove(connection, experiment, self._clock(), Author(caller))

    def decision_of(self, name: str, user_id: str) -> Decision:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            trial = None if "\0" in user_id else people.trial_of(connection, experiment, user_id)
            pruned_ms = progress.read(connection, experiment).pruned_through_ms
        if trial is None and pruned_ms and experiment.definition.state == "archived":
            detail = f"This user has no trial after {in_minutes(pruned_ms)}. Earlier ones have been pruned."
            raise Problem(404, "not_enrolled", detail, "user_id")
        assignment = trial.assignment if trial else self._held_in_redis(experiment, user_id)
        rival = experiment.rival(assignment.variant, assignment.stratum)
        shown = [assignment.variant] if rival is None else [assignment.variant, rival]
        with self._database.reading() as connection:
            gone = retired.with_ids(connection, experiment, shown)
        return decision(experiment, self._signer, assignment, "sticky", gone)

    def _held_in_redis(self, experiment: Experiment, user_id: str) -> Assignment:
        """Returns a user's assignment from Redis, which knows of it before the history does."""
        users = keys.of_experiment(experiment.id).users
        ids = links.hashes_of(self._store, self._signer.user_hash(user_id))
        held = next(filter(None, self._store.command("HMGET", users, *ids)), None)
        if held is None:
            raise Problem(404, "not_enrolled", "This user has no trial in this experiment.", "user_id")
        return Assignment.decode(held)

    def _add(
        self, connection: Connection, definition: Definition, body: Any, caller: Caller, dry_run: bool
    ) -> Definition:
        """Checks the new experiment that `body` defined, and stores it unless this is a dry run."""
        if definition.state == "archived":
            raise invalid("state", "cannot start as archived.")
        amendments.check_end(definition, self._clock())
        check_new_names(definition)
        check_overrides(definition)
        check_missing_rewards(definition, body, None)
        _check_layer(connection, definition, caller.scope)
        if not dry_run:
            experiment = Experiment(
                id=new_id(definition.name),
                generation=new_token(),
                version=new_token(),
                definition=definition,
                state_since_ms=self._clock(),
                metrics_since_ms=(0,) * len(definition.metrics),
            )
            experiments.add(connection, experiment, Author(caller))
        return definition

    def _amend(
        self, connection: Connection, old: Experiment, patch: Any, caller: Caller, dry_run: bool
    ) -> Definition:
        """Checks a patch, and stores the patched definition unless this is a dry run."""
        now_ms = self._clock()
        definition = amendments.amend(old, patch, now_ms)
        if not amendments.differences(old.definition, definition):
            return old.definition
        if definition.layer != old.definition.layer:
            _check_layer(connection, definition, caller.scope)
        objection = amendments.objection(old.definition, definition)
        if objection and progress.read(connection, old).trials:
            raise objection
        check_missing_rewards(definition, patch, old.definition)
        check_recounts(connection, old, definition)
        shard = self._shards.live[old.shard]
        if dry_run:
            check_narrowing(connection, shard, old, definition)
            return definition
        with keeping_misfits_out(self._store, old, definition, now_ms):
            check_narrowing(connection, shard, old, definition)
            if objection:
                self._require_no_trials(connection, old, objection)
            amending.amend(connection, old, definition, now_ms, Author(caller))
        return definition

    def _finish_jobs(self, experiment: Experiment) -> None:
        """Runs the experiment's due jobs and Redis loads for up to 20 s. The writer finishes what is left."""
        deadline, number, complete_at_ms = time.monotonic() + _PATIENCE_SECONDS, experiment.shard, 0
        with suppress(Unavailable, *OUTAGES):  # the change is in force all the same
            while time.monotonic() < deadline:
                has_more = self._jobs.run(number, complete_at_ms, lock_shard, only=experiment.id)
                step = self._shards.step(number, lock_shard, load=True, only=experiment.name)
                assert step
                if complete_at_ms and not has_more and not step.can_load_more:
                    return
                # Keep the first time: under steady traffic, a moving one would always leave work due.
                complete_at_ms = complete_at_ms or step.complete_at_ms or 0
                time.sleep(SLICE_SECONDS)  # gives this process's decisions a turn

    @contextmanager
    def _changing(
        self, name: str, caller: Caller, seen: Seen = None
    ) -> Iterator[tuple[Connection, Experiment | None]]:
        """Yields a transaction that holds the shard's lock, and the experiment if it exists.

        Afterwards, publishes the experiment to Redis, and runs any recount or purge that the change needs.
        """
        caller.scope.require(name, "name")
        # Publish beforehand too, so that no change is made while Redis is down or its counts are stale.
        self._shards.publish(name, _PATIENCE_SECONDS)
        with self._database.writing() as connection:
            lock_shard(connection, shard_of_name(name))
            old = experiments.find(connection, name)
            if seen is not None and (old is None or old.etag not in seen):
                raise changed()
            yield connection, old
            new = experiments.find(connection, name)
        try:
            self._shards.publish(name, _PATIENCE_SECONDS)
        except Unavailable as error:
            raise unavailable(f"The change is saved, and holds once Redis has it: {error}.") from error
        if old and (new is None or new.generation != old.generation):
            self._finish_jobs(old)

    def _require_no_trials(self, connection: Connection, experiment: Experiment, refusal: Problem) -> None:
        """Raises `refusal` if the experiment has trials or waiting deferred decisions. Else suspends it."""
        has_trials = progress.read(connection, experiment).trials > 0
        if has_trials or not loading.suspend(self._store, experiment, only_if_no_trials=True):
            raise refusal


def _check_layer(connection: Connection, definition: Definition, scope: Scope) -> None:
    if (layer := definition.layer) is None:
        return
    for other in experiments.lock_layer(connection, layer.name):
        held = other.definition.layer
        if held and other.name != definition.name and held.start < layer.end and layer.start < held.end:
            if not scope.has(other.name):
                fact = f"An experiment outside this key's scope holds some of that range of {layer.name!r}."
                raise Problem(409, "layer_overlap", f"{fact} Ask an admin which range is free.", "layer")
            start, end = (f"{each:.{LAYER_DECIMALS}g}" for each in (held.start, held.end))
            fact = f"{other.name!r} holds {start} to {end} of the layer {layer.name!r}."
            raise Problem(409, "layer_overlap", f"{fact} Pick a range outside that, or archive it.", "layer")
