"""The whole API, in seeded random sequences with faults between, against a plain model.

A failure's captured output lists the calls of the sequence that led to it.
"""

import itertools
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from tests.history.plain_model import LOAD, MAIN, RULES, SPEND, Experiment, Links
from whicharm.live import confirming
from whicharm.model.clock import to_datetime
from whicharm.model.enrolment import enrolment_hash

pytestmark = pytest.mark.storage

SEQUENCES, STEPS_EACH = 12, 80
DAY_SECONDS = 86_400
# Every other sequence has these kinds in one layer. For each id, the kind in whose half its hash falls.
HALVES = {"plain": {"from": 0, "to": 0.5}, "features": {"from": 0.5, "to": 1}}
USERS = {"u": "plain", "v": "features", "w": "plain"}
DEVICES = {"d": "features", "e": "plain", "f": "features", "g": "plain"}
FURTHER = [
    {"name": SPEND, "aggregate": "sum", "window_seconds": RULES[SPEND].window_ms // 1000},
    {"name": LOAD, "aggregate": "mean", "window_seconds": 5, "delivery_seconds": 10, "clip_rewards": True},
]
KINDS = {
    "plain": {"metrics": FURTHER},
    "features": {"metrics": FURTHER, "features": ["device"]},
    "duel": {"kind": "duel"},
}
STATUSES = ["counted", "duplicate", "late", "ignored"]  # a reward to every experiment gets the first it met


class Sequence:
    """Each step makes a random call, and holds its answer to the model's."""

    def __init__(self, workers, number, met):
        self.workers, self.service, self.number, self.met = workers, workers[0], number, met
        self.random, self.models, self.given = Random(number), {}, []
        self.links, self.layer = Links(), []
        self.half_of = {self.id_in(half, name): half for name, half in (USERS | DEVICES).items()}
        self.users, self.devices = [*self.half_of][: len(USERS)], [*self.half_of][len(USERS) :]
        if number % 3 == 2:
            self.identify()
        for kind in KINDS:
            self.create(kind)

    def id_in(self, kind, name):
        """Returns an id whose hash falls in that kind's half of the layer."""
        user_hash = self.service.parts.gateway.signer.user_hash
        ids = (f"<{name}{self.number}.{attempt}>" for attempt in itertools.count())
        start, end = HALVES[kind].values()
        return next(each for each in ids if start <= enrolment_hash(b"layer page", user_hash(each)) < end)

    def is_layered(self, kind):
        return self.number % 2 and kind in HALVES

    def link(self, user, device):
        if device and device not in self.links.account_of:
            for model in self.models.values():
                self.met["link", "during" if model.state == "running" else "after"] += 1
            self.met["link", "before"] += len(self.models) < len(KINDS)
        self.links.add(user, device)

    def send(self, method, path, body=None):
        reply = self.random.choice(self.workers).send(method, path, body)
        print(
            self.service.clock(),
            method,
            path,
            body,
            reply.status_code,
            reply.text.strip() * ("admin" not in path),
        )
        return reply

    def hold(self, step, got, expected):
        assert got == expected
        self.met[step, expected] += 1

    def any_experiment(self):
        kind = self.random.choice(list(KINDS))
        return f"{kind}{self.number}", self.models.get(kind)

    def any_person(self, *forms):
        """Returns the ids to send, and the user and device that they stand for."""
        user, device = self.random.choice(self.users), self.random.choice(self.devices)
        return {
            "nobody": ({}, None, None),
            "user": ({"user_id": user}, user, None),
            "device": ({"anonymous_id": device}, device, None),
            "both": ({"user_id": user, "anonymous_id": device}, user, device),
        }[self.random.choice(forms or ["user", "device", "both"])]

    def any_given(self):
        """Mostly one of the latest, and often one that waits to be exposed."""
        waiting = [each for each in self.given if each[2] and not each[2].is_trial]
        among = waiting if waiting and self.random.random() < 0.4 else self.given
        return among[-1 - int(self.random.expovariate(1 / 6)) % len(among)]

    def any_reward(self, kind, decision=None, metric=None):
        """Returns the fields to send, and the metric, event id and amount that they stand for."""
        amount = self.random.choice([0, 0.25, 1])
        if kind == "duel":
            if decision is None or amount == 0.25:
                return {"tie": True}, (MAIN, "", 0.5)
            preferred = self.random.choice(sorted(decision.shown))
            return {"preferred": preferred}, (MAIN, "", int(preferred == decision.answer["variant"]))
        chosen = metric or self.random.choice(list(RULES))
        if chosen == LOAD:
            event_id, amount = self.random.choice([None, 1]), self.random.choice([0.25, 1, 3])
            fields = {"reward": amount, "metric": LOAD, "event_id": event_id}
            if decision is None or self.random.random() < 0.3:
                return fields, (LOAD, event_id, amount)
            at_ms = decision.at_ms + self.random.choice([1000, 1000, 6000])
            return fields | {"occurred_at": to_datetime(at_ms).isoformat()}, (LOAD, event_id, amount, at_ms)
        if chosen == MAIN:
            return {"reward": amount, "metric": metric}, (MAIN, "", amount)
        event_id = self.random.randrange(2)
        return {"reward": amount, "metric": SPEND, "event_id": event_id}, (SPEND, event_id, amount)

    # What callers do.

    def choose(self):
        (name, model), visits = self.any_experiment(), []
        anonymous = [] if model and model.layer else ["nobody"] * 2
        for _ in range(self.random.randint(1, 3)):
            ids, user, device = self.any_person(*["user", "device"] * 2, "both", *anonymous)
            # With features, only someone with an id can be deferred.
            defers = self.random.random() < 0.5 and bool(user or not name.startswith("features"))
            context = {"device": self.random.choice(["phone", "desk"])}
            visits.append(({"experiment": name, "defer": defers, "context": context} | ids, user, device))
        results = self.send("POST", "/choose/batch", {"requests": [each[0] for each in visits]}).json[
            "results"
        ]
        for _, user, device in visits if model else ():  # a batch's links come first
            self.link(user, device)
        for (request, user, _), answer in zip(visits, results, strict=True):
            if model:
                self.given.append((model, answer, self.expect(model, request, user, answer)))
            else:
                assert answer["error"]["status"] == 404

    def expect(self, model, request, user, answer):
        """Checks the answer to a /choose, and returns the decision that it gave, if it was drawn."""
        assert answer["counted"] == (answer["reason"] == "policy")
        if model.state != "running":
            assert answer["variant"] == (model.winner or model.control)
            return self.hold("choose", answer["reason"], "winner" if model.winner else "paused")
        decision = model.find(user)
        if model.layer and not (decision and decision.is_trial):
            anchor = self.links.person(user)[:2][-1]
            is_inside = self.half_of[anchor] == model.kind
            if model.is_elsewhere(user) and not (request["defer"] and not is_inside):
                return self.hold("elsewhere", answer["reason"], "excluded")
            if not (decision or is_inside):
                return self.hold("choose", answer["reason"], "excluded")
        if decision is None:
            context = request["context"] if model.kind == "features" else None
            decision = model.add(answer, user, context, request["defer"])
            assert model.serves(decision)
            self.hold("choose", answer["reason"], "deferred" if request["defer"] else "policy")
        elif not model.serves(decision):
            assert answer["variant"] == model.control
            return self.hold("return", answer["reason"], "unavailable")
        else:
            reason = "sticky" if decision.is_trial else "deferred" if request["defer"] else "policy"
            self.hold("return", answer["reason"], reason)
            assert answer == decision.answer | {"reason": reason, "counted": reason == "policy"}
            if reason == "policy":
                model.expose(decision)
        return decision

    def expose(self):
        if self.given:
            model, answer, decision = self.any_given()
            status = self.send("POST", "/expose", {"decision_id": answer["decision_id"]}).json["status"]
            self.hold("expose", status, 404 if model.deleted else model.expose(decision))

    def identify(self):
        ids, user, device = self.any_person("both")
        status = self.send("POST", "/identify", ids).json["status"]
        self.link(user, device)
        assert status == ("linked" if device in self.links.person(user) else "ignored")

    def reward_by_id(self):
        if self.given:
            model, answer, decision = self.any_given()
            fields, reward = self.any_reward(model.kind, decision)
            reply = self.send("POST", "/reward", {"decision_id": answer["decision_id"]} | fields)
            expected = 404 if model.deleted else model.credit(decision, *reward)
            self.hold(f"{model.kind} {reward[0]}", reply.json["status"], expected)
            if expected == "counted" and reward[0] == LOAD:  # which chance alone seldom repeats
                again = self.service.reward(answer, **fields)
                self.hold(f"{model.kind} {LOAD}", again, model.credit(decision, *reward))

    def reward_by_user(self):
        (name, model), (ids, user, device) = self.any_experiment(), self.any_person()
        fields, reward = self.any_reward(model and model.kind)
        reply = self.send("POST", "/reward", {"experiment": name} | ids | fields)
        self.link(user, model and device)
        expected = self.credit_person(model, user, reward) if model else 404
        self.hold("by user", reply.json["status"], expected)

    def reward_everywhere(self):
        ids, user, device = self.any_person()
        fields, reward = self.any_reward(None, metric=SPEND)
        reply = self.send("POST", "/reward", ids | fields).json
        self.link(user, device)
        statuses = {
            model.name: self.credit_person(model, user, reward)
            for model in self.live_models()
            if model.kind != "duel"
        }
        expected = {name: status for name, status in statuses.items() if status != "not_enrolled"}
        assert {each["experiment"]: each["status"] for each in reply["results"]} == expected
        first = min(expected.values(), key=STATUSES.index, default="not_enrolled")
        self.hold("everywhere", reply["status"], first)

    def credit_person(self, model, user, reward):
        if model.state == "archived":
            return "ignored"
        decision = model.find(user)
        return model.credit(decision, *reward) if decision and decision.is_trial else "not_enrolled"

    def live_models(self):
        return [model for model in self.models.values() if model.state != "archived"]

    # What admins do.

    def create(self, kind=None):
        kind = kind or self.random.choice(list(KINDS))
        body = {"name": f"{kind}{self.number}", "variants": ["a", "b"]} | KINDS[kind]
        body |= {"layer": {"name": "page"} | HALVES[kind]} if self.is_layered(kind) else {}
        reply = self.send(
            "POST", "/admin/experiments", body | {"window_seconds": RULES[MAIN].window_ms // 1000}
        )
        assert reply.status_code == (200 if kind in self.models else 201)
        if kind not in self.models:
            model = self.models[kind] = Experiment(body["name"], kind, self.service.clock, self.links)
            if self.is_layered(kind):
                self.layer.append(model)
                model.layer = self.layer

    def change_state(self):
        name, model = self.any_experiment()
        if model:
            state = self.random.choice(["running"] * 5 + ["paused", "concluded", "archived"])
            winner = {"concluded": model.control, "archived": model.winner}.get(state)
            reply = self.send("PATCH", f"/admin/experiments/{name}", {"state": state, "winner": winner})
            assert reply.status_code == (409 if model.state == "archived" != state else 200)
            if reply.status_code == 200:
                model.state, model.winner = state, winner

    def change_variant(self):
        name, model = self.any_experiment()
        if model and model.state != "archived":
            variant = {"name": self.random.choice("abc"), "enabled": self.random.random() < 0.6}
            after = model.enabled | {variant["name"]: variant["enabled"]}
            valid = any(after.values()) and after.get(model.winner, True)
            reply = self.send("PATCH", f"/admin/experiments/{name}", {"variants": [variant]})
            assert reply.status_code == (200 if valid else 422)
            model.enabled = after if valid else model.enabled

    def change_metric(self):
        """Widens or narrows the mean's range or window. What its window loses, its delivery time gains."""
        name, model = self.any_experiment()
        if model and model.kind != "duel" and model.state != "archived":
            old = model.rules[LOAD]
            window_ms = self.random.choice([old.window_ms, max(old.window_ms - 3000, 1000), 12_000])
            delivery_ms = old.delivery_ms + max(old.window_ms - window_ms, 0)
            new = replace(
                old, window_ms=window_ms, delivery_ms=delivery_ms, high=self.random.choice([0.5, 1, 4])
            )
            times = {"window_seconds": window_ms // 1000, "delivery_seconds": delivery_ms // 1000}
            patch = {"metrics": [{"name": LOAD, "reward_range": [0, new.high]} | times]}
            self.service.drain()
            reply = self.send("PATCH", f"/admin/experiments/{name}", patch)
            step = "narrow" if window_ms < old.window_ms or new.high < old.high else "widen"
            self.hold(step, reply.status_code, 200 if model.change(LOAD, new) else 409)

    def delete(self):
        self.note_sweeps()
        name, model = self.any_experiment()
        in_use = model and (model.trials or model.draws) and model.state != "archived"
        expected = 404 if model is None else 409 if in_use else 204
        self.hold("delete", self.send("DELETE", f"/admin/experiments/{name}").status_code, expected)
        if expected == 204:
            self.models.pop(model.kind).deleted = True

    def erase(self):
        self.note_sweeps()
        erased = self.random.choice(self.users + self.devices)
        assert self.send("POST", "/admin/erasures", {"user_id": erased}).status_code == 200
        person = self.links.erase(erased)
        self.met["erase", "linked" if len(person) > 1 else "alone"] += 1
        for model in self.models.values():
            for each in person:
                model.erase(each)
        self.assert_gone(person)

    def assert_gone(self, ids):
        """Neither SQL nor Redis holds the ids, or their hashes."""
        held = repr(self.service.sql_contents()).encode() + self.service.redis_bytes()
        user_hash = self.service.parts.gateway.signer.user_hash
        assert [each for each in ids if each.encode() in held or user_hash(each)[:8] in held] == []

    def layer_trials(self):
        """Returns the trials in the layer, by the id that started them."""
        live = [model for model in self.layer if model.state != "archived" and not model.deleted]
        return {(each, trial) for model in live for each, trial in model.trial_of.items()}

    def take(self, step):
        """Takes a step. The model has followed the service, so neither may have given a second trial."""
        before = self.layer_trials()
        step(self)
        for holder, trial in (after := self.layer_trials()) - before:
            assert [own for each, own in after if each in self.links.person(holder)] == [trial]
        for model in self.models.values():
            model.crossed()

    # What happens to the service.

    def wait(self):
        self.service.clock.advance(self.random.choice([1, 1, 6, 6, 30]))

    def jump_ahead_and_back(self):
        """The writer and some callers act while the clock is a day ahead.

        This is a jump that lasts, so the service follows it and closes every window. Nobody rewards
        meanwhile, since Redis would then forget the rewards of trials whose windows are about to reopen.
        """
        self.service.clock.advance(DAY_SECONDS)
        steps = [self.choose, self.expose, self.identify, self.erase]
        for step in self.random.choices(steps, k=self.random.randrange(4)):
            step()
        self.service.drain()
        self.note_sweeps()
        self.service.clock.advance(-DAY_SECONDS)

    def lose_redis(self):
        print("Redis is emptied")
        self.service.drain()
        self.service.restore_redis({})
        for worker in self.workers:
            worker.drain()
        if self.random.random() < 0.5:
            self.service.store.on_each_primary(lambda server: server.script_flush())

    def note_sweeps(self):
        """Asks which deferred decisions are gone: one that cannot be exposed may be swept at any time."""
        for model in self.models.values():
            if over := [each for each, draw in model.draws.items() if self.is_over(model, draw)]:
                self.service.drain()
                for each in set(over) - self.stored("draws", "user_id", model):
                    del model.draws[each]

    @staticmethod
    def is_over(model, draw):
        return model.has_expired(draw) or model.state == "archived"

    def stored(self, table, column, model):
        own = f"experiment_id = (SELECT id FROM experiments WHERE name = '{model.name}')"
        return {each for (each,) in self.service.sql(f"SELECT {column} FROM {table} WHERE {own}")}

    def compare(self):
        self.service.drain()
        self.note_sweeps()
        assert self.service.audit().faults == []
        assert self.service.sql("SELECT * FROM set_aside") == []
        links = self.service.sql("SELECT anonymous_id, user_id FROM links ORDER BY number")
        assert [each for each in links if each[0] in self.devices] == list(self.links.account_of.items())
        for model in self.models.values():
            rows = self.service.history(model.name)
            assert {row["decision_id"]: _told(row) for row in rows} == {
                trial.answer["decision_id"]: _expected(model, trial) for trial in model.trials
            }
            crossed = self.service.report(model.name)["crossed_users"]
            assert model.crossed() <= crossed <= len(model.ever_crossed)
            self.met["crossed", "some"] += crossed
            assert self.stored("draws", "user_id", model) >= model.draws.keys()
            assert self.service.report(model.name)["late_rewards"] == sum(
                model.total(trial, MAIN, in_time=False) is not None for trial in model.trials
            )
            if model.state != "archived" and model.kind != "duel":  # which counts each trial for two variants
                self.service.assert_stores_agree(model.name)

    def end(self):
        self.compare()
        for model in self.models.values():
            self.service.patch(model.name, state="archived")
            assert self.send("DELETE", f"/admin/experiments/{model.name}").status_code == 204


def _told(row):
    further = [(row.get("metrics") or {}).get(metric, {}) for metric in (SPEND, LOAD)]
    rewards = [part.get(field) for part in (row, *further) for field in ("reward", "late_reward")]
    return row["user_id"], row["variant"], row.get("rival"), row.get("context") or None, *rewards


def _expected(model, trial):
    rewards = [model.total(trial, metric, in_time) for metric in RULES for in_time in (True, False)]
    return model.user_id(trial), trial.answer["variant"], trial.answer.get("rival"), trial.context, *rewards


# How often each step comes, beside the others.
STEPS = {
    Sequence.choose: 24,
    Sequence.expose: 10,
    Sequence.identify: 3,
    Sequence.reward_by_id: 22,
    Sequence.reward_by_user: 8,
    Sequence.reward_everywhere: 6,
    Sequence.create: 2,
    Sequence.change_state: 4,
    Sequence.change_variant: 5,
    Sequence.change_metric: 4,
    Sequence.delete: 2,
    Sequence.erase: 4,
    Sequence.wait: 7,
    Sequence.jump_ahead_and_back: 2,
    Sequence.lose_redis: 2,
    Sequence.compare: 1,
}
# So that the sequences cannot dwindle to ones that test little.
MUST_BE_MET = {
    "choose": ["policy", "deferred", "paused", "excluded"],
    "elsewhere": ["excluded"],
    "link": ["before", "during", "after"],
    "crossed": ["some"],
    "return": ["sticky", "deferred", "policy"],
    "erase": ["linked", "alone"],
    "delete": [409],
    "narrow": [200, 409],
    "widen": [200],
    "plain load": ["counted", "duplicate", "late"],
    "expose": STATUSES,
    **dict.fromkeys(["by user", "everywhere"], ("counted", "duplicate", "late", "not_enrolled")),
    **dict.fromkeys(["plain reward", "plain spend", "features reward", "duel reward"], ("counted",)),
}


def test_the_service_behaves_as_a_plain_model_does(service, monkeypatch):
    # No writer is running to confirm an event, so a replica that a busy machine holds up would mean a 503.
    monkeypatch.setattr(confirming, "_PATIENCE_SECONDS", 10)
    workers, met = [service, service.another_worker()], Counter()
    for number in range(SEQUENCES):
        print(f"Sequence {number}")
        sequence = Sequence(workers, number, met)
        for step in sequence.random.choices(*zip(*STEPS.items(), strict=True), k=STEPS_EACH):
            sequence.take(step)
        sequence.end()
    assert [
        (step, each) for step, words in MUST_BE_MET.items() for each in words if not met[step, each]
    ] == []
