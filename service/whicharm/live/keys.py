"""Every Redis key. All keys of a shard, and so of an experiment, share one hash tag."""

import itertools
from functools import cache, lru_cache
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from whicharm.model.experiment import SHARDS, shard_of_id

# Of all that Redis holds, events included. Each shard records it.
FORMAT = "2"
# Format 2 only adds to format 1, which is read as it is.
READABLE_FORMATS = ("1", FORMAT)

REDIS_ID = b"whicharm:redis-id"
WAKE = b"whicharm:wake"  # list: an item asks a writer to end its rest


class ShardKeys(NamedTuple):
    status: bytes  # hash: installation, format, cursor, revision, ready, primary
    stamps: bytes  # hash: name to stamp, which is empty while the experiment is suspended
    experiments: bytes  # hash: id to the experiment as JSON
    events: bytes  # stream
    loads: bytes  # hash: id to how far the experiment's load has come
    receipts: bytes  # sorted set: the cursors of claims that SQL has just committed


class ExperimentKeys(NamedTuple):
    counts: bytes  # hash: trials, advice, a revision of all else, and each count by letter, variant, segment
    users: bytes  # hash: user hash to assignment
    marks: bytes  # sorted set: the nonces of rewarded trials, by when they may be forgotten
    sums: bytes  # hash: where rewards add up, nonce to the trial's sum, and nonce and `#` to their number


@cache
def _prefix(shard: int) -> str:
    """Picks the tag so that the shards spread evenly over a Cluster's slots."""
    tags = (f"{shard}.{attempt}" for attempt in itertools.count())
    tag = next(tag for tag in tags if key_slot(tag.encode()) * SHARDS // REDIS_CLUSTER_HASH_SLOTS == shard)
    return f"whicharm:{{{tag}}}:"


@cache
def of_shard(shard: int) -> ShardKeys:
    return ShardKeys(*(f"{_prefix(shard)}{name}".encode() for name in ShardKeys._fields))


@lru_cache(maxsize=16_384)
def of_experiment(experiment_id: int) -> ExperimentKeys:
    prefix = f"{_prefix(shard_of_id(experiment_id))}{experiment_id}:"
    return ExperimentKeys(*(f"{prefix}{name}".encode() for name in ExperimentKeys._fields))


def tombstone(experiment_id: int) -> bytes:
    """Exists for a while after the experiment is deleted."""
    return f"{_prefix(shard_of_id(experiment_id))}{experiment_id}:deleted".encode()
