"""Converts a shard that an earlier release left in Redis. No other code knows the earlier formats.

Every step may be repeated, or run by several nodes at once. The last one sets the shard's format, and until
then the scripts that read the shard refuse to. Converting a value that is already current changes nothing.
"""

import msgspec
from msgspec import Raw, Struct

from whicharm.live import keys
from whicharm.live.calls import MAX_ARGUMENTS, Argument
from whicharm.live.shards import Shard, Status
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.metric import TIE

OLD_FORMATS = ("1", "2")

_BYTES_AT_ONCE = 500_000
_ENTRIES_AT_ONCE = MAX_ARGUMENTS // 2
_NO_PREFERENCE = -1


class _OldTrials(Struct, array_like=True, tag=1):
    experiment_id: int
    allocations: dict[int, bytes]
    allocation_ids: list[int]
    assignments: bytes
    user_ids: list[str | None]
    contexts: list[tuple[str, bytes]] = []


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


def upgrade(store: Store, shard: Shard) -> None:
    """Converts the shard's definitions and waiting events, if they may be in an earlier format."""
    shard_keys = keys.of_shard(shard.number)
    status = shard.peek()
    # A shard that was closed for a rebuild has data but no format.
    may_be_old = not status.format and store.command("EXISTS", shard_keys.events, shard_keys.experiments)
    if not (status.format in OLD_FORMATS or may_be_old) or shard.is_foreign(status):
        return
    for experiment_id in store.command("HKEYS", shard_keys.experiments):
        record = store.command("HGET", shard_keys.experiments, experiment_id)
        converted = record and _experiment(record)
        if converted != record:
            replacement = {"experiment_id": experiment_id, "experiment": converted}
            store.run("upgrade_experiment", (shard_keys.status, shard_keys.experiments), replacement)
    while status.format in ("", *OLD_FORMATS):
        try:
            _convert_page(store, shard, status)
        except Unavailable as error:
            if not str(error).startswith("REWOUND"):  # which means that another node was faster
                raise
        status = shard.peek()


def _convert_page(store: Store, shard: Shard, status: Status) -> None:
    """Converts the first events in the stream. If they are the last too, the shard gets the new format."""
    entries, is_all = shard.read(_BYTES_AT_ONCE, status.cursor, b"+", status.format)
    page = entries[:_ENTRIES_AT_ONCE]
    arguments: dict[str, Argument] = {
        "old_format": status.format or OLD_FORMATS[0],
        "is_last_page": int(is_all and page == entries),
    }
    items = [field for entry in page for field in (entry.cursor, _event(entry.event))]
    shard_keys = keys.of_shard(shard.number)
    script_keys = shard_keys.status, shard_keys.events, shard_keys.upgraded_events
    store.run("upgrade_events", script_keys, arguments, items)


def _experiment(record: bytes) -> bytes:
    """Gives `public: true` to an experiment from before that field, since public keys could reach it."""
    experiment = msgspec.json.decode(record, type=dict[str, Raw])
    definition = msgspec.json.decode(experiment["definition"], type=dict[str, Raw])
    if msgspec.json.decode(definition.get("public", b"null")) is not None:
        return record
    return msgspec.json.encode(experiment | {"definition": definition | {"public": True}})


def _event(encoded: bytes) -> bytes:
    """Returns an event in the current form."""
    try:
        old = msgspec.msgpack.decode(encoded, type=_OldTrials | _OldRewards | _OldErasure)
    except msgspec.DecodeError:
        return encoded  # it is current already, or else the writer will set it aside
    if isinstance(old, _OldErasure):
        return events.encode(events.Erasure([old.user_id]))
    if isinstance(old, _OldTrials):
        return events.encode(old)
    new = events.Rewards(
        old.experiment_id, old.rewarded_at_ms, [*old.rewards], old.event_ids, old.metric, old.ignored, {}
    )
    for place, answer in enumerate(old.rewards if old.are_preferences else ()):
        if answer == _NO_PREFERENCE:
            new.rewards[place] = TIE
        else:
            new.rewards[place] = None
            new.preferred[place] = int(answer)
    return events.encode(new)
