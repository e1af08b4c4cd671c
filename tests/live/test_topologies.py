import pytest

from whicharm.live.topologies import parse
from whicharm.problems import Problem
from whicharm.runtime.settings import load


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


@pytest.mark.parametrize("scheme", ["redis", "redis+cluster"])
def test_options_meant_for_other_clients_are_understood(scheme):
    assert parse(f"{scheme}://a?ssl=true&family=0") == parse(f"{scheme.replace('redis', 'rediss')}://a")
    assert parse(f"{scheme}://a?ssl=False") == parse(f"{scheme}://a")


@pytest.mark.parametrize(
    ("url", "option"),
    [
        ("redis://a?family=6", "family"),
        ("rediss://a?ssl=false", "ssl"),
        ("redis://a?ssl_ca_certs=/ca.pem", "ssl_ca_certs"),
        ("redis+cluster://a?sentinel_password=secret", "sentinel_password"),
    ],
)
def test_an_option_that_cannot_work_is_named(url, option):
    with pytest.raises(Problem, match=f"has the option `{option}`"):
        load({"WHICHARM_REDIS_URL": url})
