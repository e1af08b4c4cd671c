"""The Python client. It ships both as `whicharm.client` and as the standalone package `whicharm_client`.

It must therefore use relative imports, import nothing else from the service, and run on Python 3.10.
"""

from .async_client import AsyncClient
from .client import Client
from .fake import Call, FakeAsyncClient, FakeClient
from .messages import ChooseRequest, Decision, Outcome, RewardRequest
from .problems import NoAnswer, Problem

__all__ = [
    "AsyncClient",
    "Call",
    "ChooseRequest",
    "Client",
    "Decision",
    "FakeAsyncClient",
    "FakeClient",
    "NoAnswer",
    "Outcome",
    "Problem",
    "RewardRequest",
]
