"""Puts what the history knows of an experiment into Redis. Callers hold the shard's SQL lock."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import NamedTuple

import msgspec

from whicharm.live import counts as redis_counts
from whicharm.live import keys
from whicharm.live.calls import Argument
from whicharm.live.store import Store, Unavailable
from whicharm.model.advice import Advice
from whicharm.model.counts import Counts
from whicharm.model.experiment import Experiment, new_token


class Page(NamedTuple):
    users: dict[bytes, bytes]
    marks: dict[bytes, int]
    sums: dict[bytes, float]


def suspend(store: Store, experiment: Experiment, *, only_if_no_trials: bool = False) -> bool:
    shard = keys.of_shard(experiment.shard)
    script_keys = (shard.status, shard.stamps, keys.of_experiment(experiment.id).counts)
    return bool(store.run("suspend", script_keys, (experiment.name, int(only_if_no_trials))))


def publish(store: Store, experiment: Experiment, *load: Argument) -> None:
    shard, own = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
    record, state = msgspec.json.encode(experiment), experiment.definition.state
    arguments = (experiment.name, experiment.stamp, experiment.id, record, state, *load)
    if not store.run("publish", (shard.stamps, shard.experiments, *own), arguments):
        raise Unavailable("Redis lost data while it was being loaded")


def advise(store: Store, experiment: Experiment, advice: Advice) -> None:
    store.run("advise", (keys.of_experiment(experiment.id).counts,), (msgspec.msgpack.encode(advice),))


def correct(store: Store, experiment: Experiment, held: Counts, wanted: Counts) -> None:
    """By the difference, since Redis goes on counting meanwhile."""
    difference = Counts(*(right - wrong for right, wrong in zip(astuple(wanted), astuple(held), strict=True)))
    store.run("correct", (keys.of_experiment(experiment.id).counts,), redis_counts.encode(difference))


def load(store: Store, experiment: Experiment, counts: Counts, advice: Advice, pages: Iterable[Page]) -> None:
    """Replaces the state of an experiment that is not serving, and then lets it serve."""
    own, token, total_users = keys.of_experiment(experiment.id), new_token(), 0
    store.command("UNLINK", *own)
    # A fresh revision, so that no worker takes its old epoch for current.
    store.command("HSET", own.counts, "load", token, "revision", token, *redis_counts.encode(counts))
    advise(store, experiment, advice)
    for users, marks, sums in pages:
        if users:
            store.command("HSET", own.users, *(word for pair in users.items() for word in pair))
            total_users += len(users)
        if marks:
            store.command("ZADD", own.marks, *(word for mark, at in marks.items() for word in (at, mark)))
            store.command("PEXPIRE", own.marks, experiment.mark_ms)
        if sums:
            store.command("HSET", own.sums, *(word for pair in sums.items() for word in pair))
            store.command("PEXPIRE", own.sums, experiment.mark_ms)
    publish(store, experiment, token, total_users)
