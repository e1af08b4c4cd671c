import pytest

from whicharm.live.topologies import parse


def test_a_sentinel_url_gives_hosts_primary_database_and_both_passwords():
    address = parse("rediss+sentinel://me:p%40ss@one,[::1]:7/main/2?sentinel_password=other")
    assert (address.hosts, address.primary) == ([("one", 26379), ("::1", 7)], "main")
    assert address.options == {
        "username": "me",
        "password": "p@ss",
        "db": 2,
        "sentinel_password": "other",
        "ssl": True,
    }


@pytest.mark.parametrize(
    "url", ["redis+sentinel://one:1", "redis+cluster://one/3", "redis+cluster://a:x", "redis+ring://a", "a"]
)
def test_a_url_that_cannot_work_is_refused(url):
    with pytest.raises(ValueError):
        parse(url)
