"""A node under Sentinel, on SQLite or PostgreSQL, and the faults that can be done to it."""

import os
import shutil
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager, suppress

from redis import RedisError
from urllib3.exceptions import HTTPError

from tests.support.engines import Postgres, Sentinels
from tests.support.servers import KEYS, child, descendants, serve, wait_for
from whicharm.history import tables
from whicharm.history.database import Database


class Rig(ExitStack):
    def __init__(self, folder, engine, random):
        super().__init__()
        self._folder, self._engine, self._random = folder, engine, random
        self.callers = None

    def __enter__(self):
        self._redis = self.enter_context(
            Sentinels("appendonly yes", "appendfsync always", down_after_ms=1000)
        )
        self._postgres = self.enter_context(Postgres()) if self._engine == "postgres" else None
        self._database_url = (
            self._postgres.url() if self._postgres else f"sqlite:///{self._folder}/history.db"
        )
        self._node = self.enter_context(ExitStack())
        self._start()
        return self

    def insist(self, method, path, body=None):
        """Repeats an admin call until it is neither cut off nor told to try again."""

        def attempt():
            with suppress(HTTPError):
                reply = self.server.request(method, path, body)
                return reply.status != 503 and reply

        reply = wait_for(attempt)
        assert reply.status < 300, reply.text
        return reply

    def recover(self):
        """Returns once decisions count again, and the replica is back in step."""
        wait_for(self._has_replica)
        counted = self.callers.words["policy"] + 5
        wait_for(lambda: self.callers.words["policy"] >= counted)

    def store_all(self):
        """Returns a time before which the history holds every event. Each shard's stream is in order."""
        started = time.monotonic()
        for name in self.callers.names:
            self._wait_for_a_trial_of(name)
        return started

    # The faults.

    def kill_worker(self):
        os.kill(self._any_worker(), signal.SIGKILL)

    def kill_writer(self):
        os.kill(self._child("history writer"), signal.SIGKILL)
        self.store_all()

    def kill_node(self):
        for pid in (self.server.process.pid, *descendants(self.server.process.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._node.close()
        self._start()

    def crash_primary(self):
        primary = self._roles()[0]
        primary.kill()
        primary.start()

    def crash_replica(self):
        replica = self._roles()[1]
        replica.kill()
        self._a_while()
        replica.start()

    def lose_database(self):
        if self._postgres:
            self._postgres.stop()
            self._postgres.start()
            return
        with closing(sqlite3.connect(self._folder / "history.db", timeout=60)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            self._a_while()

    def freeze_worker(self):
        with _frozen(self._any_worker()):
            self._a_while()

    def freeze_writer(self):
        with _frozen(self._child("history writer")):
            self._a_while()

    def freeze_primary(self):
        """For long enough, at times, that it is deposed and then comes back."""
        with self._roles()[0].frozen():
            time.sleep(self._random.choice([0.3, 0.6, 2.5]))

    def freeze_replica(self):
        with self._roles()[1].frozen():
            self._a_while()

    def freeze_replica_and_writer(self):
        with self._roles()[1].frozen():
            self.freeze_writer()

    def fail_over_to_a_lagging_replica(self):
        primary, replica = self._roles()
        with replica.frozen():
            _ask(primary, "CLIENT", "KILL", "TYPE", "replica")
            self._a_while()
            primary.kill()
        deadline = time.monotonic() + 15  # the sentinels may decline, soon after another failover
        wait_for(lambda: _ask(replica, "INFO")["role"] == "master" or time.monotonic() > deadline)
        self._a_while()
        primary.start()

    def empty_redis(self):
        stored_before = self.store_all()
        _ask(self._roles()[0], "FLUSHALL")
        self.callers.excused.append((stored_before, time.monotonic()))

    def restore_backup(self):
        stored_before, backup = self.store_all(), self._back_up()
        self.change_experiment()
        self._a_while()
        # A node that is killed leaves events in the stream, which may not fit the backup's definitions.
        if self._random.random() < 0.5:
            os.kill(self._child("history writer"), signal.SIGKILL)
        self._node.close()
        self._restore(backup)
        self.callers.excused.append((stored_before, time.monotonic()))
        self._start()

    def rebuild(self):
        result = self.server.run("rebuild")
        assert "Traceback" not in result.stderr, result.stderr

    def change_experiment(self):
        path = f"/admin/experiments/{self._random.choice(list(self.callers.names))}"
        now = self.insist("GET", path).json
        patches = self._random.choice(
            [
                [{"variants": [f"v{len(now['variants'])}"]}],
                [{"window_seconds": now["window_seconds"] + 2}],
                [{"reward_range": [0, now["reward_range"][1] + 1]}],
                [{"state": "paused"}, {"state": "running"}],
                [{"variants": [{"name": "a", "enabled": enabled}]} for enabled in (False, True)],
            ]
        )
        for patch in patches:
            self.insist("PATCH", path, patch)

    def _start(self):
        env = KEYS | {"WHICHARM_REDIS_URL": self._redis.url, "WHICHARM_DATABASE_URL": self._database_url}
        self.server = self._node.enter_context(serve(self._folder, env=env))

    def _a_while(self):
        time.sleep(self._random.uniform(0.1, 0.7))

    def _child(self, name):
        def found():
            with suppress(ValueError):  # it is being started again
                return child(self.server, name)

        return wait_for(found)

    def _any_worker(self):
        workers = sorted(wait_for(lambda: descendants(self._child("web server"))))
        return workers[self._random.randrange(2) % len(workers)]

    def _roles(self):
        """The primary and the other server, as the sentinels have them."""
        port = self._redis.sentinels[0].client.sentinel_master("main")["port"]
        return sorted((self._redis.primary, self._redis.replica), key=lambda node: node.port != port)

    def _has_replica(self):
        states = [sentinel.client.sentinel_master("main") for sentinel in self._redis.sentinels]
        if len({state["port"] for state in states}) > 1 or any(
            state["flags"] != "master" for state in states
        ):
            return False
        primary, replica = self._roles()
        with suppress(RedisError):
            if replica.client.info()["role"] == primary.client.info()["role"] == "master":
                replica.client.replicaof(
                    "127.0.0.1", primary.port
                )  # as the sentinels would, some seconds later
            return primary.client.info().get("slave0", {}).get("state") == "online"

    def _wait_for_a_trial_of(self, name):
        def is_stored():
            user = f"probe-{time.monotonic()}"
            if not self.callers.probe(name, user):
                return False
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                with database.reading() as connection:
                    if connection.execute(tables.trials.select().filter_by(user_id=user)).first():
                        return True
                time.sleep(0.02)
            return False

        with closing(Database(self._database_url)) as database:
            wait_for(is_stored)

    def _back_up(self):
        backup = self._folder / "backup"
        backup.unlink(missing_ok=True)
        if self._postgres:
            self._postgres.run("pg_dump", "--format=custom", f"--file={backup}", self._database_url)
        else:
            with closing(sqlite3.connect(self._folder / "history.db")) as connection:
                connection.execute(f"VACUUM INTO '{backup}'")
        return backup

    def _restore(self, backup):
        if self._postgres:
            self._database_url = self._postgres.new_database()
            self._postgres.run(
                "pg_restore", "--no-owner", "--single-transaction", f"--dbname={self._database_url}", backup
            )
            return
        for suffix in ("-wal", "-shm"):
            (self._folder / f"history.db{suffix}").unlink(missing_ok=True)
        shutil.copy(backup, self._folder / "history.db")


# How often each comes, beside the others. Those that take several seconds come less often.
FAULTS = {
    Rig.kill_worker: 10,
    Rig.kill_writer: 4,
    Rig.kill_node: 2,
    Rig.crash_primary: 8,
    Rig.crash_replica: 5,
    Rig.lose_database: 6,
    Rig.freeze_worker: 6,
    Rig.freeze_writer: 6,
    Rig.freeze_primary: 6,
    Rig.freeze_replica: 6,
    Rig.freeze_replica_and_writer: 6,
    Rig.fail_over_to_a_lagging_replica: 8,
    Rig.empty_redis: 4,
    Rig.restore_backup: 3,
    Rig.rebuild: 2,
    Rig.change_experiment: 18,
}


def _ask(node, *command):
    """Repeats a command until it is answered: a failover disconnects a server's clients."""

    def attempt():
        with suppress(RedisError):
            return [node.client.execute_command(*command)]

    return wait_for(attempt)[0]


@contextmanager
def _frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
