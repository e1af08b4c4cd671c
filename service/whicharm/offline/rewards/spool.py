"""Holds a file's checked rewards on disk until they are sent, and gives event ids to those that need one.

So memory does not grow with the file, and what is sent is what was checked, even from a pipe.
"""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct, json

from whicharm.client.messages import RewardRequest
from whicharm.model.requests import MAX_BATCH
from whicharm.problems import bad_file

# Batches that are sent side by side. An id's rewards share a lane, so they arrive in the file's order.
LANES = 3
# The service takes a body of up to 1 MiB, and the client's JSON has more spaces than that which is stored.
_BATCH_BYTES = 900_000

_TABLES = """
CREATE TABLE batches (body);
CREATE TABLE events (row INTEGER PRIMARY KEY, key, amount, is_named);
CREATE TABLE repeats (row INTEGER PRIMARY KEY, first_row, ordinal, differs, is_named);
"""
_FIND_REPEATS = """
INSERT INTO repeats SELECT * FROM (
    SELECT row, first_value(row) OVER alike, row_number() OVER alike AS ordinal,
        amount IS NOT first_value(amount) OVER alike, is_named
    FROM events WHERE key IN (SELECT key FROM events GROUP BY key HAVING count(*) > 1)
    WINDOW alike AS (PARTITION BY key ORDER BY row)
) WHERE ordinal > 1
"""


class Batch(Struct):
    lane: int
    rows: list[int]  # each request's number in the file
    requests: list[RewardRequest]


class Spool:
    """Call `add` for each chunk, then `finish`, and then read `batches`."""

    def __init__(self, path: Path) -> None:
        self._path, self.rewards = path, 0
        self.has_made_ids = False
        self._filling = [Batch(lane, [], []) for lane in range(LANES)]
        # With no name, SQLite keeps a database in a private file that no exit leaves behind.
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)

    def add(self, rows: Sequence[int], requests: Sequence[RewardRequest], adds_up: Sequence[bool]) -> None:
        events = []
        for row, request, needs_id in zip(rows, requests, adds_up, strict=True):
            owner = request.get("decision_id") or request.get("user_id") or request.get("anonymous_id")
            if needs_id:
                if not (is_named := bool(request.get("event_id"))):
                    request["event_id"], self.has_made_ids = _made_id(owner, request), True
                key = hash((owner, request.get("experiment"), request.get("metric"), request["event_id"]))
                events.append((row, key, request.get("reward"), is_named))
            batch = self._filling[hash(owner) % LANES]
            batch.rows.append(row)
            batch.requests.append(request)
            if len(batch.rows) == MAX_BATCH:
                self._store(batch)
                self._filling[batch.lane] = Batch(batch.lane, [], [])
        self.rewards += len(rows)
        self._database.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", events)

    def finish(self) -> None:
        """Raises a Problem if two rows have one event id and unlike amounts, since one would be lost."""
        for batch in self._filling:
            self._store(batch)
        self._database.execute(_FIND_REPEATS)
        query = "SELECT row, first_row FROM repeats WHERE differs LIMIT 1"
        for row, first_row in self._database.execute(query):
            complaint = (
                f"row {row} has the event id of row {first_row} and another amount, so it would not count."
            )
            raise bad_file(
                self._path, f"{complaint} Add them up, or name each row's own id with --event-column."
            )

    def batches(self) -> Iterator[Batch]:
        query = "SELECT row, ordinal FROM repeats WHERE row BETWEEN ? AND ? AND NOT is_named"
        for (body,) in self._database.execute("SELECT body FROM batches ORDER BY rowid"):
            batch = json.decode(body, type=Batch)
            if ordinals := dict(self._database.execute(query, (batch.rows[0], batch.rows[-1]))):
                for row, request in zip(batch.rows, batch.requests, strict=True):
                    if row in ordinals:  # The second of two identical rows is another event.
                        request["event_id"] = f"{request['event_id']}-{ordinals[row]}"
            yield batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            remedy = "Make room, or name another folder in TMPDIR."
            raise bad_file(self._path, f"its rows cannot be held in a temporary file ({error}). {remedy}")

    def _store(self, batch: Batch) -> None:
        """Stores a batch, in halves if its ids are so long that the service would refuse its size."""
        if len(body := json.encode(batch)) > _BATCH_BYTES:
            half = len(batch.rows) // 2
            for part in (slice(half), slice(half, None)):
                self._store(Batch(batch.lane, batch.rows[part], batch.requests[part]))
        elif batch.rows:
            self._database.execute("INSERT INTO batches VALUES (?)", (body,))


def _made_id(owner: object, request: RewardRequest) -> str:
    """Returns an id that the same event has in any file, however that is sorted or saved.

    Rewards that were sent under these ids stay stored, so a change here would count their files again.
    """
    time, reward = request.get("occurred_at"), request.get("reward")
    # Spreadsheets drop the seconds.
    minute = "" if time is None else int(time.timestamp() // 60)
    text = f"{owner}\0{minute}\0{1.0 if reward is None else reward + 0.0}"
    return "file-" + hashlib.blake2s(text.encode(), digest_size=12).hexdigest()
