"""Mirrors in SQL the changes that Redis made to one experiment's deferred decisions and links."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from whicharm.history import visitors
from whicharm.history.database import Connection
from whicharm.history.visitors import Holder, Link
from whicharm.model import events
from whicharm.model.events import Change
from whicharm.model.experiment import Disabled, Experiment
from whicharm.model.trial import Assignment, Position, Trial


class _DeferredChange(NamedTuple):
    change: int
    deferred: Assignment
    joiner: str | None  # the id that now holds the decision, if the change gives it to one
    disabled: Disabled


@dataclass
class VisitorChanges:
    """Turns consecutive `Visitors` events into rows to store. Call `add` for each event, then `replay`."""

    of_deferred: list[_DeferredChange] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    owners: list[tuple[Position, str]] = field(default_factory=list)
    exposed: list[Trial] = field(default_factory=list)
    # For an exposed trial, the variants that were disabled at its exposure, if any.
    disabled: dict[Position, Disabled] = field(default_factory=dict)
    exposed_by_reward: int = 0
    dropped: list[Position] = field(default_factory=list)

    def add(self, event: events.Visitors, note: bytes) -> None:
        for change, place, assignment in events.changes(note):
            position = assignment.position
            user_id, device_id = event.ids[place] if event.ids else (None, None)
            if change == Change.DEVICE_JOINS_TRIAL:
                assert device_id
                self.links.append(Link(event.experiment_id, *position, device_id))
            elif change == Change.USER_JOINS_TRIAL:
                assert user_id
                self.owners.append((position, user_id))
            else:
                joiner = device_id if change == Change.DEVICE_JOINS_DEFERRED else user_id
                disabled = Disabled(event.disabled, event.is_all_but)
                self.of_deferred.append(_DeferredChange(change, assignment, joiner, disabled))

    def replay(self, connection: Connection, experiment: Experiment) -> None:
        """Works out what the changes in `of_deferred` lead to, and fills `holders`, `exposed` and so on.

        A *holder* is an id that holds a deferred decision. The changed decisions' holders are deleted from
        SQL, so the caller must store `holders`: those that remain.
        """
        changed = {each.deferred.position for each in self.of_deferred}
        new = {each.deferred.position for each in self.of_deferred if each.change == Change.NEW_DEFERRED}
        held: defaultdict[Position, dict[str, Holder]] = defaultdict(dict)
        for holder in visitors.take_holders(connection, experiment, changed - new):
            held[holder.decided_at_ms, holder.nonce][holder.user_id] = holder
        for change, deferred, joiner, disabled in self.of_deferred:
            position = deferred.position
            if change in (Change.EXPOSED, Change.EXPOSED_BY_REWARD):
                holders = held.pop(position, {}).values()
                owner = next((holder.user_id for holder in holders if not holder.is_device), None)
                self.exposed.append(Trial.of(experiment.id, deferred, deferred.allocation_id, owner))
                self.links += [
                    Link(experiment.id, *position, each.user_id) for each in holders if each.is_device
                ]
                self.disabled |= {position: disabled} if disabled.ids else {}
                self.exposed_by_reward += change == Change.EXPOSED_BY_REWARD
            elif change == Change.DROPPED:
                held.pop(position, None)
                self.dropped.append(position)
            else:
                assert joiner
                is_device = change == Change.DEVICE_JOINS_DEFERRED
                held[position][joiner] = Holder(
                    experiment.id, *position, joiner, is_device, deferred.encode()
                )
        self.holders = [holder for holders in held.values() for holder in holders.values()]
