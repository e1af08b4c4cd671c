"""Options that commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click
import msgspec

from whicharm.problems import invalid
from whicharm.runtime.settings import DEFAULT_DATA_DIR, load

if TYPE_CHECKING:
    from whicharm.policies import Policy

# Passes `settings: Settings`.
settings_option = click.option(
    "--data-dir",
    "settings",
    type=click.Path(file_okay=False, path_type=Path),
    callback=lambda _context, _option, data_dir: load(os.environ, data_dir),
    help=f"The data folder.  [default: WHICHARM_DATA_DIR, or ./{DEFAULT_DATA_DIR}]",
)

# Passes `as_json: bool`.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def parse_policy(text: str, decisions: int, also: str = "") -> "Policy":
    """A name or JSON. Plain `ucb` takes `decisions` as its horizon. `also` is what else the option takes."""
    # Imported late, so that commands without a policy do not wait for SciPy.
    from whicharm.policies import Policy, PolicyName

    if text.lstrip().startswith("{"):
        try:
            return msgspec.json.decode(text, type=Policy)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise invalid("--policy", f"is not a policy's JSON: {error}.") from None
    if text not in (names := get_args(PolicyName)):
        raise invalid("--policy", f"takes {also}{', '.join(names)} or a policy's JSON, not {text!r}.")
    horizon = max(decisions, 2) if text == "ucb" else None
    return msgspec.convert({"name": text, "horizon": horizon}, Policy)
