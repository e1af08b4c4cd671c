"""The private Redis fills up before the machine does."""

import pytest
from redis import Redis

from tests.support.servers import serve
from whicharm.runtime import private_redis

MIB = 2**20


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 900 * MIB}),
        (
            "0::/system.slice/a.service",
            {"system.slice/memory.max": 900 * MIB, "system.slice/a.service/memory.max": "max"},
        ),
        ("4:memory:/docker/abc\n3:cpu,cpuacct:/\n0::/", {"memory/memory.limit_in_bytes": 900 * MIB}),
    ],
    ids=["container", "systemd", "version 1"],
)
def test_a_control_groups_limit_is_found(tmp_path, groups, files):
    assert private_redis.memory_limit_bytes(tmp_path) > 900 * MIB
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert private_redis.memory_limit_bytes(tmp_path) == 900 * MIB


def test_the_private_redis_has_a_limit_and_falls_back_at_it(tmp_path):
    assert [private_redis.max_bytes(size * MIB) / MIB for size in (512, 1024, 8192)] == [64, 256, 3840]
    with serve(tmp_path, workers=1) as server, Redis.from_url(server.redis_url) as redis:
        server.post("/admin/experiments", {"name": "test", "variants": ["a", "b"]})
        assert redis.info()["maxmemory"] == private_redis.max_bytes(private_redis.memory_limit_bytes())
        redis.config_set("maxmemory", 1)
        assert server.post("/choose", {"experiment": "test"})["reason"] == "fallback"
