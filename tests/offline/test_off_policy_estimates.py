from dataclasses import replace

import numpy as np
import pytest

from tests.support.logs import logged
from whicharm.offline.evaluation.estimates import evaluate
from whicharm.offline.evaluation.targets import Always, Replay, Uniform
from whicharm.policies import Policy


def test_intervals_cover_the_truth_on_a_bandits_log():
    rng = np.random.default_rng(0)
    found = [evaluate(logged([0.04, 0.06], 5000, rng, "tuned_thompson"), "", Uniform()) for _ in range(40)]
    for field in ("interval", "ips_interval", "doubly_robust_interval"):
        assert np.mean([getattr(one, field)[0] <= 0.05 <= getattr(one, field)[1] for one in found]) >= 0.85
    assert np.mean([one.doubly_robust for one in found]) == pytest.approx(0.05, abs=0.003)


@pytest.mark.parametrize("name", ["tuned_thompson", "thompson", "ucb1", "kl_ucb"])
def test_a_replayed_policy_learns_the_best_variant_and_repeats_by_seed(name):
    log = logged([0.1, 0.5, 0.1], 6000, np.random.default_rng(1))
    first, again = (evaluate(log, name, Replay(Policy(name), 3, np.random.default_rng(2))) for _ in range(2))
    assert first == again
    assert 0.4 < first.interval[0] < first.estimate < 0.53


def test_estimates_follow_the_rewards_units():
    log = logged([0.2, 0.4], 2000, np.random.default_rng(3))
    plain = evaluate(log, "", Always(1))
    moved = evaluate(replace(log, rewards=log.rewards * 50 - 10, reward_range=(-10, 40)), "", Always(1))
    assert plain.estimate == pytest.approx(log.rewards[log.variants == 1].mean())
    assert moved.interval == pytest.approx([end * 50 - 10 for end in plain.interval])
    assert moved.ips == pytest.approx(((log.rewards * 50 - 10) * (log.variants == 1) * 2).mean())


@pytest.mark.parametrize("rate", [0, 1])
def test_equal_rewards_still_leave_room_for_doubt(rate):
    low, high = evaluate(logged([rate, rate], 200, np.random.default_rng(4)), "", Uniform()).interval
    assert high - low == pytest.approx(3.8415 / 203.8415, rel=1e-3)


def test_thin_overlap_gives_a_reason_and_no_estimate():
    result = evaluate(logged([0.1, 0.9], 2000, np.random.default_rng(5), "thompson"), "", Always(0))
    assert (result.estimate, result.interval) == (None, None)
    assert "effective sample size" in result.reason


def test_a_log_without_chance_gives_no_estimate():
    log = replace(logged([0.1, 0.9], 2000, np.random.default_rng(6)), probabilities=np.ones(2000))
    assert "weights average 0.50" in evaluate(log, "", Uniform()).reason


def test_a_replay_short_of_trials_allows_for_the_real_policy_learning_sooner():
    log = logged([0.5] + [0.4] * 9, 10_000, np.random.default_rng(7))
    result = evaluate(log, "", Replay(Policy("kl_ucb"), 10, np.random.default_rng(8)))
    # Simulated directly, this policy has a regret of 306.
    assert result.interval[0] < 0.5 - 306 / 10_000 < result.interval[1]
    assert result.interval[1] - result.estimate > 1.5 * (result.estimate - result.interval[0])


def test_a_replay_learns_from_small_rewards_as_fast_as_the_service_does():
    log = logged(np.array([0.3, 0.4, 0.5]), 20_000, np.random.default_rng(0), "uniform")
    clicks, small, generous = (
        evaluate(each, "", Replay(Policy("tuned_thompson"), 3, np.random.default_rng(0)))
        for each in (log, replace(log, rewards=log.rewards / 50), replace(log, reward_range=(-1e9, 1e9)))
    )
    assert small.estimate == pytest.approx(clicks.estimate / 50, abs=1e-4)
    assert small.estimate > 0.0098  # with a plain Beta it earns 0.00965
    assert generous == clicks
