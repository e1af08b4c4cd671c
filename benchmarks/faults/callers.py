"""Callers who choose, defer, expose, reward, sign in and are erased, and keep a record of it all."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

from urllib3.exceptions import HTTPError, NewConnectionError

from benchmarks.faults.record import DRAWN, LAYER, MAIN, OUTAGE, SPEND, Call, Person, Record

_EVENTS = 4
_SUM = {"reward_range": [0, 8], "aggregate": "sum", "clip_rewards": True}
_FURTHER = {"metrics": [{"name": SPEND} | _SUM]}
EXPERIMENTS = {
    "first": {"reward_range": [0, 8]} | _FURTHER,
    "sum": _SUM | _FURTHER,
    "features": {"features": ["visitor"]} | _FURTHER,
    "duel": {"kind": "duel", "variants": ["a", "b", "c"]},
    "left": {"reward_range": [0, 8], "layer": {"name": "page", "from": 0, "to": 0.5}} | _FURTHER,
    "right": {"reward_range": [0, 8], "layer": {"name": "page", "from": 0.5, "to": 1}} | _FURTHER,
    # Its deferred decisions expire, and its rewards come late until a widening reopens their decisions.
    "brief": {"reward_range": [0, 8], "aggregate": "sum", "window_seconds": 2},
}
_THREADS = 4
_REST_SECONDS = 0.015
_AFTER_NO_ANSWER_SECONDS = 0.2
_ERASURE_REST_SECONDS = 0.7
_LINKED_BEFORE, _LINKED_AFTER = 60, 10
_CALM_CALLS = 20
_PROBES_IN_A_LAYER = 3  # more, since each half excludes half of them
_PATHS = {"defer": "/choose", "erase": "/admin/erasures"}


class Callers:
    """They go through one generation of experiments, from its creation to the comparison."""

    def __init__(self, rig, generation, seed):
        self._rig, self._seed, self._generation = rig, seed, generation
        self.record = Record({f"{kind}-{generation}": kind for kind in EXPERIMENTS})
        self.words = Counter()
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._calm_calls = 0  # since the last that met an outage
        self._layer = [name for name, kind in self.record.kinds.items() if kind in LAYER]
        # They sign in before the experiments exist, and arrive later.
        self._signed_in = [self._new_person([], "device") for _ in range(_LINKED_BEFORE)]
        for person in self._signed_in:
            self._send([_identification(person)])
        for name, kind in self.record.kinds.items():
            body = {"name": name, "variants": ["a", "b"]} | EXPERIMENTS[kind]
            rig.insist("POST", "/admin/experiments", body)

    @contextmanager
    def calling(self):
        stop = threading.Event()

        def repeat(act, rest_seconds, random):
            while not stop.wait(rest_seconds):
                act(random)

        work = [(self._act, _REST_SECONDS)] * _THREADS + [(self._erase_someone, _ERASURE_REST_SECONDS)]
        with ThreadPoolExecutor(len(work)) as pool:
            running = [pool.submit(repeat, *each, Random(f"{self._seed} {n}")) for n, each in enumerate(work)]
            try:
                yield
            finally:
                stop.set()
            for each in running:
                each.result()

    def are_served(self):
        return self._calm_calls >= _CALM_CALLS

    def probe(self):
        """Returns the ids of new, linked users who got a trial, if every experiment gave one."""
        names = [*self.record.kinds, *self._layer * _PROBES_IN_A_LAYER]
        people = [self._new_person([name], "device") for name in names]
        calls = self._send([self._visit(each, each.experiments[0], each.ids, False) for each in people])
        for person in people:
            person.callers = 1  # for good: they are about to be looked for, and must not be erased
        self.record.people += people
        counted = [call for call in calls if call.word == "policy"]
        is_everywhere = {call.experiment for call in counted} == self.record.kinds.keys()
        return is_everywhere and [call.ids[0] for call in counted]

    def erase_again(self, since):
        """As the operator must, after a restore."""
        for person in self.record.people:
            if any(call.action == "erase" and call.received_at >= since for call in person.calls):
                self._erase(person)

    def come_back(self):
        """Asks for every decision again, by each id that should lead to it, and exposes those with no id."""
        visits, exposures = [], []
        for person in self.record.people:
            for name in person.experiments:
                if person.erased_id or not (drawn := person.decisions(name)):
                    continue
                visits += [self._visit(person, name, (each,), True) for each in self._sure_ids(person)]
                if not person.ids and drawn[0].word == "deferred":
                    exposures.append(self._exposure(person, drawn[0]))
        for items in (visits, exposures):
            for start in range(0, len(items), 500):
                self._send(items[start : start + 500])

    def sign_in_after_the_end(self):
        """Concludes the experiments. Some people then first send both ids, and half of them are erased."""
        for name in self.record.kinds:
            self._rig.insist("PATCH", f"/admin/experiments/{name}", {"state": "concluded", "winner": "b"})
        people = [
            each for each in self.record.people if each.device and not (each.linked_at() or each.erased_id)
        ]
        for place, person in enumerate(people[:_LINKED_AFTER]):
            self._send([self._visit(person, person.experiments[0], person.ids, False)])
            if place % 2 and person.linked_at():
                (person.erased_id,) = {*person.ids} - {*person.first_ids}
                self._erase(person)

    def _act(self, random):
        if random.random() < 0.15 or not self.record.people:
            self._arrive(random)
            return
        # Mostly the latest, whose events are the ones at risk.
        with self._lock:
            people = self.record.people
            person = people[-1 - int(random.expovariate(1 / random.choice([15, 15, 300]))) % len(people)]
            if person.erased_id:
                return
            person.callers += 1
        self._send(self._next_step(person, random))
        with self._lock:
            person.callers -= 1

    def _new_person(self, experiments, form):
        number = next(self._numbers)
        user, device = (f"{role}-{self._generation}-{number}" for role in ("user", "device"))
        ids = {"anonymous": (None, None), "user": (user, None), "device": (user, device)}[form]
        first_id = device if form == "device" and number % 3 else ids[0]
        return Person(number, *ids, experiments, (first_id,) if first_id else ())

    def _arrive(self, random):
        *lasting, brief = (name for name in self.record.kinds if name not in self._layer)
        people, visits = [], []
        for _ in range(random.choice([1, 1, 4])):
            if random.random() < 0.2:
                person = self._new_person([brief], random.choice(["anonymous", "user", "user"]))
            else:
                form = random.choice(["anonymous", "user", "device", "device"])
                person = self._new_person(random.sample(lasting, random.randint(1, 2)), form)
                if person.ids and random.random() < 0.3:
                    person.experiments = self._layer
                with self._lock:
                    if person.device and self._signed_in and random.random() < 0.2:
                        experiments, person = person.experiments, self._signed_in.pop()
                        person.experiments = experiments
            people.append(person)
            for name in person.experiments:
                defers = random.random() < 0.4 and bool(person.ids or self.record.kinds[name] != "features")
                visits.append(self._visit(person, name, self._any_sure_id(person, random), defers))
        self._send(visits)
        self.record.people += people

    def _next_step(self, person, random):
        name, roll = random.choice(person.experiments), random.random()
        kind, drawn = self.record.kinds[name], person.decisions(name)
        ids = random.choice([person.ids, *((each,) for each in self._sure_ids(person))])
        if person.ids and (roll < 0.2 or not drawn):
            return [self._visit(person, name, ids, random.random() < 0.4)]
        if person.device and roll < 0.35:
            return [_identification(person)]
        if not drawn:
            return []
        if drawn[0].word == "deferred" and random.random() < 0.4:
            return [self._exposure(person, drawn[0])]
        if kind == "duel":
            return [_answer(person, drawn[-1])]
        metric = random.choice([MAIN, SPEND]) if kind != "brief" else MAIN
        event = random.randrange(_EVENTS) if metric == SPEND or kind in ("sum", "brief") else 0
        call = Call("reward", name, metric=metric, event=event)
        body = {"metric": metric, "event_id": event, "reward": 2**event}
        if not ids or random.random() < 0.5:
            decision_id = drawn[-1].decision_id
            return [(person, call._replace(decision_id=decision_id), body | {"decision_id": decision_id})]
        if metric == SPEND and random.random() < 0.6:
            name = None  # to every experiment
        body |= {"experiment": name} | _id_fields(person, ids)
        return [(person, call._replace(experiment=name, ids=ids), body)]

    @staticmethod
    def _sure_ids(person):
        """Returns the ids that can be sent alone without starting a second trial."""
        return person.ids if person.linked_at() else person.first_ids

    def _any_sure_id(self, person, random):
        return (random.choice(self._sure_ids(person)),) if person.ids else ()

    @staticmethod
    def _visit(person, name, ids, defers):
        body = {"experiment": name, "defer": defers, "context": {"visitor": person.number}}
        return person, Call("defer" if defers else "choose", name, ids), body | _id_fields(person, ids)

    @staticmethod
    def _exposure(person, drawn):
        call = Call("expose", drawn.experiment, decision_id=drawn.decision_id)
        return person, call, {"decision_id": drawn.decision_id}

    def _erase_someone(self, random):
        with self._lock:
            idle = [each for each in self.record.people[-60:] if each.ids and not each.callers]
            if not (idle := [each for each in idle if not each.erased_id]):
                return
            person = random.choice(idle)
            person.erased_id = random.choice(self._sure_ids(person))
        self._erase(person)

    def _erase(self, person):
        deadline = time.monotonic() + 60
        item = person, Call("erase", None, (person.erased_id,)), {"user_id": person.erased_id}
        while self._send([item])[0].word != "erased":
            assert time.monotonic() < deadline, "An erasure is never accepted"
            time.sleep(0.2)

    def _send(self, items):
        """Sends calls of one sort, each as a person, a Call and a body, and records the answers."""
        if not items:
            return []
        action, bodies, sent_at = items[0][1].action, [body for _, _, body in items], time.monotonic()
        path, is_batch = _PATHS.get(action, f"/{action}"), len(items) > 1
        try:
            reply = self._rig.server.request(
                "POST", path + "/batch" * is_batch, {"requests": bodies} if is_batch else bodies[0]
            )
            results = reply.json["results"] if is_batch and reply.status == 200 else [reply.json] * len(items)
        except HTTPError as error:
            word = "refused" if isinstance(error, NewConnectionError) else "cut off"
            results = [{"status": word}] * len(items)
            time.sleep(_AFTER_NO_ANSWER_SECONDS)
        calls, times = [], {"sent_at": sent_at, "received_at": time.monotonic()}
        for (person, call, _), result in zip(items, results, strict=True):
            calls += (own := self._answered(person, call._replace(**times), result))
            person.calls += own
        with self._lock:
            self.words.update(f"{action} {call.word}" for call in calls)
            self._calm_calls = 0 if any(call.word in OUTAGE for call in calls) else self._calm_calls + 1
        return calls

    def _answered(self, person, call, result):
        word = str(result.get("reason") or result.get("error", result)["status"])
        if word in DRAWN:
            shown = result["variant"], result.get("rival")
            return [call._replace(word=word, decision_id=result["decision_id"], shown=shown)]
        if call.action != "reward" or call.experiment:
            return [call._replace(word=word)]
        words = {each["experiment"]: each["status"] for each in result.get("results", ())}
        names = {name for name in person.experiments if self.record.kinds[name] != "duel"} | words.keys()
        absent = "not_enrolled" if "results" in result else word
        return [call._replace(experiment=name, word=words.get(name, absent)) for name in sorted(names)]


def _id_fields(person, ids):
    return {"user_id" if each == person.user else "anonymous_id": each for each in ids}


def _identification(person):
    return person, Call("identify", None, person.ids), _id_fields(person, person.ids)


def _answer(person, drawn):
    variant, rival = drawn.shown
    preference = {1: {"preferred": variant}, 0: {"preferred": rival or variant}, 0.5: {"tie": True}}
    call = Call("reward", drawn.experiment, decision_id=drawn.decision_id, metric=MAIN)
    return person, call, {"decision_id": drawn.decision_id} | preference[person.verdict]
