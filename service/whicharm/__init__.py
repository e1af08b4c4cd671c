"""Whicharm: a self-hosted decision service for A/B tests."""

from whicharm.client import *  # noqa: F403 (the client's `__all__` lists the public names)
from whicharm.client import __all__ as __all__
