"""/metrics, and `migrate`, `check` and `rebuild` with `serve` running and stopped."""

import json
import os
import signal
from contextlib import suppress

from redis import Redis

from tests.support.callers import Caller
from tests.support.load import OUTAGE, Load, settle
from tests.support.servers import child, descendants, processes, run_whicharm, serve, wait_for


def test_metrics_add_up_over_workers_dead_and_alive_with_bounded_labels(tmp_path):
    with serve(tmp_path) as server:
        master, caller = child(server, "web server"), Caller(server)
        workers = wait_for(lambda: len(descendants(master)) == 2 and descendants(master))
        caller.create("checkout")
        # With one frozen, the other must take the calls.
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
            try:
                for _ in range(10):
                    reward = {"decision_id": caller.choose("checkout")["decision_id"]}
                    caller.ok("POST", "/reward/batch", {"requests": [reward] * 3})
                    assert caller.send("GET", f"/made-up-{worker}").status == 404
            finally:
                os.kill(worker, signal.SIGCONT)
        expected = {
            'whicharm_requests_total{route="/choose",status="200"}': 20,
            'whicharm_request_seconds_count{route="/choose"}': 20,
            'whicharm_decisions_total{reason="policy"}': 20,
            'whicharm_rewards_total{status="counted"}': 20,
            'whicharm_rewards_total{status="duplicate"}': 40,
            "whicharm_fallbacks_total": 0,
        }
        os.kill(min(workers), signal.SIGKILL)
        wait_for(lambda: min(workers) not in processes())
        metrics = server.metrics()
        assert {series: metrics.get(series) for series in expected} == expected
        assert not [series for series in metrics if "made-up" in series or "checkout" in series]
        assert server.request("GET", "/metrics", key=server.keys.client[0]).status == 403


def test_check_finds_a_difference_and_rebuild_mends_it_with_serve_running_or_stopped(tmp_path):
    def forget_users(server):
        settle(server)
        with Redis.from_url(server.redis_url) as client:
            assert client.delete(*client.keys("*users*")) == 1

    migrated = run_whicharm("migrate", "--json", "--data-dir", tmp_path / "data")
    assert json.loads(migrated.stdout)["revision"]
    with serve(tmp_path, workers=1) as server:
        with Load(server) as load:
            assert server.run("migrate", "--json").stdout == migrated.stdout
            assert server.run("check").returncode == 0
            assert json.loads(server.run("rebuild", "--json").stdout) == {"experiments": 1}
            load.goes_on()
        load.verify(server, OUTAGE)
        forget_users(server)
    found = server.run("check")
    assert (found.returncode, "sticky users differ" in found.stdout) == (1, True), found.stderr
    assert server.run("rebuild").returncode == 0
    assert server.run("check").returncode == 0
    assert not (server.data_dir / "redis" / "redis.sock").exists()


def test_an_erased_user_leaves_the_data_folders_files(tmp_path):
    def holders(user_id):
        files = [path for path in server.data_dir.rglob("*") if path.is_file()]
        with suppress(FileNotFoundError):  # an old log, as it is removed
            return {path.parts[len(server.data_dir.parts)] for path in files if user_id in path.read_bytes()}
        return {"unknown"}

    with serve(tmp_path, workers=1) as server:
        with Load(server) as load:
            server.post("/choose", {"experiment": load.names[0], "user_id": "erase-this-user"})
            wait_for(lambda: holders(b"erase-this-user") >= {"redis", "history.db-wal"})
            server.post("/admin/erasures", {"user_id": "erase-this-user"})
            wait_for(lambda: not holders(b"erase-this-user"), seconds=60)
            load.goes_on()
        assert load.answers.keys() == {"policy", "counted"}
        assert "history.db" in holders(b"visitor-0-0")
    with serve(tmp_path, workers=1) as server:
        assert server.run("check").returncode == 0
        assert "Loaded" not in server.log.read_text()


def test_series_that_alerts_read_start_at_0_and_take_no_file_that_a_full_disk_could_refuse(tmp_path):
    with serve(tmp_path, workers=1) as server:
        metrics = server.metrics()
        assert metrics['whicharm_requests_total{route="/choose",status="500"}'] == 0
        assert metrics['whicharm_rewards_total{status="unavailable"}'] == 0
        others = {path.name for path in server.data_dir.iterdir() if not path.name.startswith("history.db")}
        assert others == {".gitignore", "keys.json", "redis", "serve.lock"}
