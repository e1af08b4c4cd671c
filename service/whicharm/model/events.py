"""What one script call leaves in the stream, for the writer to put into the history.

A worker encodes all that it proposes; the script adds a note of what it made of each item.
"""

import struct

import msgspec
from msgspec import Struct

# The note of a `Trials` event is one of these bytes for each trial.
NEW, SEEN = b"ns"
# The note of a `Rewards` event is, for each reward, one of these bytes and the trial.
# A duplicate by user or event id is no sign of a cached decision, so it is told apart as a repeat.
COUNTED, DUPLICATE, REPEAT, LATE, EARLY, NOT_ENROLLED, TOO_MANY, WIDENING = b"cdrleumw"
REWARD_NOTE = struct.Struct(">BHBqq")


class Trials(Struct, array_like=True, tag=1):
    experiment_id: int
    allocations: dict[int, bytes]  # by id: as `model.allocations` encodes them
    allocation_ids: list[int]
    assignments: bytes
    user_ids: list[str | None]


class Rewards(Struct, array_like=True, tag=2):
    experiment_id: int
    rewarded_at_ms: int
    rewards: list[float]
    event_ids: list[str]


class Erasure(Struct, array_like=True, tag=3):
    user_id: str


Event = Trials | Rewards | Erasure


class Entry(Struct):
    cursor: str  # the stream's id and a random token: ids alone can repeat after a failover
    event: bytes
    note: bytes


encode = msgspec.msgpack.Encoder().encode
decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
