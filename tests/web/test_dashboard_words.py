"""The dashboard's words are true in every state."""

import re
from itertools import product

import numpy as np
import pytest

from tests.support.pages import as_said, page_of, section, words
from tests.support.traffic import play
from whicharm.inference.stopping import Outlook, StoppingRule, trials_to_decide
from whicharm.learners.config import LearnerConfig
from whicharm.model.metric import Metric
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy

RATES = {"none": None, "open": {"a": 0.3, "b": 0.3}, "winner": {"a": 0.1, "b": 0.7}}


def run(service, verdict, is_healthy=True, name="test", segments=()):
    service.create(name, policy="uniform", window_seconds=60, segments=segments)
    if RATES[verdict]:
        play(service, RATES[verdict], 400, experiment=name, segment=segments[0] if segments else None)
    if not is_healthy:
        service.choose_many(100, name, user_id="undefined", segment=segments[0] if segments else None)
    service.clock.advance(120)


@pytest.mark.parametrize(
    ("verdict", "health", "segments"), list(product(RATES, ["fine", "doubtful", "broken"], [(), ("s", "t")]))
)
def test_the_words_fit_every_state(service, verdict, health, segments):
    run(service, verdict, health != "doubtful", segments=segments)
    if health == "broken":
        late = service.choose_many(300, segment=segments[0] if segments else None)
        service.clock.advance(120)
        service.reward_many(late)
    states = [*product(["running", "paused", "concluded"], [True, False], [1, 0]), ("archived", True, 1)]
    for state, both, traffic in states:
        winner = "a" if state in ("concluded", "archived") else None
        service.patch(state=state, winner=winner, traffic=traffic, variants=[{"name": "b", "enabled": both}])
        report, page = service.report(), page_of(service)
        top = as_said(section(page, "answer"))
        action, failed = (
            report["recommendation"]["action"],
            [each for each in report["health"] if not each["ok"]],
        )
        case = state, both, traffic, top
        assert top.startswith(as_said(report["recommendation"]["message"])), case
        assert top.count(as_said(report["recommendation"]["message"])) == 1, case
        assert all(as_said(each["message"]) in top for each in failed), case
        assert bool(failed) == (health != "fine"), case
        is_open = state in ("running", "paused") and both
        assert (action == "none") == (not is_open), case
        assert (action == "fix_setup") == (is_open and health == "broken"), case
        if health != "broken":
            assert (action == "ship") == (is_open and verdict == "winner"), case
        if action == "ship":
            assert ("everyone gets “a”" in top) == (state == "paused"), case
        if not (state == "running" and both and traffic):
            assert not re.search(
                "keep it running|needs more traffic|leaving it running|away\\.|has arrived", top
            ), case
        overview = page_of(service, "/")
        if failed:
            assert not re.search(r'(badge|range) good">(?!Fine)', page + overview), case
            assert "answer good" not in page, case
        is_served = state == "running" and traffic == 1
        assert ("traffic at once" in page_of(service, "/experiments/test/variants")) == is_served, case


def test_a_fixed_split_does_not_claim_to_give_each_visitor_their_variant(service):
    service.create(policy="uniform", features=["device"], window_seconds=60)
    for seed in range(5):
        play(service, {"a": 0.1, "b": 0.7}, 200, seed, context={"device": "phone"})
        play(service, {"a": 0.7, "b": 0.1}, 200, seed, context={"device": "desktop"})
    service.clock.advance(120)
    fixed = page_of(service)
    service.patch(policy="tuned_thompson")
    learning = page_of(service)
    ignored = "Features do not decide who gets what at present"
    assert ignored in fixed and "Each visitor gets" not in fixed
    assert "Each visitor gets" in learning and ignored not in learning


def listed(service, query=""):
    return re.findall(r'href="/experiments/([\w-]+)"', page_of(service, f"/?{query}"))


def test_what_needs_attention_comes_first_and_capitals_do_not(service):
    for name in ("a-done", "B", *(f"c{number:02}" for number in range(25)), "a"):
        service.create(name)
    service.patch("a-done", state="archived")
    run(service, "open", False, "x-doubtful")
    run(service, "winner", True, "y-winner")
    service.create("z-broken", window_seconds=1)
    service.choose_many(1000, "z-broken")
    service.clock.advance(120)
    assert listed(service)[:5] == ["z-broken", "y-winner", "x-doubtful", "a", "B"]
    assert listed(service, "page=2")[-1] == "a-done"


def test_the_calls_stay_on_the_page_until_the_first_reward(service):
    service.create()
    assert "Two calls to a first result" in page_of(service)
    decision = service.choose()
    assert "No reward has come yet" in page_of(service)
    service.reward(decision)
    assert "curl" not in page_of(service)
    assert re.search(r"curl \S+", service.client.get("/docs").text)[0].endswith("/admin/experiments")


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({}, '"user_id": "u42"}'),
        ({"segments": ["phone"]}, '"segment": "phone"'),
        ({"features": ["device"]}, '"context": {"device": "example"}'),
        ({"kind": "duel"}, '"tie": true'),
        ({"aggregate": "sum", "reward_range": [0, 100]}, '"event_id": "order-1", "reward": 50.0'),
    ],
)
def test_the_first_calls_and_the_figures_suit_the_experiment(service, fields, needed):
    service.create(**fields)
    text = words(page_of(service))
    assert needed in text
    assert ("Lead over control" in text) == ("kind" in fields)
    assert ("Which variant suits whom" in text) == ("features" in fields)
    conclusion = page_of(service, "/experiments/test/conclude")
    assert ("whatever their features" in conclusion) == ("features" in fields)


def test_long_lists_are_ranked_and_complete(service):
    names = [f"v{number}" for number in range(30)]
    service.create(variants=names, policy="uniform", segments=["s"])
    play(service, {name: 0.1 + 0.8 * (name in names[-2:]) for name in names}, 1500, segment="s", batch=500)

    def rows(card, query=""):
        return re.findall(r"\bv\d+", section(page_of(service, f"/experiments/test{query}"), card))

    assert rows("results")[0] == "v0" and set(rows("results")[1:3]) == set(names[-2:])
    assert [len(rows(card, query)) for card in ("results", "groups-1") for query in ("", "?all=1")] == [
        20,
        30,
        7,
        30,
    ]


def test_each_range_has_a_tile_that_names_it(service):
    for high in (0.05, 1, 20, 500):
        service.create(f"to-{high}", reward_range=[0, high], window_seconds=1)
        play(service, RATES["open"], 300, experiment=f"to-{high}", reward=high)
    service.clock.advance(5)
    units = re.findall(r'class="value">[+−][\d.,]+ ([^<]*)', page_of(service, "/"))
    assert sorted(units) == ["good outcomes", *(f"in rewards of 0 to {high}" for high in (0.05, 20, 500))]


def test_a_mistyped_address_gets_a_page_in_a_browser_alone(service):
    def get(path, accept="text/html"):
        return service.client.get(path, headers={"Accept": accept})

    assert get("/experiments/test/?all=1").location == "/experiments/test?all=1"
    assert (get("/nothing/").status_code, get("/nothing").mimetype) == (404, "text/html")
    assert get("/nothing", "*/*").mimetype == "application/problem+json"


@pytest.mark.parametrize(
    ("rates", "policy"),
    [([0.05, 0.06], "tuned_thompson"), ([0.2, 0.2, 0.2, 0.26], "tuned_thompson"), ([0.05, 0.06], "uniform")],
)
def test_the_estimate_of_a_tests_length_is_near_the_simulators_median(rates, policy):
    rule = StoppingRule(Metric(), np.ones(len(rates), bool), Policy(policy))
    estimate = trials_to_decide(rule, rates[0], rates[-1] / rates[0] - 1)
    scenario, ended = Scenario(np.array([rates]), round(2 * estimate)), np.full(40, np.inf)
    game = Simulation(RatesWorld(scenario, LearnerConfig(rule.policy), len(ended), np.random.default_rng(0)))
    for stretch in filter(lambda stretch: stretch.is_checkpoint, game.stretches()):
        named, believed = game.scorer.named, game.learner.estimate(rule.enabled)
        leader = np.where(named.any(-1), named.argmax(-1), believed.rates.argmax(-1))
        outlook = Outlook(rule, game.scorer.test, believed.rates, believed.variances, leader)
        ends = outlook.is_safe | named.any(-1)
        ended[ends & np.isinf(ended)] = stretch.end
    assert 0.5 < np.median(ended) / estimate < 2
