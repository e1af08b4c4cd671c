"""What one script call leaves in the stream, for the writer to put into the history.

A worker encodes all that it proposes; the script adds a note of what it made of each item.
"""

import struct

import msgspec
from msgspec import Struct

# An entry's token starts with this if a worker waits to hear that SQL has it.
NEEDS_RECEIPT = "r"
# The note of a `Trials` event is NEW or SEEN for each trial, then LIMITED for each visitor past the limit.
NEW, SEEN, LIMITED = b"nsl"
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


class Marker(Struct, array_like=True, tag=4):
    """Stores nothing. Once it is safe, so is the earlier event that a `sticky` or `duplicate` vouches for."""


Event = Trials | Rewards | Erasure | Marker


class Entry(Struct):
    cursor: str  # the stream's id and a random token: ids alone can repeat after a failover
    event: bytes
    note: bytes

    @property
    def needs_receipt(self) -> bool:
        return f" {NEEDS_RECEIPT}" in self.cursor


encode = msgspec.msgpack.Encoder().encode
decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
