from collections.abc import Sequence
from dataclasses import dataclass

from whicharm.history.database import LOCK_TIMEOUT_SECONDS
from whicharm.history.mirror import Mirror
from whicharm.history.reader import History
from whicharm.live.choosing import Chooser
from whicharm.live.rewarding import Rewarder
from whicharm.model.decisions import ChooseRequest, Decision, Outcome, RewardRequest
from whicharm.problems import Problem, overloaded, unavailable
from whicharm.sync.admin import Admin
from whicharm.sync.erasure import Eraser
from whicharm.sync.shards import Shards
from whicharm.sync.standing import Standing
from whicharm.web.auth import Keys
from whicharm.web.metrics import Metrics


@dataclass(frozen=True)
class Services:
    """All that the routes call."""

    keys: Keys
    chooser: Chooser
    rewarder: Rewarder
    admin: Admin
    history: History
    eraser: Eraser
    shards: Shards
    mirror: Mirror
    metrics: Metrics
    standing: Standing
    cors_origins: frozenset[str]

    def choose(self, requests: Sequence[ChooseRequest | Problem]) -> list[Decision | Problem]:
        answers = self.chooser.choose(requests)
        self.metrics.count_decisions(answers)
        return answers

    def reward(self, requests: Sequence[RewardRequest | Problem]) -> list[Outcome | Problem]:
        answers = self.rewarder.reward(requests)
        self.metrics.count_rewards(answers)
        return answers

    def fall_back(self, requests: Sequence[ChooseRequest]) -> list[Decision | Problem]:
        answers = [self.chooser.fall_back(each) for each in requests]
        self.metrics.count_decisions(answers)
        return answers

    def turn_away(self, requests: Sequence[RewardRequest]) -> list[Outcome | Problem]:
        answers: list[Outcome | Problem] = [overloaded()] * len(requests)
        self.metrics.count_rewards(answers)
        return answers

    def require_database(self) -> None:
        """A frozen server would otherwise hold every thread that asks it anything."""
        if not self.mirror.refresh(0, patience_seconds=LOCK_TIMEOUT_SECONDS):
            raise unavailable("The database is not available. Try again shortly.")
