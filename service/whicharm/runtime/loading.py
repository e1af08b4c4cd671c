"""Imports a program's code quickly."""

import gc
from functools import cache
from pkgutil import resolve_name
from typing import Any


@cache
def load(name: str) -> Any:
    """Imports `module:attribute`, and returns the attribute.

    What an import makes lasts until the exit, so the garbage collector is kept away from it. Walking it,
    during the import and at the exit, would take a third of a short command's time.
    """
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
