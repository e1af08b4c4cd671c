import pytest

from whicharm.offline.remote import is_loopback, parse_url
from whicharm.offline.visitors import batch_sizes
from whicharm.problems import Problem


@pytest.mark.parametrize("decisions", [1, 70, 50_000])
def test_batches_grow_with_the_trials_and_add_up(decisions):
    done = 0
    for size in batch_sizes(decisions):
        assert 1 <= size <= min(1000, max(1, 0.03 * done))
        done += size
    assert done == decisions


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
def test_a_malformed_address_is_refused(url):
    with pytest.raises(Problem, match="--url"):
        parse_url(url)
