"""Allocations and sequential tests come back from their compact forms as they were."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.history import experiments, sequential_tests
from whicharm.inference import pairwise
from whicharm.model import trial
from whicharm.model.definition import Variant
from whicharm.model.roster import Roster
from whicharm.stats.frame import Block
from whicharm.stats.sums import Extremes, Sums

SETTINGS = {"segments": ["x", "y"], "window_seconds": 8}
EXTREMES = Extremes(0.0, 1.0)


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


@settings(derandomize=True)
@given(st.data(), st.integers(2, 60))
def test_allocations_keep_their_ids_whichever_variants_retire_before_and_after(data, count):
    def roster_among(ids):
        kept = sorted(data.draw(st.sets(st.sampled_from(ids), min_size=1)))
        return Roster({each: Variant(str(each)) for each in kept}, kept[0], count)

    then = roster_among(range(count))
    now, share = roster_among(then.ids), st.just(np.nan) | st.floats(0, 1)
    rows = data.draw(
        st.lists(st.lists(share, min_size=len(then), max_size=len(then)), min_size=1, max_size=4)
    )
    decoded, ids = trial.decode_allocations(
        [trial.encode_allocation(np.array(row), then) for row in rows], now
    )
    assert ids[: len(now)] == now.ids
    for row, back in zip(rows, decoded, strict=True):
        offered, found = (
            {key: value for key, value in pairs if not np.isnan(value)}
            for pairs in (zip(then.ids, row, strict=True), zip(ids, back, strict=True))
        )
        assert found == offered


def judged(service, variants, trials):
    """Returns a new experiment with two segments, and a test of made-up trials for it."""
    service.create(name := f"of{len(service.sql('SELECT id FROM experiments'))}", names(variants), **SETTINGS)
    experiment, random = service.parts.reports.experiment(name), np.random.default_rng(0)
    with service.database.reading() as connection:
        test = sequential_tests.read(connection, experiment, experiment.metric, EXTREMES)
    for segment, age in product((1, 2), range(len(test.pairs.trials))):
        served = random.multinomial(trials, np.full(variants, 1 / variants)).astype(float)
        successes = random.binomial(served.astype(int), np.linspace(0.1, 0.4, variants)).astype(float)
        block = Block(np.full(variants, 1 / variants), Sums(served, successes, successes), segment)
        test.pairs.add_block(block, age)
    test.judge()
    return experiment, test


def names(variants):
    return [f"v{n}" for n in range(variants)]


@pytest.mark.storage
def test_a_sequential_test_in_bands_and_slices_equals_a_whole_one_and_has_room_to_grow(service, monkeypatch):
    _, whole = judged(service, 9, 5000)
    monkeypatch.setattr(pairwise, "_NUMBERS_AT_ONCE", 120)
    monkeypatch.setattr(sequential_tests, "_SLICE_NUMBERS", 50)
    experiment, banded = judged(service, 9, 5000)
    service.patch(experiment.name, variants=[{"name": name} for name in names(11)], segments=["x", "y", "z"])
    with service.database.writing() as connection:
        sequential_tests.write(connection, experiment, experiment.metric, banded, 1)
        experiment = experiments.get(connection, experiment.name)
        grown = sequential_tests.read(connection, experiment, experiment.metric, EXTREMES)
    assert whole.beats.any() and len(banded.pairs.bands()) > 1
    np.testing.assert_array_equal(grown.proven, np.pad(whole.proven, (0, 2)))
    for field in ("difference", "variance"):
        ours, theirs = (getattr(test.contrast(), field) for test in (grown, whole))
        np.testing.assert_array_equal(ours[:9, :9], theirs)
        assert np.isnan(ours[9:]).all()


def test_storing_a_wide_sequential_test_makes_no_copy_of_it(service):
    experiment, test = judged(service, 800, 1000)
    with service.database.writing() as connection:
        tracemalloc.start()
        test.judge()
        sequential_tests.write(connection, experiment, experiment.metric, test, 1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < test.pairs.sums.nbytes / 3
