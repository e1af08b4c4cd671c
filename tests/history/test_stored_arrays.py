"""Allocations and ledgers come back from their compact forms as they were."""

import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.history import ledgers
from whicharm.inference import pairwise
from whicharm.inference.ledger import Ledger
from whicharm.model import trial
from whicharm.stats.frame import Block
from whicharm.stats.sums import Sums


@settings(derandomize=True)
@given(st.lists(st.just(np.nan) | st.floats(0, 1), min_size=1, max_size=40), st.integers(1, 3))
def test_an_allocation_survives_encoding_and_a_small_one_is_stored_in_full(shares, repeats):
    probabilities = np.repeat(shares, repeats)
    encoded = trial.encode_allocation(probabilities)
    np.testing.assert_array_equal(trial.decode_allocation(encoded), probabilities)
    if len(probabilities) <= 32:
        assert encoded == probabilities.tobytes()
    else:
        assert len(encoded) <= 16 * np.isfinite(probabilities).sum() + 8


def judged(variants, segments, trials):
    ledger, random = Ledger(variants, (), segments), np.random.default_rng(0)
    for segment in range(1, segments):
        served = random.multinomial(trials, np.full(variants, 1 / variants)).astype(float)
        successes = random.binomial(served.astype(int), np.linspace(0.1, 0.9, variants)).astype(float)
        ledger.add(Block(np.full(variants, 1 / variants), Sums(served, successes, successes), segment))
    ledger.test.judge()
    return ledger


def test_a_sequential_test_in_bands_and_slices_equals_a_whole_one_and_has_room_to_grow(monkeypatch):
    whole = judged(9, 3, 5000).test
    monkeypatch.setattr(pairwise, "_PAIRS_AT_ONCE", 60)
    monkeypatch.setattr(ledgers, "_SLICE_NUMBERS", 50)
    banded = judged(9, 3, 5000)
    grown = Ledger(11, (), 4)
    ledgers.restore(grown, ledgers.encode(banded), ledgers.slices(banded))
    assert whole.pairs.beats.any() and len(ledgers.encode(banded)) < 500
    for ours, theirs in zip(grown.test.differences(), whole.differences(), strict=True):
        np.testing.assert_array_equal(ours[:9, :9], theirs)
        assert np.isnan(ours[9:]).all()


def test_storing_a_wide_sequential_test_makes_no_copy_of_it():
    ledger = judged(1000, 3, 1000)
    tracemalloc.start()
    ledger.test.judge()
    stored_bytes = len(ledgers.encode(ledger))
    stored_bytes += sum(len(piece[2]) for piece in ledgers.slices(ledger))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < stored_bytes / 3
