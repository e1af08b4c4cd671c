"""The routes with no server at all."""

import fakeredis

from tests.support.service import Service
from whicharm.live.store import Store


def test_a_first_reward_is_counted(tmp_path):
    service = Service(f"sqlite:///{tmp_path}/history.db", Store(fakeredis.FakeRedis))
    service.client = service.app.test_client()
    service.create()
    decision = service.choose(user_id="u")
    assert service.choose(user_id="u")["reason"] == "sticky"
    assert [service.reward(decision) for _ in range(2)] == ["counted", "duplicate"]
    service.assert_stores_agree()
