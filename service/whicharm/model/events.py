"""What one script call leaves in the stream, for the writer to put into the history.

A worker encodes all that it proposes; the script adds a note of what it made of each item.
"""

import struct

import msgspec
from msgspec import Struct

# The note of a `Trials` event is one of these bytes for each trial.
NEW, SEEN = b"ns"
# The note of a `Rewards` event is, for each reward, one of these bytes and the trial.
# A returning customer is no sign of a cached decision, so a duplicate by user is told apart.
COUNTED, DUPLICATE, DUPLICATE_BY_USER, LATE, NOT_ENROLLED = b"cdrlu"
REWARD_NOTE = struct.Struct(">BHBqq")


class Allocation(Struct, array_like=True, frozen=True):
    id: int
    probabilities: bytes  # a little-endian double for each variant; NaN where not on offer


class Trials(Struct, array_like=True, tag=1):
    experiment_id: int
    allocation: Allocation
    assignments: bytes
    user_ids: list[str | None]


class Rewards(Struct, array_like=True, tag=2):
    experiment_id: int
    rewarded_at_ms: int
    rewards: list[float]


class Erasure(Struct, array_like=True, tag=3):
    user_id: str


Event = Trials | Rewards | Erasure


class Entry(Struct):
    cursor: str  # the stream's id and a random token: ids alone can repeat after a failover
    event: bytes
    note: bytes


encode = msgspec.msgpack.Encoder().encode
decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
