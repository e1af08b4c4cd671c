import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.history import ledgers
from whicharm.inference.ledger import Ledger
from whicharm.inference.sequential_test import SequentialTest
from whicharm.stats.frame import Block
from whicharm.stats.sums import Sums

BOTH = np.ones(2, bool)


def binary(allocation, trials, successes):
    return Block(np.array(allocation, float), Sums(*np.array([trials, successes, successes], float)))


def test_a_comparison_worked_by_hand():
    test = SequentialTest(2)
    test.add(binary([0.8, 0.2], [800, 200], [400, 20]))
    test.judge()
    # Z sums to 0.2·400 − 0.8·20 = 64, over an overlap of 0.16·1000. V = max(0.04·400 + 0.64·20, 0.16·420).
    margin = np.sqrt(92.2 * np.log(92.2 / (25 * 0.05**2)))
    assert [each[0, 1] for each in test.differences()] == pytest.approx(
        [0.4, (64 - margin) / 160, (64 + margin) / 160, 0.5]
    )
    assert test.winners(BOTH).tolist() == [True, False]


def test_variants_never_served_side_by_side_are_not_compared():
    test = SequentialTest(2)
    for block in (binary([1, np.nan], [9000, 0], [900, 0]), binary([0, 1], [0, 9000], [0, 8000])):
        test.add(block)
        test.judge()
    assert np.isnan(test.differences()[0][0, 1])
    assert not test.winners(BOTH).any()


def test_equal_constant_rewards_name_no_winner():
    test, rng = SequentialTest(2), np.random.default_rng(0)
    for _ in range(300):
        trials = rng.multinomial(1000, [0.9, 0.1]).astype(float)
        test.add(Block(np.array([0.9, 0.1]), Sums(trials, 0.3 * trials, 0.09 * trials)))
        test.judge()
    assert not test.pairs.beats.any()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(seed=st.integers(0, 10**6), variants=st.integers(2, 5))
def test_intervals_agree_with_beats_and_survive_storage_even_as_rates_change(seed, variants):
    rng, ledger, restored = np.random.default_rng(seed), Ledger(variants), Ledger(variants + 1)
    test, grown = ledger.test, restored.test
    for _ in range(8):
        allocation = rng.dirichlet(np.ones(variants))
        trials = rng.multinomial(rng.integers(1, 3000), allocation)
        test.add(binary(allocation, trials, rng.binomial(trials, rng.random(variants))))
        test.judge()
        difference, low, high, _ = np.nan_to_num(test.differences())
        assert ((low > 0) == test.pairs.beats).all()
        assert ((high < 0) == test.pairs.beats.T).all()
        assert ((low <= difference) & (difference <= high)).all()
    ledgers.restore(restored, ledgers.encode(ledger), [])
    np.testing.assert_allclose(np.array(grown.differences())[:, :-1, :-1], test.differences(), atol=1e-12)
    assert grown.checkpoint == test.checkpoint
