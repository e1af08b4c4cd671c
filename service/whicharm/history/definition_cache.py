"""Keeps a copy of SQL's experiments and keys in each worker. A thread refreshes it, so no read waits."""

import threading
import time
from concurrent.futures import Future

from whicharm.history import experiments, named_keys
from whicharm.history.database import Database, DatabaseError
from whicharm.history.shards import read_shards
from whicharm.model.experiment import Experiment
from whicharm.model.named_keys import Keyring
from whicharm.problems import Problem

# A copy that SQL has not confirmed for this long may lack an experiment.
_CURRENT_SECONDS = 2


class SqlDefinitionCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._experiments: dict[str | int, Experiment] = {}
        self.revisions: dict[int, str] = {}
        self.keyring = Keyring()
        self.read_at = 0.0  # on the monotonic clock: the copy holds every change from before this time
        self._lock = threading.Lock()
        self._attempt: Future[bool] = Future()
        self._attempt.set_result(False)
        self._started = 0.0

    @property
    def is_current(self) -> bool:
        return bool(self.read_at) and (
            self.read_at == self._started or time.monotonic() - self.read_at < _CURRENT_SECONDS
        )

    def get(self, reference: str | int) -> Experiment | None:
        return self._experiments.get(reference)

    def all(self) -> list[Experiment]:
        return [experiment for key, experiment in self._experiments.items() if key == experiment.name]

    def refresh(self, patience_seconds: float) -> bool:
        """Starts a refresh in a thread, unless one is under way, and returns whether it succeeds in time.

        Waits until `patience_seconds` after that refresh began, so not at all if SQL has hung for longer.
        """
        with self._lock:
            if self._attempt.done():
                self._attempt, self._started = Future(), time.monotonic()
                threading.Thread(target=self._try, args=(self._attempt,), daemon=True).start()
            attempt, deadline = self._attempt, self._started + patience_seconds
        try:
            return attempt.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            return False

    def _try(self, attempt: Future[bool]) -> None:
        answered = False
        try:
            self._read()
            self.read_at, answered = self._started, True
        except (DatabaseError, Problem):
            pass  # an outage, which the writer logs
        finally:
            attempt.set_result(answered)

    def _read(self) -> None:
        with self._database.reading() as connection:
            if named_keys.version(connection) != self.keyring.version:
                self.keyring = named_keys.keyring(connection)
            revisions = {row.shard: row.revision for row in read_shards(connection)}
            revised = {shard for shard in revisions if self.revisions.get(shard) != revisions[shard]}
            if not revised:
                return
            old = self._experiments
            new = {reference: cached for reference, cached in old.items() if cached.shard not in revised}
            for shard in revised:
                for name, (experiment_id, stamp) in experiments.stamps(connection, shard).items():
                    unchanged = name in old and old[name].stamp == stamp
                    experiment = old[name] if unchanged else experiments.get(connection, name)
                    new[name] = new[experiment_id] = experiment
        self._experiments, self.revisions = new, revisions
