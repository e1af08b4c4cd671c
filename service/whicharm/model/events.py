"""The events that Redis scripts append to a stream, for the writer to store in the history.

A worker encodes a batch of visits or rewards as an event. The script adds a *note*: bytes that say what
became of each item. The enums here give the scripts their constants, which are stored and so must not change.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum, unique

import msgspec
from msgspec import Struct

from whicharm.model.requests import Status
from whicharm.model.trial import Assignment, layout_through

# An entry's token starts with this if a worker waits to hear that SQL has the entry.
NEEDS_RECEIPT = "r"


@unique
class VisitStatus(IntEnum):
    """What became of a visit. A `Trials` event's note lists these, skipping visits that SQL need not see."""

    # The event has an assignment for each of these three.
    NEW_TRIAL = ord("n")
    DEFERRED = ord("d")
    RETURNING = ord("s")  # the user had a decision already, so the new assignment was discarded
    LIMITED = ord("l")  # the caller is past the rate limit
    PLACEHOLDER = ord("p")  # the user id is a placeholder
    OUTSIDE_AUDIENCE = ord("a")
    EXCLUDED = ord("x")  # never written to a note


@unique
class RewardStatus(IntEnum):
    """What became of a reward or exposure. A `Rewards` event's note has each one's status and assignment."""

    COUNTED = ord("c")
    DUPLICATE = ord("d")  # the decision id has been rewarded before, as a cached decision's would be
    REPEAT = ord("r")  # a duplicate by user or by event id
    LATE = ord("l")
    EARLY = ord("e")  # it occurred before its decision
    NOT_COVERED = ord("o")  # the metric was added after the trial
    NOT_ENROLLED = ord("u")
    UNEXPOSED = ord("v")  # it came by user, and their deferred decision is no trial yet
    TOO_MANY = ord("m")
    CHANGING = ord("w")  # its metric is being changed, and Redis cannot tell yet whether it counts
    SOLO = ord("s")  # a preference, for a variant that was shown alone
    NOT_SHOWN = ord("b")  # a preference, for a variant that was not shown
    # A deferred decision cannot be exposed.
    EXPIRED = ord("x")  # its window has closed
    NOT_SERVED = ord("n")  # the experiment is not running with its variant enabled
    WITHDRAWN = ord("g")  # its user has another decision by now, or has been erased


@unique
class Change(IntEnum):
    """A change to a deferred decision. The note of a `Visitors` event lists them."""

    NEW_DEFERRED = ord("n")
    EXPOSED = ord("x")
    EXPOSED_BY_REWARD = ord("y")
    EXPOSED_AFTER_REWARD = ord("z")  # just after a reward by user was refused as UNEXPOSED
    DROPPED = ord("r")


@unique
class LinkStatus(IntEnum):
    """What became of a pair of ids. A `Links` event's note has one for each."""

    NEW = ord("n")
    UNCHANGED = ord("s")


# The status that the caller gets for a reward. The ones left out are answered with an error.
STATUSES: dict[int, Status] = {
    RewardStatus.COUNTED: "counted",
    RewardStatus.DUPLICATE: "duplicate",
    RewardStatus.REPEAT: "duplicate",
    RewardStatus.LATE: "late",
    RewardStatus.EARLY: "ignored",
    RewardStatus.NOT_COVERED: "ignored",
    RewardStatus.NOT_ENROLLED: "not_enrolled",
    RewardStatus.UNEXPOSED: "not_enrolled",
    RewardStatus.SOLO: "ignored",
    RewardStatus.EXPIRED: "late",
    RewardStatus.NOT_SERVED: "ignored",
    RewardStatus.WITHDRAWN: "ignored",
}
_REWARD_NOTE = struct.Struct(f">B{layout_through('nonce').size}s")
_CHANGE_NOTE = struct.Struct(f">BH{layout_through('deferred').size}s")


def reward_statuses(note: bytes) -> bytes:
    """Returns the RewardStatus of each reward in the note of a `Rewards` event."""
    return note[:: _REWARD_NOTE.size]


def rewarded_trials(note: bytes) -> Iterator[Assignment]:
    """Returns each reward's assignment from a `Rewards` event's note: all zeros if it has no trial."""
    return (Assignment.decode(trial) for _, trial in _REWARD_NOTE.iter_unpack(note))


def changes(note: bytes) -> Iterator[tuple[int, int, Assignment]]:
    """Yields (Change, index into the event's `user_ids`, assignment) from the note of a `Visitors` event."""
    for change, place, assignment in _CHANGE_NOTE.iter_unpack(note):
        yield change, place, Assignment.decode(assignment)


class Trials(Struct, array_like=True, tag=1):
    """The assignments that a worker proposed for a batch of visits. Each list has one item per assignment."""

    experiment_id: int
    allocations: dict[int, bytes]  # by id: as `trial.encode_allocation` encodes them
    allocation_ids: list[int]
    assignments: bytes
    user_ids: list[str | None]
    # The context as JSON, and the visit's own encoded allocation. Empty if the experiment stores no context.
    contexts: list[tuple[str, bytes]] = []
    beside_placeholder: list[int] = []  # the places of the devices that came with a placeholder account
    # For the audience's health check: how many of the visits lacked each attribute, and how many calls since
    # the worker's last event were of users who had a decision.
    lacked: dict[str, int] = {}
    returning: int = 0


class Rewards(Struct, array_like=True, tag=2):
    """A batch of rewards for one metric."""

    experiment_id: int
    rewarded_at_ms: int
    rewards: list[float | None]  # None for an answer that names a preferred variant
    event_ids: list[str]
    metric: int  # its position
    ignored: int  # how many more rewards the worker ignored without asking Redis
    preferred: dict[int, int]  # the id of each preferred variant, by the answer's place in `rewards`
    occurred_at_ms: dict[int, int] = {}  # by place likewise, for the rewards that came with it


class Erasure(Struct, array_like=True, tag=3):
    user_ids: list[str]


class Marker(Struct, array_like=True, tag=4):
    """An empty event to wait on: once it is durable, so are earlier ones, such as a sticky user's trial."""


class Visitors(Struct, array_like=True, tag=5):
    """Changes to deferred decisions."""

    experiment_id: int
    user_ids: list[str | None]  # each item's; empty if no change can need them
    # The variants that could not be exposed, as in `Disabled`.
    disabled: tuple[int, ...]
    is_all_but: bool = False


class Links(Struct, array_like=True, tag=6):
    pairs: list[tuple[str, str]]  # an account and a device


class Choices(Struct, array_like=True, tag=7):
    """A worker's latest choices for the experiment's visitors, and how many of them were `unavailable`."""

    experiment_id: int
    choices: int
    unavailable: int


Event = Trials | Rewards | Erasure | Marker | Visitors | Links | Choices


class Entry(Struct):
    """An entry of a shard's stream."""

    cursor: str  # the stream's id and a random token: ids alone can repeat after a failover
    event: bytes
    note: bytes

    @property
    def needs_receipt(self) -> bool:
        return f" {NEEDS_RECEIPT}" in self.cursor


encode = msgspec.msgpack.Encoder().encode
decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
