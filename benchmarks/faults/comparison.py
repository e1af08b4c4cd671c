"""Compares the history with what the callers were told."""

import json
import math
import re
from collections import Counter, defaultdict

from benchmarks.faults.record import DRAWN, LAYER, MAIN, SPEND

WRONG = ("lost", "doubled", "invented", "misattributed", "not erased", "failed")
_NO_DECISION = ("paused", "winner", "excluded", "unavailable", "refused")
_MOST_EXAMPLES = 10


class Comparison:
    """`counts` has what was acknowledged and each of WRONG. `examples` has the first differences."""

    def __init__(self, rig, record):
        self._record, self.counts, self.examples = record, Counter(), []
        self._in_layer = defaultdict(list)  # each person's rows
        for name in record.kinds:
            text = rig.insist("GET", f"/admin/experiments/{name}/history?format=jsonl").text
            self._compare(name, [json.loads(line) for line in text.splitlines()])
        self._look_for_the_erased(rig)
        for person in record.people:
            self._note("failed", any(call.word == "500" for call in person.calls), "a call got 500", person)
            self._check_links(person)

    def _note(self, kind, is_so, what, person=None, rows=()):
        self.counts[kind] += bool(is_so)
        if is_so and len(self.examples) < _MOST_EXAMPLES:
            details = [f"excused: {self._record.excused}", *(person.calls if person else ()), *rows]
            self.examples.append("\n    ".join([f"{kind}: {what}", *map(str, details)]))

    def _compare(self, name, rows):
        people = [person for person in self._record.people if name in person.experiments]
        told = {call.decision_id: person for person in people for call in person.decisions(name)}
        owners = {each: person for person in people for each in person.ids}
        by_person = defaultdict(list)
        for row in rows:
            person = told.get(row["decision_id"]) or owners.get(row["user_id"])
            by_person[person].append(row)
            is_theirs = not row["user_id"] or (person and row["user_id"] in person.ids)
            self._note("misattributed", not is_theirs, "a trial has another's id", person, [row])
        for field in ("decision_id", "user_id"):
            values = [row[field] for row in rows if row[field]]
            self._note("doubled", len(set(values)) < len(values), f"{name} has a {field} twice")
        # A call that got no answer may have left a trial, which cannot be traced if it has no id.
        untraceable = sum(
            _may_have_unseen(person, name) and (not person.ids or bool(person.erased_id)) for person in people
        )
        self._note("invented", len(by_person[None]) > untraceable, "nobody's trials", rows=by_person[None])
        for person in people:
            _Visits(self._record, person, name, by_person[person], self.counts, self._note).check()
            self._in_layer[person] += by_person[person] * (self._record.kinds[name] in LAYER)

    def _check_links(self, person):
        """Counts when a person was linked, and checks that they have one trial in the layer."""
        pairs, rows = [call for call in person.calls if len(call.ids) == 2], self._in_layer[person]
        if linked_at := person.linked_at():
            is_after = any(call.word == "winner" for call in pairs)
            when = "after" if is_after else "before" if person.calls[0].word == "linked" else "during"
            self.counts[f"links {when}"] += 1
            self.counts["linked in a layer"] += bool(rows)
        # If their first decision raced their link, it may rightly have gone by the id that was sent.
        linking_at = min((call.sent_at for call in pairs), default=math.inf)
        is_settled = any(call.word in DRAWN and call.received_at < linking_at for call in person.calls)
        has_raced = not is_settled and any(
            len(call.ids) == 1 and call.received_at > linking_at and call.sent_at < (linked_at or math.inf)
            for call in person.calls
        )
        is_twice = len(rows) > 1 and not (has_raced or self._record.is_shaken(person))
        self._note("doubled", is_twice, "a person has two trials in a layer", person, rows)

    def _look_for_the_erased(self, rig):
        database, record = rig.database, self._record
        everything = repr(
            [database.query(f'SELECT * FROM "{each}"') for (each,) in database.query(database.TABLES)]
        )
        stored = set(re.findall(r"(?:user|device)-\d+-\d+", everything))
        contexts = database.query("SELECT context FROM contexts WHERE context IS NOT NULL")
        described = {json.loads(context).get("visitor") for (context,) in contexts}
        for person in (person for person in record.people if person.erased_id):
            self.counts["erasures"] += 1
            is_shaken, is_linked = record.is_shaken(person), person.linked_at()
            ids = person.ids if is_linked and not is_shaken else [person.erased_id]
            self._note("not erased", stored.intersection(ids), "SQL has an id", person)
            sent = {each for call in person.calls for each in call.ids}
            has_context = sent.issubset(ids) and not is_shaken and person.number in described
            self._note("not erased", has_context, "SQL has their context", person)
            # This asks Redis, as well as SQL.
            paths = [f"/admin/experiments/{name}/users/{each}" for name in person.experiments for each in ids]
            is_known = any(rig.server.request("GET", path).status != 404 for path in paths)
            self._note("not erased", is_known, "an id still has a decision", person)


class _Visits:
    """One person's calls to one experiment, and their rows in its history."""

    def __init__(self, record, person, name, rows, counts, note):
        self._record, self._person, self._name, self._counts = record, person, name, counts
        self._kind, self._is_shaken = record.kinds[name], record.is_shaken(person)
        self._rows = {row["decision_id"]: row for row in rows}
        self._calls = [call for call in person.calls if call.experiment == name]
        self._drawn = person.decisions(name)
        self._binding = [call for call in self._calls if not record.is_excused(call)]
        self._note = lambda kind, is_so, what: note(kind, is_so, what, person, rows)
        self._deferred = {call.decision_id for call in self._drawn if call.word == "deferred"}
        self._vouches = [call for call in self._binding if self._tells_of_a_trial(call)]

    def check(self):
        self._check_trials()
        self._check_rewards()
        if not self._is_shaken:
            self._check_that_they_keep_their_decision()
            self._check_whose_it_is()

    def _tells_of_a_trial(self, call):
        if call.action in ("choose", "defer"):
            return call.word in ("policy", "sticky")
        # Any other id is taken on trust, even if a restore has taken its trial back.
        return call.decision_id in self._deferred and call.word in ("counted", "duplicate")

    def _check_trials(self):
        told = {call.decision_id for call in self._calls if self._tells_of_a_trial(call)}
        owed = {call.decision_id for call in self._vouches}
        self._counts["trials"] += len(owed)
        self._counts["exposures"] += len(owed & self._deferred)
        self._counts["taken back"] += len(told - owed - self._rows.keys())
        self._note("lost", owed - self._rows.keys(), "an acknowledged trial is not in the history")
        for call in self._drawn:
            if row := self._rows.get(call.decision_id):
                self._note(
                    "misattributed", (row["variant"], row.get("rival")) != call.shown, "another variant"
                )
        for decision_id in owed:
            own = [call for call in self._vouches if call.decision_id == decision_id]
            making = [call for call in own if call.action != "reward" and call.word in ("policy", "counted")]
            self._note("doubled", _is_repeated(making, own), "a trial was counted again")
        by_id = [call for call in self._calls if call.action == "reward" and call.decision_id]
        asked = by_id or any(call.action in ("choose", "expose") for call in self._calls)
        self._note("invented", self._rows and not asked, "a deferred decision became a trial unexposed")
        is_unseen = self._rows.keys() - {call.decision_id for call in self._drawn}
        self._note(
            "invented", is_unseen and not _may_have_unseen(self._person, self._name), "an untold trial"
        )

    def _check_that_they_keep_their_decision(self):
        self._note("doubled", len(self._rows) > 1, "a person has two trials")
        # Where deferred decisions expire, only a trial must last.
        lasting = self._vouches if self._kind == "brief" else self._drawn
        for first in lasting[:1]:
            later = [
                call for call in self._drawn if self._kind != "brief" or call.sent_at > first.received_at
            ]
            is_changed = any(call.decision_id != first.decision_id for call in later)
            self._note("lost", is_changed, "a person was given another decision")
        for first in self._vouches[:1]:
            later = [
                call for call in self._calls if call.sent_at > first.received_at and self._is_known(call)
            ]
            is_forgotten = any(call.word in ("not_enrolled", "deferred") for call in later)
            self._note("lost", is_forgotten, "a person's trial was not found")
        if self._deferred and self._kind != "brief" and not self._person.ids:
            self._note("lost", not self._rows, "a deferred decision could not be exposed in the end")

    def _is_known(self, call):
        """A person's other id alone leads to their trial only once the two are linked."""
        person, linked_at = self._person, self._person.linked_at()
        return len(call.ids) != 1 or call.ids == person.first_ids or (linked_at and linked_at < call.sent_at)

    def _check_whose_it_is(self):
        person, is_linked = self._person, bool(self._person.linked_at())
        for row in self._rows.values() if not person.erased_id else ():
            owners = [person.user] if is_linked or not person.device else person.ids
            self._note("misattributed", row["user_id"] not in owners, "a trial lacks its user")
            if self._kind == "features":
                self._note("misattributed", row["context"] != {"visitor": person.number}, "another context")

    def _check_rewards(self):
        sent, answers = Counter(), defaultdict(list)
        for call in self._calls:
            if call.action == "reward":
                sent[call.metric] |= 2**call.event
                if self._is_kept(call):
                    answers[self._trial_of(call), call.metric, call.event].append(call)
        for (decision_id, metric, event), calls in answers.items():
            if (row := self._rows.get(decision_id)) is None:
                # A trial that is owed and missing has been noted already.
                is_traceable = not (self._is_shaken or _may_have_unseen(self._person, self._name))
                self._note("lost", decision_id is None and is_traceable, "a reward has no trial")
                continue
            binding = [call for call in calls if not self._record.is_excused(call)]
            is_missing = not self._events_in(row, metric) & 2**event
            self._counts["rewards"] += bool(binding)
            self._counts["taken back"] += is_missing and not binding
            self._note("lost", is_missing and binding, f"an acknowledged {metric} is not in the history")
            counted = [call for call in binding if call.word == "counted"]
            self._note("doubled", _is_repeated(counted, binding), f"a {metric} was counted again")
        for row in self._rows.values():
            for metric in (MAIN, SPEND):
                is_extra = self._events_in(row, metric) & ~sent[metric]
                self._note("doubled", is_extra, f"the history has a {metric} that they did not send")

    def _is_kept(self, reward):
        """A reward that comes too late to expose its deferred decision is also `late`, but is dropped."""
        if reward.word == "late" and reward.decision_id in self._deferred:
            own = [call for call in self._vouches if call.decision_id == reward.decision_id]
            return any(call.received_at < reward.sent_at for call in own)
        return reward.word in ("counted", "duplicate", "late")

    def _trial_of(self, reward):
        return reward.decision_id or (None if self._is_shaken else next(iter(self._rows), None))

    def _events_in(self, row, metric):
        part = row if metric == MAIN else (row.get("metrics") or {}).get(metric, {})
        amounts = [part[field] for field in ("reward", "late_reward") if part.get(field) is not None]
        if self._kind == "duel" and amounts:  # their own answer stands for event 0, and any other for event 1
            return 1 if amounts == [self._person.verdict] else 2
        return int(sum(amounts))


def _may_have_unseen(person, name):
    """Whether a call may have drawn a decision of which the person was not told."""
    visits = [call for call in person.calls if call.experiment == name and call.action in ("choose", "defer")]
    return any(call.word not in (*DRAWN, *_NO_DECISION) for call in visits)


def _is_repeated(first_times, all_times):
    """Whether two answers claimed to be the first, or one did after another answer had come."""
    return len(first_times) > 1 or any(
        other.received_at < each.sent_at for each in first_times for other in all_times
    )
