"""The writer's work on links: loading them into Redis, and having the experiments' rows follow them."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from whicharm.history import experiments, links, people, progress, recaps
from whicharm.history.database import Connection, Database
from whicharm.history.shards import move_link_cursor, read_shards, try_shard
from whicharm.live import link_shard
from whicharm.live.shards import Shard
from whicharm.model.experiment import LINK_SHARD
from whicharm.model.ids import Signer
from whicharm.writer.ingest import Intake

_LINKS_AT_ONCE = 5000


@dataclass
class LinkPublisher:
    """Does for the links' shard what a `Publisher` does for any other."""

    connection: Connection
    shard: Shard
    signer: Signer
    unserved: set[str] = field(default_factory=set)

    @property
    def is_complete(self) -> bool:
        return not self.unserved

    def update(self) -> None:
        self.unserved = set() if self.shard.serves_any() else {"the links"}

    def reconcile(self, intake: Intake) -> bool:
        """Suspends the links for a reload if Redis has one that SQL lacks. Returns whether it did so."""
        if not intake.has_stray_links:
            return False
        intake.has_stray_links = False
        link_shard.suspend(self.shard.store)
        self.update()
        return True

    def load(self, intake: Intake, is_drained: bool, until: float, only: str | None = None) -> bool:
        """Loads links until the monotonic time `until`, once SQL has them all. Returns True if cut short."""
        if not (self.unserved and is_drained):
            return False
        store, user_hash = self.shard.store, self.signer.user_hash
        if (after := link_shard.loaded_through(store)) is None:
            after = 0
            link_shard.load(store, None, after, [])
        if after == 0:
            crowded = links.read_placeholders(self.connection)
            link_shard.load(store, after, after, [(user_hash(each), b"") for each in crowded])
        while page := links.read_page(self.connection, after, _LINKS_AT_ONCE):
            pairs = [(user_hash(each.user_id), user_hash(each.anonymous_id)) for each in page]
            link_shard.load(store, after, after := page[-1].number, pairs)
            if time.monotonic() > until:
                return True
        link_shard.load(store, after, None, [])
        self.unserved.clear()
        return False


def follow(database: Database) -> bool:
    """Settles the people of the next links, in each shard whose lock is free. Returns whether none are left.

    A trial that is stored later is settled as it is stored, under the same lock. So whichever of a link and
    a trial comes second sees the other.
    """
    with database.reading() as connection:
        rows = read_shards(connection)
    last = rows[LINK_SHARD].linked_through
    if not (behind := [row.shard for row in rows if row.linked_through < last]):
        return True
    with database.writing() as connection:
        by_cursor = defaultdict(list)
        for row in filter(None, (try_shard(connection, number) for number in behind)):
            by_cursor[row.linked_through].append(row.shard)
        for after, numbers in by_cursor.items():
            through = max(after, min(after + _LINKS_AT_ONCE, last))
            if accounts := people.accounts_to_settle(connection, after, through):
                crossed = people.settle(connection, experiments.ids_in(connection, numbers), accounts)
                states = progress.read_all(connection, crossed).values()
                for state in states:
                    state.add_crossed_users(crossed[state.experiment_id])
                progress.write(connection, *states)
                recaps.outdate(connection, *crossed)
            move_link_cursor(connection, numbers, through)
    return all(after + _LINKS_AT_ONCE >= last for after in by_cursor)
