from dataclasses import replace

import pytest

from whicharm.problems import Problem
from whicharm.runtime import keyfile
from whicharm.runtime.settings import load

PUBLIC = "public-key-for-tests"


def test_origins_are_spelled_as_a_browser_sends_them():
    loaded = load({"WHICHARM_CORS_ORIGINS": "HTTPS://Shop.Example:443/, http://[::1]:3000,http://a:443,"})
    assert loaded.cors_origins == {"https://shop.example", "http://[::1]:3000", "http://a:443"}


@pytest.mark.parametrize(
    "origin",
    [
        "*",
        "null",
        "a.example",
        "https://*.example",
        "https://a/b",
        "https://u@a",
        "http://a:70000",
        "http://ä",
    ],
)
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(Problem, match="WHICHARM_CORS_ORIGINS"):
        load({"WHICHARM_CORS_ORIGINS": origin})


def test_public_keys_join_the_generated_ones_and_are_not_kept(tmp_path):
    keys = keyfile.effective_keys(load({"WHICHARM_PUBLIC_KEYS": PUBLIC}, tmp_path))
    assert keys.public == (PUBLIC,)
    assert keyfile.effective_keys(load({}, tmp_path)) == replace(keys, public=())


def test_a_public_key_is_long_and_has_no_other_role(tmp_path):
    for variables in (
        {"WHICHARM_PUBLIC_KEYS": "short"},
        {"WHICHARM_PUBLIC_KEYS": keyfile.read_or_make(tmp_path).admin[0]},
        {"WHICHARM_PUBLIC_KEYS": PUBLIC, "WHICHARM_CLIENT_KEYS": PUBLIC},
    ):
        with pytest.raises(Problem, match="WHICHARM_PUBLIC_KEYS"):
            keyfile.effective_keys(load(variables, tmp_path))
