from dataclasses import dataclass

from whicharm.history.reader import History
from whicharm.live.choosing import Chooser
from whicharm.live.rewarding import Rewarder
from whicharm.sync.admin import Admin
from whicharm.sync.shards import Shards
from whicharm.web.auth import Keys


@dataclass(frozen=True)
class Services:
    """All that the routes call."""

    keys: Keys
    chooser: Chooser
    rewarder: Rewarder
    admin: Admin
    history: History
    shards: Shards
