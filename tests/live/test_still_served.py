"""What a fallback tells a client that remembers the user's variant."""

import pytest


def fallen_back(service, **fields):
    service.drain()
    service.restore_redis({})
    return service.choose(**fields)


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ({"traffic": 0}, ["a", "b", "c"]),
        ({"audience": [{"attribute": "country", "op": "in", "value": ["DE"]}]}, ["a", "b", "c"]),
        ({"variants": [{"name": "b", "enabled": False}]}, ["a", "c"]),
        ({"variants": [{"name": "b", "retired": True}]}, ["a", "c"]),
        ({"state": "paused"}, []),
        ({"state": "concluded", "winner": "b"}, []),
        (
            {
                "state": "concluded",
                "winner": "b",
                "audience": [{"attribute": "country", "op": "in", "value": ["DE"]}],
            },
            [],
        ),
    ],
)
def test_it_names_the_variants_that_a_user_with_a_trial_would_keep(service, patch, expected):
    service.create(variants=["a", "b", "c"])
    service.patch(**patch)
    decision = fallen_back(service, user_id="u1")
    assert (decision["reason"], decision["still_served"]) == ("fallback", expected)


def test_no_other_decision_has_the_field(service):
    service.create()
    decisions = [service.choose(user_id="u1"), fallen_back(service), service.choose(user_id="u1", force="b")]
    assert [each["reason"] for each in decisions] == ["policy", "fallback", "forced"]
    assert not any("still_served" in each for each in decisions)


def test_a_batch_can_carry_the_longest_list(service):
    names = [f"{number:0300}" for number in range(1000)]
    service.create(variants=names)
    fallen_back(service)
    assert [each["still_served"] for each in service.choose_many(3, users="u")] == [names] * 3
