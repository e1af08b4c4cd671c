"""Whicharm: a self-hosted decision service for A/B tests."""

from whicharm.client import (
    Call,
    ChooseRequest,
    Client,
    Decision,
    FakeClient,
    NoAnswer,
    Outcome,
    Problem,
    RewardRequest,
)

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
