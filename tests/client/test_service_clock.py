"""The client's reading of the service's clock."""

from email.utils import formatdate
from random import Random

import pytest

from whicharm.client.service_clock import ServiceClock


@pytest.mark.parametrize("seed", range(20))
def test_it_is_never_behind_the_service_and_comes_close_to_it(seed, monkeypatch):
    luck, clock, ours = Random(seed), ServiceClock(), 1_800_000_000.0
    offset = luck.choice([-1, 1]) * luck.choice([0, 0.005, 0.7, 30, 7200])
    monkeypatch.setattr("time.time", lambda: ours)
    for _ in range(300):
        asked_at, written_at = ours, ours + luck.uniform(0, 0.02)
        ours = written_at + luck.choice([0.001, 0.001, 4])
        clock.note(formatdate(int(written_at + offset), usegmt=True), asked_at)
        clock.note("yesterday", asked_at)
        assert 0 <= (error := clock.now().timestamp() - (ours + offset) + 1e-5) < 1.03
        ours += luck.uniform(0, 2)
    assert error < 0.06
