"""The one place where the parts are put together."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

from whicharm.history import schema
from whicharm.history.database import Database, location
from whicharm.history.mirror import Mirror
from whicharm.history.reader import History
from whicharm.live import server_settings
from whicharm.live.catalogue import Catalogue
from whicharm.live.choosing import Chooser
from whicharm.live.drawing import Drawer
from whicharm.live.rewarding import Rewarder
from whicharm.live.store import Store, Unavailable, connect
from whicharm.model.clock import Clock, wall_clock
from whicharm.model.ids import Signer
from whicharm.model.installation import Installation
from whicharm.problems import Problem, unavailable
from whicharm.runtime.settings import Settings
from whicharm.sync.admin import Admin
from whicharm.sync.erasure import Eraser
from whicharm.sync.jobs import Jobs
from whicharm.sync.pairing import Pairing
from whicharm.sync.scrubbing import Scrubber
from whicharm.sync.shards import Shards
from whicharm.sync.standing import Standing
from whicharm.sync.writer import Writer
from whicharm.web import app
from whicharm.web.asgi import Application
from whicharm.web.auth import Keys
from whicharm.web.lane import Lane
from whicharm.web.metrics import Metrics, Stores
from whicharm.web.services import Services

log = logging.getLogger(__name__)

# Enough to load all but large experiments, which fall back until the writer has them loaded.
_HEAD_START_SECONDS = 3


class Parts:
    """One process's view of the service. Make it after any fork: it holds connections and a generator."""

    def __init__(
        self,
        database: Database,
        store: Store,
        installation: Installation,
        clock: Clock = wall_clock,
        random: Random | None = None,
    ) -> None:
        signer, random = Signer(installation.secret), random or Random()
        self.database = database
        self.store = store
        self.installation = installation
        self.clock = clock
        self.mirror = Mirror(database)
        self.catalogue = Catalogue(self.mirror)
        self.shards = Shards(database, store, installation, clock)
        self.pairing = Pairing(database, store, self.shards, installation, clock)
        self.jobs = Jobs(database, store, clock)
        self.writer = Writer(database, self.shards, self.jobs, self.pairing, clock)
        self.chooser = Chooser(store, self.catalogue, Drawer(signer, clock, random), signer)
        self.rewarder = Rewarder(store, self.catalogue, signer, clock, random)
        self.admin = Admin(database, store, self.shards, self.jobs, signer, clock)
        self.eraser = Eraser(database, self.shards, signer, clock)
        self.standing = Standing(store, self.mirror, signer)
        self.history = History(database, signer, clock)

    def services(self, keys: Keys, cors_origins: frozenset[str] = frozenset()) -> Services:
        metrics = Metrics(Stores(self.shards, self.mirror, self.history, self.clock))
        return Services(
            keys,
            self.chooser,
            self.rewarder,
            self.admin,
            self.history,
            self.eraser,
            self.shards,
            self.mirror,
            metrics,
            self.standing,
            cors_origins,
        )


@contextmanager
def connected(
    settings: Settings, redis_url: str, installation: Installation | None = None
) -> Iterator[Parts]:
    """Migrates the database first, unless it is known to be ready."""
    with closing(Database(settings.database_url)) as database, closing(connect(redis_url)) as store:
        try:
            yield Parts(database, store, installation or schema.migrate(database))
        except Unavailable as error:
            raise unavailable(f"Redis is not available: {error}") from error


def prepare(settings: Settings, redis_url: str) -> Installation:
    with connected(settings, redis_url) as parts:
        faults, warnings = server_settings.inspect(parts.store)
        if faults:
            raise Problem(409, "unsafe_redis", faults[0])
        parts.pairing.join()
        for warning in warnings:
            log.warning(warning)
        parts.writer.catch_up(_HEAD_START_SECONDS)
        return parts.installation


def create_app(settings: Settings, redis_url: str, installation: Installation, keys: Keys) -> Application:
    parts = Parts(Database(settings.database_url), connect(redis_url), installation)
    threading.Thread(target=parts.mirror.follow, daemon=True).start()
    services = parts.services(keys, settings.cors_origins)
    return Application(Lane(services), app.create(services))


def run_writer(settings: Settings, redis_url: str, installation: Installation, stop: threading.Event) -> None:
    with connected(settings, redis_url, installation) as parts:
        scrubber = Scrubber(parts.database, parts.store, parts.shards, settings.redis_url is None)
        threading.Thread(target=scrubber.run, daemon=True).start()
        parts.writer.run(stop)


def open_history(settings: Settings) -> History:
    signer = Signer(existing_installation(settings).secret)
    return History(Database(settings.database_url), signer, wall_clock)


def existing_installation(settings: Settings) -> Installation:
    place = location(settings.database_url)
    if isinstance(place, Path) and not place.is_file():
        detail = f"There is no history at {place}. Point --data-dir at the folder that `serve` uses."
        raise Problem(404, "no_history", detail)
    with closing(Database(settings.database_url)) as database, database.reading() as connection:
        if not schema.is_current(connection):
            raise Problem(
                409, "old_schema", "The database is not at this version's schema. Run `whicharm migrate`."
            )
        return schema.installation(connection)
