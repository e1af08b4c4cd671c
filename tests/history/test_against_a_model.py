"""The whole API, in seeded random sequences with faults between, against a plain model."""

from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

pytestmark = pytest.mark.storage


WINDOW_MS = 10_000
NAMES, USERS, VARIANTS = st.sampled_from("xy"), st.sampled_from([None, "u", "v", "w"]), st.sampled_from("abc")
WORKERS, REWARDS = st.integers(0, 1), st.sampled_from([0, 0.25, 1])


@dataclass
class Trial:
    decision: dict
    at_ms: int
    user_id: str | None
    reward: float | None = None
    late_reward: float | None = None


@dataclass
class Model:
    name: str
    enabled: dict = field(default_factory=lambda: {"a": True, "b": True})
    state: str = "running"
    winner: str | None = None
    trials: list = field(default_factory=list)
    deleted: bool = False

    @property
    def control(self):
        return next(name for name, enabled in self.enabled.items() if enabled)

    def trial_of(self, user_id):
        return next((trial for trial in self.trials if user_id and trial.user_id == user_id), None)


class Machine(RuleBasedStateMachine):
    def __init__(self, workers, run):
        super().__init__()
        self.workers, self.service, self.run = workers, workers[0], run
        self.models, self.given = {}, []

    def path(self, name):
        return f"/admin/experiments/{name}{self.run}"

    @initialize()
    def start(self):
        self.create("x")

    @rule(name=NAMES)
    def create(self, name):
        body = {"name": f"{name}{self.run}", "variants": ["a", "b"], "window_seconds": WINDOW_MS // 1000}
        assert self.service.send("POST", "/admin/experiments", body).status_code == (
            200 if name in self.models else 201
        )
        self.models.setdefault(name, Model(body["name"]))

    @rule(name=NAMES, users=st.lists(USERS, min_size=1, max_size=4), worker=WORKERS)
    def choose(self, name, users, worker):
        requests = [{"experiment": f"{name}{self.run}", "user_id": user_id} for user_id in users]
        results = self.workers[worker].ok("POST", "/choose/batch", {"requests": requests})["results"]
        for user_id, decision in zip(users, results, strict=True):
            if name in self.models:
                self.given.append(
                    (self.models[name], decision, self.expect(self.models[name], user_id, decision))
                )
            else:
                assert decision["error"]["status"] == 404

    def expect(self, model, user_id, decision):
        got, trial = (decision["variant"], decision["reason"], decision["counted"]), model.trial_of(user_id)
        if model.state != "running":
            assert got == (model.winner or model.control, "winner" if model.winner else "paused", False)
            return None
        if trial and not model.enabled[trial.decision["variant"]]:
            assert got == (model.control, "unavailable", False)
            return None
        if trial:
            assert decision == trial.decision | {"reason": "sticky", "counted": False}
            return trial
        assert (model.enabled[decision["variant"]], *got[1:]) == (True, "policy", True)
        model.trials.append(Trial(decision, self.service.clock(), user_id))
        return model.trials[-1]

    @precondition(lambda self: self.given)
    @rule(pick=st.integers(0, 30), reward=REWARDS, worker=WORKERS)
    def reward_by_id(self, pick, reward, worker):
        model, decision, trial = self.given[pick % len(self.given)]
        reply = self.workers[worker].send(
            "POST", "/reward", {"decision_id": decision["decision_id"], "reward": reward}
        )
        assert reply.json["status"] == (
            404 if model.deleted else self.credit(model, trial, reward) or "ignored"
        )

    @rule(name=NAMES, user_id=USERS.filter(bool), reward=REWARDS, worker=WORKERS)
    def reward_by_user(self, name, user_id, reward, worker):
        body, model = (
            {"experiment": f"{name}{self.run}", "user_id": user_id, "reward": reward},
            self.models.get(name),
        )
        expected = (
            404 if model is None else self.credit(model, model.trial_of(user_id), reward) or "not_enrolled"
        )
        assert self.workers[worker].send("POST", "/reward", body).json["status"] == expected

    def credit(self, model, trial, reward):
        if model.state == "archived":
            return "ignored"
        if trial is None:
            return None
        remembered = trial.reward is not None and self.service.clock() < trial.at_ms + 2 * WINDOW_MS
        if self.service.clock() > trial.at_ms + WINDOW_MS and not remembered:
            if trial.reward is None and trial.late_reward is None:
                trial.late_reward = reward
            return "late"
        if trial.reward is not None:
            return "duplicate"
        trial.reward = reward
        return "counted"

    @rule(name=NAMES, state=st.sampled_from(["running", "running", "paused", "concluded", "archived"]))
    def change_state(self, name, state):
        if model := self.models.get(name):
            winner = {"concluded": model.control, "archived": model.winner}.get(state)
            status = self.service.send(
                "PATCH", self.path(name), {"state": state, "winner": winner}
            ).status_code
            assert status == (409 if model.state == "archived" != state else 200)
            if status == 200:
                model.state, model.winner = state, winner

    @rule(name=NAMES, variant=VARIANTS, enabled=st.booleans())
    def change_variant(self, name, variant, enabled):
        if (model := self.models.get(name)) and model.state != "archived":
            after = model.enabled | {variant: enabled}
            valid = any(after.values()) and after.get(model.winner, True)
            reply = self.service.send(
                "PATCH", self.path(name), {"variants": [{"name": variant, "enabled": enabled}]}
            )
            assert reply.status_code == (200 if valid else 422)
            model.enabled = after if valid else model.enabled

    @rule(name=NAMES)
    def delete(self, name):
        model = self.models.get(name)
        expected = 404 if model is None else 409 if model.trials and model.state != "archived" else 204
        assert self.service.send("DELETE", self.path(name)).status_code == expected
        if expected == 204:
            self.models.pop(name).deleted = True

    @rule(user_id=USERS.filter(bool))
    def erase(self, user_id):
        self.service.ok("POST", "/admin/erasures", {"user_id": user_id})
        for model in self.models.values():
            if trial := model.trial_of(user_id):
                trial.user_id = None

    @rule(seconds=st.sampled_from([1, 6, 30]))
    def wait(self, seconds):
        self.service.clock.advance(seconds)

    @rule(flush_scripts=st.booleans())
    def lose_redis(self, flush_scripts):
        self.service.drain()
        self.service.restore_redis({})
        self.service.drain()
        if flush_scripts:
            self.service.store.on_each_primary(lambda server: server.script_flush())

    @rule()
    def compare(self):
        assert self.service.audit().faults == []
        for model in self.models.values():
            rows = self.service.history(model.name)
            assert {
                row["decision_id"]: (row["user_id"], row["reward"], row["late_reward"]) for row in rows
            } == {
                each.decision["decision_id"]: (each.user_id, each.reward, each.late_reward)
                for each in model.trials
            }
            assert self.service.report(model.name)["late_rewards"] == sum(
                each.late_reward is not None for each in model.trials
            )
            if model.state != "archived":
                self.service.assert_stores_agree(model.name)

    def teardown(self):
        self.compare()
        for name in self.models:
            self.service.ok("PATCH", self.path(name), {"state": "archived"})
            self.service.send("DELETE", self.path(name))


def test_the_service_behaves_as_a_plain_model_does(service):
    workers, runs = [service, service.another_worker()], count()
    options = settings(
        derandomize=True,
        deadline=None,
        max_examples=6,
        stateful_step_count=40,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(workers, next(runs)), settings=options)
