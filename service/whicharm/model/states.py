"""An experiment's states. They are apart from `definition`, so that a light command loads no SciPy."""

from typing import Literal

State = Literal["running", "paused", "concluded", "archived"]
