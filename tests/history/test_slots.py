"""Rows hold variants' ids, and the rollups' arrays are by slot."""

import numpy as np
import pytest

from whicharm.history import experiments, progress, totals, trials
from whicharm.history.cohorts import read_cohorts
from whicharm.model.trial import Reward, Trial, encode_allocation
from whicharm.writer.rollups import Rollups


def test_the_arrays_leave_out_trials_that_are_stored_after_their_variant_has_retired(service):
    service.create(variants=["a", "b", "c"], policy="tsallis_inf")
    service.retire("a")
    shares, now_ms = [0.2, 0.3, 0.5], service.clock()
    allocations = {1: encode_allocation(np.array(shares)), 2: encode_allocation(np.array([np.nan, 0.3, 0.7]))}
    with service.database.writing() as connection:
        experiment = experiments.get(connection, "test")
        new = [
            Trial(experiment.id, now_ms, nonce, variant, 0, shares[variant], 1 + (nonce == 1), None)
            for nonce, variant in enumerate([0, 1, 1, 2, 2, 2])
        ]
        rewards = [Reward(experiment.id, now_ms, nonce, "", now_ms, 1.0) for nonce in (0, 5)]
        trials.add_allocations(connection, [(experiment.id, *pair, 0) for pair in allocations.items()])
        trials.add_trials(connection, new)
        rollups = Rollups(connection, experiment)
        rollups.add_trials(experiment, new, allocations)
        rollups.expect_trials(experiment, new, allocations, {}, {})
        cells = {trial.position: (0, trial.variant) for trial in new}
        rollups.add_rewards(experiment, experiment.metric, rewards, cells, {})
        rollups.store()

        state, counts = progress.read(connection, experiment), totals.read(connection, experiment).counts
        (cohorts,) = read_cohorts(connection, experiment, state, now_ms)
        curve = totals.read_curve(connection, experiment)
    assert counts.trials.tolist() == cohorts.totals().trials.tolist() == [[2, 3]]
    assert counts.total.tolist() == cohorts.totals().total.tolist() == [[0, 1]]
    assert cohorts.inverse_sums().sum((1, 2, 3)) == pytest.approx(np.array([[2 / 0.3, 6], [0, 2]]))
    assert curve.served[:, 0].tolist() == [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2], [2, 3]]
    assert curve.trials == [1, 2, 3, 4, 5, 6]
    assert state.expected_trials(2).mean == pytest.approx([1.8, 3.2])
    assert state.offers == "3"  # the two allocations differ only in the variant that is left out
    assert service.sql("SELECT variant, trials FROM totals ORDER BY 1") == [(0, 1), (1, 2), (2, 3)]
