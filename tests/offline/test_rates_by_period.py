"""Rates files with a date or period column."""

import numpy as np
import pytest

from whicharm.learners.config import LearnerConfig
from whicharm.offline.files.rates import read_experiment
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.offline.simulation.study import by_size
from whicharm.policies import Policy
from whicharm.problems import Problem

COUNTS = [
    (("a", 100, 10), ("b", 100, 20)),
    (("a", 100, 30), ("b", 100, 60)),
    (("a", 300, 15), ("b", 300, 30)),
]


@pytest.fixture
def read(tmp_path):
    def read(labels, column="date", order=(0, 1, 2), counts=COUNTS, more=""):
        rows = [
            f'"{labels[at]}",{name},{trials},{wins}\n' for at in order for name, trials, wins in counts[at]
        ]
        (path := tmp_path / "rates.csv").write_text(
            f"{column},variant,trials,successes\n{''.join(rows)}{more}"
        )
        return read_experiment(ResultsFile(TextFile(path)), None)[1]

    return read


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize(
    "labels",
    [
        ("2025-12-30", "2025-12-31", "2026-01-01"),
        ("2025-12-31T23:00:00+02:00", "2025-12-31T22:00:00Z", "2026-01-01 00:00+00:00"),
        ("30.12.2025", "31.12.2025", "1.1.2026"),
        ("12/30/25", "12/31/25", "1/1/26"),
        ("2025/12/30", "2025/12/31", "2026/1/1"),
        ("Dec 30, 2025", "Dec 31, 2025", "Jan 1, 2026"),
        ("30-Dec-25", "31-Dec-25", "01-Jan-26"),
        ("12/31/2025 9:00 AM", "12/31/2025 1:00 PM", "1/1/2026 1:00 AM"),
        ("1/2/2026", "2/2/2026", "3/2/2026"),
        ("46021", "46022", "46023"),
        ("Week 9", "week 10", "Week 11"),
    ],
)
def test_periods_go_by_time_however_they_are_spelled_or_sorted(read, labels, order):
    rates = read(labels, order=order, more="Total,a,500,55\n,Total,1000,165\n")
    assert (rates.by_period.tolist(), rates.shares.tolist()) == (
        [[0.1, 0.2], [0.3, 0.6], [0.05, 0.1]],
        [0.2, 0.2, 0.6],
    )


def test_named_periods_keep_the_order_of_the_file(read):
    assert read(("launch", "sale", "after"), "Period", (1, 0, 2)).by_period[:, 0].tolist() == [0.3, 0.1, 0.05]


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        (("1/2/2026", "2/1/2026", "3/3/2026"), "day first or month first"),
        (("2026-01-01", "soon", "2026-01-03"), "'soon' is not a date"),
        (("2026-01-01", "2 Jan 2026", "2026-01-03"), "not all spelled alike"),
        (("2026-01-01", "", "2026-01-03"), "a cell is empty"),
        (("2026-01-01", "2026-01-01", "2026-01-03"), "appears twice in one period"),
    ],
)
def test_unclear_dates_are_refused_with_the_cause(read, labels, complaint):
    with pytest.raises(Problem, match=complaint):
        read(labels)


def test_a_variant_spelled_another_way_in_one_period_is_refused(read):
    with pytest.raises(Problem, match="'a' is also spelled 'A'"):
        read("123", counts=[COUNTS[0], (("A", 100, 30), ("b", 100, 60)), COUNTS[2]])


def test_a_variant_that_missed_a_period_gets_its_usual_ratio_to_the_others(read):
    rates = read("123", counts=[COUNTS[0], (("a", 100, 30), ("b", 0, 0)), COUNTS[2]])
    assert rates.by_period[1, 1] > rates.by_period[1, 0] == 0.3


def test_one_row_a_variant_is_steady_whatever_its_date(read):
    assert read(("then", "now"), order=(0, 1), counts=[COUNTS[0][:1], COUNTS[0][1:]]).by_period.tolist() == [
        [0.1, 0.2]
    ]


def test_each_period_is_played_for_its_share_of_the_run(read):
    (scenario,) = by_size([read("123")], Scenario(np.empty(0), 10_000))
    runs = simulate(scenario, LearnerConfig(Policy("uniform")), 50, np.random.default_rng(0))
    assert runs.curve.mean(0)[[9, 19, 49]] == pytest.approx(np.cumsum([100, 300, 150]), rel=0.02)
