"""The whole service in one process, with a clock and a writer that the test moves."""

import asyncio
import csv
import io
import itertools
import json
from functools import cached_property
from random import Random

from werkzeug import Request

from tests.support.compiled import share_compiled_statements, share_compiled_templates
from whicharm.admin.audit import audit
from whicharm.history import schema, tables
from whicharm.history.database import Database
from whicharm.model.experiment import shard_of_name
from whicharm.runtime.wiring import Parts
from whicharm.web import app
from whicharm.web.api.flask_io import response
from whicharm.web.api.handler import route_of
from whicharm.web.auth import Keys
from whicharm.web.messages import Head, Reply
from whicharm.web.server.routing import Router
from whicharm.writer.fitting import Fitter

KEYS = Keys(
    admin=("admin-key-for-tests",), viewer=("viewer-key-for-tests",), client=("client-key-for-tests",)
)


class Clock:
    def __init__(self):
        self.now_ms = 1_800_000_000_000

    def __call__(self):
        return self.now_ms

    def advance(self, seconds):
        self.now_ms += round(seconds * 1000)


def name_in_shard(number, prefix="other"):
    return next(name for n in itertools.count() if shard_of_name(name := f"{prefix}{n}") == number)


def lose_redis(service):
    service.drain()
    service.restore_redis({})
    service.drain()


def _strict(constant):
    raise AssertionError(f"{constant} is not JSON")


def client_of(services):
    """A test client whose decisions go as in production: through the server's router and coalescer."""
    flask = app.create(services)
    share_compiled_templates(flask)
    ask_flask = flask.wsgi_app

    async def decide(request):
        headers = {name.lower().encode("latin-1"): value.encode("latin-1") for name, value in request.headers}
        head = Head(request.method, request.path, request.query_string, headers, request.remote_addr or "")
        router, reply = Router(services, flask), asyncio.Future()
        if isinstance(admission := router.admit(head, request.content_length), Reply):
            return admission
        router.dispatch(admission, request.get_data(), reply.set_result)
        return await reply

    def route(environ, start_response):
        request = Request(environ)
        if request.method != "POST" or not route_of(request.path):
            return ask_flask(environ, start_response)
        return response(asyncio.run(decide(request)))(environ, start_response)

    flask.wsgi_app = route
    return flask.test_client()


class Service:
    def __init__(self, database_url, store, clock=None, seed=0, drain=True):
        self.database_url, self.store, self.clock, self.seed = database_url, store, clock or Clock(), seed
        self.database = Database(database_url)
        self.parts = Parts(self.database, store, schema.migrate(self.database), self.clock, Random(seed))
        share_compiled_statements(self.database.engine)
        self.others = []
        self.services = self.parts.services(KEYS)
        self.client = client_of(self.services)
        if drain:
            self.drain()

    @cached_property
    def app(self):
        """Flask alone, without the server's router in front of it."""
        return app.create(self.services)

    def retain(self, days):
        """Restarts the writer with that time of retention, and lets it catch up."""
        parts = self.parts
        parts.writer = Parts(
            self.database, self.store, parts.installation, self.clock, retain_days=days
        ).writer
        self.drain()

    def another_worker(self, drain=True):
        self.others.append(
            Service(self.database_url, self.store, self.clock, self.seed + len(self.others) + 1, drain)
        )
        return self.others[-1]

    def close(self):
        for each in (self, *self.others):
            each.database.close()

    def drain(self):
        """Does all that the writer and a worker's threads would."""
        self.parts.chooser.unavailable.log(self.store)
        while not self.parts.writer.round():
            pass
        Fitter(self.database, self.store, self.clock, rest_factor=0).round()
        self.parts.refresh_definitions()
        self.services.callers.refresh()
        self.services.callers.note_uses()

    def send(self, method, path, body=None, key=KEYS.admin[0], **options):
        if body is not None:
            options["data"] = json.dumps(body)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.client.open(path, method=method, headers=headers | options.pop("headers", {}), **options)

    def ok(self, method, path, body=None, **options):
        response = self.send(method, path, body, **options)
        assert response.status_code in (200, 201), response.text
        return json.loads(response.text, parse_constant=_strict)

    def create(self, name="test", variants=("a", "b"), **fields):
        return self.ok("POST", "/admin/experiments", {"name": name, "variants": variants, **fields})

    def patch(self, name="test", **fields):
        return self.ok("PATCH", f"/admin/experiments/{name}", fields)

    def key(self, name, role="admin", *experiments, **fields):
        """Makes a named key, with the scope `experiments` if any are given, and returns its secret."""
        body = {"name": name, "role": role, "experiments": experiments or None} | fields
        return self.ok("POST", "/admin/keys", body)["key"]

    def retire(self, *variants, name="test", **fields):
        return self.patch(name, variants=[{"name": each, "retired": True} for each in variants], **fields)

    def choose(self, experiment="test", **fields):
        return self.ok("POST", "/choose", {"experiment": experiment, **fields})

    def choose_many(self, count, experiment="test", users=None, **fields):
        """With `users`, a prefix, each request has a user of its own."""
        requests = [
            {"experiment": experiment, "user_id": users and f"{users}{n}"} | fields for n in range(count)
        ]
        return self.ok("POST", "/choose/batch", {"requests": requests})["results"]

    def reward(self, decision=None, **fields):
        if decision:
            fields["decision_id"] = decision["decision_id"]
        return self.ok("POST", "/reward", fields)["status"]

    def reward_many(self, decisions, **fields):
        requests = [{"decision_id": each["decision_id"], **fields} for each in decisions]
        return [
            each["status"] for each in self.ok("POST", "/reward/batch", {"requests": requests})["results"]
        ]

    def read(self, part, name="test"):
        self.drain()
        return self.ok("GET", f"/admin/experiments/{name}/{part}")

    def report(self, name="test"):
        return self.read("report", name)

    def column(self, field, name="test"):
        return [variant[field] for variant in self.report(name)["variants"]]

    def failing_checks(self, name="test"):
        return [check["check"] for check in self.report(name)["health"] if not check["ok"]]

    def advice(self, name="test"):
        recommendation = self.report(name)["recommendation"]
        return recommendation["action"], recommendation["variant"]

    def history(self, name="test", format="jsonl", **options):
        self.drain()
        text = self.send("GET", f"/admin/experiments/{name}/history?format={format}", **options).text
        if format == "csv":
            return list(csv.DictReader(io.StringIO(text, newline="")))
        return [json.loads(line, parse_constant=_strict) for line in text.split("\n")[:-1]]

    def watch_round_trips(self, monkeypatch):
        """Returns a list that gains the scripts of each trip to Redis, other than those that confirm."""
        trips, run, run_and_wait = [], self.store.run, self.store.run_and_wait

        def note(scripts):
            if deciding := [script for script in scripts if script not in ("confirm", "wake")]:
                trips.append(deciding)

        def run_together(calls, *wait):
            note(call.script for call in calls)
            return run_and_wait(calls, *wait)

        monkeypatch.setattr(self.store, "run", lambda script, *rest: note([script]) or run(script, *rest))
        monkeypatch.setattr(self.store, "run_and_wait", run_together)
        return trips

    def redis_counts(self, name="test"):
        experiment = self.parts.reports.experiment(name)
        return self.parts.shards.live[experiment.shard].counts(experiment).counts

    def redis_contents(self):
        return self.on_each_key(lambda server, key: server.dump(key))

    def redis_bytes(self):
        """Returns every field, member and value that Redis holds, joined. A dump would be compressed."""
        commands = {
            b"hash": ["HGETALL"],
            b"zset": ["ZRANGE", 0, -1],
            b"set": ["SMEMBERS"],
            b"string": ["GET"],
        }
        commands |= {b"stream": ["XRANGE", "-", "+"], b"list": ["LRANGE", 0, -1], b"none": ["GET"]}

        def flat(reply):
            if isinstance(reply, bytes | None):
                return reply or b""
            return b"".join(map(flat, reply.items() if isinstance(reply, dict) else reply))

        def read(server, key):
            command, *rest = commands[server.type(key)]
            return server.execute_command(command, key, *rest)

        return flat(self.on_each_key(read))

    def on_each_key(self, ask):
        parts = self.store.on_each_primary(
            lambda server: {key: ask(server, key) for key in server.scan_iter()}
        )
        return {key: value for part in parts for key, value in part.items()}

    def assert_stores_agree(self, name="test"):
        """Redis, the report and the export, each counted in its own way."""
        report, rows, live = self.report(name), self.history(name), self.redis_counts(name)
        experiment = self.parts.reports.experiment(name)
        for at, variant in enumerate(report["variants"]):
            own = [row for row in rows if row["variant"] == variant["name"]]
            metric = experiment.metric
            values = [metric.cap(row["reward"]) for row in own if row["reward"] is not None]
            missing = [metric.missing_reward for row in own if row["reward"] is None and row["matured"]]
            successes = sum(abs(value - metric.worst) / metric.span for value in values + missing)
            assert variant["trials"] == len(own) == live.trials[:, at].sum()
            assert variant["pending"] == sum(row["reward"] is None and not row["matured"] for row in own)
            assert abs(variant["successes"] - successes) < 1e-6
            assert abs(live.total[:, at].sum() - sum(map(experiment.metric.excess, values))) < 1e-6
            assert abs(variant["successes"] + variant["failures"] + variant["pending"] - len(own)) < 1e-6

    def sql(self, statement):
        with self.database.writing() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def audit(self):
        return audit(self.database, self.store, self.parts.shards)

    def sql_contents(self):
        with self.database.reading() as connection:
            return {
                table: connection.execute(table.select()).mappings().all()
                for table in tables.metadata.sorted_tables
            }

    def restore_sql(self, contents):
        with self.database.writing() as connection:
            for table in reversed(contents):
                connection.execute(table.delete())
            for table, rows in contents.items():
                if rows:
                    connection.execute(table.insert(), rows)

    def restore_redis(self, contents):
        """As from a backup, or with `{}` as after losing everything."""
        self.store.on_each_primary(lambda server: server.flushall())
        for key, dumped in contents.items():
            self.store.command("RESTORE", key, 0, dumped)
