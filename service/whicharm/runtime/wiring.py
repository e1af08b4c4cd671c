"""Builds the service's objects and connects them, for each kind of process and command."""

import gc
import logging
import shlex
import shutil
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from random import Random

from whicharm.admin.changes import Admin
from whicharm.admin.erasure import Eraser, Scrubber
from whicharm.admin.named_keys import KeyAdmin
from whicharm.history import schema
from whicharm.history.database import Database
from whicharm.history.definition_cache import SqlDefinitionCache
from whicharm.history.location import location
from whicharm.live import servers, threads
from whicharm.live.assignments import AssignmentLookup
from whicharm.live.choosing import Chooser
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache
from whicharm.live.gateway import Gateway
from whicharm.live.keyring import RedisKeyring
from whicharm.live.layers import Layers
from whicharm.live.links import Resolver
from whicharm.live.rate_limit import RateLimit
from whicharm.live.rewarding import Rewarder
from whicharm.live.servers import Replicas
from whicharm.live.store import Store, Unavailable, connect
from whicharm.live.visitors import VisitorUpdater
from whicharm.model.clock import Clock, wall_clock
from whicharm.model.ids import Installation, Signer
from whicharm.problems import Problem, unavailable
from whicharm.reports.reader import Reports
from whicharm.runtime import folder, private_redis
from whicharm.runtime.settings import DEFAULT_PUBLIC_RATE_LIMIT, Settings
from whicharm.runtime.supervisor import Supervisor
from whicharm.web import app
from whicharm.web.api.browsers import Network, Proxies
from whicharm.web.api.handler import DecisionHandler
from whicharm.web.auth import Keys
from whicharm.web.callers import Callers
from whicharm.web.prometheus import CounterTable, Metrics, StoreGauges
from whicharm.web.server.connection import Connections
from whicharm.web.server.routing import Router
from whicharm.web.services import Command, Services
from whicharm.writer.binding import StoreBinding
from whicharm.writer.fitting import Fitter
from whicharm.writer.jobs.runner import JobRunner
from whicharm.writer.keyring import KeyringPublisher
from whicharm.writer.loop import Writer
from whicharm.writer.shards import Shards
from whicharm.writer.webhooks import Receiver, Sender

log = logging.getLogger(__name__)

# How long startup spends loading Redis. Larger experiments serve fallbacks until the writer has loaded them.
_HEAD_START_SECONDS = 3
_REFRESH_SECONDS = 0.25


class Parts:
    """The service's objects in one process. Create it after any fork: it holds connections and an RNG."""

    def __init__(
        self,
        database: Database,
        store: Store,
        installation: Installation,
        clock: Clock = wall_clock,
        random: Random | None = None,
        public_rate_limit: int = DEFAULT_PUBLIC_RATE_LIMIT,
        retain_days: int | None = None,
    ) -> None:
        signer, random = Signer(installation.secret), random or Random()
        self.database = database
        self.store = store
        self.installation = installation
        self.clock = clock
        self.sql_definitions = SqlDefinitionCache(database)
        self.definitions = DefinitionCache(self.sql_definitions)
        self.replicas = Replicas(store)
        self.confirmer = Confirmer(store, self.replicas, random)
        self.shards = Shards(database, store, installation, clock)
        self.binding = StoreBinding(database, store, self.shards, clock)
        self.jobs = JobRunner(database, store, clock)  # for admin calls, which must not wait for pruning
        writers_jobs = JobRunner(database, store, clock, retain_days)
        self.keyring = KeyringPublisher(database, RedisKeyring(store, signer), clock)
        self.writer = Writer(database, self.shards, writers_jobs, self.binding, self.keyring, clock)
        self.gateway = Gateway(
            self.definitions, self.confirmer, signer, clock, Resolver(self.confirmer, signer)
        )
        self.assignments = AssignmentLookup(self.gateway)
        layers = Layers(self.assignments, clock)
        self.chooser = Chooser(
            self.gateway, RateLimit(public_rate_limit, clock), random, layers.find_elsewhere
        )
        self.visitors = VisitorUpdater(self.gateway, layers)
        self.rewarder = Rewarder(self.gateway, self.assignments, self.visitors)
        self.admin = Admin(database, store, self.shards, self.jobs, signer, clock)
        self.eraser = Eraser(database, self.shards, signer, clock)
        self.reports = Reports(database, signer, clock)

    def services(
        self,
        keys: Keys,
        cors_origins: frozenset[str] = frozenset(),
        trusted_proxies: tuple[Network, ...] = (),
        counters: CounterTable | None = None,
        command: Command | None = None,
    ) -> Services:
        self.refresh_definitions()
        self.replicas.refresh()
        callers = Callers(keys, self.database, self.sql_definitions, self.keyring.in_redis, self.clock)
        gauges = StoreGauges(self.shards, self.sql_definitions, self.reports, self.clock)
        metrics, proxies = Metrics(gauges, counters or CounterTable()), Proxies(trusted_proxies)
        actors = self.chooser, self.rewarder, self.visitors, self.assignments, self.definitions
        handler = DecisionHandler(*actors, callers, cors_origins, proxies, metrics)
        return Services(
            callers,
            handler,
            self.confirmer,
            self.admin,
            KeyAdmin(self.database, self.keyring, self.clock),
            self.reports,
            self.eraser,
            self.shards,
            self.sql_definitions,
            metrics,
            command or Command(),
        )

    def refresh_definitions(self) -> None:
        """Reloads the definitions that changed in SQL, and drops what was cached for their old versions."""
        self.sql_definitions.refresh(patience_seconds=2)
        self.definitions.prune()
        self.chooser.prune()
        self.assignments.prune(self.sql_definitions.revisions)


@contextmanager
def connected(
    settings: Settings, redis_url: str, installation: Installation | None = None
) -> Iterator[Parts]:
    """Yields Parts connected to Redis and SQL.

    If `installation` is None, first migrates the database, and uses the installation stored in it.
    """
    with (
        closing(Database(settings.database_url, in_bulk=True)) as database,
        closing(connect(redis_url)) as store,
    ):
        try:
            installation = installation or schema.migrate(database)
            yield Parts(database, store, installation, retain_days=settings.retain_days)
        except Unavailable as error:
            raise unavailable(f"Redis is not available: {error}") from error


def prepare(settings: Settings, redis_url: str) -> Installation:
    """Migrates and checks SQL and Redis before a node starts, and begins to load Redis from SQL."""
    with connected(settings, redis_url) as parts:
        faults, warnings = servers.inspect(parts.store)
        if faults:
            raise Problem(409, "unsafe_redis", faults[0])
        parts.binding.join()
        parts.shards.upgrade()
        _sender(settings, parts).register()
        for warning in (*warnings, *settings.warnings):
            log.warning(warning)
        parts.writer.catch_up(_HEAD_START_SECONDS)
        return parts.installation


def create_server(
    settings: Settings, redis_url: str, installation: Installation, keys: Keys, counters: CounterTable
) -> Connections:
    database, store = Database(settings.database_url), connect(redis_url)
    parts = Parts(database, store, installation, public_rate_limit=settings.public_rate_limit)
    # `make run` puts nothing on PATH.
    program = shutil.which("whicharm", path=sysconfig.get_path("scripts")) or "whicharm"
    command = Command(
        shlex.quote(program), f"--data-dir {shlex.quote(str(settings.data_dir))}", not settings.keys
    )
    services = parts.services(keys, settings.cors_origins, settings.trusted_proxies, counters, command)
    threads.start("refreshes definitions", _repeat, parts.refresh_definitions)
    threads.start("refreshes keys", _repeat, services.callers.refresh)
    threads.start("notes the use of keys", _repeat, services.callers.note_uses)
    threads.start("logs unavailable choices", _repeat, lambda: parts.chooser.unavailable.log(store))
    threads.start("lists Redis's replicas", _repeat, parts.replicas.refresh)
    threads.start("watches the clock for jumps", _repeat, parts.clock)  # an idle worker would not read it
    return Connections(Router(services, app.create(services)), settings.idle_seconds)


def _repeat(refresh: Callable[[], object]) -> None:
    while True:
        time.sleep(_REFRESH_SECONDS)
        refresh()


def run_writer(settings: Settings, redis_url: str, installation: Installation, stop: threading.Event) -> None:
    with connected(settings, redis_url, installation) as parts:
        scrubber = Scrubber(parts.database, parts.store, parts.shards, settings.redis_url is None)
        threads.start("scrubs erased ids", scrubber.run)
        threads.start("fits context models", Fitter(parts.database, parts.store, parts.clock).run, stop)
        _sender(settings, parts).start(stop)
        gc.freeze()  # or else every full collection would walk all that was imported
        parts.writer.run(stop)


def _sender(settings: Settings, parts: Parts) -> Sender:
    receivers = tuple(Receiver(url, settings.webhook_secret) for url in settings.webhook_urls)
    return Sender(parts.database, receivers, parts.clock)


def open_reports(settings: Settings) -> Reports:
    signer = Signer(existing_installation(settings).secret)
    return Reports(Database(settings.database_url, only_reads=True), signer, wall_clock)


def existing_installation(settings: Settings) -> Installation:
    place = location(settings.database_url)
    if isinstance(place, Path) and not place.is_file():
        detail = f"There is no history at {place}. Point --data-dir at the folder that `serve` uses."
        raise Problem(404, "no_history", detail)
    database = Database(settings.database_url, only_reads=True)
    with closing(database), database.reading() as connection:
        if not schema.is_current(connection):
            detail = "The database is not at this version's schema. Run `whicharm migrate`."
            raise Problem(409, "old_schema", detail)
        return schema.installation(connection)


@contextmanager
def open_stores(settings: Settings) -> Iterator[Parts]:
    """Yields Parts for a command, starting the private Redis if no `serve` is running it."""
    installation, redis_url = existing_installation(settings), settings.redis_url
    with ExitStack() as stack:
        if redis_url is None:
            redis_folder = settings.data_dir / private_redis.FOLDER_NAME
            redis_url = stack.enter_context(private_redis.address(redis_folder))
            if not private_redis.answers(redis_url):
                stack.enter_context(folder.held(settings.data_dir))
                private_redis.start(stack.enter_context(Supervisor()), redis_folder, redis_url)
        parts = stack.enter_context(connected(settings, redis_url, installation))
        parts.binding.verify()
        parts.shards.upgrade()
        yield parts
