"""Mirrors in SQL the changes that Redis made to one experiment's deferred decisions."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from whicharm.history import visitors
from whicharm.history.database import Connection
from whicharm.history.visitors import Holder
from whicharm.model import events
from whicharm.model.events import Change
from whicharm.model.experiment import Disabled, Experiment
from whicharm.model.trial import Assignment, Position, Trial


class _DeferredChange(NamedTuple):
    change: int
    deferred: Assignment
    user_id: str | None  # of a new decision
    disabled: Disabled


@dataclass
class VisitorChanges:
    """Turns consecutive `Visitors` events into rows to store. Call `add` for each event, then `replay`."""

    of_deferred: list[_DeferredChange] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    exposed: list[Trial] = field(default_factory=list)
    # For an exposed trial, the variants that were disabled at its exposure, if any.
    disabled: dict[Position, Disabled] = field(default_factory=dict)
    exposures: Counter[int] = field(default_factory=Counter)  # by Change
    dropped: list[Position] = field(default_factory=list)

    def add(self, event: events.Visitors, note: bytes) -> None:
        for change, place, assignment in events.changes(note):
            user_id = event.user_ids[place] if change == Change.NEW_DEFERRED else None
            disabled = Disabled(event.disabled, event.is_all_but)
            self.of_deferred.append(_DeferredChange(change, assignment, user_id, disabled))

    def replay(self, connection: Connection, experiment: Experiment) -> None:
        """Works out what the changes in `of_deferred` lead to, and fills `holders`, `exposed` and so on.

        A *holder* is the id that holds a deferred decision. The changed decisions' holders are deleted from
        SQL, so the caller must store `holders`: those that remain.
        """
        changed = {each.deferred.position for each in self.of_deferred}
        new = {each.deferred.position for each in self.of_deferred if each.change == Change.NEW_DEFERRED}
        stored = visitors.take_holders(connection, experiment, changed - new)
        held = {(holder.decided_at_ms, holder.nonce): holder for holder in stored}
        for change, deferred, user_id, disabled in self.of_deferred:
            position = deferred.position
            if user_id:
                held[position] = Holder(experiment.id, *position, user_id, deferred.encode())
            elif change == Change.DROPPED:
                held.pop(position, None)
                self.dropped.append(position)
            else:
                owner = held.pop(position).user_id if position in held else None
                self.exposed.append(Trial.of(experiment.id, deferred, deferred.allocation_id, owner))
                self.disabled |= {position: disabled} if disabled.ids else {}
                self.exposures[change] += 1
        self.holders = list(held.values())
