"""Converts what an earlier release left in Redis. No other code knows the earlier formats.

A shard's definitions and counts are rewritten in place, and no worker gets a definition until that is done.
An experiment that held links of its own is loaded again from SQL. Each waiting event is converted as the
writer takes it from the stream.
"""

import struct

import msgspec
from msgspec import Raw, Struct

from whicharm.live import keys
from whicharm.live.calls import Argument
from whicharm.live.loading import Load
from whicharm.live.shards import Shard
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.metric import TIE

OLD_FORMATS = ("1", "2", "3", "4", "5")

_NO_PREFERENCE = -1
_OLD_CHANGE = struct.Struct(">cH37s")  # its code, its item's place, and the assignment
# The codes by which a device, or an account, came to share the other's decision.
_DEVICE_JOINS, _USER_JOINS = (b"v", b"V"), (b"u", b"U")


class _OldRewards(Struct, array_like=True, tag=2):
    experiment_id: int
    rewarded_at_ms: int
    rewards: list[float]
    event_ids: list[str]
    metric: int = 0
    ignored: int = 0
    are_preferences: bool = False  # if so, `rewards` has each preferred variant's id, or _NO_PREFERENCE


class _OldErasure(Struct, array_like=True, tag=3):
    user_id: str


class _OldVisitors(Struct, array_like=True, tag=5):
    experiment_id: int
    ids: list[tuple[str | None, str | None]]  # each item's user and device
    disabled: tuple[int, ...]


def upgrade(shard: Shard) -> None:
    """Converts the shard from any earlier format. Several nodes may run this concurrently."""
    status = shard.peek()
    if status.format not in ("", *OLD_FORMATS) or shard.is_foreign(status):
        return
    script_keys = shard.keys.status, shard.keys.experiments
    records = shard.store.command("HGETALL", shard.keys.experiments)
    for experiment_id, record in records.items():
        if converted := _with_new_fields(record):  # the format stays an old one until all are converted
            shard.store.run(
                "upgrade", script_keys, {"format": status.format or "4"}, (experiment_id, converted)
            )
        experiment = msgspec.json.decode(converted or record, type=Experiment)
        _upgrade_counts(shard, experiment)
        _upgrade_visitors(shard, experiment)
    if status.format or records:  # a shard that was closed for a rebuild has definitions but no format
        shard.store.run("upgrade", script_keys, {"format": keys.FORMAT})


def _upgrade_counts(shard: Shard, experiment: Experiment) -> None:
    worst, best = experiment.metric.ends
    correction = Load(experiment.generation, "counts", (-1, 0), reopened_ms=0, widened=())
    arguments: dict[str, Argument] = {
        "experiment_id": experiment.id,
        "load": msgspec.msgpack.encode(correction),
        "span": experiment.metric.span,
        "missing": -worst / experiment.metric.span,
        "worst": worst,
        "best": best,
    }
    script_keys = shard.keys.status, shard.keys.loads, keys.of_experiment(experiment.id).counts
    shard.store.run("upgrade_counts", script_keys, arguments)


def _upgrade_visitors(shard: Shard, experiment: Experiment) -> None:
    own = keys.of_experiment(experiment.id)
    devices = own.users.removesuffix(b"users") + b"devices"
    script_keys = shard.keys.status, shard.keys.stamps, shard.keys.loads, devices, own.draws, own.draw_order
    shard.store.run(
        "upgrade_visitors", script_keys, {"name": experiment.name, "experiment_id": experiment.id}
    )


def decode(entry: events.Entry) -> list[tuple[events.Event, bytes]]:
    """Returns an entry's event with its note. One in an earlier form is converted, and may become two."""
    try:
        return [(events.decoder.decode(entry.event), entry.note)]
    except msgspec.ValidationError:
        old = msgspec.msgpack.decode(entry.event, type=_OldRewards | _OldErasure | _OldVisitors)
    if isinstance(old, _OldVisitors):
        return _without_joins(old, entry.note)
    return [(events.Erasure([old.user_id]) if isinstance(old, _OldErasure) else _rewards(old), entry.note)]


def _without_joins(old: _OldVisitors, note: bytes) -> list[tuple[events.Event, bytes]]:
    """Splits off the changes that linked two ids, as a `Links` event."""
    changes = list(_OLD_CHANGE.iter_unpack(note))
    kept = b"".join(_OLD_CHANGE.pack(*each) for each in changes if each[0] not in _DEVICE_JOINS + _USER_JOINS)
    joined = (old.ids[place] for code, place, _ in changes if code in _DEVICE_JOINS)
    pairs = [(user, device) for user, device in joined if user and device]
    return [
        (events.Visitors(old.experiment_id, [user for user, _ in old.ids], old.disabled), kept),
        (events.Links(pairs), bytes([events.LinkStatus.NEW] * len(pairs))),
    ]


def _rewards(old: _OldRewards) -> events.Rewards:
    new = events.Rewards(
        old.experiment_id, old.rewarded_at_ms, [*old.rewards], old.event_ids, old.metric, old.ignored, {}
    )
    for place, answer in enumerate(old.rewards if old.are_preferences else ()):
        if answer == _NO_PREFERENCE:
            new.rewards[place] = TIE
        else:
            new.rewards[place] = None
            new.preferred[place] = int(answer)
    return new


def _with_new_fields(record: bytes) -> bytes | None:
    """Returns an experiment's JSON with the fields that earlier formats lacked, or None if it has them."""
    experiment = msgspec.json.decode(record, type=dict[str, Raw])
    definition = msgspec.json.decode(experiment["definition"], type=dict[str, Raw])
    added: dict[str, object] = {}
    if msgspec.json.decode(definition.get("public", b"null")) is None:
        added["public"] = True
    if "control" not in definition:
        added["control"] = msgspec.json.decode(definition["variants"], type=list[dict[str, Raw]])[0]["name"]
        window = msgspec.json.decode(definition["window_seconds"])
        added["metrics"] = [
            metric | {"follows_window": metric["window_seconds"] == window}
            for metric in msgspec.json.decode(definition.get("metrics", b"[]"))
        ]
    return msgspec.json.encode(experiment | {"definition": definition | added}) if added else None
