"""A trial and its rewards, and the compact forms in which ids, Redis and SQL hold them."""

import struct
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.policies import Floats

Position = tuple[int, int]  # a trial's time and nonce, which put an experiment's trials in order
Cell = tuple[int, int]  # a stratum and a variant's id

# The values of the field `deferred`: whether a deferred decision has a user.
WITHOUT_USER, WITH_USER = 1, 2

# The `struct` code of each field of an `Assignment`, in the order of its bytes. Lua's offsets come from this.
LAYOUT = {
    "variant": "H",
    "stratum": "B",
    "decided_at_ms": "q",
    "nonce": "q",
    "probability": "d",
    "allocation_id": "q",
    "deferred": "H",
}

_MOST_VARIANTS_IN_FULL = 32


def layout_through(last: str) -> struct.Struct:
    """Returns the binary layout of an `Assignment`'s fields, up to and including the field `last`."""
    codes = "".join(LAYOUT.values())
    return struct.Struct(">" + codes[: list(LAYOUT).index(last) + 1])


_TRIAL = layout_through("nonce")
_IMMEDIATE = layout_through("probability")
_DEFERRED = layout_through("deferred")
_LAYOUTS_BY_SIZE = {layout.size: layout for layout in (_TRIAL, _IMMEDIATE, _DEFERRED)}
_NOT_A_TRIAL = _TRIAL.pack(0xFFFF, 0, 0, 0)  # no variant has this id


class Assignment(Struct, gc=False):
    """The variant that a decision drew, with what identifies the decision. Redis and decision ids hold it.

    A deferred decision is encoded with all its fields, since its trial is later made from its id alone. Any
    other has the fields up to `probability` in Redis, and up to `nonce` in its id.
    """

    variant: int
    stratum: int
    decided_at_ms: int
    nonce: int
    probability: float = 0.0
    allocation_id: int = 0
    deferred: int = 0  # WITH_USER or WITHOUT_USER if it is or was deferred

    @staticmethod
    def decode(data: bytes) -> "Assignment":
        return Assignment(*_LAYOUTS_BY_SIZE[len(data)].unpack(data))

    @staticmethod
    def decode_all(data: bytes) -> Iterator["Assignment"]:
        """Decodes concatenated assignments, none of which may be deferred."""
        return starmap(Assignment, _IMMEDIATE.iter_unpack(data))

    def encode(self) -> bytes:
        if self.deferred:
            return _DEFERRED.pack(*astuple(self))
        return _IMMEDIATE.pack(self.variant, self.stratum, self.decided_at_ms, self.nonce, self.probability)

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce


def encode_for_id(assignment: Assignment | None) -> bytes:
    """Returns the bytes that a decision id holds. None stands for a decision that drew no variant."""
    if assignment is None:
        return _NOT_A_TRIAL
    if assignment.deferred:
        return assignment.encode()
    return _TRIAL.pack(assignment.variant, assignment.stratum, assignment.decided_at_ms, assignment.nonce)


def decode_from_id(data: bytes) -> Assignment | None:
    """Undoes `encode_for_id`."""
    return None if data == _NOT_A_TRIAL else Assignment.decode(data)


def is_defined(experiment: Experiment, stratum: int, variant: int) -> bool:
    """Returns whether the experiment has this stratum and variant id. A restored backup may lack them."""
    return stratum < len(experiment.strata) and variant < len(experiment.definition.variants)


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
    deferred: int | None = None  # WITH_USER or WITHOUT_USER, if it was deferred and then exposed
    draw: bytes | None = None  # the assignment in its id, if the probability or allocation above was changed
    anonymous_id: str | None = None  # the device that started it, once `user_id` is that device's account

    @classmethod
    def of(cls, experiment_id: int, drawn: Assignment, allocation_id: int, user_id: str | None) -> "Trial":
        return cls(
            experiment_id,
            drawn.decided_at_ms,
            drawn.nonce,
            drawn.variant,
            drawn.stratum,
            drawn.probability,
            allocation_id,
            user_id,
            drawn.deferred or None,
        )

    def with_allocation(self, probability: float, allocation_id: int) -> "Trial":
        """Returns the trial with another probability and allocation, but with the same decision id."""
        draw = self.assignment.encode() if self.deferred else None
        return self._replace(probability=probability, allocation_id=allocation_id, draw=draw)

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    @property
    def holder(self) -> str | None:
        """The id that started it, under which Redis holds it."""
        return self.anonymous_id or self.user_id

    @property
    def assignment(self) -> Assignment:
        if self.draw:
            return Assignment.decode(self.draw)
        fields = self.variant, self.stratum, self.decided_at_ms, self.nonce, self.probability
        return Assignment(*fields, self.allocation_id, self.deferred or 0)


class Reward(NamedTuple):
    """A row of the table `rewards`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    event_id: str
    rewarded_at_ms: int
    reward: float
    occurred_at_ms: int | None = None  # as its sender said

    @property
    def position(self) -> Position:
        return self.decided_at_ms, self.nonce

    @property
    def delay_ms(self) -> int:
        return self.rewarded_at_ms - self.decided_at_ms

    @property
    def key(self) -> tuple[int, int, str]:
        """What identifies it within its metric."""
        return self.decided_at_ms, self.nonce, self.event_id

    def counts_in(self, metric: Metric) -> bool:
        occurred_at_ms = self.rewarded_at_ms if self.occurred_at_ms is None else self.occurred_at_ms
        return bool(metric.is_in_time(self.decided_at_ms, self.rewarded_at_ms, occurred_at_ms))

    def added_to(self, tally: Tally, metric: Metric) -> Tally:
        return tally.plus(metric, self.reward, self.rewarded_at_ms, is_late=not self.counts_in(metric))


class VisitorCounts(NamedTuple):
    """Numbers of an experiment's visitors that both Redis and SQL can count, for the audit to compare."""

    sticky_users: int
    exposures: int
    deferred_users: int


def encode_allocation(probabilities: Floats) -> bytes:
    """Encodes an allocation as a little-endian double for each variant id, NaN where it is not on offer.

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
    """Undoes `encode_allocation`. The result covers the variants that the experiment had at the time."""
    stored = np.frombuffer(data, "<f8")
    is_run = stored < 0
    if not is_run.any():
        return stored
    return np.repeat(np.where(is_run, np.nan, stored), np.where(is_run, -stored, 1).astype(int))


def decode_allocations(encoded: Sequence[bytes], variants: int) -> Floats:
    """Decodes allocations into an array of `variants` columns, by id. Variants added since are NaN."""
    if variants <= _MOST_VARIANTS_IN_FULL and all(len(each) == 8 * variants for each in encoded):
        return np.frombuffer(b"".join(encoded), "<f8").reshape(-1, variants)
    allocations = np.full((len(encoded), variants), np.nan)
    for row, each in zip(allocations, encoded, strict=True):
        shares = decode_allocation(each)[:variants]
        row[: len(shares)] = shares
    return allocations
