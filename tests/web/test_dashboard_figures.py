"""The dashboard and `whicharm report` give the API's rate, lift and message, and each just once."""

import re
from math import ceil, floor

import numpy as np
import pytest

from tests.support.pages import Inputs, mistakes, open_form, page_of, section, words
from tests.support.traffic import play
from whicharm.model.definition import define
from whicharm.web.dashboard.review import Guesses, review


def table(page, card):
    return section(page, card).replace("−", "-")


def play_amounts(service, name, means, share):
    """Each variant's first 400 trials get the same rewards, in whichever experiment."""
    for seed, (variant, mean) in enumerate(means.items()):
        amounts = iter(np.random.default_rng(seed).gamma(9, mean / 9, 400).round(2).tolist())
        decisions = service.choose_many(400, name, eligible=[variant])[: round(400 * share)]
        requests = [
            {"decision_id": each["decision_id"], "reward": next(amounts), "event_id": "1"}
            for each in decisions
        ]
        service.ok("POST", "/reward/batch", {"requests": requests})


def test_every_metric_and_segment_has_its_lift_beside_its_rate_and_none_is_proven_early(service, printed):
    service.create(variants=["new", "Control"], policy="uniform", segments=["s", "t"], metrics=["click"])
    for seed, segment in enumerate("st"):
        rates = {"click": {"new": 0.1, "Control": 0.5}}
        play(service, {"new": 0.5, "Control": 0.2}, 600, seed, segment=segment, metrics=rates)
    service.clock.advance(3600)
    report, page, text = service.report(), page_of(service), printed()
    parts = [("results", report), ("metric-1", report["metrics"][0])]
    for label, part in parts + [("groups-1", each) for each in report["segments"]]:
        new = part["variants"][0]
        low, high = new["lift_interval"]
        rate, lift = f"{new['rewarded']} {new['rate']:.2%}", f"{new['lift']:+.1%}"
        interval = f"{floor(1000 * low) / 1000:+.1%} to {ceil(1000 * high) / 1000:+.1%}"
        row = rf"{re.escape(rate)} ([\d.]+% )?{re.escape(lift)} (vs control |\(){re.escape(interval)}"
        assert re.search(row, table(page, label)) and re.search(row, text), label
        assert text.count(interval) == table(page, label).count(interval) == 1
    assert (
        report["variants"][0]["lift_interval"][0]
        > 0
        > report["metrics"][0]["variants"][0]["lift_interval"][1]
    )
    assert not re.search("proven (better|worse)|>winner<", page + text) and text.count("(not proven)") == 2
    reach = f"the first {report['verdict']['horizon_seconds'] / 60:.0f} minutes after each visit"
    assert reach in words(page) and reach in text
    assert "Control control" in table(page, "results") and "Control (control)" in text
    assert text.count(" ".join(report["recommendation"]["message"].split())) == 1

    service.clock.advance(8 * 86_400)
    page, text = page_of(service), printed()
    assert ">winner<" in page and "new proven worse" in table(page, "metric-1")
    assert re.findall(r"new \(([\w ]+)\)", text) == ["winner", "proven worse"]
    assert "So far, lifts" not in page + text


def test_amounts_are_written_alike_under_any_range(service, printed):
    shown = []
    for name, high in (("tight", 500), ("generous", 1e9)):
        service.create(name, policy="uniform", reward_range=[0, high], aggregate="sum")
        play_amounts(service, name, {"a": 0.35, "b": 0.7}, 0.1)
    for name in ("tight", "generous"):
        page = page_of(service, f"/experiments/{name}")
        figures = table(page, "results") + printed(name).partition("Results.")[2]
        shown.append(re.findall(r"\b0\.0\d{3,}\b", figures))
    assert shown[0] == shown[1] and f"{service.column('rate', 'tight')[1]:.4f}" in shown[0]


def test_a_mean_has_no_gain_regret_or_successes(service, printed):
    service.create(reward_range=[0, 60_000], aggregate="mean", direction="lower")
    play_amounts(service, "test", {"a": 1100, "b": 1600}, 0.5)
    page, mean = words(page_of(service)), f"{service.column('rate')[1]:,.0f}"
    for text in (page, printed()):
        assert mean in text and "Average" in text
        assert not re.search(r"\b(gain|regret|success|cost of)", text, re.I)


def test_a_retracted_catch_is_named(service, printed):
    service.create(policy="uniform", window_seconds=600, metrics=[{"name": "paid", "guardrail": True}])
    decisions = service.choose_many(1000)
    quick, slow = ([each for each in decisions if each["variant"] == name] for name in "ab")
    service.reward_many(quick[::2], metric="paid")
    service.clock.advance(300)
    assert service.report()["metrics"][0]["harmed"] == ["b"]
    assert "b does harm" in table(page_of(service), "metric-1") and "b (does harm)" in printed()
    service.reward_many(slow[: len(slow) * 3 // 4], metric="paid")
    service.clock.advance(600)
    assert service.report()["metrics"][0]["retracted"] == ["b"]
    assert "b false alarm" in table(page_of(service), "metric-1") and "b (false alarm)" in printed()
    assert "does harm" not in page_of(service)


@pytest.mark.parametrize(
    ("fields", "visitors", "days"),
    [({}, 1e6, "7.2"), ({"policy": "uniform", "planned_trials": 3000}, 1000, "10")],
)
def test_the_review_adds_the_window_only_to_a_planned_look(fields, visitors, days):
    definition = define({"name": "test", "variants": ["a", "b"]} | fields)
    assert f"about {days} days" in review(definition, Guesses(visitors), 0)[0]


def test_a_window_that_is_shorter_than_the_traffic_takes_adds_nothing_to_the_review():
    short, long = (
        review(define({"name": "test", "variants": ["a", "b"], "window_seconds": each}), Guesses(200), 0)[0]
        for each in (60, 7 * 86_400)
    )
    assert short == long


@pytest.mark.parametrize("prefix", ["", "metrics.0."])
def test_a_worth_that_the_form_asks_for_is_not_shown_as_given(service, prefix):
    service.create(reward_range=[0, 500], metrics=[{"name": "wait", "reward_range": [0, 500]}])
    path, worth, lower = "/experiments/test/edit", f"{prefix}missing_reward", {f"{prefix}direction": "lower"}
    assert Inputs(page_of(service, path)).values[worth] == ""
    send = open_form(service, path)
    assert "Worth of no reward" in mistakes(send(lower))[0]
    assert send(lower | {worth: "0"}).status_code == 303
    assert Inputs(page_of(service, path)).values[worth] == "0"


def test_lifts_hold_only_so_far_until_the_time_for_delivery_has_been_seen_too(service, printed):
    service.create(policy="uniform", window_seconds=3600, delivery_seconds=3 * 3600)
    play(service, {"a": 0.2, "b": 0.5}, 400, 0)
    service.clock.advance(2.5 * 3600)
    assert service.report()["verdict"]["horizon_seconds"] == 3600
    for shown in (page_of(service), printed()):
        assert "So far, lifts compare the first 2 hours" in shown and "3 hours for delivery" in shown
    service.clock.advance(2 * 3600)
    service.drain()
    assert "So far, lifts" not in printed()


def test_the_page_and_the_command_say_how_much_noise_attributes_took_out(service, printed):
    service.create(policy="uniform", window_seconds=10, attributes=["plan"], metrics=[{"name": "visit"}])
    assert "Attributes took" not in page_of(service) + printed()
    for _ in range(3):
        pro = service.choose_many(60, context={"plan": "pro"})
        free = service.choose_many(60, context={"plan": "free"})
        service.reward_many(pro[:50] + free[:5])
        service.reward_many(pro[:40] + free[:10], metric="visit")
    service.clock.advance(20)
    report = service.report()
    for shown in (page_of(service), printed()):
        for each in (report, *report["metrics"]):
            assert each["variance_removed"] > 0.1
            assert f"Attributes took {each['variance_removed']:.0%} of the noise" in shown
