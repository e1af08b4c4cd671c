"""Options that commands share."""

import os
from pathlib import Path

import click

from whicharm.runtime.settings import DEFAULT_DATA_DIR, load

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
