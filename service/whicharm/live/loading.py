"""Loads an experiment's state from SQL into Redis. Callers hold the shard's SQL lock."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct

from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.snapshot import Snapshot
from whicharm.live import keys
from whicharm.live.calls import Argument, pages
from whicharm.live.store import Store, Unavailable
from whicharm.model.experiment import Experiment, new_token
from whicharm.stats.sums import Counts, Extremes

Stage = Literal["rewards", "users", "draws", "counts"]


class Load(Struct, frozen=True, array_like=True):
    """The progress of copying an experiment's state to Redis. Kept in Redis, so that any node can resume."""

    generation: int
    stage: Stage
    after: tuple[int, int]  # the position of the last trial loaded in this stage
    # None in a full reload, during which the experiment does not serve. After a metric is changed it serves,
    # but trials decided up to this time take no reward until their marks and sums load.
    reopened_ms: int | None
    widened: tuple[int, ...]  # the positions of the metrics whose marks and sums are being loaded


class Page(Struct):
    """Entries to add to the Redis keys of these names (see `ExperimentKeys`). Sets ignore the values."""

    users: dict[bytes, bytes] = {}
    marks: dict[bytes, int] = {}
    sums: dict[bytes, float] = {}
    exposed: dict[bytes, str] = {}
    draws: dict[bytes, bytes] = {}


class Limits(Struct):
    """What a narrowed metric will allow. An end of its range that does not move in is infinite."""

    low: float
    high: float
    window_ms: int
    delivery_ms: int
    until_ms: int  # when these lapse, in case the change is neither published nor withdrawn


def set_limits(store: Store, experiment: Experiment, by_position: dict[int, Limits]) -> None:
    """Has Redis answer 503 to rewards beyond their metric's limits, until a definition is next published."""
    counts_key = keys.of_experiment(experiment.id).counts
    if by_position:
        store.command("HSET", counts_key, "narrowing", msgspec.msgpack.encode(by_position))
    else:
        store.command("HDEL", counts_key, "narrowing")


def suspend(store: Store, experiment: Experiment, *, only_if_no_trials: bool = False) -> bool:
    """Stops an experiment's decisions and rewards until it is loaded again. Returns whether it did so.

    With `only_if_no_trials`, it does nothing if Redis has a trial or a waiting deferred decision.
    """
    shard, own = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
    script_keys = (shard.status, shard.stamps, shard.loads, own.counts, own.draws)
    arguments: dict[str, Argument] = {
        "name": experiment.name,
        "experiment_id": experiment.id,
        "only_if_no_trials": int(only_if_no_trials),
    }
    return bool(store.run("suspend", script_keys, arguments))


def publish(store: Store, experiment: Experiment, before: Load | None, after: Load | None) -> None:
    """Puts the definition in force, and advances its load from `before` to `after`."""
    arguments: dict[str, Argument] = {
        "name": experiment.name,
        "stamp": experiment.stamp,
        "experiment": msgspec.json.encode(experiment),
        "is_archived": int(experiment.definition.state == "archived"),
    }
    _step(store, "publish", experiment, before, after, arguments)


def begin(store: Store, experiment: Experiment, before: Load | None, after: Load) -> None:
    """Starts a reload by emptying the keys of an experiment that is not serving."""
    store.command("UNLINK", *keys.of_experiment(experiment.id))
    add(store, experiment, before, after, Page())


def add(store: Store, experiment: Experiment, before: Load | None, after: Load | None, page: Page) -> None:
    """Writes the page to Redis, and then advances the load from `before` to `after` (None for no load)."""
    for part, items in msgspec.structs.asdict(page).items():
        for words in pages(list(chain.from_iterable(items.items()))):
            _step(store, "load", experiment, before, before, {"part": part}, words)
    _step(store, "load", experiment, before, after, {"part": ""})


def set_counts(store: Store, experiment: Experiment, counts: Counts) -> None:
    # A new revision, so that no worker mistakes its old epoch for current.
    counts_key = keys.of_experiment(experiment.id).counts
    fields: list[Argument] = ["revision", new_token()]
    fields += chain.from_iterable(keys.encode_counts(experiment, counts).items())
    for words in pages(fields):
        store.command("HSET", counts_key, *words)


def drop_retired_counts(store: Store, experiment: Experiment) -> None:
    """Deletes the retired variants' counts, which workers would read at every epoch.

    A reward for one of their trials writes its variant's fields again, until the next change.
    """
    counts_key = keys.of_experiment(experiment.id).counts
    for fields in pages(keys.retired_fields(experiment, store.command("HKEYS", counts_key))):
        store.command("HDEL", counts_key, *fields)


def forget_exposures(store: Store, experiment: Experiment, nonces: Sequence[int]) -> None:
    """Forgets that these decisions were exposed. They have expired, so they cannot be exposed again."""
    for members in pages([nonce.to_bytes(8) for nonce in nonces]):
        store.command("SREM", keys.of_experiment(experiment.id).exposed, *members)


def set_extremes(store: Store, experiment: Experiment, extremes: Extremes, *, only_outwards: bool) -> None:
    """Sets the main metric's extremes. With `only_outwards`, Redis keeps any that lies further out."""
    seen = [float(each) for each in extremes] if extremes.lowest <= extremes.highest else []
    counts_key = keys.of_experiment(experiment.id).counts
    store.run("set_extremes", (counts_key,), {"only_outwards": int(only_outwards)}, seen)


def set_snapshot(store: Store, experiment: Experiment, snapshot: Snapshot) -> None:
    _set_learned(store, experiment, "advice", msgspec.msgpack.encode(snapshot))


def set_model(store: Store, experiment: Experiment, model: FittedModel | None) -> None:
    _set_learned(store, experiment, "model", msgspec.msgpack.encode(model) if model else b"")


def correct(store: Store, experiment: Experiment, held: Counts, wanted: Counts) -> None:
    """Moves Redis's counts from `held` to `wanted`, and keeps what has been counted since it held those."""
    old, new = keys.encode_counts(experiment, held), keys.encode_counts(experiment, wanted)
    changed = (field for field in old | new if old.get(field) != new.get(field))
    items = [word for field in changed for word in (field, old.get(field, b"0"), new.get(field, b"0"))]
    for words in pages(items):
        store.run("correct", (keys.of_experiment(experiment.id).counts,), {}, words)


def _set_learned(store: Store, experiment: Experiment, field: str, value: bytes) -> None:
    store.run("set_learned", (keys.of_experiment(experiment.id).counts,), {"field": field, "value": value})


def _step(
    store: Store,
    script: str,
    experiment: Experiment,
    before: Load | None,
    after: Load | None,
    arguments: dict[str, Argument],
    items: Sequence[Argument] = (),
) -> None:
    """Runs a script that sets the load's progress to `after`. Raises Unavailable unless it was `before`."""
    unmarked = ""
    if after and after.stage == "rewards" and after.reopened_ms is not None:
        marked_through_ms, _ = after.after
        unmarked = " ".join(map(str, (marked_through_ms, after.reopened_ms, *after.widened)))
    arguments |= {
        "experiment_id": experiment.id,
        "before": msgspec.msgpack.encode(before) if before else b"",
        "after": msgspec.msgpack.encode(after) if after else b"",
        "unmarked": unmarked,
        "longest_mark_ms": experiment.longest_mark_ms,
    }
    shard = keys.of_shard(experiment.shard)
    script_keys = shard.status, shard.stamps, shard.experiments, shard.loads
    if not store.run(script, (*script_keys, *keys.of_experiment(experiment.id)), arguments, items):
        raise Unavailable("Redis lost data while it was being loaded")
