"""How the default policy explores once variants have retired."""

import numpy as np
import pytest

from tests.support.slots import Slot, SlotWorld
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import AllocationRequest
from whicharm.offline.rehearsal import Rehearsal
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy
from whicharm.stats.sums import Sums


def serve(service, at, trials):
    """Every variant has had the same rate."""
    trials = np.broadcast_to(np.array(trials, float), service.sums.trials.shape)
    service.add_extremes(np.zeros(1, int), np.ones(1))
    service.add_trials(at, trials[0, 0] > 0, Sums(trials, trials / 50, trials / 50), trials.sum() / 50)


def turned_over(retired_trials, segments=1):
    """Two older variants and two newer ones, with equal counts."""
    service = Rehearsal((1, segments, 4), LearnerConfig(Policy("tuned_thompson")))
    serve(service, 0, [retired_trials, retired_trials, 50, 50])
    service.replace_variants(1000, [2, 3])
    serve(service, 1000, [450, 450, 500, 500])
    return service.learner(10**8)


@pytest.mark.parametrize("segments", [1, 3])
def test_newer_variants_are_explored_more_and_those_of_one_age_alike(segments):
    offered = np.ones(4, bool)
    older, peer, newer, newer_peer = (
        turned_over(1000, segments).allocate(AllocationRequest(offered)).shares[0]
    )
    assert (older, newer) == pytest.approx((peer, newer_peer)) and newer > 2 * older


def test_variants_that_are_not_on_offer_make_no_other_one_older():
    learner = turned_over(1000)
    assert learner.evidence(0, np.array([1, 1, 0, 0], bool)).seniority.tolist() == [[0, 0]]
    assert learner.evidence(0, np.array([1, 0, 1, 0], bool)).seniority.tolist() == [[0.5, 0]]


def test_retired_trials_age_an_experiment_only_so_far():
    evidence = [turned_over(trials).evidence(0, np.ones(4, bool)) for trials in (0, 1000, 10**5, 10**7)]
    assert [each.live_share for each in evidence] == pytest.approx([1, 0.5, 0.1, 0.1])
    assert not np.any(evidence[0].seniority)


def test_workers_get_the_turnover_from_the_writer_and_after_a_rebuild(service):
    service.create(variants=["a", "b", "c"], segments=["phone", "desktop"], reward_range=[0, 50])
    service.reward_many(service.choose_many(300, segment="phone")[::5], reward=12.5)
    service.clock.advance(60)
    service.patch(variants=[{"name": "a", "retired": True}, "d"])
    for _ in range(2):
        service.drain()
        service.clock.advance(60)
        service.choose_many(100, segment="desktop", eligible=["b", "d"])
        evidence = service.parts.chooser._epochs["test"]._learner.evidence(2, np.ones(3, bool))
        assert evidence.seniority == pytest.approx([1 / 3, 1 / 3, 0]) and 0.5 < evidence.live_share < 0.9
        service.drain()
        service.restore_redis({})


def test_a_simulated_slot_keeps_its_counts_through_retirements():
    world = SlotWorld(Slot(live=4, new=2, retires_oldest=False), days=3, runs=2)
    Simulation(world, analyse=False).run()
    cohorts, counts = world.service.cohorts, world.service.sums
    assert np.array(cohorts.totals()) == pytest.approx(np.array(counts))
    assert counts.trials.sum(-1).mean() == pytest.approx(cohorts.live_share * 60_000)
    assert (np.abs(counts.total - counts.trials * world.rates) < 4 * np.sqrt(counts.total + 1)).all()
