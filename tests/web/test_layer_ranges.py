"""Ranges of a layer whose ends were computed in floating point."""

import math

import pytest

from whicharm.model import enrolment


def experiment(name, start, end):
    return {"name": name, "variants": ["a", "b"], "layer": {"name": "page", "from": start, "to": end}}


@pytest.mark.parametrize(
    ("end", "start"), [(0.1 + 0.2, 0.3), (math.nextafter(0.5, 1), 0.5), (0.8, 0.1 + 0.7)]
)
def test_ranges_that_meet_but_for_rounding_share_nobody(service, monkeypatch, end, start):
    for _ in range(2):  # as at each deploy
        service.ok("POST", "/admin/experiments", experiment("first", 0.1, end))
        service.ok("POST", "/admin/experiments", experiment("second", start, 0.9))
    for user, place in enumerate([math.nextafter(start, 0), start, end]):
        monkeypatch.setattr(enrolment, "enrolment_hash", lambda *_, place=place: place)
        reasons = {service.choose(name, user_id=user)["reason"] for name in ("first", "second")}
        assert reasons == {"policy", "excluded"}


def test_an_end_that_an_earlier_release_stored_unrounded_is_read_rounded(service):
    service.ok("POST", "/admin/experiments", experiment("first", 0.1, 0.3))
    service.sql(
        f"""UPDATE experiments SET definition = replace(definition, '"to":0.3', '"to":{0.1 + 0.2}')"""
    )
    assert str(0.1 + 0.2) in service.sql("SELECT definition FROM experiments")[0][0]
    service.another_worker().ok("POST", "/admin/experiments", experiment("second", 0.3, 0.6))


def test_a_small_overlap_is_refused_and_can_be_seen(service):
    service.ok("POST", "/admin/experiments", experiment("first", 0.1, 0.300000001))
    refusal = service.send("POST", "/admin/experiments", experiment("second", 0.3, 0.6))
    assert (refusal.status_code, "0.1 to 0.300000001 " in refusal.json["detail"]) == (409, True)
