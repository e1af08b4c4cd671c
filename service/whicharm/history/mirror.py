"""A worker's copy of the experiments in SQL, for when Redis cannot say. No request waits long for it."""

import threading
import time
from concurrent.futures import Future

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from whicharm.history import experiments, tables
from whicharm.history.database import Database
from whicharm.model.experiment import Experiment

_PERIOD_SECONDS = 1.0
_PATIENCE_SECONDS = 0.4


class Mirror:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._experiments: dict[str | int, Experiment] = {}
        self.revisions: dict[int, str] = {}
        self._lock = threading.Lock()
        self._attempt: Future[bool] = Future()
        self._attempt.set_result(False)
        self._started = -float("inf")

    def get(self, reference: str | int) -> Experiment | None:
        return self._experiments.get(reference)

    def in_shard(self, shard: int) -> list[Experiment]:
        """At least as new as a revision read before."""
        return [each for name, each in self._experiments.items() if each.shard == shard and name == each.name]

    def follow(self) -> None:
        while True:
            self.refresh(0)
            time.sleep(_PERIOD_SECONDS)

    def refresh(self, max_age_seconds: float, patience_seconds: float = _PATIENCE_SECONDS) -> bool:
        """Says whether SQL answered. The query gets a thread, which a frozen server may hold for ever."""
        with self._lock:
            if self._attempt.done() and time.monotonic() - self._started >= max_age_seconds:
                self._attempt, self._started = Future(), time.monotonic()
                threading.Thread(target=self._try, args=(self._attempt,), daemon=True).start()
            attempt, deadline = self._attempt, self._started + patience_seconds
        try:
            return attempt.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            return False

    def catch_up(self) -> bool:
        """Says whether the copy now holds every change made before this call."""
        # Twice, since the first may join a refresh that began before the change.
        return self.refresh(0) and self.refresh(0)

    def _try(self, attempt: Future[bool]) -> None:
        answered = False
        try:
            self._read()
            answered = True
        except SQLAlchemyError:
            pass  # the writer logs it
        finally:
            attempt.set_result(answered)

    def _read(self) -> None:
        with self._database.reading() as connection:
            revisions = {row.shard: row.revision for row in connection.execute(select(tables.shards))}
            revised = {
                shard for shard, revision in revisions.items() if self.revisions.get(shard) != revision
            }
            if not revised:
                return
            old = self._experiments
            new = {reference: each for reference, each in old.items() if each.shard not in revised}
            for shard in revised:
                for name, (experiment_id, stamp) in experiments.stamps(connection, shard).items():
                    unchanged = name in old and old[name].stamp == stamp
                    new[name] = new[experiment_id] = (
                        old[name] if unchanged else experiments.get(connection, name)
                    )
        self._experiments, self.revisions = new, revisions
