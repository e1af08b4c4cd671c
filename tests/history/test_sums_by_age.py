"""The sequential tests' stored sums equal a plain pass over the rows, in whatever order those were stored."""

from collections import Counter
from random import Random

import pytest

from tests.history.plain_sums import assert_sums_are_of_the_rows
from tests.support.service import Service
from whicharm.history import sequential_tests
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.learners import prediction
from whicharm.live import confirming
from whicharm.model.clock import to_datetime
from whicharm.writer import comparing

STEPS_EACH = 70
AMOUNTS = {"reward_range": [-2, 6], "missing_reward": 0, "clip_rewards": True}
SPEND = {"name": "spend", "aggregate": "sum", "guardrail": {"tolerance": 0.9}} | AMOUNTS
LOAD = {"name": "load", "aggregate": "mean", "direction": "lower", "window_seconds": 8} | AMOUNTS
KINDS = {
    "segments": {"segments": ["x", "y"], "metrics": [SPEND], "direction": "lower"} | AMOUNTS,
    "delivery": {"aggregate": "sum", "delivery_seconds": 12, "metrics": [LOAD]} | AMOUNTS,
    "features": {"features": ["device"], "metrics": [LOAD | {"delivery_seconds": 20}]} | AMOUNTS,
    "duel": {"kind": "duel"},
    "attributes": {"attributes": ["device"], "aggregate": "sum", "metrics": [LOAD]} | AMOUNTS,
}


class Sequence:
    def __init__(self, service, kind, seed):
        self.service, self.kind, self.random = service, kind, Random(seed)
        self.name, self.given, self.lag_ms, self.met = f"{kind}{seed}", [], 0, Counter()
        self.node = Service(service.database_url, service.store, self.nodes_clock, seed + 1)
        service.others.append(self.node)
        self.definition = service.create(self.name, window_seconds=16, **KINDS[kind])
        self.choose()

    def nodes_clock(self):
        return self.service.clock() - self.lag_ms

    def call(self, path, requests):
        """Calls a node that may be behind, as one is that stalled after it read its clock."""
        self.lag_ms = self.random.choice([0, 0, 0, 700, 5000, 13_000, 40_000])
        self.node.parts.refresh_definitions()
        results = self.node.ok("POST", f"{path}/batch", {"requests": requests})["results"]
        self.met.update(each.get("status") for each in results)
        return results

    def change(self, **fields):
        reply = self.service.send("PATCH", f"/admin/experiments/{self.name}", fields)
        assert reply.status_code in (200, 409), reply.text
        self.definition = reply.json if reply.status_code == 200 else self.definition

    def choose(self):
        requests = [
            {
                "experiment": self.name,
                "user_id": str(self.random.random()),
                "defer": self.random.random() < 0.3,
                "segment": self.random.choice(["x", "y"]) if self.kind == "segments" else None,
                "context": {"device": self.random.choice(["phone", "desk"])},
            }
            for _ in range(self.random.randint(1, 5))
        ]
        self.given += [(each, self.nodes_clock()) for each in self.call("/choose", requests)]

    def reward(self):
        """Rewards expose deferred decisions too."""
        requests, metrics = [], [None, *(each["name"] for each in self.definition["metrics"])]
        for decision, at_ms in self.random.choices(self.given[-12:], k=8):
            fields = {"metric": self.random.choice(metrics), "event_id": self.random.randrange(3)}
            fields["reward"] = self.random.choice([-3, -1, 0, 0.3, 2, 2, 5, 9])
            if self.kind == "duel":
                fields = {"preferred": decision[self.random.choice(["variant", "rival"])]}
            if self.random.random() < 0.5:
                fields["occurred_at"] = to_datetime(at_ms).isoformat()
            requests.append({"decision_id": decision["decision_id"]} | fields)
        self.call("/reward", requests)

    def wait(self):
        self.service.clock.advance(self.random.choice([0.5, 1, 2, 4, 4, 9, 20]))

    def work_a_little(self):
        self.service.parts.writer.round()

    def add_variant_or_metric(self):
        if self.kind == "duel" or self.random.random() < 0.5:
            self.change(variants=[{"name": self.random.choice("cd")}])
        else:
            self.change(metrics=[{"name": "later"} | AMOUNTS])

    def widen_or_narrow(self):
        fields = {"window_seconds": self.random.choice([12, 16, 33])}
        if self.kind != "duel" and self.random.random() < 0.5:
            fields = {"reward_range": [-2, self.random.choice([6, 9, 30])]}
        further = [each["name"] for each in self.definition["metrics"]]
        name = self.random.choice([None, *further])
        self.change(**{"metrics": [{"name": name} | fields]} if name else fields)

    def jump_ahead_and_back(self):
        seconds = self.random.choice([20, 86_400])
        self.service.clock.advance(seconds)
        self.service.drain()
        self.service.clock.advance(-seconds)

    def lose_redis(self):
        self.service.restore_redis({})
        self.service.drain()

    def check(self):
        self.service.drain()
        # Wait out the jobs' pauses, and the later one that a clock which was a little ahead has set.
        for _ in range(2):
            query = "SELECT compare_at_ms FROM progress UNION SELECT guard_at_ms FROM progress"
            dues_ms = [due_ms for (due_ms,) in self.service.sql(query) if due_ms]
            self.service.clock.now_ms = max([self.service.clock() + 1000, *dues_ms])
            self.service.drain()
        assert_sums_are_of_the_rows(self.service, self.name)


STEPS = {
    Sequence.choose: 10,
    Sequence.reward: 16,
    Sequence.wait: 10,
    Sequence.work_a_little: 12,
    Sequence.add_variant_or_metric: 1.5,
    Sequence.widen_or_narrow: 2,
    Sequence.jump_ahead_and_back: 1,
    Sequence.lose_redis: 0.5,
    Sequence.check: 3,
}


@pytest.mark.storage
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_the_sums_are_those_of_the_rows(service, monkeypatch, seed, kind):
    monkeypatch.setattr(confirming, "_PATIENCE_SECONDS", 10)
    for name in ("_TRIALS_AT_ONCE", "_SINGLE_TRIALS_AT_ONCE"):
        monkeypatch.setattr(comparing, name, 12)
    monkeypatch.setattr(sequential_tests, "_SLICE_NUMBERS", 100)
    for name, least in (("_LEAST_REWARDED", 2), ("_STRAYS", 0), ("_LEAST_STEP", 4), ("_LEAST_EXPLAINED", 0)):
        monkeypatch.setattr(prediction, name, least)
    sequence = Sequence(service, kind, seed)
    for step in sequence.random.choices(*zip(*STEPS.items(), strict=True), k=STEPS_EACH):
        step(sequence)
    sequence.check()
    sequence.choose()
    service.clock.advance(4.2)  # so the new trials have only just reached the youngest age
    sequence.change(state="archived")
    sequence.check()
    assert sequence.met["counted"] > 5
    assert sequence.met["late"]
    if kind == "attributes":
        assert service.sql("SELECT * FROM predictions WHERE prediction != 0")


def test_the_pause_after_a_very_wide_test_is_not_taken_for_one_that_a_wrong_clock_set(service, monkeypatch):
    monkeypatch.setattr(comparing, "_CELLS_A_MS", 1e-6)
    service.create()
    service.choose()
    assert any(service.parts.writer.round() for _ in range(20))
    assert service.sql("SELECT compare_at_ms FROM progress") == [(service.clock() + LONGEST_PAUSE_MS,)]


def test_disabled_variants_do_not_put_off_the_gain(service):
    service.create(variants=[{"name": f"v{n}", "enabled": n < 2} for n in range(100)], window_seconds=1)
    service.reward_many(service.choose_many(200)[::2])
    service.clock.advance(2)
    assert service.report()["gain"]["reason"] is None
