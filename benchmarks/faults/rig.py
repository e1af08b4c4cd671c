"""A node with its Redis, its database and a clock that can be set, and the wait for it to count again."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from urllib3.exceptions import HTTPError

from tests.support.servers import KEYS, child, descendants, serve, wait_for

RECOVERY_SECONDS = 15


class Rig(ExitStack):
    def __init__(self, folder, redis, database, random):
        super().__init__()
        self._folder, self.redis, self.database, self.random = folder, redis, database, random
        self.callers = None
        self.stored_before = 0  # the history holds every event from before this time

    def __enter__(self):
        with ExitStack() as unless_started:
            unless_started.callback(self.close)
            self.enter_context(self.redis)
            self.enter_context(self.database)
            self._seconds_ahead = self.enter_context(open(self._folder / "seconds-ahead", "wb"))
            self.set_clock_ahead(0)
            self._node = self.enter_context(ExitStack())
            self.start_node()
            unless_started.pop_all()
        return self

    def start_node(self):
        paths = [Path(__file__).with_name("clock"), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = KEYS | {
            "WHICHARM_REDIS_URL": self.redis.url,
            "WHICHARM_DATABASE_URL": self.database.url,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "SECONDS_AHEAD_FILE": self._seconds_ahead.name,
        }
        self.server = self._node.enter_context(serve(self._folder, env=env))

    def stop_node(self):
        self._node.close()

    def set_clock_ahead(self, seconds):
        os.pwrite(self._seconds_ahead.fileno(), seconds.to_bytes(8), 0)

    def process(self, name):
        def found():
            with suppress(ValueError):  # it is being started again
                return child(self.server, name)

        return wait_for(found)

    def any_worker(self):
        workers = sorted(wait_for(lambda: descendants(self.process("web server"))))
        return workers[self.random.randrange(2) % len(workers)]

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
        """Returns the seconds until the service counted again, or None if it did not do so in time.

        It counts once SQL has a new trial of every experiment and a new link, and callers meet no outage.
        """
        seconds = self._time_to_count()
        if seconds is None or self.redis.is_in_step():
            return seconds
        # A failover may still be under way, and interrupt the service once more.
        wait_for(self.redis.is_in_step)
        again = self._time_to_count()
        return again and max(seconds, again)

    def _time_to_count(self):
        started = time.monotonic()
        deadline = started + RECOVERY_SECONDS
        for condition in (lambda: self._stores_trials(deadline), self.callers.are_served):
            while not condition() and time.monotonic() <= deadline:
                time.sleep(0.05)
        seconds = time.monotonic() - started
        return seconds if seconds <= RECOVERY_SECONDS else None

    def _stores_trials(self, deadline):
        started = time.monotonic()
        if not (users := self.callers.probe()):
            return False
        listed = ", ".join(map(repr, users))
        stored = f"SELECT count(*) FROM trials JOIN links USING (user_id) WHERE user_id IN ({listed})"
        while self.database.query(stored) != [(len(users),)]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self.stored_before = started  # since each shard's stream is stored in order
        return True
