"""The cache of decisions, against a plain account of what each visitor was last given."""

from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm import Decision, NoAnswer
from whicharm.client.cache import Cache

OUTAGE = NoAnswer(504, "timeout", "No answer.")
IDS = st.sampled_from([None, 1, "1", "2", '1", "2', ""])
CALLS = st.tuples(st.sampled_from("xy"), IDS, IDS, st.sampled_from(["policy", "deferred", "excluded", None]))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(CALLS, max_size=40), st.integers(0, 5))
def test_an_outage_gives_the_visitors_own_last_decision_if_it_is_among_the_latest(calls, size):
    cache, last = Cache(size), {}
    for number, (experiment, user, device, reason) in enumerate(calls):
        ids = {
            name: value for name, value in (("user_id", user), ("anonymous_id", device)) if value is not None
        }
        visitor, body = (experiment, *map(str, ids.values())), {"experiment": experiment, **ids}
        if reason:
            assert cache.settle(body, Decision(str(number), experiment, "a", None, 1, reason, True)) is None
            if ids:
                last.pop(visitor, None)
                last[visitor] = str(number)
        else:
            served = cache.settle(body, OUTAGE)
            is_kept = size and visitor in list(last)[-size:]
            assert (served and served.decision_id) == (last[visitor] if is_kept else None)


def test_no_caller_can_change_a_payload_that_is_kept():
    cache, body = Cache(1), {"experiment": "x", "user_id": 1}
    decision = Decision("d1", "x", "a", {"items": [1]}, 1, "policy", True, "b", [2])
    cache.settle(body, decision)
    for _ in range(2):
        decision.payload["items"].clear()
        decision.rival_payload.clear()
        decision = cache.settle(body, OUTAGE)
        assert (decision.payload, decision.rival_payload) == ({"items": [1]}, [2])


def test_a_pause_is_heard_in_a_call_with_no_id():
    cache, body = Cache(1), {"experiment": "x", "user_id": 1}
    cache.settle(body, Decision("d1", "x", "b", None, 1, "policy", True))
    cache.settle({"experiment": "x"}, Decision("d2", "x", "a", None, None, "paused", False))
    assert cache.settle(body, OUTAGE) is None
