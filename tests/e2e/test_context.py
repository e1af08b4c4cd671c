"""A real service learns from contexts as the simulator does."""

from contextlib import closing

import numpy as np
from redis import Redis

from tests.support.servers import serve, wait_for
from tests.support.shoppers import shop_at
from whicharm.offline.simulation.audiences import Audience, shop


def test_it_learns_over_http_and_goes_on_after_redis_is_emptied(tmp_path):
    category, rng = shop("category"), np.random.default_rng(0)

    def draw(count, rng):
        """Far larger effects than the case's own, since the service's draws cannot be seeded."""
        contexts, chances = category.draw(count, rng)
        return contexts, np.where(chances == chances.max(1, keepdims=True), 0.5, 0.1)

    audience = Audience(category.features, category.variants, draw)
    with serve(tmp_path) as server:

        def report():
            return server.get("/admin/experiments/test/report")

        def is_served_well():
            phone = {"experiment": "test", "context": {"device": "phone"}}
            decision = server.post("/choose", phone)
            return decision["variant"] == "a" and (decision["probability"] or 0) > 0.8

        server.post(
            "/admin/experiments",
            {
                "name": "test",
                "variants": audience.variants,
                "features": audience.features,
                "window_seconds": 10,
            },
        )
        shop_at(server.post, audience, 4000, rng)
        wait_for(is_served_well)
        wait_for(lambda: (report()["features"][0]["matters"] or 0) > 0.95 and report()["trials"] > 4000)
        with closing(Redis.from_url(server.redis_url)) as redis:
            redis.flushall()
        wait_for(is_served_well)
        # An even split loses 300.
        assert shop_at(server.post, audience, 1000, rng) < 100
        shown = " ".join(server.run("report", "test").stdout.split())
        assert "Which variant suits whom." in shown and "a: “device” is phone" in shown
        server.request("PATCH", "/admin/experiments/test", {"state": "paused"})
        wait_for(lambda: report()["verdict"]["matured_trials"] > 5000)
        assert "phone" in server.run("evaluate", "--experiment", "test", "--features", "device").stdout
