"""An experiment's states, kept out of `definition` so that a command can import them without SciPy."""

from typing import Literal

State = Literal["running", "paused", "concluded", "archived"]
