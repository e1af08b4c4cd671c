"""A trial and its rewards, and the compact forms in which ids, Redis and SQL hold them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whicharm.policies import Floats

# Variant, segment, time in ms and nonce: all that a reward needs to know of its trial.
# The Lua scripts read these bytes by position.
TRIAL = struct.Struct(">HBqq")
# What Redis keeps for a sticky user: the trial and its probability.
ASSIGNMENT = struct.Struct(">HBqqd")
# A deferred decision's id holds all that its trial will: the assignment, its allocation's id, and
# WITH_USER or WITHOUT_USER. Once it is exposed, this is also its user's assignment.
DRAW = struct.Struct(">HBqqdqH")
WITHOUT_USER, WITH_USER = 1, 2
NOT_A_TRIAL = TRIAL.pack(0xFFFF, 0, 0, 0)

Position = tuple[int, int]  # a trial's time and nonce, which put an experiment's trials in order
Cell = tuple[int, int]  # a segment and a variant

_MOST_VARIANTS_IN_FULL = 32


class Trial(NamedTuple):
    """A row of the table `trials`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    variant: int
    stratum: int
    probability: float
    allocation_id: int
    user_id: str | None
    deferred: int | None = None  # WITH_USER or WITHOUT_USER, if it was exposed after its draw
    draw: bytes | None = None  # what its id holds, if that is not the probability and allocation above

    @classmethod
    def of_draw(cls, experiment_id: int, draw: bytes, user_id: str | None) -> "Trial":
        variant, segment, decided_at_ms, nonce, probability, allocation_id, deferred = DRAW.unpack(draw)
        return cls(
            experiment_id,
            decided_at_ms,
            nonce,
            variant,
            segment,
            probability,
            allocation_id,
            user_id,
            deferred,
        )

    def among_fewer(self, probability: float, allocation_id: int) -> "Trial":
        """Returns the trial with its chance among the variants still known after a loss. Its id stays."""
        draw = self.assignment if self.deferred else None
        return self._replace(probability=probability, allocation_id=allocation_id, draw=draw)

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    @property
    def assignment(self) -> bytes:
        fields = self.variant, self.stratum, self.decided_at_ms, self.nonce, self.probability
        return self.draw or (
            DRAW.pack(*fields, self.allocation_id, self.deferred)
            if self.deferred
            else ASSIGNMENT.pack(*fields)
        )


class Reward(NamedTuple):
    """A row of the table `rewards`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    event_id: str
    rewarded_at_ms: int
    reward: float

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    @property
    def delay_ms(self) -> int:
        return self.rewarded_at_ms - self.decided_at_ms


class VisitorCounts(NamedTuple):
    """How many of each an experiment has, as both stores can count them."""

    sticky_users: int  # linked devices included
    linked_devices: int
    exposures: int
    deferred_users: int


def id_bytes(assignment: bytes) -> bytes:
    """Returns the part of an assignment that goes into its decision id."""
    return assignment if len(assignment) == DRAW.size else assignment[: TRIAL.size]


def position_of(assignment: bytes) -> Position:
    return TRIAL.unpack_from(assignment)[2:]


def encode_allocation(probabilities: Floats) -> bytes:
    """Returns a little-endian double for each variant, NaN where it is not on offer.

    With many variants, −n stands for a run of n NaNs, so that a short `eligible` list takes little room.
    """
    stored = probabilities.astype("<f8")
    if len(stored) <= _MOST_VARIANTS_IN_FULL:
        return stored.tobytes()
    kept = ~np.isnan(stored)
    starts, ends = np.flatnonzero(np.diff(kept, prepend=True, append=True)).reshape(-1, 2).T
    stored[starts], kept[starts] = starts - ends, True
    return stored.compress(kept).tobytes()


def decode_allocation(data: bytes) -> Floats:
    """Returns a probability, or NaN, for each variant that the experiment had at the time."""
    stored = np.frombuffer(data, "<f8")
    is_run = stored < 0
    if not is_run.any():
        return stored
    return np.repeat(np.where(is_run, np.nan, stored), np.where(is_run, -stored, 1).astype(int))


def decode_allocations(encoded: Sequence[bytes], variants: int) -> Floats:
    """Returns (n, variants). A variant that was added later was not on offer."""
    if variants <= _MOST_VARIANTS_IN_FULL and all(len(each) == 8 * variants for each in encoded):
        return np.frombuffer(b"".join(encoded), "<f8").reshape(-1, variants)
    allocations = np.full((len(encoded), variants), np.nan)
    for row, each in zip(allocations, encoded, strict=True):
        shares = decode_allocation(each)[:variants]
        row[: len(shares)] = shares
    return allocations
