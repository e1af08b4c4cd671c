"""Whicharm: a self-hosted decision service for A/B tests."""

from whicharm.client import Client
from whicharm.client.messages import ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.client.transport import NoAnswer
from whicharm.problems import Problem

__all__ = ["ChooseRequest", "Client", "Decision", "NoAnswer", "Outcome", "Problem", "RewardRequest"]
