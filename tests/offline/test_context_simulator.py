from dataclasses import replace

import numpy as np
import pytest

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.observations import Contexts
from whicharm.offline.simulation.audiences import Audience, AudienceSample, shop
from whicharm.offline.simulation.contexts import ContextWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.offline.simulation.study import compare_with_features
from whicharm.policies import Policy

CONFIG = LearnerConfig(Policy("tuned_thompson"))


def play(audience, scenario, analyse=False):
    world = ContextWorld(audience, scenario, CONFIG, np.random.default_rng(0))
    Simulation(world, analyse).run()
    return world


def played(case, decisions, **conditions):
    return play(shop(case), Scenario(np.empty(0), decisions, **conditions))


def test_judging_a_run_changes_no_draw_and_names_the_variant_that_is_best_for_all():
    def draw(count, rng):
        return AudienceSample(Contexts.of([(True,)] * count, 1), np.tile([0.2, 0.5], (count, 1)))

    audience, scenario = Audience(["phone"], ["a", "b"], draw), Scenario(np.empty(0), 3000, delay=0.01)
    world = ContextWorld(audience, scenario, CONFIG._replace(min_share=0.2), np.random.default_rng(0))
    runs = Simulation(world).run()
    assert (runs.correct, runs.gain_covered) == ([True], [1])
    assert runs.curve[:, -1] == pytest.approx(runs.regret)
    assert (play(audience, scenario, analyse=True).served == play(audience, scenario).served).all()


def test_the_logged_probabilities_are_those_served():
    run = played("category", 8000, eligible=0.7)
    assert not np.isnan(run.allocations[np.arange(8000), run.served]).any()
    expected = np.nansum(run.allocations, 0)
    assert (np.abs(np.bincount(run.served) - expected) < 4 * np.sqrt(expected)).all()


def test_the_log_holds_the_true_means_under_drift_and_revenue():
    run = played("base", 20_000, drift="step", orders=np.full(4, 0.1))
    assert run.means[3000:].mean() / run.means[:3000].mean() == pytest.approx(2, rel=0.05)
    assert run.rewards.mean() == pytest.approx(run.means[np.arange(20_000), run.served].mean(), rel=0.1)


def test_the_model_allows_for_rewards_that_are_on_their_way():
    run = played("useless", 50_000, delay=0.25)
    favourite = np.bincount(run.served).argmax()
    in_time = run.delays <= run.window
    assert in_time.mean() == pytest.approx(1 - np.exp(-2), abs=0.01)
    assert run.model.rates[favourite] == pytest.approx(run.means[0, favourite] * in_time.mean(), rel=0.15)


def test_a_half_life_lets_the_model_follow_a_swap():
    def draw(count, rng):
        phones = rng.integers(2, size=count)
        return AudienceSample(
            Contexts.of([(bool(each),) for each in phones], 1), 0.1 + 0.3 * np.eye(2)[phones]
        )

    audience, scenario = Audience(["phone"], ["a", "b"], draw), Scenario(np.empty(0), 6000, "swap")
    fading, lasting = (
        play(audience, replace(scenario, half_life=half_life)).regret for half_life in (0.03, None)
    )
    assert fading < 0.7 * lasting


def test_in_the_equal_case_variants_differ_only_by_context():
    chances = shop("equal").draw(200_000, np.random.default_rng(0)).chances
    assert chances.mean(0) == pytest.approx(chances.mean(), rel=0.005)
    assert chances.max(1).mean() > 1.25 * chances.mean()


def test_features_lower_the_regret_even_among_junk():
    scenario, policies = (
        Scenario(np.empty(0), 50_000),
        {"default": CONFIG, "even": LearnerConfig(Policy("uniform"))},
    )
    summary = compare_with_features(shop("junk"), scenario, CONFIG, policies, runs=3, seed=0)
    default, even = (each.regret.mean for each in summary.without_features)
    assert summary.regret.mean < 0.7 * default
    assert even == pytest.approx(summary.even_split_regret, rel=0.02)
    assert max(summary.findings, key=lambda finding: finding.matters).name == "device"
