"""Mirrors in SQL the changes that Redis made to one experiment's deferred decisions and links."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from whicharm.history import visitors
from whicharm.history.database import Connection
from whicharm.history.visitors import Holder, Link
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, Trial, position_of

_ABOUT_TRIALS = events.USER_JOINS_TRIAL, events.DEVICE_JOINS_TRIAL


@dataclass
class VisitorChanges:
    """Collects changes with `add`. `replay` then turns them into the rows to store."""

    _changes: list[tuple[int, Position, bytes, str | None, list[int]]] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    owners: list[tuple[Position, str]] = field(default_factory=list)
    exposed: list[Trial] = field(default_factory=list)
    # For an exposed trial, the variants that could not have been exposed then, if any.
    disabled: dict[Position, tuple[int, ...]] = field(default_factory=dict)
    tally: Counter[int] = field(default_factory=Counter)

    def add(self, event: events.Visitors, note: bytes) -> None:
        for change, item, assignment in events.CHANGE_NOTE.iter_unpack(note):
            is_device = change in (events.DEVICE_JOINS_DRAW, events.DEVICE_JOINS_TRIAL)
            joiner = event.ids[item][is_device] if event.ids else None
            self._changes.append((change, position_of(assignment), assignment, joiner, event.disabled))

    def replay(self, connection: Connection, experiment: Experiment) -> None:
        new = {position for change, position, *_ in self._changes if change == events.NEW_DRAW}
        touched = {position for change, position, *_ in self._changes if change not in _ABOUT_TRIALS}
        held: defaultdict[Position, dict[str, Holder]] = defaultdict(dict)
        for holder in visitors.take_holders(connection, experiment, touched - new):
            held[holder.decided_at_ms, holder.nonce][holder.user_id] = holder
        for change, position, draw, joiner, disabled in self._changes:
            if change in (events.EXPOSED, events.EXPOSED_BY_REWARD):
                holders = held.pop(position, {}).values()
                owner = next((holder.user_id for holder in holders if not holder.is_device), None)
                self.exposed.append(Trial.of_draw(experiment.id, draw, owner))
                self.links += [Link(*holder[:4]) for holder in holders if holder.is_device]
                self.disabled |= {position: tuple(disabled)} if disabled else {}
                self.tally[change] += 1
            elif change == events.DROPPED:
                held.pop(position, None)
            else:
                assert joiner is not None
                if change == events.USER_JOINS_TRIAL:
                    self.owners.append((position, joiner))
                elif change == events.DEVICE_JOINS_TRIAL:
                    self.links.append(Link(experiment.id, *position, joiner))
                else:
                    is_device = change == events.DEVICE_JOINS_DRAW
                    held[position][joiner] = Holder(experiment.id, *position, joiner, is_device, draw)
        self.holders = [holder for holders in held.values() for holder in holders.values()]
