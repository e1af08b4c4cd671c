"""A trial and its rewards, and the compact forms in which ids, Redis and SQL hold them."""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.roster import NO_SLOT, Roster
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
    return stratum < len(experiment.strata) and variant < experiment.id_count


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


class TrialColumns(NamedTuple):
    """Many rows of the table `trials`, by column. An object for each would take most of an export's time."""

    decided_at_ms: Sequence[int]
    nonce: Sequence[int]
    variant: Sequence[int]
    stratum: Sequence[int]
    probability: Sequence[float]
    allocation_id: Sequence[int]
    user_id: Sequence[str | None]
    deferred: Sequence[int | None]
    draw: Sequence[bytes | None]

    def positions(self) -> Iterator[Position]:
        return zip(self.decided_at_ms, self.nonce, strict=True)

    def encoded_for_ids(self) -> Iterator[bytes]:
        """Yields `encode_for_id` of each trial's assignment."""
        fields = self.variant, self.stratum, self.decided_at_ms, self.nonce
        if not any(self.deferred):
            return map(_TRIAL.pack, *fields)
        rest = self.probability, self.allocation_id, [each or 0 for each in self.deferred]
        drawn = zip(self.draw, map(Assignment, *fields, *rest), strict=True)
        return (draw or encode_for_id(assignment) for draw, assignment in drawn)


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


def encode_allocation(probabilities: Floats, roster: Roster | None = None) -> bytes:
    """Encodes an allocation as a little-endian double for each variant id, NaN where it is not on offer.

    With many variants, −n stands for a run of n NaNs, so that retired variants and a short `eligible` list
    take little room. `probabilities` is by the slots of `roster`, or without one by id.
    """
    count = roster.id_count if roster else len(probabilities)
    if len(probabilities) == count <= _MOST_VARIANTS_IN_FULL:
        return probabilities.astype("<f8").tobytes()
    numbers, next_id = [], 0
    for variant, share in zip(roster.ids if roster else range(count), probabilities.tolist(), strict=True):
        if not math.isnan(share):
            numbers += [next_id - variant, share] if next_id < variant else [share]
            next_id = variant + 1
    numbers += [next_id - count] if next_id < count else []
    return struct.pack(f"<{len(numbers)}d", *numbers)


def decode_allocation(data: bytes) -> Floats:
    """Undoes `encode_allocation`. The result is by id, for the variants that there were at the time."""
    stored = np.frombuffer(data, "<f8")
    is_run = stored < 0
    if not is_run.any():
        return stored
    return np.repeat(np.where(is_run, np.nan, stored), np.where(is_run, -stored, 1).astype(int))


def offered_shares(data: bytes) -> Iterator[tuple[int, float]]:
    """Yields the id and probability of each variant that an encoded allocation offers."""
    variant = 0
    for (number,) in struct.iter_unpack("<d", data):
        if number >= 0:
            yield variant, number
        variant += int(-number) if number < 0 else 1


def decode_allocations(encoded: Sequence[bytes], roster: Roster) -> tuple[Floats, list[int]]:
    """Decodes allocations into an array with a row for each, and returns it with each column's variant id.

    It has a column for each slot, and then one for each retired variant that some of them offer.
    """
    stored, sizes = (
        np.frombuffer(b"".join(encoded), "<f8"),
        np.array([len(each) // 8 for each in encoded], int),
    )
    is_run = stored < 0
    if len(roster) == roster.id_count and (sizes == len(roster)).all() and not is_run.any():
        return stored.reshape(-1, len(roster)), roster.ids
    rows, steps = np.repeat(np.arange(len(sizes)), sizes), np.where(is_run, -stored, 1).astype(int)
    starts = np.cumsum(steps) - steps
    ids = starts - starts[(np.cumsum(sizes) - sizes)[rows]]
    is_offered = (stored >= 0) & (ids < roster.id_count)
    rows, ids = rows[is_offered], ids[is_offered]
    columns = roster.slots(ids)
    retired, places = np.unique(ids[columns == NO_SLOT], return_inverse=True)
    columns[columns == NO_SLOT] = len(roster) + places
    allocations = np.full((len(sizes), len(roster) + len(retired)), np.nan)
    allocations[rows, columns] = stored[is_offered]
    return allocations, roster.ids + retired.tolist()
