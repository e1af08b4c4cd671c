"""Mirrors in SQL the changes that Redis made to one experiment's deferred decisions and links."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from whicharm.history import visitors
from whicharm.history.database import Connection
from whicharm.history.visitors import Holder, Link
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position, Trial, position_of


class _DrawChange(NamedTuple):
    change: int
    position: Position
    draw: bytes
    joiner: str | None
    disabled: list[int]


@dataclass
class VisitorChanges:
    """Collects changes with `add`. After `replay`, its fields hold the rows to store."""

    _of_draws: list[_DrawChange] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    owners: list[tuple[Position, str]] = field(default_factory=list)
    exposed: list[Trial] = field(default_factory=list)
    # For an exposed trial, the variants that could not have been exposed then, if any.
    disabled: dict[Position, tuple[int, ...]] = field(default_factory=dict)
    exposed_by_reward: int = 0
    dropped: list[Position] = field(default_factory=list)

    def add(self, event: events.Visitors, note: bytes) -> None:
        for change, item, assignment in events.CHANGE_NOTE.iter_unpack(note):
            position = position_of(assignment)
            user_id, device_id = event.ids[item] if event.ids else (None, None)
            if change == events.DEVICE_JOINS_TRIAL:
                assert device_id
                self.links.append(Link(event.experiment_id, *position, device_id))
            elif change == events.USER_JOINS_TRIAL:
                assert user_id
                self.owners.append((position, user_id))
            else:
                joiner = device_id if change == events.DEVICE_JOINS_DRAW else user_id
                self._of_draws.append(_DrawChange(change, position, assignment, joiner, event.disabled))

    def replay(self, connection: Connection, experiment: Experiment) -> None:
        """Applies the changes to deferred decisions in order, starting from the stored holders."""
        new = {each.position for each in self._of_draws if each.change == events.NEW_DRAW}
        held: defaultdict[Position, dict[str, Holder]] = defaultdict(dict)
        for holder in visitors.take_holders(
            connection, experiment, {each.position for each in self._of_draws} - new
        ):
            held[holder.decided_at_ms, holder.nonce][holder.user_id] = holder
        for change, position, draw, joiner, disabled in self._of_draws:
            if change in (events.EXPOSED, events.EXPOSED_BY_REWARD):
                holders = held.pop(position, {}).values()
                owner = next((holder.user_id for holder in holders if not holder.is_device), None)
                self.exposed.append(Trial.of_draw(experiment.id, draw, owner))
                self.links += [Link(*holder[:4]) for holder in holders if holder.is_device]
                self.disabled |= {position: tuple(disabled)} if disabled else {}
                self.exposed_by_reward += change == events.EXPOSED_BY_REWARD
            elif change == events.DROPPED:
                held.pop(position, None)
                self.dropped.append(position)
            else:
                assert joiner
                is_device = change == events.DEVICE_JOINS_DRAW
                held[position][joiner] = Holder(experiment.id, *position, joiner, is_device, draw)
        self.holders = [holder for holders in held.values() for holder in holders.values()]
