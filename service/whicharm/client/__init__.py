"""The Python client: `whicharm.client` in the service's distribution, and `whicharm_client` in its own.

So this package imports only from itself, by relative names, and keeps to Python 3.10.
"""

from .client import Client
from .fake import Call, FakeClient
from .messages import ChooseRequest, Decision, Outcome, RewardRequest
from .problems import NoAnswer, Problem

__all__ = [
    "Call",
    "ChooseRequest",
    "Client",
    "Decision",
    "FakeClient",
    "NoAnswer",
    "Outcome",
    "Problem",
    "RewardRequest",
]
