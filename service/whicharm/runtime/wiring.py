"""The one place where the parts are put together."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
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
from whicharm.live.confirming import Confirmer
from whicharm.live.drawing import Drawer
from whicharm.live.rate_limit import RateLimit
from whicharm.live.replicas import Replicas
from whicharm.live.rewarding import Rewarder
from whicharm.live.standing import Standing
from whicharm.live.store import Store, Unavailable, connect
from whicharm.model.clock import Clock, wall_clock
from whicharm.model.ids import Signer
from whicharm.model.installation import Installation
from whicharm.problems import Problem, unavailable
from whicharm.runtime.settings import DEFAULT_PUBLIC_RATE_LIMIT, Settings
from whicharm.sync.admin import Admin
from whicharm.sync.erasure import Eraser
from whicharm.sync.jobs import Jobs
from whicharm.sync.pairing import Pairing
from whicharm.sync.scrubbing import Scrubber
from whicharm.sync.shards import Shards
from whicharm.sync.writer import Writer
from whicharm.web import app
from whicharm.web.addresses import Network, Proxies
from whicharm.web.auth import Keys
from whicharm.web.handler import DecisionHandler
from whicharm.web.metrics import CounterTable, Metrics, Stores
from whicharm.web.server.connection import Connections
from whicharm.web.server.routing import Router
from whicharm.web.services import Services

log = logging.getLogger(__name__)

# Enough to load all but large experiments, which fall back until the writer has them loaded.
_HEAD_START_SECONDS = 3
_REFRESH_SECONDS = 0.25


class Parts:
    """One process's view of the service. Make it after any fork: it holds connections and a generator."""

    def __init__(
        self,
        database: Database,
        store: Store,
        installation: Installation,
        clock: Clock = wall_clock,
        random: Random | None = None,
        public_rate_limit: int = DEFAULT_PUBLIC_RATE_LIMIT,
    ) -> None:
        signer, random = Signer(installation.secret), random or Random()
        self.database = database
        self.store = store
        self.installation = installation
        self.clock = clock
        self.mirror = Mirror(database)
        self.catalogue = Catalogue(self.mirror)
        self.replicas = Replicas(store)
        self.confirmer = Confirmer(store, self.replicas, random)
        self.shards = Shards(database, store, installation, clock)
        self.pairing = Pairing(database, store, self.shards, installation, clock)
        self.jobs = Jobs(database, store, clock)
        self.writer = Writer(database, self.shards, self.jobs, self.pairing, clock)
        self.drawer = Drawer(signer, self.confirmer, RateLimit(public_rate_limit, clock), clock, random)
        self.chooser = Chooser(self.catalogue, self.confirmer, self.drawer, signer)
        self.rewarder = Rewarder(self.catalogue, self.confirmer, signer, clock)
        self.admin = Admin(database, store, self.shards, self.jobs, signer, clock)
        self.eraser = Eraser(database, self.shards, signer, clock)
        self.standing = Standing(self.catalogue, self.confirmer, signer)
        self.history = History(database, signer, clock)

    def services(
        self,
        keys: Keys,
        cors_origins: frozenset[str] = frozenset(),
        trusted_proxies: tuple[Network, ...] = (),
        counters: CounterTable | None = None,
    ) -> Services:
        self.refresh_definitions()
        self.replicas.refresh()
        metrics = Metrics(
            Stores(self.shards, self.mirror, self.history, self.clock), counters or CounterTable()
        )
        handler = DecisionHandler(
            self.chooser, self.rewarder, self.standing, keys, cors_origins, Proxies(trusted_proxies), metrics
        )
        return Services(
            keys,
            handler,
            self.confirmer,
            self.admin,
            self.history,
            self.eraser,
            self.shards,
            self.mirror,
            metrics,
        )

    def refresh_definitions(self) -> None:
        """Reads the experiments that have changed in SQL, and lets go of all that held their old versions."""
        self.mirror.refresh(patience_seconds=2)
        self.catalogue.prune()
        self.drawer.prune(self.catalogue)
        self.standing.prune(self.mirror.revisions)


@contextmanager
def connected(
    settings: Settings, redis_url: str, installation: Installation | None = None
) -> Iterator[Parts]:
    """Migrates the database first, unless it is known to be ready."""
    with (
        closing(Database(settings.database_url, in_bulk=True)) as database,
        closing(connect(redis_url)) as store,
    ):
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


def create_server(
    settings: Settings, redis_url: str, installation: Installation, keys: Keys, counters: CounterTable
) -> Connections:
    database, store = Database(settings.database_url), connect(redis_url)
    parts = Parts(database, store, installation, public_rate_limit=settings.public_rate_limit)
    services = parts.services(keys, settings.cors_origins, settings.trusted_proxies, counters)
    for refresh in (parts.refresh_definitions, parts.replicas.refresh):
        threading.Thread(target=_repeat, args=(refresh,), daemon=True).start()
    return Connections(Router(services, app.create(services)))


def _repeat(refresh: Callable[[], None]) -> None:
    while True:
        time.sleep(_REFRESH_SECONDS)
        refresh()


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
