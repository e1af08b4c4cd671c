import pytest

from whicharm.cli.connection import connected, is_loopback
from whicharm.client.transport import parse_url
from whicharm.problems import Problem
from whicharm.runtime import settings


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://127.0.0.1:8000", True),
        ("LOCALHOST:8000", True),
        ("http://[::1]:8000/ab/", True),
        ("https://ab.example", False),
        ("http://127.0.0.1.example", False),
        ("http://localhost.example", False),
        ("http://192.0.2.1", False),
    ],
)
def test_only_this_machine_is_loopback(url, expected):
    assert is_loopback(parse_url(url)) is expected


@pytest.mark.parametrize(
    "url", ["", "ftp://ab.example", "http://localhost:port", "http://localhost@ab.example"]
)
def test_a_malformed_address_is_refused(url, tmp_path):
    with pytest.raises(Problem, match="--url"), connected(settings.load({}, tmp_path), url):
        pass
