"""A shard as the writer sees it: its status, its stream, and the stamps it holds."""

from typing import NamedTuple

import msgspec

from whicharm.live import keys
from whicharm.live.calls import Argument, pages
from whicharm.live.loading import Load
from whicharm.live.store import Store
from whicharm.model import events
from whicharm.model.events import Entry
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.ids import Installation
from whicharm.model.trial import VisitorCounts
from whicharm.stats.sums import Counts, Extremes

# Keeps one script call short.
_PAGE_ENTRIES = 256
_TOMBSTONE_SECONDS = 86_400


class Status(NamedTuple):
    """A shard's state in Redis. A string field is empty if Redis has no value for it."""

    installation: str
    format: str
    cursor: str
    revision: str
    backlog: int  # how many entries wait in the stream
    expects_links: bool


class LiveCounts(NamedTuple):
    last_id: bytes  # of the last stream entry that the counts include
    counts: Counts
    extremes: Extremes
    visitors: VisitorCounts


class Shard:
    def __init__(self, store: Store, installation: Installation, number: int) -> None:
        self.store = store
        self._installation = installation
        self.number = number
        self.keys = keys.of_shard(number)

    def peek(self) -> Status:
        *texts, backlog, has_links = self.store.run(
            "peek", (self.keys.status, self.keys.events, self.keys.has_links)
        )
        installation, format, cursor, revision = (text.decode() for text in texts)
        return Status(installation, format, cursor, revision, backlog, bool(has_links))

    def is_foreign(self, status: Status) -> bool:
        """Returns whether the status shows that the shard belongs to another SQL database."""
        return status.installation not in ("", self._installation.id)

    def lag_ms(self, now_ms: int) -> int:
        """Returns how long the oldest event in the stream has waited."""
        oldest = self.store.command("XRANGE", self.keys.events, "-", "+", "COUNT", 1)
        return max(0, now_ms - int(oldest[0][0].partition(b"-")[0])) if oldest else 0

    def counts(self, experiment: Experiment) -> LiveCounts:
        last_id, words, *sizes = self.store.run(
            "counts", (self.keys.events, *keys.of_experiment(experiment.id))
        )
        fields = keys.as_fields(words)
        counts, extremes = keys.decode_counts(experiment, fields), keys.decode_extremes(experiment, fields)
        return LiveCounts(last_id, counts, extremes, VisitorCounts(*sizes))

    def erase(self, experiment_ids: list[int], hashes: dict[str, bytes]) -> None:
        """Removes users from these experiments, and logs an `Erasure` for SQL. `hashes` is by user id."""
        own_keys = map(keys.of_experiment, experiment_ids)
        users = [key for own in own_keys for key in (own.users, own.draws, own.draw_order, own.aliases)]
        event = events.encode(events.Erasure(list(hashes)))
        arguments: dict[str, Argument] = {"token": new_token(), "event": event}
        self.store.run("erase", (self.keys.events, *users), arguments, list(hashes.values()))

    def expect_links(self) -> None:
        """Has the shard refuse calls whose ids were not resolved."""
        self.store.run(
            "expect_links", (self.keys.stamps, self.keys.events, self.keys.has_links), {"token": ""}
        )

    def close(self) -> None:
        """Stops the shard's decisions until all its experiments are loaded again."""
        self.store.command("UNLINK", self.keys.status, self.keys.stamps, self.keys.loads)

    def can_count(self) -> bool:
        return bool(self.store.run("probe", (self.keys.status,)))

    def advance(self, cursor: str, *, or_close: bool) -> str:
        """Trims the stream through the cursor, which SQL has committed, and returns the shard's revision.

        If Redis never saw the cursor, returns "", and also closes the shard if `or_close`. Pass `or_close`
        only under the SQL lock: it also records that the primary lacks no events, if it saw the cursor.
        """
        script_keys = self.keys.status, self.keys.stamps, self.keys.events, self.keys.loads
        # Asked first, so that a failover in between leaves the new primary unchecked.
        primary = self.store.replication_id(self.keys.status) if or_close else b""
        arguments: dict[str, Argument] = {
            "installation": self._installation.id,
            "sql_cursor": cursor,
            "primary": primary,
            "has_lock": int(or_close),
        }
        revision: bytes = self.store.run("advance", script_keys, arguments)
        return revision.decode()

    def read(self, max_bytes: int, cursor: str, through: bytes) -> tuple[list[Entry], bool]:
        """Returns about `max_bytes` of entries after `cursor`, and whether none is left up to `through`."""
        entries: list[Entry] = []
        while max_bytes > 0:
            arguments: dict[str, Argument] = {
                "cursor": cursor,
                "through": through,
                "max_entries": _PAGE_ENTRIES,
                "max_bytes": max_bytes,
            }
            is_all, *words = self.store.run("read", (self.keys.status, self.keys.events), arguments)
            entries += map(Entry, map(bytes.decode, words[::3]), words[1::3], words[2::3])
            if is_all:
                return entries, True
            cursor = entries[-1].cursor
            max_bytes -= sum(map(len, words))
        return entries, False

    def open(self, revision: str) -> None:
        self.store.run("open", (self.keys.status,), {"revision": revision})

    def serves_any(self) -> bool:
        return bool(self.store.command("EXISTS", self.keys.stamps))

    def give_receipts(self, cursors: list[str]) -> None:
        for page in pages(cursors):
            self.store.run("receipt", (self.keys.receipts,), {}, page)

    def experiment(self, experiment_id: int) -> Experiment | None:
        record = self.store.command("HGET", self.keys.experiments, experiment_id)
        return None if record is None else msgspec.json.decode(record, type=Experiment)

    def loads(self) -> dict[int, Load]:
        loads = self.store.command("HGETALL", self.keys.loads)
        return {int(field): msgspec.msgpack.decode(load, type=Load) for field, load in loads.items()}

    def never_served(self, experiments: dict[str, int]) -> set[int]:
        """Takes experiment ids by name. Returns the ids that Redis never served, which have no events."""
        if not self.store.command("HEXISTS", self.keys.status, "ready"):
            return set()
        return {experiments[name] for name in experiments.keys() - self.stamps().keys()}

    def stamps(self) -> dict[str, str]:
        stamps = self.store.command("HGETALL", self.keys.stamps)
        return {name.decode(): stamp.decode() for name, stamp in stamps.items()}

    def keep_only(self, experiments: dict[str, int]) -> None:
        """Removes every experiment from the shard except these, given as ids by name."""
        for name, stamp in self.stamps().items():
            if name not in experiments or (stamp and not stamp.startswith(f"{experiments[name]}:")):
                self.store.command("HDEL", self.keys.status, "revision")
                self.store.command("HDEL", self.keys.stamps, name)
        in_redis = {*map(int, self.store.command("HKEYS", self.keys.experiments)), *self.loads()}
        for deleted in in_redis - set(experiments.values()):
            script_keys = self.keys.experiments, self.keys.loads, keys.tombstone(deleted)
            arguments = {"experiment_id": deleted, "tombstone_seconds": _TOMBSTONE_SECONDS}
            self.store.run("bury", script_keys + keys.of_experiment(deleted), arguments)
