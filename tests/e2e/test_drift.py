"""A climbing base rate against a real service with every default, the 7-day window included."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np

from tests.support.servers import serve, wait_for

TRIALS, BATCH = 20_000, 100
LIFTS = {"old": 1, "new": 1.05}
NAMES = [f"climb{number}" for number in range(6)]


def test_while_the_base_rate_climbs_no_variant_is_credited_with_it(tmp_path):
    rng, lowest, ends, rewards = np.random.default_rng(0), [], [], Counter()
    with serve(tmp_path) as server:
        for name in NAMES:
            server.post("/admin/experiments", {"name": name, "variants": list(LIFTS)})
        for base_rate in np.linspace(0.07, 0.3, TRIALS // BATCH):
            requests = [{"experiment": name} for name in NAMES] * BATCH
            decisions = server.post("/choose/batch", {"requests": requests})["results"]
            won = [each for each in decisions if rng.random() < base_rate * LIFTS[each["variant"]]]
            server.post("/reward/batch", {"requests": [{"decision_id": each["decision_id"]} for each in won]})
            rewards.update(each["experiment"] for each in won)
        paths = {name: f"/admin/experiments/{name}/report" for name in NAMES}
        wait_for(lambda: all(server.get(paths[n])["reward_statuses"]["counted"] == rewards[n] for n in NAMES))
        for name in NAMES:
            path = f"/admin/experiments/{name}"
            report = server.get(paths[name])
            assert (report["trials"], report["verdict"]["matured_trials"]) == (TRIALS, 0)
            for variant in report["variants"]:
                # The service's draws are not seeded, so this allows five standard errors.
                low, high = variant["interval"]
                assert abs(variant["rate"] - 0.185 * LIFTS[variant["name"]]) < 1.3 * (high - low)
            lowest.append(min(variant["rate"] for variant in report["variants"]))
            ends.append([report["base_rate"][at]["rate"] for at in (0, -1)])
            server.request("PATCH", path, {"ends_at": (datetime.now(UTC) + timedelta(seconds=1)).isoformat()})
        assert np.mean(lowest) > 0.145
        first, last = np.mean(ends, 0)
        assert first < 0.1 < 0.26 < last
        for name in NAMES:
            path = f"/admin/experiments/{name}"
            winner = wait_for(lambda path=path: server.get(path)["winner"])
            # The control stays unless the other is 75% likely to beat it.
            chance = server.get(f"{path}/report")["variants"][1]["probability_best"]
            assert chance > 0.7 if winner == "new" else chance < 0.8
