"""What a new user needs to get from a running service to a first reward."""

import shlex
import sys
from pathlib import Path

from whicharm.runtime.settings import Settings
from whicharm.web.auth import Keys
from whicharm.web.first_calls import FIRST_CALLS


def banner(settings: Settings, url: str, keys: Keys, on_terminal: bool) -> str:
    """Output that is not a terminal is a log, so its commands fetch the key instead of holding it."""
    program = shlex.quote(str(Path(sys.argv[0]).absolute()))
    data_dir = f"--data-dir {shlex.quote(str(settings.data_dir))}"
    lines = [f"Whicharm is serving at {url}, with its data in {settings.data_dir}. Ctrl-C stops it."]
    lines += [f"The dashboard is at {url}/ and takes the admin or viewer key.", ""]
    if settings.keys:
        key = "${WHICHARM_ADMIN_KEYS%%,*}"
    elif on_terminal:
        key = keys.admin[0]
        lines += [*key_lines(keys), ""]
    else:
        key = f"$({program} keys {data_dir} --role admin)"
    lines += ["In a second terminal, create an experiment, choose a variant and reward it:", ""]
    lines += [f"  {call.curl(url, key)}" for call in FIRST_CALLS]
    lines += ["", "Then see the result, or play simulated visitors:", ""]
    lines += [f"  {program} report checkout {data_dir}"]
    lines += [f"  {program} drive --rates 0.04,0.06 --url {url} {data_dir}", ""]
    if (activate := Path(sys.prefix, "bin", "activate")).exists():
        lines += [f"To type plain `whicharm` there, first run: . {shlex.quote(str(activate))}", ""]
    return "\n".join(lines)


def key_lines(keys: Keys) -> list[str]:
    return [f"{role:<7}{key}" for role in ("admin", "viewer", "client") for key in getattr(keys, role)]
