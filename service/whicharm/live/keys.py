"""Every Redis key, and the fields that hold counts. All keys of a shard share one hash tag."""

import itertools
import struct
from collections.abc import Iterable
from enum import Enum, unique
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from whicharm.model.experiment import SHARDS, Experiment, shard_of_id
from whicharm.model.ids import EVENT_HASH_BYTES, event_hash
from whicharm.model.metric import Metric
from whicharm.policies import Floats
from whicharm.stats.sums import Counts, Extremes

# The version of Redis's layout and events. Each shard records it, and `upgrading.py` converts earlier ones.
FORMAT = "6"

REDIS_ID = b"whicharm:redis-id"
WAKE = b"whicharm:wake"  # list: pushing an item wakes a resting writer
KEYRING = b"whicharm:keyring"  # hash: version, keyring (JSON), signature
REVOKED_KEYS = b"whicharm:revoked_keys"  # set of their digests

REWARD_COUNT_SUFFIX = b"#"

_FIELD = struct.Struct(">cHB")  # a Count, a variant's id and a stratum


@unique
class Count(bytes, Enum):
    """The first byte of a field's name in the Redis hash `counts`. Ordered like the fields of `Counts`."""

    TRIALS = b"T"
    REWARDED = b"R"
    TOTAL = b"S"
    SQUARES = b"Q"
    EVENTS = b"E"
    PRODUCTS = b"P"
    EVENT_SQUARES = b"F"


@unique
class Role(bytes, Enum):
    """The first byte of an id's entry in the hash `links`."""

    ACCOUNT = b"a"
    DEVICE = b"d"
    PLACEHOLDER = b"p"  # an account that has had too many devices


class ShardKeys(NamedTuple):
    status: bytes  # hash: installation, format, cursor, revision, ready, primary
    stamps: bytes  # hash: name to stamp, which is empty while the experiment is suspended
    experiments: bytes  # hash: id to the experiment as JSON
    events: bytes  # stream
    loads: bytes  # hash: id to how far the experiment's load has come
    receipts: bytes  # sorted set: the cursors of claims that SQL has just committed
    has_links: bytes  # exists from before the installation's first link
    links: bytes  # hash, only in the links' shard: `_links.lua` describes it


class ExperimentKeys(NamedTuple):
    counts: bytes  # hash: trials, advice (the snapshot), model, revision, lowest, highest, and each `_FIELD`
    users: bytes  # hash: user hash to assignment
    marks: bytes  # sorted set: a `mark_owner` and an `event_mark`, by when they may be forgotten
    # hash: `mark_owner` to its rewards' sum, and with REWARD_COUNT_SUFFIX to their number. A mean caps each.
    sums: bytes
    exposed: bytes  # set: the nonces of the deferred decisions that are trials
    draws: bytes  # hash: user hash to a deferred decision that waits
    draw_order: bytes  # sorted set, by bytes: the time, nonce and user hash of each item in `draws`
    aliases: bytes  # sorted set: pairs of ids of the latest linked people; `_aliases.lua` describes it


@cache
def _prefix(shard: int) -> str:
    """Returns a shard's key prefix, with a hash tag that spreads the shards evenly over a Cluster's slots."""
    tags = (f"{shard}.{attempt}" for attempt in itertools.count())
    part = shard % SHARDS
    tag = next(tag for tag in tags if key_slot(tag.encode()) * SHARDS // REDIS_CLUSTER_HASH_SLOTS == part)
    return f"whicharm:{{{tag}}}:"


@cache
def of_shard(shard: int) -> ShardKeys:
    return ShardKeys(*(f"{_prefix(shard)}{name}".encode() for name in ShardKeys._fields))


@lru_cache(maxsize=16_384)
def of_experiment(experiment_id: int) -> ExperimentKeys:
    prefix = f"{_prefix(shard_of_id(experiment_id))}{experiment_id}:"
    return ExperimentKeys(*(f"{prefix}{name}".encode() for name in ExperimentKeys._fields))


def tombstone(experiment_id: int) -> bytes:
    """Returns the key that exists for a while after the experiment is deleted."""
    return f"{_prefix(shard_of_id(experiment_id))}{experiment_id}:deleted".encode()


def mark_owner(nonce: int, metric: int) -> bytes:
    """Returns the prefix of a trial's entries in `marks` and `sums`. `metric` is the metric's position."""
    return nonce.to_bytes(8) + (bytes([metric]) if metric else b"")


def event_mark(metric: Metric, event_id: str) -> bytes:
    """Returns the end of a reward's mark. It is empty only if the metric keeps nothing in `sums`."""
    return (event_hash(event_id) or bytes(EVENT_HASH_BYTES)) if metric.adds_up else b""


def decode_counts(experiment: Experiment, fields: dict[bytes, bytes]) -> Counts:
    """Returns the counts in the hash `counts`, by slot. A variant that has no slot is left out."""
    counts = Counts(*np.zeros((len(Count), *experiment.shape)))
    arrays: dict[bytes, Floats] = dict(zip(Count, counts, strict=True))
    slot_of = experiment.roster.slot_of
    for field, value in fields.items():
        if field[:1] in arrays:
            count, variant, stratum = _FIELD.unpack(field)
            # After a restore, Redis can know of more variants and strata until it is reloaded.
            if stratum < len(experiment.strata) and variant in slot_of:
                arrays[count][stratum, slot_of[variant]] = float(value)
    return counts


def retired_fields(experiment: Experiment, fields: Iterable[bytes]) -> list[bytes]:
    """Returns those fields of the hash `counts` that are of retired variants."""
    counts = (field for field in fields if field[:1] in tuple(Count))
    return [field for field in counts if _FIELD.unpack(field)[1] not in experiment.variants]


def decode_extremes(experiment: Experiment, fields: dict[bytes, bytes]) -> Extremes:
    """Returns the main metric's extremes in the hash `counts`."""
    seen = (float(fields[field]) for field in (b"lowest", b"highest") if field in fields)
    return Extremes(*experiment.metric.extremes(seen))


def encode_counts(experiment: Experiment, counts: Counts) -> dict[bytes, bytes]:
    """Returns the nonzero counts and the total of trials, as fields of the hash `counts`."""
    fields = {b"trials": b"%d" % counts.trials.sum()}
    for count, array in zip(Count, counts, strict=True):
        for stratum, slot in np.argwhere(array):
            fields[_FIELD.pack(count, experiment.roster.ids[slot], stratum)] = b"%.17g" % array[stratum, slot]
    return fields


def as_fields(reply: list[bytes]) -> dict[bytes, bytes]:
    """Turns a hash that a script returned as a flat list into a dict."""
    return dict(zip(reply[::2], reply[1::2], strict=True))
