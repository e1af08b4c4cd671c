"""`simulate --per-day`."""

import pytest

from tests.support.logs import answer, refusal, run

CLEAR = "simulate", "--rates", "0.05,0.3", "--policy", "uniform", "--runs", 5


def verdicts(*words):
    return answer(*CLEAR, *words)["policies"][0]["verdicts"]


def test_a_clear_winner_takes_a_little_over_one_window():
    timed, untimed = verdicts("--per-day", 200), verdicts("--decisions", 1400)
    assert 7 < timed["median_days"] < 10
    assert timed["median_decisions"] == pytest.approx(200 * timed["median_days"])
    assert untimed["median_days"] is None and untimed["median_decisions"] < 1400


def test_traffic_that_ends_before_the_verdict_gives_no_days():
    printed = run(*CLEAR, "--per-day", 200, "--decisions", 600).stdout
    assert "median days" in printed and "no verdict in their 3 days" in printed


def test_it_is_refused_where_no_verdict_is_timed():
    assert "--per-day" in refusal("simulate", "--context", "number", "--per-day", 100)
