"""The life of a real `whicharm serve`."""

import json
import os
import signal
import socket
import stat
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from redis import Redis

from tests.support.servers import (
    KEYS,
    child,
    descendants,
    environment,
    processes,
    redis_server,
    refusal,
    run_whicharm,
    serve,
    wait_for,
)
from whicharm.runtime.private_redis import answers

EXPERIMENT = {"name": "checkout", "variants": ["old", "new"]}


def counts(server):
    variants = server.get("/admin/experiments/checkout/report")["variants"]
    return sum(each["trials"] for each in variants), sum(each["successes"] for each in variants)


def enrol(server, users):
    requests = [{"experiment": "checkout", "user_id": user} for user in users]
    return server.post("/choose/batch", {"requests": requests})["results"]


def reward(server, decisions):
    requests = [{"decision_id": each["decision_id"]} for each in decisions]
    return [each["status"] for each in server.post("/reward/batch", {"requests": requests})["results"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # Variables meant for other programs must not move the routes.
    with serve(tmp_path_factory.mktemp("serve"), env={"SCRIPT_NAME": "/x", "WEB_CONCURRENCY": "x"}) as server:
        yield server


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_restart_keeps_counts_users_and_ids_even_in_a_deep_and_odd_folder(tmp_path, number):
    home = tmp_path / ("deep" * 40) / "a b?c#d%41 é"
    users = [*range(200), *[None] * 100]
    with serve(home) as first:
        first.post("/admin/experiments", EXPERIMENT)
        before = enrol(first, users)
        assert reward(first, before[::2]) == ["counted"] * 150
        family, redis_pid = descendants(first.process.pid), child(first, "-server")
        first.process.send_signal(number)
        assert first.process.wait() == (0 if number == signal.SIGTERM else -number)
        wait_for(lambda: family.keys() & processes().keys() <= {redis_pid})
    with serve(home) as second:
        assert redis_pid not in processes()
        assert second.keys == first.keys
        assert counts(second) == (300, 150)
        sticky = [each | {"reason": "sticky", "counted": False} for each in before[:200]]
        assert enrol(second, users[:200]) == sticky
        assert reward(second, before) == ["duplicate", "counted"] * 150
        wait_for(lambda: counts(second) == (300, 300))
    assert (home / "data" / "history.db").exists()


def test_ctrl_c_completes_the_history_and_leaves_no_process(tmp_path):
    with serve(tmp_path) as server:
        server.post("/admin/experiments", EXPERIMENT)
        # Redis, the writer, gunicorn and two workers, the second of which may still be starting.
        wait_for(lambda: len(descendants(server.process.pid)) == 5)
        family = descendants(server.process.pid)
        enrol(server, range(1000))
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait() == 0
        assert not family.keys() & processes().keys()
    assert "Traceback" not in server.log.read_text()
    report = run_whicharm("report", "checkout", "--json", "--data-dir", server.data_dir)
    assert json.loads(report.stdout)["trials"] == 1000


def test_a_second_signal_forces_a_stop_that_hangs(tmp_path):
    with serve(tmp_path) as server:
        family = descendants(server.process.pid)
        os.kill(child(server, "history writer"), signal.SIGSTOP)
        wait_for(lambda: server.process.terminate() or server.process.poll() is not None, seconds=30)
        assert server.process.returncode == 1
        assert "Stopped by force" in server.log.read_text()
        wait_for(lambda: not family.keys() & processes().keys())


def test_a_second_serve_on_the_folder_is_refused(server):
    assert f"(process {server.process.pid}) is using the data folder" in refusal(server.data_dir)
    assert server.get("/readyz") == {"status": "ok"}


def test_a_taken_port_is_refused_before_anything_is_made(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(tmp_path / "data", port)
    assert not (tmp_path / "data").exists()


def test_a_redis_that_belongs_to_another_database_is_refused(tmp_path):
    with redis_server() as url:
        env = KEYS | {"WHICHARM_REDIS_URL": url}
        with serve(tmp_path, workers=1, env=env):
            assert "belongs to another database" in refusal(tmp_path / "other", env=env)
        assert answers(url)


def test_a_second_node_on_a_database_with_a_private_redis_is_refused(server, tmp_path):
    env = KEYS | {"WHICHARM_DATABASE_URL": f"sqlite:///{server.data_dir}/history.db"}
    assert "with its private one" in refusal(tmp_path / "other", env=env)
    assert not (tmp_path / "other" / "redis" / "redis.sock").exists()


def test_a_redis_that_may_evict_is_refused_untouched(tmp_path):
    with redis_server("--maxmemory-policy", "allkeys-lru") as url, Redis.from_url(url) as client:
        said = refusal(tmp_path / "data", env=KEYS | {"WHICHARM_REDIS_URL": url})
        assert "`maxmemory-policy` is allkeys-lru" in said
        assert client.dbsize() == 0


def test_a_start_that_cannot_work_says_why_in_one_line(tmp_path):
    data_dir, absent = tmp_path / "data", tmp_path / "absent"
    assert "install redis" in refusal(data_dir, env={"PATH": str(absent)})
    outside = {"WHICHARM_REDIS_URL": f"unix://:hunter2@{absent}"}
    assert "WHICHARM_ADMIN_KEYS" in refusal(data_dir, env=outside)
    unreachable = refusal(data_dir, env=KEYS | outside)
    assert "Redis is not available" in unreachable
    assert "hunter2" not in unreachable
    unopenable = {"WHICHARM_DATABASE_URL": f"sqlite:///{absent}/history.db"}
    assert "unable to open database file" in refusal(data_dir, env=KEYS | unopenable)


def test_the_banner_commands_work_as_pasted_and_no_key_is_logged(server):
    commands = [line for line in server.log.read_text().splitlines() if line.startswith("  curl")]
    replies = [
        json.loads(subprocess.check_output(line, shell=True, env=environment({"no_proxy": "*"})))
        for line in commands
    ]
    assert [replies[0]["state"], replies[1]["reason"], replies[2]["status"]] == [
        "running",
        "policy",
        "counted",
    ]
    assert server.request("GET", "/admin/experiments", key=server.keys.client[0]).status == 403
    shown = json.loads(run_whicharm("keys", "--json", "--data-dir", server.data_dir).stdout)
    assert shown == {role: list(getattr(server.keys, role)) for role in ("admin", "viewer", "client")}
    visible = server.log.read_text() + Path(server.data_dir, "redis", "redis.log").read_text()
    visible += "".join(descendants(server.process.pid).values())
    assert not [key for (key,) in shown.values() if key in visible]


def test_the_data_is_private_and_durable(server):
    assert (server.data_dir / ".gitignore").read_text() == "*\n"
    assert stat.S_IMODE(server.data_dir.stat().st_mode) == 0o700
    assert not [path for path in server.data_dir.rglob("*") if path.stat().st_mode & 0o077]
    expected = {"port": "0", "appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with Redis.from_url(server.redis_url) as client:
        assert client.config_get(*expected) == expected


def test_the_longest_user_id_fits_in_a_path(server):
    name, user = "n" * 128, "🙂" * 256
    server.post("/admin/experiments", EXPERIMENT | {"name": name})
    decision = server.post("/choose", {"experiment": name, "user_id": user})
    found = server.get(f"/admin/experiments/{name}/users/{quote(user)}")
    assert found["decision_id"] == decision["decision_id"]
