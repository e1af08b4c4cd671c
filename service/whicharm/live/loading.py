"""Loads an experiment's state from SQL into Redis. Callers hold the shard's SQL lock."""

from itertools import chain
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.snapshot import Snapshot
from whicharm.live import keys
from whicharm.live.calls import Argument, pages
from whicharm.live.store import Store, Unavailable
from whicharm.model.experiment import Experiment, new_token
from whicharm.stats.sums import Counts

Stage = Literal["rewards", "users", "links", "draws", "counts"]


class Load(Struct, frozen=True, array_like=True):
    """How far the loading of an experiment has come. Redis keeps it, so that any node can go on."""

    generation: int
    stage: Stage
    after: tuple[int, int]  # the last trial loaded in this stage
    # None in a full reload, during which the experiment does not serve. After a widening it serves, but
    # trials decided up to this time (whose old window had closed) take no reward until their marks load.
    reopened_ms: int | None = None
    widened: tuple[int, ...] = (0,)  # the positions of the metrics that this concerns


class Page(Struct):
    """Items for the experiment's keys of these names. A set's have no value."""

    users: dict[bytes, bytes] = {}
    marks: dict[bytes, int] = {}
    sums: dict[bytes, float] = {}
    devices: dict[bytes, str] = {}
    exposed: dict[bytes, str] = {}
    draws: dict[bytes, bytes] = {}


def suspend(store: Store, experiment: Experiment, *, only_if_no_trials: bool = False) -> bool:
    shard, own = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
    script_keys = (shard.status, shard.stamps, shard.loads, own.counts, own.draws)
    return bool(store.run("suspend", script_keys, (experiment.name, experiment.id, int(only_if_no_trials))))


def publish(store: Store, experiment: Experiment, before: Load | None, after: Load | None) -> None:
    """Puts the definition in force, and advances its load from `before` to `after`."""
    record, state = msgspec.json.encode(experiment), experiment.definition.state
    _run(store, "publish", experiment, before, after, experiment.name, experiment.stamp, record, state)


def begin(store: Store, experiment: Experiment, before: Load | None, after: Load) -> None:
    """Starts a reload by emptying the keys of an experiment that is not serving."""
    store.command("UNLINK", *keys.of_experiment(experiment.id))
    add(store, experiment, before, after, Page())


def add(store: Store, experiment: Experiment, before: Load | None, after: Load | None, page: Page) -> None:
    """Loads the page, and then advances the load from `before` to `after`."""
    for part, items in msgspec.structs.asdict(page).items():
        for words in pages(list(chain.from_iterable(items.items()))):
            _run(store, "load", experiment, before, before, part, *words)
    _run(store, "load", experiment, before, after)


def set_counts(store: Store, experiment: Experiment, counts: Counts) -> None:
    # A new revision, so that no worker mistakes its old epoch for current.
    counts_key = keys.of_experiment(experiment.id).counts
    fields: list[Argument] = ["revision", new_token(), *keys.encode_counts(counts)]
    for words in pages(fields):
        store.command("HSET", counts_key, *words)


def set_snapshot(store: Store, experiment: Experiment, snapshot: Snapshot) -> None:
    counts_key = keys.of_experiment(experiment.id).counts
    store.run("set_snapshot", (counts_key,), ("advice", msgspec.msgpack.encode(snapshot)))


def set_model(store: Store, experiment: Experiment, model: FittedModel | None) -> None:
    encoded = msgspec.msgpack.encode(model) if model else b""
    store.run("set_snapshot", (keys.of_experiment(experiment.id).counts,), ("model", encoded))


def correct(store: Store, experiment: Experiment, held: Counts, wanted: Counts) -> None:
    """Adds `wanted - held` to the counts. Overwriting them would lose what Redis counted meanwhile."""
    difference = Counts(*np.subtract(wanted, held))
    for words in pages(keys.encode_counts(difference)):
        store.run("correct", (keys.of_experiment(experiment.id).counts,), words)


def _run(
    store: Store,
    script: str,
    experiment: Experiment,
    before: Load | None,
    after: Load | None,
    *rest: Argument,
) -> None:
    """Runs a loading script. Raises Unavailable unless the load's progress in Redis equals `before`."""
    shard = keys.of_shard(experiment.shard)
    script_keys = shard.status, shard.stamps, shard.experiments, shard.loads
    loads = (b"" if load is None else msgspec.msgpack.encode(load) for load in (before, after))
    awaits_marks = after and after.stage == "rewards" and after.reopened_ms is not None
    unmarked = (
        " ".join(map(str, (after.after[0], after.reopened_ms, *after.widened)))
        if after and awaits_marks
        else ""
    )
    arguments = experiment.id, *loads, unmarked, experiment.longest_mark_ms, *rest
    if not store.run(script, (*script_keys, *keys.of_experiment(experiment.id)), arguments):
        raise Unavailable("Redis lost data while it was being loaded")
