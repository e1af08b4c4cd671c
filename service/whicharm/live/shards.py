"""A shard as the writer sees it: its status, its stream, and the stamps it holds."""

from typing import NamedTuple

from whicharm.live import counts, keys
from whicharm.live.store import Store
from whicharm.model import events
from whicharm.model.counts import Counts
from whicharm.model.events import Entry
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.installation import Installation

_PAGE_ENTRIES = 64


class Status(NamedTuple):
    installation: str
    format: str
    cursor: str
    revision: str
    backlog: int


class Snapshot(NamedTuple):
    last_id: bytes
    counts: Counts
    users: int


class Shard:
    def __init__(self, store: Store, installation: Installation, number: int) -> None:
        self._store = store
        self._installation = installation
        self.number = number
        self._keys = keys.of_shard(number)

    def peek(self) -> Status:
        *texts, backlog = self._store.run("peek", (self._keys.status, self._keys.events))
        installation, format, cursor, revision = (text.decode() for text in texts)
        return Status(installation, format, cursor, revision, backlog)

    def lag_ms(self, now_ms: int) -> int:
        oldest = self._store.command("XRANGE", self._keys.events, "-", "+", "COUNT", 1)
        return max(0, now_ms - int(oldest[0][0].partition(b"-")[0])) if oldest else 0

    def snapshot(self, experiment: Experiment) -> Snapshot:
        own = keys.of_experiment(experiment.id)
        last_id, fields, users = self._store.run("snapshot", (self._keys.events, own.counts, own.users))
        return Snapshot(last_id, counts.decode(experiment, counts.as_fields(fields)), users)

    def erase(self, experiment_ids: list[int], user_id: str, user_hash: bytes) -> None:
        users = [keys.of_experiment(each).users for each in experiment_ids]
        event = events.encode(events.Erasure(user_id))
        self._store.run("erase", (self._keys.events, *users), (user_hash, new_token(), event))

    def close(self) -> None:
        """Stops the shard's decisions until all its experiments are loaded again."""
        self._store.command("UNLINK", self._keys.status, self._keys.stamps)

    def can_count(self) -> bool:
        return bool(self._store.run("probe", (self._keys.status,)))

    def advance(self, cursor: str, *, or_close: bool) -> str:
        """Drops the events that the history holds, and gives the shard's revision."""
        revision: bytes = self._store.run(
            "advance",
            (self._keys.status, self._keys.stamps, self._keys.events),
            (self._installation.id, cursor, int(or_close), keys.FORMAT),
        )
        return revision.decode()

    def read(self, max_bytes: int, after: bytes, through: bytes) -> tuple[list[Entry], bool]:
        """The oldest entries, and whether they are all."""
        entries: list[Entry] = []
        size = 0
        while size < max_bytes:
            page = self._store.command(
                "XRANGE", self._keys.events, b"(" + after, through, "COUNT", _PAGE_ENTRIES
            )
            for entry_id, fields in page:
                cursor = b"%s %s" % (entry_id, fields.get(b"token", b"none"))
                entry = Entry(cursor.decode(), fields.get(b"event", b""), fields.get(b"note", b""))
                entries.append(entry)
                after, size = entry_id, size + len(entry.event) + len(entry.note)
            if len(page) < _PAGE_ENTRIES:
                return entries, True
        return entries, False

    def is_open(self) -> bool:
        return bool(self._store.command("HEXISTS", self._keys.status, "ready"))

    def open(self, revision: str) -> bool:
        return bool(self._store.run("open", (self._keys.status,), (revision,)))

    def stamps(self) -> dict[str, str]:
        stamps = self._store.command("HGETALL", self._keys.stamps)
        return {name.decode(): stamp.decode() for name, stamp in stamps.items()}

    def keep_only(self, experiments: dict[str, int]) -> None:
        """Removes all trace of any experiment but these, given by name and id."""
        for name, stamp in self.stamps().items():
            if name not in experiments or (stamp and not stamp.startswith(f"{experiments[name]}:")):
                self._store.command("HDEL", self._keys.stamps, name)
        held = {int(each) for each in self._store.command("HKEYS", self._keys.experiments)}
        for experiment_id in held - set(experiments.values()):
            self._store.command("UNLINK", *keys.of_experiment(experiment_id))
            self._store.command("HDEL", self._keys.experiments, experiment_id)
