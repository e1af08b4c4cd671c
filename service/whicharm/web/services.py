"""The objects that the routes and the server depend on."""

from dataclasses import dataclass

from whicharm.admin.changes import Admin
from whicharm.admin.erasure import Eraser
from whicharm.admin.named_keys import KeyAdmin
from whicharm.history.database import LOCK_TIMEOUT_SECONDS
from whicharm.history.definition_cache import SqlDefinitionCache
from whicharm.live.confirming import Confirmer
from whicharm.problems import unavailable
from whicharm.reports.reader import Reports
from whicharm.web.api.handler import DecisionHandler
from whicharm.web.callers import Callers
from whicharm.web.prometheus import Metrics
from whicharm.writer.shards import Shards


@dataclass(frozen=True)
class Command:
    """How to run `whicharm` on the service's machine, for the pages that show commands."""

    program: str = "whicharm"  # quoted for a shell
    data_option: str = ""  # names the data folder
    prints_keys: bool = False  # not if they come from the environment


@dataclass(frozen=True)
class Services:
    callers: Callers
    handler: DecisionHandler
    confirmer: Confirmer
    admin: Admin
    keys: KeyAdmin
    reports: Reports
    eraser: Eraser
    shards: Shards
    sql_definitions: SqlDefinitionCache
    metrics: Metrics
    command: Command

    def require_database(self) -> None:
        """Raises a 503 unless SQL answers in time, so that a frozen database cannot hold every thread."""
        if not self.sql_definitions.refresh(LOCK_TIMEOUT_SECONDS):
            raise unavailable("The database is not available. Try again shortly.")
