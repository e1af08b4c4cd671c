import json

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.report_scores import play_and_score
from whicharm.cli.main import main
from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation, simulate
from whicharm.policies import Policy


def play(rates, decisions, runs, goal="earn", policy="tuned_thompson", **world):
    scenario = Scenario(np.array([rates]), decisions, **world)
    return simulate(scenario, LearnerConfig(Policy(policy), goal), runs, np.random.default_rng(0))


def command(*words):
    return CliRunner().invoke(main, ["simulate", "--decisions", "2000", "--runs", "20", *words])


@pytest.mark.parametrize("goal", ["earn", "decide"])
@pytest.mark.parametrize("drift", ["none", "rising", "sine"])
def test_identical_variants_rarely_get_a_winner_and_the_gain_covers_nothing(drift, goal):
    runs = play([0.05, 0.05], 30_000, 300, goal, drift=drift)
    assert runs.wrong.mean() <= 0.05
    assert not runs.correct.any()
    assert runs.gain_covered.mean() >= 0.9


def test_decide_finds_a_small_difference_at_a_fraction_of_an_even_splits_regret():
    runs = play([0.05, 0.06], 100_000, 100, "decide")
    assert runs.correct.mean() >= 0.95
    assert runs.regret.mean() < runs.even_split_regret.mean() / 5
    assert runs.even_split_regret == pytest.approx(500)


def test_revenue_that_uses_little_of_its_range_still_gets_a_verdict():
    assert play([0.03, 0.03], 200_000, 40, "decide", orders=np.array([60, 72]) / 2000).correct.mean() >= 0.9


@pytest.mark.parametrize(("drift", "factor"), [("rising", 1.1), ("falling", 1.1), ("sine", 1)])
def test_drift_multiplies_all_rates(drift, factor):
    runs = play([0.1, 0.2], 10_000, 2, drift=drift)
    assert runs.even_split_regret == pytest.approx(500 * factor, rel=0.002)
    assert runs.curve[:, -1] == pytest.approx(runs.regret)


def test_the_command_is_repeatable_and_gives_a_bound_only_where_one_is_proved(tmp_path):
    words = ["--rates", "0.2,0.5", "--policy", "ucb1", "--policy", "tuned_thompson", "--json"]
    output = command(*words, "--plot", str(tmp_path / "regret.png")).stdout
    index, tuned = json.loads(output)["policies"]
    assert output == command(*words).stdout
    assert index["regret"]["p99"] < index["bound"]
    assert (tuned["bound"], index["gain_coverage"]) == (None, None)
    assert json.loads(command(*words, "--goal", "decide").stdout)["policies"][0]["bound"] is None
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")


def test_policies_may_share_one_option_and_keep_the_names_they_were_given():
    names = ['{"name": "ucb", "delta": 0.1}', '{"name": "ucb", "delta": 0.0001}', "uniform"]
    results = json.loads(command("--policy", *names, "--rates", "0.2,0.5", "--json").stdout)["policies"]
    assert [each["policy"] for each in results] == names
    assert results[2]["regret"]["mean"] == pytest.approx(300, rel=0.02)


@pytest.mark.parametrize(
    ("words", "has_theory"), [([], True), (["--drift", "none"], True), (["--drift", "step"], False)]
)
def test_the_plot_shows_theory_only_where_some_applies(tmp_path, words, has_theory):
    command("--rates", "0.2,0.5", "--policy", "ucb1", "--plot", str(tmp_path / "regret.svg"), *words)
    drawn = (tmp_path / "regret.svg").read_text()
    assert ("Beside the theory" in drawn, "proved bound" in drawn) == (has_theory, has_theory)


def test_a_file_plays_each_of_its_experiments(tmp_path):
    path = tmp_path / "rates.csv"
    path.write_text("experiment,variant,trials,successes\nx,a,10,1\nx,b,10,2\ny,a,10,1\ny,b,10,1\ny,c,10,4\n")
    (result,) = json.loads(command(str(path), "--policy", "uniform", "--json").stdout)["policies"]
    assert result["regret"]["mean"] == pytest.approx((100 + 400) / 2, rel=0.02)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--rates"),
        (["--rates", "0.1,0.2", "--delay", "nan"], "--delay"),
        (["--rates", "0.1,0.2", "--experiment", "spring"], "--experiment"),
        (["--rates", "0.1,0.2", "--plot", "x.doc"], "--plot"),
        (["--rates", "0,0,0", "--min-share", "0.4"], "--min-share"),
    ],
)
def test_bad_options_name_their_cause(words, cause):
    result = command(*words)
    assert result.exit_code == 1
    assert cause in result.stderr


def test_the_regret_bound_and_a_short_runs_gain_cover_the_truth_under_drift():
    scenario, rng = Scenario(np.array([[0.05, 0.06]]), 100_000, "sine"), np.random.default_rng(0)
    runs, reports = play_and_score(
        RatesWorld(scenario, LearnerConfig(Policy("tuned_thompson"), "decide"), 300, rng)
    )
    assert (runs.regret <= reports.at_most).mean() >= 0.9
    assert np.nanmean(play([0.04, 0.06], 2000, 1000, drift="sine").gain_covered) >= 0.9


@pytest.mark.parametrize("goal", ["earn", "decide"])
def test_a_cheap_variant_does_not_beat_an_equal_one_that_pays_rarely_but_well(goal):
    assert play([0.5, 0.005], 20_000, 300, goal, orders=np.array([0.002, 0.2])).wrong.mean() <= 0.05


def test_a_winner_that_is_only_quicker_is_withheld_as_in_the_service():
    """Its late rewards take one window on average, so many have come when the first verdict is due."""
    scenario = Scenario(np.array([[0.05, 0.05]]), 40_000, delay=np.array([0.0005, 0.002]), window=0.002)
    simulation = Simulation(
        RatesWorld(scenario, LearnerConfig(Policy("uniform")), 50, np.random.default_rng(0))
    )
    runs = simulation.run()
    assert simulation.scorer.test.winners(np.ones(2, bool))[:, 0].mean() > 0.9
    assert runs.wrong.mean() < 0.3
