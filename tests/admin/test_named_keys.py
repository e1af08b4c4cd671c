"""Named keys: making, using, outliving and revoking them, also while a store is away."""

import re
from contextlib import contextmanager

import pytest
from sqlalchemy.exc import OperationalError

from tests.support.pages import mistakes, open_form, page_of, sign_in, words
from tests.support.service import KEYS, client_of
from whicharm.admin import named_keys
from whicharm.client import FakeClient
from whicharm.history.database import Database
from whicharm.live.keys import KEYRING
from whicharm.live.store import Store, Unavailable
from whicharm.model.named_keys import cookie_proof, digest_of
from whicharm.runtime.wiring import Parts

CHOICE = {"experiment": "test"}


def status(service, key):
    return service.send("POST", "/choose", CHOICE, key=key).status_code


@contextmanager
def failing(kind, error, *methods):
    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            patch.setattr(kind, method, fail)
        yield


def sql_down():
    return failing(Database, OperationalError(None, None, OSError("down")), "reading", "writing")


def status_on_a_new_worker(service, key):
    parts = Parts(service.database, service.store, service.parts.installation, service.clock)
    reply = client_of(parts.services(KEYS)).post(
        "/choose", json=CHOICE, headers={"Authorization": f"Bearer {key}"}
    )
    return reply.status_code


@pytest.mark.storage
def test_a_key_works_at_once_on_another_worker_and_is_stored_nowhere(service):
    service.create()
    other = service.another_worker()
    made = service.ok("POST", "/admin/keys", {"name": "ana", "role": "admin", "experiments": ["te*"]})
    key = made.pop("key")
    assert service.ok("GET", "/admin/keys") == {"keys": [made]}
    assert status(other, key) == 200 and status(other, key[:-1]) == 401
    other.drain()
    stored = repr(service.sql_contents()) + repr(service.redis_bytes())
    assert digest_of(key) in stored and key[-20:] not in stored and cookie_proof(key) not in stored
    sign_in(other.client, key)
    assert service.send("DELETE", "/admin/keys/ana").status_code == 204
    assert status(service, key) == 401
    other.services.callers.refresh()
    assert (status(other, key), other.client.get("/").status_code) == (401, 303)
    assert service.send("DELETE", "/admin/keys/ana").json["code"] == "unknown_key"
    assert (status(other, service.key("ana")), status(other, key)) == (200, 401)


@pytest.mark.parametrize(
    ("role", "statuses"),
    [
        ("public", [200, 403, 403, 403, 403]),
        ("client", [200, 403, 403, 403, 403]),
        ("viewer", [403, 200, 403, 403, 303]),
        ("admin", [200, 200, 200, 200, 303]),
    ],
)
def test_a_named_key_has_its_role(service, role, statuses):
    service.create(public=True)
    key = service.key("own", role)
    calls = (
        ("POST", "/choose", CHOICE),
        ("GET", "/metrics"),
        ("PATCH", "/admin/experiments/test", {}),
        ("GET", "/admin/keys"),
    )
    replies = [*(service.send(*call, key=key) for call in calls), sign_in(service.client, key)]
    assert [each.status_code for each in replies] == statuses
    in_url = service.send("POST", f"/choose?key={key}", CHOICE, key=None)
    assert in_url.status_code == (200 if role == "public" else 401)


def test_a_key_and_its_cookie_expire(service):
    service.create()
    key = service.key("intern", expires_at="2027-01-15T10:00:00+01:00")  # an hour from the clock's start
    sign_in(service.client, key)
    service.clock.advance(3599.999)
    assert (status(service, key), service.client.get("/").status_code) == (200, 200)
    service.clock.advance(0.001)
    assert (status(service, key), service.client.get("/").status_code) == (401, 303)
    assert "expired" in service.send("GET", "/admin/summary", key=key).json["detail"]
    assert "intern expired" in words(page_of(service, "/keys"))


def test_the_last_use_is_stored_at_once_and_then_once_a_minute(service):
    def last_use():
        service.drain()
        return service.ok("GET", "/admin/keys")["keys"][0]["last_used_at"]

    service.create()
    key = service.key("shop", "client")
    assert last_use() is None
    status(service, key)
    assert last_use() == "2027-01-15T08:00:00Z"
    service.clock.advance(10)
    status(service, key)
    assert last_use() == "2027-01-15T08:00:00Z"
    service.clock.advance(50)
    with sql_down():
        service.services.callers.note_uses()
    assert last_use() == "2027-01-15T08:00:10Z"


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({"name": "taken"}, "name_taken", "name"),
        ({"name": "admin key 0123456789ab"}, "invalid_field", "name"),
        ({"role": "owner"}, "invalid_field", "role"),
        ({"experiments": []}, "invalid_field", "experiments"),
        ({"experiments": "growth-*"}, "invalid_field", "experiments"),
        ({"experiments": ["a", "growth-[12]"]}, "invalid_field", "experiments[1]"),
        ({"experiments": ["a"] * 101}, "invalid_field", "experiments"),
        ({"scope": ["a"]}, "unknown_field", "scope"),
        ({"expires_at": "1970-01-01T00:00:00Z"}, "invalid_field", "expires_at"),
        ({"expires_at": "2999-01-01T00:00:00"}, "invalid_field", "expires_at"),
        ({}, "too_many_keys", None),
    ],
)
def test_a_bad_key_is_refused_and_changes_nothing(service, monkeypatch, fields, code, field):
    monkeypatch.setattr(named_keys, "MAX_KEYS", 1)
    service.key("taken", expires_at="9999-12-31T23:59:59-10:00")
    before = service.sql_contents()
    refusal = service.send("POST", "/admin/keys", {"name": "new", "role": "client"} | fields).json
    assert (refusal["code"], refusal.get("field")) == (code, field)
    assert service.sql_contents() == before


@pytest.mark.storage
def test_keys_work_while_sql_is_down_and_come_back_to_an_emptied_redis(service):
    service.create()
    key, revoked = service.key("shop", "client"), service.key("leaver")
    service.send("DELETE", "/admin/keys/leaver")
    service.drain()
    with sql_down():
        assert [status_on_a_new_worker(service, each) for each in (key, revoked)] == [200, 401]
        service.restore_redis({})
        service.services.callers.refresh()
        assert [status(service, each) for each in (key, revoked)] == [200, 401]
        assert status_on_a_new_worker(service, key) == 503
    assert status_on_a_new_worker(service, key) == 200
    service.drain()
    with sql_down():
        assert [status_on_a_new_worker(service, each) for each in (key, revoked)] == [200, 401]


def test_keys_are_made_and_revoked_while_redis_is_down_and_its_old_copy_brings_none_back(service):
    service.create()
    old, other = service.key("old"), service.another_worker()
    with failing(Store, Unavailable("down"), "command"):
        new = service.key("new")
        assert service.send("DELETE", "/admin/keys/old").status_code == 204
        other.parts.refresh_definitions()
        other.services.callers.refresh()
    other.services.callers.refresh()
    assert [status(other, each) for each in (new, old)] == [200, 401]


def test_after_a_restore_the_keys_are_those_in_sql(service):
    service.create()
    kept = service.key("kept")
    backup = service.sql_contents()
    lost = service.key("lost")
    assert status(service, lost) == 200
    service.restore_sql(backup)
    service.drain()
    assert [status(service, each) for each in (kept, lost)] == [200, 401]


@pytest.mark.storage
def test_a_restore_brings_back_no_revoked_key_and_a_later_backup_still_has_its_own(service):
    service.create()
    leaver = service.key("leaver")
    earlier = service.sql_contents()
    hired = service.key("hired")
    later = service.sql_contents()
    service.send("DELETE", "/admin/keys/leaver")
    for backup, statuses in ((earlier, [401, 401]), (later, [401, 200])):
        service.restore_sql(backup)
        service.drain()
        assert [status_on_a_new_worker(service, each) for each in (leaver, hired)] == statuses
        last = service.ok("GET", "/admin/changes")["changes"][0]
        assert (last["action"], last["before"]["name"], last["actor"]) == ("key_revoked", "leaver", None)


def test_a_revoked_key_is_told_so_and_costs_no_call_to_redis(service):
    key = service.key("shop", "client")
    service.services.callers.refresh()
    service.send("DELETE", "/admin/keys/shop")
    with failing(Store, AssertionError("asked Redis"), "command"):
        refused = service.send("POST", "/choose", CHOICE, key=key)
    assert refused.status_code == 401 and "revoked" in refused.json["detail"]


def test_a_keyring_that_was_edited_in_redis_is_not_believed(service):
    service.create()
    key, other = service.key("shop", "client"), "whicharm-made-up"
    edited = service.store.command("HGET", KEYRING, "keyring").replace(
        digest_of(key).encode(), digest_of(other).encode()
    )
    service.store.command("HSET", KEYRING, "keyring", edited)
    assert status(service, other) == 401


def test_a_known_key_costs_no_call_to_either_store(service):
    key = service.key("shop", "client", "test")
    service.drain()
    with sql_down(), failing(Store, AssertionError("asked Redis"), "command"):
        assert service.services.callers.authorise(f"Bearer {key}", "client").name == "shop"


def test_a_download_stops_when_its_key_is_revoked(service):
    service.create()
    service.choose_many(3)
    service.drain()
    reply = service.send("GET", "/admin/experiments/test/history", key=service.key("leaver"))
    service.send("DELETE", "/admin/keys/leaver")
    with pytest.raises(Exception, match="revoked"):
        reply.get_data()


def test_the_dashboard_makes_lists_and_revokes_keys(service):
    service.create("growth-1")
    form = {
        "name": "ana",
        "experiments": "growth-*, shop\r\nhome",
        "expires_at": "2030-01-31T18:00",
    }
    wrong = open_form(service, "/keys")(form | {"name": "a b", "experiments": "x y"})
    assert [each.partition(":")[0] for each in mistakes(wrong)] == ["Name", "Scope"]
    past = open_form(service, "/keys")(form | {"expires_at": "2001-01-01T00:00"})
    assert mistakes(past) == ["Expires (UTC): It is in the past."]
    made = open_form(service, "/keys")(form)
    key = re.search(r'id="secret">(.*?)<', made.text)[1]
    assert made.headers["Cache-Control"] == "no-store"
    assert service.send("GET", "/admin/experiments/growth-1", key=key).status_code == 200
    assert service.ok("GET", "/admin/keys")["keys"][0]["role"] == "viewer", "The form starts on a safe role"
    assert "already" in mistakes(open_form(service, "/keys")(form))[0]
    page = page_of(service, "/keys")
    assert key not in page and "growth-* shop home 2030-01-31 18:00 UTC 2027-01-15 08:00 UTC Revoke" in words(
        page
    )
    assert service.client.post("/keys/ana/revoke").status_code == 403, "It lacks the CSRF token"
    assert open_form(service, "/keys/ana/revoke")().status_code == 303
    assert service.send("GET", "/admin/experiments/growth-1", key=key).status_code == 401
    sign_in(service.client, KEYS.viewer[0])
    assert service.client.get("/keys").status_code == 403


def test_the_fake_client_records_the_calls():
    fake = FakeClient()
    assert fake.admin.create_key("ana", "viewer")["key"]
    fake.admin.revoke_key("ana")
    assert [(call.name, call.fields["name"]) for call in fake.calls] == [
        ("admin.create_key", "ana"),
        ("admin.revoke_key", "ana"),
    ]
