from itertools import groupby

import numpy as np
import pytest

from tests.support.traffic import play
from whicharm.inference.ledger import Ledger, next_checkpoint
from whicharm.inference.pairwise import PairwiseSums
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.stats.frame import Block
from whicharm.stats.sums import Extremes, Sums


def settle(service):
    service.clock.advance(11)
    return service.report()


@pytest.mark.storage
def test_a_verdict_waits_for_windows_to_close_and_then_names_the_winner(service):
    service.create(goal="decide", window_seconds=10)
    assert service.report()["verdict"]["message"] == "Wait: no visitor has been enrolled yet."
    play(service, {"a": 0.1, "b": 0.3}, 3000)
    early = service.report()["verdict"]
    assert (early["winner"], early["matured_trials"], early["contenders"]) == (None, 0, ["a", "b"])
    assert early["horizon_seconds"] == 0 and "too early" in early["message"]
    assert early["first_matures_at"] == "2027-01-15T08:00:10Z"
    assert service.column("allocation")[0] >= 0.2

    verdict = settle(service)["verdict"]
    assert (verdict["winner"], verdict["contenders"], verdict["matured_trials"]) == ("b", ["b"], 3000)
    against_control = verdict["comparisons"][0]
    assert (against_control["variant"], against_control["versus"], against_control["beats"]) == (
        "b",
        "a",
        True,
    )
    assert 0 < against_control["interval"][0] < 0.2 < against_control["interval"][1]
    # The floor under a beaten variant goes, in the report and on the workers.
    assert service.column("allocation")[0] < 0.05
    assert min(each["probability"] for each in service.choose_many(500)) < 0.05


def test_a_new_variant_reopens_the_question_and_what_was_shown_stands(service):
    service.create(goal="decide", window_seconds=10)
    play(service, {"a": 0.1, "b": 0.4}, 1500)
    assert settle(service)["verdict"]["winner"] == "b"
    service.patch(variants=["c"])
    verdict = service.report()["verdict"]
    assert (verdict["winner"], verdict["contenders"]) == (None, ["b", "c"])
    assert "No visitor of “c” has had their full time yet" in verdict["message"]
    play(service, {"a": 0.1, "b": 0.4, "c": 0.7}, 2000)
    assert settle(service)["verdict"]["winner"] == "c"
    service.patch(variants=[{"name": "c", "enabled": False}])
    verdict = service.report()["verdict"]
    assert verdict["winner"] == "b"
    assert "only the best of those enabled: it is proven worse than “c”" in verdict["message"]


def test_the_service_and_the_simulator_give_one_verdict_for_one_log(service):
    rates = {"a": 0.3, "b": 0.36, "c": 0.5}
    service.create(variants=list(rates), goal="decide", window_seconds=10, reward_range=[0, 40])
    for seed in range(6):  # the writer meets the log in uneven pieces
        play(service, rates, 300 + 200 * seed, seed, reward=10 + seed)
        service.clock.advance(3.7)
        service.drain()
    report, rows = settle(service), service.history()
    ledger, test = Ledger(3), SequentialTest(PairwiseSums(3), Terms((0, 40)), Extremes(0, 15))
    while (done := ledger.trials) < len(rows):
        piece = rows[done : next_checkpoint(done, 3)]
        for allocation, group in groupby(piece, lambda row: list(row["allocation"].values())):
            sums = np.zeros((3, 3))
            for row in group:
                sums[:, "abc".index(row["variant"])] += (row["reward"] or 0) ** np.arange(3)
            block = Block(np.array(allocation), Sums(*sums))
            ledger.add(block)
            test.pairs.add_block(block)
        ledger.take_stock()
    test.judge()
    assert report["verdict"]["winner"] == "c"
    assert test.winners(np.ones(3, bool)).tolist() == [False, False, True]
    for each in report["verdict"]["comparisons"]:
        pair = "abc".index(each["variant"]), "abc".index(each["versus"])
        contrast = test.contrast().at(pair)
        ends = contrast.difference + np.array([-1, 1]) * contrast.margin(test.alpha)
        assert each["interval"] == pytest.approx(ends, rel=1e-3)
        assert each["beats"] == test.beats[pair] == (each["interval"][0] > 0)
    assert report["gain"]["estimate"] == pytest.approx(ledger.gain.estimate)


def test_identical_variants_get_no_winner_however_often_the_report_is_read(service):
    service.create(goal="decide", window_seconds=1)
    for look in range(20):
        play(service, {"a": 0.2, "b": 0.2}, 500, look)
        assert settle(service)["verdict"]["winner"] is None
    assert "not proven" in service.report()["verdict"]["message"]
    assert service.failing_checks() == []


@pytest.mark.parametrize("policy", ["thompson", "ucb1"])
def test_without_a_floor_the_report_names_min_share_and_with_one_it_gives_a_gain(service, policy):
    for name, min_share in (("test", 0), ("floored", 0.1)):
        service.create(name, policy=policy, window_seconds=10, min_share=min_share)
        play(service, {"a": 0.3, "b": 0.31}, 600, experiment=name)
    report = settle(service)
    assert report["gain"]["estimate"] is None
    assert "min_share" in report["gain"]["reason"]
    assert "min_share" in report["verdict"]["message"]
    assert min(min(row["allocation"].values()) for row in service.history("floored")) >= 0.1
    assert service.report("floored")["gain"]["reason"] is None


def test_min_share_must_fit_the_variants(service):
    service.create(min_share=0.5)
    refusal = service.send("PATCH", "/admin/experiments/test", {"variants": ["c"]})
    assert (refusal.status_code, refusal.json["field"]) == (422, "min_share")


@pytest.mark.storage
def test_the_summary_adds_like_to_like(service):
    assert service.ok("GET", "/admin/summary")["gain"]["estimate"] is None
    fields = {"one": {}, "two": {}, "money": {"reward_range": [0, 9]}, "pretend": {"simulated": True}}
    for name, extra in fields.items():
        service.create(name, window_seconds=10, **extra)
        play(service, {"a": 0.1, "b": 0.3}, 2000, experiment=name, reward=1)
    service.clock.advance(11)
    gains = {name: service.report(name)["gain"] for name in fields}
    assert (
        gains["one"]["interval"][0]
        < 0.2 * (service.column("trials", "one")[1] - 1000)
        < gains["one"]["interval"][1]
    )
    summary = service.ok("GET", "/admin/summary")
    assert (summary["experiments"], summary["trials"], summary["simulated"]["trials"]) == (3, 6000, 2000)
    assert summary["gain"]["estimate"] == pytest.approx(gains["one"]["estimate"] + gains["two"]["estimate"])
    assert summary["gain_by_range"][1]["gain"]["estimate"] == pytest.approx(gains["money"]["estimate"])
    assert summary["simulated"]["gain"]["interval"] == pytest.approx(gains["pretend"]["interval"])


def test_trials_cut_short_by_archiving_are_not_judged(service):
    service.create(window_seconds=10)
    play(service, {"a": 0.1, "b": 0.9}, 500)
    service.patch(state="archived")
    verdict = settle(service)["verdict"]
    assert (verdict["matured_trials"], verdict["judged_trials"]) == (500, 0)
