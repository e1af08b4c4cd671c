"""A base rate that moves with time or with the offer, over HTTP. No trial matures unless a test says so."""

from collections import Counter

import numpy as np
import pytest

from tests.support.traffic import play, play_members, play_rise


def shares(service, count=500):
    return {
        name: n / count for name, n in Counter(each["variant"] for each in service.choose_many(count)).items()
    }


def test_a_worse_variant_that_got_the_good_hours_is_not_reported_best_or_shipped(service):
    service.create(variants=["old", "new"], policy="uniform", ends_at="2027-01-16T08:00:00Z")
    play_rise(service)
    report = service.report()
    old, new = report["variants"]
    assert old["observed_rate"] > 1.3 * new["observed_rate"]
    for variant, rate in ((old, 0.15), (new, 0.21)):
        assert variant["interval"][0] < rate < variant["interval"][1]
        assert variant["rate"] == pytest.approx(
            variant["posterior"]["alpha"] / sum(variant["posterior"].values())
        )
    assert (new["probability_best"] > 0.99, report["verdict"]["leader"]) == (True, "new")
    assert all(check["ok"] for check in report["health"])
    base_rate = [point["rate"] for point in report["base_rate"]]
    assert (np.mean(base_rate[:5]), np.mean(base_rate[-5:])) == pytest.approx((0.09, 0.27), rel=0.15)
    service.clock.advance(86_400)
    assert (service.report()["verdict"]["judged_trials"], service.choose()["variant"]) == (0, "new")


def test_workers_alone_allow_for_a_step_while_the_history_is_not_written(service):
    service.create()
    served = Counter()
    for _ in range(40):  # each variant wins every twentieth trial
        chosen = service.choose_many(200)
        service.reward_many(
            [each for each in chosen if served.update([each["variant"]]) or served[each["variant"]] % 20 == 0]
        )
    service.clock.advance(2)
    service.drain()
    requests = [{"experiment": "test", "eligible": ["a"]}] * 200
    for _ in range(30):  # only `a` is served, while the rate is six times as high
        results = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        service.reward_many(results[:60])
        service.clock.advance(1)
    assert 0.1 < shares(service)["b"] < 0.9  # pooled counts would leave it on its floor


@pytest.mark.storage
def test_a_variant_for_keen_visitors_alone_neither_leads_nor_keeps_their_traffic(service):
    service.create(variants=["a", "b", "c"])
    play_members(service, 20)
    service.restore_redis({})
    report = service.report()
    assert max(report["variants"], key=lambda each: each["observed_rate"])["name"] == "c"
    assert min(report["variants"], key=lambda each: each["rate"])["name"] == "c"
    assert report["variants"][2]["probability_best"] < 0.1
    assert shares(service).get("c", 0) < 0.1


def test_nor_does_an_experiment_end_on_it(service):
    service.create(variants=["a", "b", "c"], policy="uniform", ends_at="2027-01-15T09:00:00Z")
    play_members(service, 15)
    service.clock.advance(3600)
    assert (service.report()["state"], service.report()["verdict"]["judged_trials"]) == ("concluded", 0)
    assert service.choose()["variant"] != "c"


def test_health_says_when_the_highest_rate_has_been_beaten_side_by_side(service):
    service.create(policy="uniform", window_seconds=60)
    play(service, {"a": 0.5, "b": 0.2}, 1000)
    service.clock.advance(61)
    assert all(check["ok"] for check in service.report()["health"])
    play(service, {"a": 0.2, "b": 0.5}, 3000)
    assert [check["check"] for check in service.report()["health"] if not check["ok"]] == ["comparable_rates"]


def test_once_traffic_stops_the_gain_covers_every_matured_trial(service):
    service.create(window_seconds=1)
    play(service, {"a": 1, "b": 0}, 3000)
    service.clock.advance(2)
    before = service.report()
    play(service, {"a": 1, "b": 0}, 10, batch=10)
    service.clock.advance(2)
    after = service.report()
    assert [report["verdict"]["judged_trials"] for report in (before, after)] == [3000, 3010]
    for report in (before, after):
        assert report["gain"]["estimate"] == pytest.approx(
            report["variants"][0]["trials"] - report["trials"] / 2, abs=40
        )
    assert after["gain"]["estimate"] != before["gain"]["estimate"]
    assert service.ok("GET", "/admin/summary")["gain"] == after["gain"]
