"""The enrolment rules, on random definitions and visits."""

from random import Random

from whicharm.model.definition import define
from whicharm.model.enrolment import enrol
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Offer, Person, Visit

SIGNER = Signer(b"secret")
NAMES = ["a", "b", "c"]


def experiment_with(id=16, **fields):
    return Experiment(id, 0, 0, define({"name": "test", "variants": NAMES, **fields}), 0)


def ruling_for(experiment, user_id, luck=None, forced=None, eligible=None):
    """Fails if a rule takes more than one random number, or takes one when `luck` is None."""
    visit = Visit(Person(user_id), Offer(0, eligible), forced, None)
    return enrol(experiment, visit, SIGNER.hashes(visit.person), ([] if luck is None else [luck]).pop)


def test_the_first_rule_that_applies_decides_and_only_an_anonymous_visit_takes_luck():
    random, reasons = Random(0), set()
    for number in range(1000):
        state = random.choice(["running", "running", "running", "paused", "concluded"])
        traffic, winner = random.choice([0, 0.5, 1]), "c" if state == "concluded" else None
        experiment = experiment_with(state=state, winner=winner, traffic=traffic)
        user_id = random.choice([None, "undefined", f"u{number}"])
        forced, eligible = random.choice([None, None, 1]), random.choice([None, (1,), (1, 2)])
        needs_luck = user_id is None and forced is None and state == "running" and traffic < 1
        luck = random.random() if needs_luck else None

        ruling = ruling_for(experiment, user_id, luck, forced, eligible)
        assert ruling == ruling_for(experiment, user_id, luck, forced, eligible)
        reason = ruling and ruling.reason
        reasons.add(reason)
        if forced is not None:
            assert (reason, ruling.variant) == ("forced", forced)
        elif state != "running":
            assert reason == ("winner" if winner else "paused")
        elif user_id == "undefined" or traffic == 0:
            assert (reason, ruling.has_placeholder_id) == ("excluded", user_id == "undefined")
        elif needs_luck or traffic == 1:
            assert reason == ("excluded" if needs_luck and luck >= traffic else None)
        if ruling and forced is None:
            wanted = 2 if winner else 0
            assert ruling.variant == (wanted if wanted in (eligible or [wanted]) else eligible[0])
        assert ruling is None or ruling.keeps_trial == (reason == "excluded")
    assert reasons == {None, "forced", "paused", "winner", "excluded"}


def enrolled(experiment):
    return {number for number in range(2000) if ruling_for(experiment, f"u{number}") is None}


def test_more_traffic_only_adds_users_and_a_layer_gives_each_user_to_one_experiment():
    few, more = enrolled(experiment_with(traffic=0.2)), enrolled(experiment_with(traffic=0.6))
    assert few < more
    assert 330 < len(few) < 470

    first = enrolled(experiment_with(16, layer={"name": "page", "from": 0, "to": 0.3}))
    second = enrolled(experiment_with(32, layer={"name": "page", "from": 0.3, "to": 1}))
    assert (first & second, len(first | second)) == (set(), 2000)
