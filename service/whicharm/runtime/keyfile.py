"""The API keys that `serve` generates and keeps in the data folder, when none are set in the environment."""

import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from whicharm.model.access import Role
from whicharm.problems import Problem
from whicharm.runtime.settings import KEY_VARIABLES, Settings, check_own_keys
from whicharm.web.auth import Keys

_NAME = "keys.json"


def key_lines(keys: Keys) -> list[str]:
    return [f"{role:<7}{key}" for role in ("admin", "viewer", "client") for key in getattr(keys, role)]


def read(data_dir: Path) -> Keys:
    path = data_dir / _NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Keys)
    except FileNotFoundError:
        detail = f"There are no keys in {data_dir}. Point --data-dir at the folder that `serve` uses."
        raise Problem(404, "no_keys", detail) from None
    except msgspec.DecodeError as error:
        detail = f"{path} is damaged ({error}). Delete it, and `serve` makes new keys."
        raise Problem(422, "damaged_keys", detail) from None


def check_source(settings: Settings) -> None:
    """Raises if Redis or SQL is external and no API keys are set, since each node would make its own."""
    if settings.keys is None and not settings.self_contained:
        detail = f"With an outside Redis or database, set the keys yourself: {', '.join(KEY_VARIABLES)}."
        raise Problem(422, "keys_needed", f"{detail} `openssl rand -hex 24` makes one.")


def effective_keys(settings: Settings) -> Keys:
    """Returns the configured keys, or else the data folder's, which it generates if there are none.

    The caller must hold the data folder's lock.
    """
    keys = settings.keys or read_or_make(settings.data_dir)
    check_own_keys("WHICHARM_PUBLIC_KEYS", settings.public_keys, [keys.admin, keys.viewer, keys.client])
    return replace(keys, public=settings.public_keys)


def read_or_make(data_dir: Path) -> Keys:
    path = data_dir / _NAME
    if not path.exists():
        keys = {role: [f"{role}-{secrets.token_hex(20)}"] for role in get_args(Role)}
        draft = path.with_suffix(".new")
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(msgspec.json.encode(keys))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return read(data_dir)
