"""Visitors who keep a record of all that they sent and were told, to count against afterwards."""

import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from urllib3.exceptions import HTTPError

from tests.support.servers import wait_for

USER_PREFIX = "visitor-"
OUTAGE = ("fallback", "/reward 503")
_THREADS = 4
_MOST_VISITS_A_THREAD = 5000
_MOST_SECONDS = 120
_REST_SECONDS = 0.02
_BATCH = 1000
_NUMBERS = itertools.count()


class Load:
    """Each visitor is a new user, who chooses once and, if counted, rewards once."""

    def __init__(self, *servers, names=None):
        self.servers = list(servers)
        self.names = names or [f"load-{next(_NUMBERS)}"]
        self.sent = set()  # of (experiment, user id)
        self.trials = {}  # the acknowledged decisions, by (experiment, user id)
        self.rewarded = set()  # the decision ids whose reward was acknowledged
        self._answers = []
        self._stop = threading.Event()
        for name in self.names:
            servers[0].post("/admin/experiments", {"name": name, "variants": ["old", "new"]})

    def __enter__(self):
        self._pool = ThreadPoolExecutor(_THREADS)
        self._visitors = [self._pool.submit(self._visit, number) for number in range(_THREADS)]
        try:
            self.goes_on()
        except BaseException:
            self._stop.set()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._stop.set()
        self._pool.shutdown()
        for visitor in self._visitors:
            visitor.result()

    @property
    def answers(self):
        """Counts of reasons, reward statuses, HTTP statuses other than 200, and "cut off"."""
        return Counter(list(self._answers))

    def meets(self, answer, times=20):
        goal = self.answers[answer] + times
        wait_for(lambda: self.answers[answer] >= goal, seconds=45)

    def goes_on(self):
        self.meets("counted", 60)

    def _visit(self, thread):
        deadline = time.monotonic() + _MOST_SECONDS
        for number in range(_MOST_VISITS_A_THREAD):
            if self._stop.wait(_REST_SECONDS) or time.monotonic() > deadline:
                return
            name, user = self.names[number % len(self.names)], f"{USER_PREFIX}{thread}-{number}"
            self.sent.add((name, user))
            decision = self._call(thread, "/choose", {"experiment": name, "user_id": user}, "reason")
            if decision.get("counted"):
                self.trials[name, user] = decision
                # Through the next node, if there is one.
                outcome = self._call(
                    thread + 1, "/reward", {"decision_id": decision["decision_id"]}, "status"
                )
                if outcome.get("status") == "counted":
                    self.rewarded.add(decision["decision_id"])

    def _call(self, turn, path, body, field):
        try:
            reply = self.servers[turn % len(self.servers)].request("POST", path, body)
        except HTTPError:
            self._answers.append("cut off")
            return {}
        self._answers.append(reply.json[field] if reply.status == 200 else f"{path} {reply.status}")
        return reply.json if reply.status == 200 else {}

    def stored(self, server):
        """The history's rows by (experiment, user id), none of which may come twice."""
        rows = [
            ((name, row["user_id"]), row)
            for name in self.names
            for line in server.request(
                "GET", f"/admin/experiments/{name}/history?format=jsonl"
            ).text.splitlines()
            for row in [json.loads(line)]
        ]
        assert len(dict(rows)) == len({row["decision_id"] for _, row in rows}) == len(rows)
        return dict(rows)

    def verify(self, server, allowing=(), surviving=None):
        """Acknowledged ≤ stored ≤ sent, and Redis agrees.

        Where Redis lost data, `surviving` stands for the acknowledged: the rows that SQL held before.
        """
        assert self.answers.keys() <= {"policy", "counted", *allowing}, self.answers
        settle(server)
        stored = self.stored(server)
        rewarded = {row["decision_id"] for row in stored.values() if row["reward"] is not None}
        owed, owed_rewards = self.trials, self.rewarded
        if surviving is not None:
            owed = surviving
            owed_rewards = {row["decision_id"] for row in owed.values() if row["reward"] is not None}
        assert owed and owed_rewards
        assert owed.keys() <= stored.keys() <= self.sent
        assert all(_same(decision, stored[visitor]) for visitor, decision in owed.items())
        assert owed_rewards <= rewarded <= {each["decision_id"] for each in self.trials.values()}

        again = _batches(server, "/choose", [{"experiment": name, "user_id": user} for name, user in stored])
        assert {each["reason"] for each in again} == {"sticky"}
        assert all(map(_same, again, stored.values()))
        ids = [row["decision_id"] for row in stored.values()]
        retries = _batches(server, "/reward", [{"decision_id": each} for each in ids])
        assert [each["status"] for each in retries] == [
            "duplicate" if each in rewarded else "counted" for each in ids
        ]
        settle(server)
        reports = [server.get(f"/admin/experiments/{name}/report") for name in self.names]
        for count in ("trials", "successes"):
            assert sum(each[count] for report in reports for each in report["variants"]) == len(stored)
        checked = server.run("check")
        assert checked.returncode == 0, checked.stdout + checked.stderr
        assert "Traceback" not in server.log.read_text() and '"error":' not in server.log.read_text()


def settle(server):
    """Until Redis can count and SQL has all of its events."""
    wanted = {"whicharm_writer_backlog": 0, "whicharm_redis_ready": 1, "whicharm_database_up": 1}
    wait_for(lambda: wanted.items() <= server.metrics().items(), seconds=45)


def _same(one, other):
    return all(one[field] == other[field] for field in ("decision_id", "variant", "probability"))


def _batches(server, path, requests):
    pieces = (requests[start : start + _BATCH] for start in range(0, len(requests), _BATCH))
    return [each for piece in pieces for each in server.post(f"{path}/batch", {"requests": piece})["results"]]
