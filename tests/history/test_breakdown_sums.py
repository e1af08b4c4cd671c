"""A breakdown's stored sums are the sequential test's, split by group, in whatever order the rows came."""

import msgspec
import numpy as np
import pytest

from tests.history import test_sums_by_age
from tests.history.plain_sums import plain_sums
from tests.history.test_sums_by_age import KINDS, STEPS, Sequence
from whicharm.history import breakdowns
from whicharm.inference import group_sums
from whicharm.inference.group_sums import ALONE, BESIDE, CONTROL
from whicharm.learners.context import grouping
from whicharm.live import confirming
from whicharm.writer.jobs import break_down


def assert_groups_add_up(service, name):
    experiment = service.parts.reports.experiment(name)
    with service.database.reading() as connection:
        state = breakdowns.read(connection, experiment)
        # Each age holds the trials up to a time of its own.
        times_ms = np.add(state.sums.through_ms, state.sums.ages_ms).tolist()
        plain = [plain_sums(connection, experiment, experiment.metric, each) for each in times_ms]
    places = range(state.sums.sums.shape[2])
    pairs = np.stack([plain[min(at, len(plain) - 1)].sums[:, :, at].sum(2) for at in places], 2)
    pairs = pairs[:, : state.sums.sums.shape[1]]  # without the predictions
    slots = [experiment.roster.slot_of[variant] for variant in state.layout.variants]
    assert slots[0] == experiment.roster.control and len(slots) == len(experiment.roster)
    for start, end in zip(state.layout.starts, state.layout.starts[1:], strict=False):
        sums = state.sums.sums[:, :, :, start:end].sum(3)
        np.testing.assert_allclose(sums[..., ALONE], pairs[..., slots, slots], atol=1e-9)
        np.testing.assert_allclose(sums[..., 1:, CONTROL], pairs[..., slots[0], slots[1:]], atol=1e-9)
        np.testing.assert_allclose(sums[..., 1:, BESIDE], pairs[..., slots[1:], slots[0]], atol=1e-9)
        assert state.sums.trials[start:end].sum() == plain[0].trials[0].sum()
    assert (
        service.sql("SELECT * FROM breakdown_stragglers") == service.sql("SELECT * FROM job_failures") == []
    )
    return msgspec.to_builtins(state.layout.groupings)


def change_control(sequence):
    sequence.change(control=sequence.random.choice("ab"))


@pytest.mark.parametrize(
    ("seed", "kind", "engines"),
    [(seed, kind, "single-postgres" if seed % 2 else "single-sqlite") for seed, kind in enumerate(KINDS)],
)
def test_the_sums_are_those_of_the_rows(service, monkeypatch, seed, kind):
    monkeypatch.setattr(confirming, "_PATIENCE_SECONDS", 10)
    monkeypatch.setattr(break_down, "_TRIALS_AT_ONCE", 3)
    for module in (grouping, break_down):
        monkeypatch.setattr(module, "MIN_GROUP_TRIALS", 3)
    monkeypatch.setattr(group_sums, "_SHARE_OF_AGE", 1 / 3)
    monkeypatch.setattr(test_sums_by_age, "assert_sums_are_of_the_rows", assert_groups_add_up)
    sequence = Sequence(service, kind, seed)
    sequence.change(attributes=["device", "absent"])
    for _ in range(5):
        sequence.choose()
    steps = STEPS | {change_control: 0.5, Sequence.check: 6, Sequence.widen_or_narrow: 0.5}
    for step in sequence.random.choices(*zip(*steps.items(), strict=True), k=60):
        step(sequence)
    service.clock.advance(60)
    sequence.check()
    assert assert_groups_add_up(service, sequence.name)[0]["texts"] == ("desk", "phone")
    assert sequence.met["counted"] > 5
