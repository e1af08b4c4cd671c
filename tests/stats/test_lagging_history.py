"""Workers go by the right counts when the writer fitted their snapshot while it was behind."""

import pytest

from whicharm.learners.rates.learner import RatesLearner


def play(service, batches):
    """A tenth of the trials are rewarded, 50 ms after their decisions."""
    for _ in range(batches):
        chosen = service.choose_many(100)
        service.clock.advance(0.05)
        service.reward_many(chosen[:10])


@pytest.mark.parametrize("has_caught_up_before", [True, False])
def test_trials_in_the_backlog_count_as_their_rewards_do(service, monkeypatch, has_caught_up_before):
    service.create()
    shard = service.parts.reports.experiment("test").shard
    play(service, 10)
    complete_at_ms = service.parts.shards.step(shard).complete_at_ms
    play(service, 20)
    service.parts.jobs.run(shard, complete_at_ms if has_caught_up_before else 0)

    learners, allocate = [], RatesLearner.allocate
    monkeypatch.setattr(RatesLearner, "allocate", lambda *both: learners.append(both[0]) or allocate(*both))
    service.choose()
    timeline = learners[-1].timeline
    assert timeline.snapshot.weights.covered.unpack()[0].sum() == 1000
    assert (timeline.sums.trials.sum(), timeline.sums.total.sum()) == pytest.approx((3000, 300), rel=0.03)
