import numpy as np
import pytest

from whicharm.learners.context.observations import Contexts
from whicharm.offline.simulation.audiences import Audience, Visitors, shop
from whicharm.offline.simulation.context_study import compare
from whicharm.offline.simulation.contexts import play
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.policies import Policy

RULES = Rules(Policy("tuned_thompson"))


def played(case, decisions, **conditions):
    return play(shop(case), Scenario(np.empty(0), decisions, **conditions), RULES, np.random.default_rng(0))


def test_the_logged_probabilities_are_those_served():
    run = played("category", 8000, eligible=0.7)
    assert not np.isnan(run.allocations[np.arange(8000), run.variants]).any()
    expected = np.nansum(run.allocations, 0)
    assert (np.abs(np.bincount(run.variants) - expected) < 4 * np.sqrt(expected)).all()


def test_the_log_holds_the_true_means_under_drift_and_revenue():
    run = played("base", 20_000, drift="step", orders=np.full(4, 0.1))
    assert run.means[3000:].mean() / run.means[:3000].mean() == pytest.approx(2, rel=0.05)
    assert run.rewards.mean() == pytest.approx(run.means[np.arange(20_000), run.variants].mean(), rel=0.1)


def test_the_model_allows_for_rewards_that_are_on_their_way():
    run = played("useless", 50_000, delay=0.25)
    favourite = np.bincount(run.variants).argmax()
    assert run.in_time.mean() == pytest.approx(1 - np.exp(-2), abs=0.01)
    assert run.model.rates[favourite] == pytest.approx(run.means[0, favourite] * run.in_time.mean(), rel=0.15)


def test_a_half_life_lets_the_model_follow_a_swap():
    def draw(count, rng):
        phones = rng.integers(2, size=count)
        return Visitors(Contexts.of([(bool(each),) for each in phones], 1), 0.1 + 0.3 * np.eye(2)[phones])

    audience, scenario = Audience(["phone"], ["a", "b"], draw), Scenario(np.empty(0), 6000, "swap")
    fading, lasting = (
        play(audience, scenario, Rules(RULES.policy, half_life=half_life), np.random.default_rng(0)).regret
        for half_life in (0.03, None)
    )
    assert fading < 0.7 * lasting


def test_in_the_equal_case_variants_differ_only_by_context():
    chances = shop("equal").draw(200_000, np.random.default_rng(0)).chances
    assert chances.mean(0) == pytest.approx(chances.mean(), rel=0.005)
    assert chances.max(1).mean() > 1.25 * chances.mean()


def test_features_lower_the_regret_even_among_junk():
    scenario, policies = Scenario(np.empty(0), 50_000), {"default": RULES.policy, "even": Policy("uniform")}
    summary = compare(shop("junk"), scenario, RULES, policies, runs=3, seed=0)
    default, even = (each.regret.mean for each in summary.without_features)
    assert summary.regret.mean < 0.7 * default
    assert even == pytest.approx(summary.even_split_regret, rel=0.02)
    assert max(summary.findings, key=lambda finding: finding.matters).name == "device"
