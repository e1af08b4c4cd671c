"""Callers who keep their own record of what they sent and were told, and compare it with the history."""

import itertools
import json
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

from urllib3.exceptions import HTTPError

# Event n is worth 2ⁿ, so a decision's total tells which events it holds, and whether one came twice.
EVENTS = 4
EXPERIMENTS = {
    "first": {"reward_range": [0, 8]},
    "sum": {"reward_range": [0, 8], "aggregate": "sum", "clip_rewards": True},
    # Its rewards come late, until a widening reopens their decisions.
    "brief": {"reward_range": [0, 8], "aggregate": "sum", "window_seconds": 2},
}
_THREADS = 4
_REST_SECONDS = 0.015


class Answer(NamedTuple):
    sent_at: float
    received_at: float
    word: str  # a reason or a status
    decision: dict | None = None


class Callers:
    """They go through one generation of experiments, from its creation to the comparison."""

    def __init__(self, rig, generation, seed):
        self._rig, self._seed = rig, seed
        self.names = {f"{kind}-{generation}": kind for kind in EXPERIMENTS}
        self.words = Counter()
        self.excused = []  # the periods whose events a restore took back, or that only an emptied Redis held
        self._choices = defaultdict(list)  # by experiment and user; an anonymous visit has a number
        self._rewards = defaultdict(list)  # by decision id and event
        self._known = []
        self._numbers = itertools.count()
        for name, kind in self.names.items():
            rig.insist(
                "POST", "/admin/experiments", {"name": name, "variants": ["a", "b"]} | EXPERIMENTS[kind]
            )

    @contextmanager
    def calling(self):
        stop = threading.Event()

        def call(random):
            while not stop.wait(_REST_SECONDS):
                self._act(random)

        with ThreadPoolExecutor(_THREADS) as pool:
            running = [pool.submit(call, Random(f"{self._seed} {thread}")) for thread in range(_THREADS)]
            try:
                yield
            finally:
                stop.set()
            for each in running:
                each.result()

    def probe(self, name, user):
        """Says whether a new user became a trial."""
        self._choose([(name, user)])
        return self._choices[name, user][-1].word == "policy"

    def _act(self, random):
        roll = random.random()
        if roll < 0.4 or not self._known:
            visitors = [
                (random.choice(list(self.names)), next(self._numbers))
                for _ in range(random.choice([1, 1, 8]))
            ]
            self._choose([(name, f"user-{number}" if number % 4 else number) for name, number in visitors])
            return
        # Mostly the latest, whose events are the ones at risk.
        visitor, decision_id = self._known[-1 - int(random.expovariate(1 / 60)) % len(self._known)]
        if roll < 0.55 and isinstance(visitor[1], str):
            self._choose([visitor])
        else:
            self._reward(decision_id, random.randrange(EVENTS) if self.names[visitor[0]] != "first" else 0)

    def _choose(self, visitors):
        bodies = [
            {"experiment": name, "user_id": user if isinstance(user, str) else None}
            for name, user in visitors
        ]
        for visitor, answer in zip(visitors, self._send("/choose", bodies, "reason"), strict=True):
            self._choices[visitor].append(answer)
            if answer.word == "policy":
                self._known.append((visitor, answer.decision["decision_id"]))

    def _reward(self, decision_id, event):
        body = {"decision_id": decision_id, "event_id": event, "reward": 2**event}
        self._rewards[decision_id, event] += self._send("/reward", [body], "status")

    def _send(self, path, bodies, field):
        sent_at, is_batch = time.monotonic(), len(bodies) > 1
        try:
            reply = self._rig.server.request(
                "POST", path + "/batch" * is_batch, {"requests": bodies} if is_batch else bodies[0]
            )
            results = reply.json.get("results") or [reply.json] * len(bodies)
            words = [
                str(each.get("error", each).get(field) or each.get("error", each)["status"])
                for each in results
            ]
        except HTTPError:
            results, words = [None] * len(bodies), ["cut off"] * len(bodies)
        self.words.update(words)
        return [Answer(sent_at, time.monotonic(), *each) for each in zip(words, results, strict=True)]

    def compare(self):
        """Returns counts of what was acknowledged, and of each kind of difference from the history."""
        found, rows = Counter(), []
        for name in self.names:
            text = self._rig.insist("GET", f"/admin/experiments/{name}/history?format=jsonl").text
            rows += [json.loads(line) | {"experiment": name} for line in text.splitlines()]
        by_id = {row["decision_id"]: row for row in rows}
        users = Counter((row["experiment"], row["user_id"]) for row in rows if row["user_id"])
        anonymous = sum(isinstance(user, int) for _, user in self._choices)
        found["doubled"] += len(rows) - len(by_id) + users.total() - len(users)
        found["invented"] += len(users.keys() - self._choices.keys()) + max(
            0, len(rows) - users.total() - anonymous
        )
        taken_back = set()
        for answers in self._choices.values():
            vouched = [each for each in answers if each.word in ("policy", "sticky")]
            binding = self._binding(vouched)
            found["trials"] += bool(vouched)
            found["doubled"] += sum(each.word == "policy" for each in binding[1:])
            found["lost"] += any(
                by_id.get(each.decision["decision_id"], {}).get("variant") != each.decision["variant"]
                for each in binding
            )
            taken_back |= {each.decision["decision_id"] for each in vouched} - by_id.keys()
        found["taken back"] += len(taken_back)
        sent = defaultdict(int)
        for (decision_id, event), answers in self._rewards.items():
            sent[decision_id] |= 2**event
            vouched = [each for each in answers if each.word in ("counted", "duplicate", "late")]
            if vouched and decision_id not in taken_back:
                found["rewards"] += 1
                binding = self._binding(vouched)
                counted = [each for each in binding if each.word == "counted"]
                found["doubled"] += len(counted) > 1 or any(
                    other.received_at < each.sent_at for each in counted for other in binding
                )
                if not _total(by_id[decision_id]) & 2**event:
                    found["lost" if binding else "taken back"] += 1
        found["doubled"] += sum(bool(_total(row) & ~sent[row["decision_id"]]) for row in rows)
        found["failed"] += self.words["500"]
        return found

    def _binding(self, answers):
        def is_excused(answer):
            return any(answer.received_at >= start and answer.sent_at <= end for start, end in self.excused)

        return [each for each in answers if not is_excused(each)]


def _total(row):
    return int((row["reward"] or 0) + (row["late_reward"] or 0))
