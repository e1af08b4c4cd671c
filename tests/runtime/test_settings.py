import errno
from base64 import b64encode
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from whicharm.cli.serve import banner
from whicharm.problems import Problem
from whicharm.runtime import folder, keyfile
from whicharm.runtime.logs import one_line
from whicharm.runtime.settings import load
from whicharm.web.auth import Keys

OLD, NEW = "old-secret-0123456789", "new-secret-0123456789"


def test_empty_and_unprefixed_variables_leave_the_defaults():
    loaded = load({"REDIS_URL": "redis://x", "DATABASE_URL": "x", "WHICHARM_REDIS_URL": " "})
    assert (loaded.data_dir, loaded.keys, loaded.self_contained) == (Path.cwd() / "whicharm-data", None, True)


def test_the_flag_wins_over_the_variable():
    assert load({"WHICHARM_DATA_DIR": "/a"}).data_dir == Path("/a")
    assert load({"WHICHARM_DATA_DIR": "/a"}, Path("/b")).data_dir == Path("/b")


@settings(derandomize=True)
@given(st.text(st.sampled_from("?#%41@: é") | st.characters(codec="utf-8", exclude_characters="\0")))
def test_the_default_database_is_in_the_data_folder_whatever_its_name(name):
    data_dir = Path(f"/data/x{name}x")
    assert make_url(load({}, data_dir).database_url).database == f"{data_dir}/history.db"


def test_keys_can_rotate_and_stay_out_of_a_repr():
    loaded = load({"WHICHARM_CLIENT_KEYS": f"{OLD}, {NEW},", "WHICHARM_REDIS_URL": "redis://:secret@host"})
    assert loaded.keys == Keys((), (), (OLD, NEW))
    assert "secret" not in repr(loaded)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("WHICHARM_VIEWER_KEYS", "secret-01234567"),
        ("WHICHARM_VIEWER_KEYS", f"{OLD} {NEW}"),
        ("WHICHARM_VIEWER_KEYS", ","),
        ("WHICHARM_CLIENT_KEYS", OLD),
        ("WHICHARM_KEY", f"{OLD}\n{NEW}"),
        ("WHICHARM_REDIS_URL", "localhost:6379"),
        ("WHICHARM_REDIS_URL", "redis://:secret/word@host"),
        ("WHICHARM_DATABASE_URL", "mysql://me:secret@host/db"),
        ("WHICHARM_DATABASE_URL", "sqlite://"),
        ("WHICHARM_DATABASE_URL", "secret"),
    ],
)
def test_a_bad_setting_is_named_and_its_value_is_not(variable, value):
    with pytest.raises(Problem, match=variable) as refusal:
        load({"WHICHARM_ADMIN_KEYS": OLD, variable: value})
    assert "secret" not in refusal.value.detail


def test_keys_are_made_once_and_a_damaged_file_is_not_replaced(tmp_path):
    with pytest.raises(Problem, match="no keys"):
        keyfile.read(tmp_path)
    assert keyfile.read_or_make(tmp_path) == keyfile.read_or_make(tmp_path)
    assert (tmp_path / "keys.json").stat().st_mode & 0o777 == 0o600
    (tmp_path / "keys.json").write_text("{")
    with pytest.raises(Problem, match="damaged"):
        keyfile.read_or_make(tmp_path)


def test_a_folder_that_holds_other_things_is_not_hidden_from_git(tmp_path):
    (tmp_path / "notes.txt").touch()
    with folder.held(tmp_path):
        assert not (tmp_path / ".gitignore").exists()


def test_the_banner_shows_only_generated_keys_and_only_on_a_terminal():
    keys, url = Keys((OLD,), (), ()), "http://127.0.0.1:8000"
    assert f"Bearer {OLD}" in banner(load({}), url, keys, on_terminal=True)
    assert OLD not in banner(load({}), url, keys, on_terminal=False)
    assert OLD not in banner(load({"WHICHARM_ADMIN_KEYS": OLD}), url, keys, on_terminal=True)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (OSError("no redis://me:p@ss@host:1/0\n here"), "no redis://me:***@host:1/0 here"),
        (OSError("unix:///r.sock?password=pass&db=1"), "unix:///r.sock?password=***&db=1"),
        (PermissionError(errno.EACCES, "Permission denied", "/data"), "/data: Permission denied"),
        (OperationalError("SELECT 1", ["u42"], Exception("disk full")), "The database failed: disk full"),
    ],
)
def test_a_failure_is_one_line_without_a_password(error, line):
    assert one_line(error) == line


def test_idle_connections_are_kept_for_75_seconds_unless_told_otherwise():
    assert (load({}).idle_seconds, load({"WHICHARM_IDLE_SECONDS": "620"}).idle_seconds) == (75, 620)
    for value in ("0", "-1", "10m", "nan"):
        with pytest.raises(Problem, match="WHICHARM_IDLE_SECONDS must be a whole number"):
            load({"WHICHARM_IDLE_SECONDS": value})


def test_trials_are_kept_for_good_unless_a_number_of_days_is_set():
    given = ({}, {"WHICHARM_RETAIN_DAYS": ""}, {"WHICHARM_RETAIN_DAYS": "30"})
    assert [load(each).retain_days for each in given] == [None, None, 30]
    for value in ("0", "-1", "1.5", "30d", "100000"):
        with pytest.raises(Problem, match="WHICHARM_RETAIN_DAYS must be a whole number of days"):
            load({"WHICHARM_RETAIN_DAYS": value})


def test_a_webhook_secret_should_have_24_bytes_and_one_of_16_still_works():
    def with_secret(length):
        return load({"WHICHARM_WEBHOOK_SECRET": f"whsec_{b64encode(bytes(length)).decode()}"})

    assert load({}).warnings == with_secret(24).warnings == []
    assert ["at least 24 bytes" in each for each in with_secret(16).warnings] == [True]
    with pytest.raises(Problem, match="at least 24 bytes"):
        with_secret(15)
