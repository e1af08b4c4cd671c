"""All that the routes and the server call."""

from dataclasses import dataclass

from whicharm.history.database import LOCK_TIMEOUT_SECONDS
from whicharm.history.mirror import Mirror
from whicharm.history.reader import History
from whicharm.live.confirming import Confirmer
from whicharm.problems import unavailable
from whicharm.sync.admin import Admin
from whicharm.sync.erasure import Eraser
from whicharm.sync.shards import Shards
from whicharm.web.auth import Keys
from whicharm.web.handler import DecisionHandler
from whicharm.web.metrics import Metrics


@dataclass(frozen=True)
class Services:
    keys: Keys
    handler: DecisionHandler
    confirmer: Confirmer
    admin: Admin
    history: History
    eraser: Eraser
    shards: Shards
    mirror: Mirror
    metrics: Metrics

    def require_database(self) -> None:
        """A frozen server would otherwise hold every thread that asks it anything."""
        if not self.mirror.refresh(LOCK_TIMEOUT_SECONDS):
            raise unavailable("The database is not available. Try again shortly.")
