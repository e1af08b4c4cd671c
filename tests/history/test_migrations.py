"""What the migrations do with a user's own objects, and with forms that no recorded store has."""

from contextlib import closing

import msgspec
import numpy as np
import psycopg
import pytest
from alembic import command
from sqlalchemy import text

from tests.history.released import RECORDS, read_record, run_script
from whicharm.history import changes, experiments, schema, sequential_tests
from whicharm.history.database import Database
from whicharm.model.access import EVERYTHING
from whicharm.model.clock import to_datetime
from whicharm.problems import Problem
from whicharm.stats.sums import Extremes
from whicharm.web.dashboard.changes import described

pytestmark = pytest.mark.storage

VIEWS = ("rewards", "metric_rewards", "totals", "metric_totals")


def released(request, engine):
    """Returns the URL of a database as 0.2.0 left it."""
    url = request.getfixturevalue(engine)
    (path,) = (path for path in RECORDS if path.name.startswith(f"0573b01-{engine}"))
    run_script(url, read_record(path)["sql"])
    return url


def migrate(url):
    with closing(Database(url)) as database:
        schema.migrate(database)


def upgrade(connection, revision):
    config = schema._config()
    config.attributes["connection"] = connection
    command.upgrade(config, revision)


def query(url, statement):
    with closing(Database(url)) as database, database.reading() as connection:
        result = connection.execute(text(statement))
        return list(result.keys()), sorted(result.all())


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_the_views_have_the_columns_and_rows_of_the_tables_that_they_replace(request, engine):
    url = released(request, engine)
    names = {view: query(url, f"SELECT * FROM {view}")[0] for view in VIEWS}
    # `squares`, which the docs never named, is now in the user's units.
    statements = [
        f"SELECT {', '.join(name for name in names[view] if name != 'squares')} FROM {view}" for view in VIEWS
    ]
    before = [query(url, statement) for statement in statements]
    migrate(url)
    assert [query(url, statement) for statement in statements] == before
    assert all(rows for _, rows in before)
    for view in VIEWS:
        assert query(url, f"SELECT * FROM {view}")[0] == names[view] + ["occurred_at_ms"] * (
            "rewards" in view
        )


def test_a_role_reads_just_what_it_could_before(request):
    url, role = released(request, "postgres"), '"An :analyst"'
    run_script(
        url,
        f"""DROP ROLE IF EXISTS {role}; CREATE ROLE {role}; GRANT USAGE ON SCHEMA public TO {role};
        GRANT SELECT ON rewards TO {role} WITH GRANT OPTION; GRANT SELECT (trials) ON totals TO {role};
        GRANT SELECT ON metric_totals TO PUBLIC; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}""",
    )
    migrate(url)
    for allowed in ("* FROM rewards", "trials FROM totals", "* FROM metric_totals"):
        run_script(url, f"SET ROLE {role}; SELECT {allowed}")
    for refused in ("* FROM metric_rewards", "* FROM totals", "* FROM all_rewards"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            run_script(url, f"SET ROLE {role}; SELECT {refused}")


@pytest.mark.parametrize(
    ("engine", "kind", "rest"),
    [
        ("postgres", "view", "AS SELECT * FROM progress"),
        ("postgres", "materialized view", "AS SELECT count(*) FROM metric_totals"),
        ("postgres", "publication", "FOR TABLE metric_rewards"),
        ("postgres", "index", "ON rewards (rewarded_at_ms)"),
        ("postgres", "function", "() RETURNS SETOF rewards LANGUAGE sql AS 'SELECT * FROM rewards'"),
        ("sqlite", "index", "ON rewards (rewarded_at_ms)"),
        ("sqlite", "table", "(a, b, c, d, FOREIGN KEY (a, b, c, d) REFERENCES Rewards ON DELETE CASCADE)"),
        ("sqlite", "trigger", "AFTER INSERT ON rewards BEGIN SELECT 1; END"),
    ],
)
def test_an_upgrade_that_would_lose_a_users_object_is_refused_whole(request, engine, kind, rest):
    url = released(request, engine)
    run_script(url, f"CREATE {kind} mine {rest}")
    with pytest.raises(Problem, match=f"{kind} mine"):
        migrate(url)
    assert query(url, "SELECT * FROM alembic_version")[1] == [("0006",)]
    run_script(url, f"DROP {kind} mine")
    migrate(url)


def test_a_role_with_every_right_has_them_on_the_new_tables(request):
    url = released(request, "postgres")
    run_script(url, "CREATE ROLE writing_app; GRANT ALL ON SCHEMA public TO writing_app")
    run_script(url, "GRANT ALL ON ALL TABLES IN SCHEMA public TO writing_app")
    migrate(url)
    run_script(url, "SET ROLE writing_app; UPDATE all_totals SET trials = 7; DELETE FROM all_rewards")
    assert query(url, "SELECT DISTINCT trials FROM totals")[1] == [(7,)]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_users_views_go_on_working(request, engine):
    url = released(request, engine)
    counts = "(SELECT count(*) FROM rewards) AS main, (SELECT sum(trials) FROM metric_totals) AS further"
    run_script(url, f"""CREATE VIEW "Mine 100%" AS SELECT {counts}, '50% :off' AS note""")
    run_script(url, 'CREATE VIEW on_top AS SELECT * FROM "Mine 100%"')
    before = query(url, "SELECT * FROM on_top")
    migrate(url)
    assert query(url, "SELECT * FROM on_top") == before
    run_script(url, "DELETE FROM all_rewards")
    assert query(url, "SELECT main FROM on_top")[1] == [(0,)]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_the_log_keeps_its_rows_and_a_users_objects_and_gains_the_earlier_values(request, engine):
    url, old_columns = (
        released(request, engine),
        "id, experiment_id, at_ms, action, fields, key_fingerprint, reason",
    )
    run_script(
        url,
        f"CREATE VIEW mine AS SELECT {old_columns} FROM changes; CREATE INDEX my_index ON changes (at_ms)",
    )
    rows = query(url, "SELECT * FROM mine WHERE experiment_id IN (SELECT id FROM experiments)")[1]
    migrate(url)
    assert query(url, "SELECT * FROM mine")[1] == rows
    run_script(url, "DROP INDEX my_index")
    undone = 0
    with closing(Database(url)) as database, database.reading() as connection:
        for experiment in experiments.page(connection, EVERYTHING, None, "", "", 1000)[0]:
            *updates, created = changes.latest(connection, EVERYTHING, experiment.name, "", 1000).changes
            assert (created.action, created.before) == ("created", {})
            assert created.actor == f"admin key {created.key_fingerprint}"
            # Undoing each update must lead from today's definition back to the first.
            fields = plain(experiment.definition)
            for update in updates:
                before, after = plain(update.before), plain(update.after)
                assert before.keys() == after.keys() and described(update)
                assert (update.actor is None) == (update.reason is not None)
                for field in before.keys() & {"variants", "metrics"}:
                    items = {item["name"]: item for item in fields[field]} | dict.fromkeys(
                        item["name"] for item in after[field]
                    )
                    items |= {item["name"]: item for item in before[field]}
                    before[field] = list(filter(None, items.values()))
                fields |= before
                undone += 1
            first = plain(experiments.original(connection, experiment))
            for each in (fields, first):
                each["metrics"] = [metric | {"follows_window": None} for metric in each["metrics"]]
            assert fields == first | {"public": fields["public"]}, experiment.name
            for field in {field for update in updates for field in update.after}:
                last = next(update.at for update in updates if field in update.after)
                assert to_datetime(changes.last_change_ms(connection, experiment, field, 0)) == last
    assert undone > 5


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def test_a_users_view_keeps_its_options_on_postgresql(request):
    url = released(request, "postgres")
    run_script(url, "CREATE VIEW mine WITH (security_barrier) AS SELECT reward FROM rewards")
    migrate(url)
    options = query(url, "SELECT reloptions FROM pg_class WHERE relname = 'mine'")[1]
    assert options == [(["security_barrier=true"],)]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
@pytest.mark.parametrize("count", [12, 13])
def test_a_short_ledger_gets_the_arrays_that_it_lacks_and_their_slices(request, engine, count):
    served = np.array([[[30.0, 10.0]], [[8.0, 2.0]], [[8.0, 2.0]]])  # the pooled rate is a quarter
    arrays = [[served.shape, served.tobytes()], *[[(1, 2, 2), b""]] * (count - 1)]
    url, overlap = request.getfixturevalue(engine), np.array([4.0, 8.0])
    with closing(Database(url)) as database, database.writing() as connection:
        upgrade(connection, "0007")
        ledger = "ledgers (experiment_id, metric, checkpoint, after_ms, after_nonce, sums)"
        for statement, blob in (
            (f"INSERT INTO {ledger} VALUES (1, 0, 60, 0, 0, :blob)", msgspec.msgpack.encode(arrays)),
            ("INSERT INTO ledger_slices VALUES (1, 0, 6, 1, :blob)", overlap.tobytes()),
        ):
            connection.execute(text(statement), {"blob": blob})
        upgrade(connection, "0008")
    ((stored,),) = query(url, "SELECT sums FROM ledgers")[1]
    assert msgspec.msgpack.decode(stored)[12:] == [[[1, 2, 2], b""], [[4, 2], bytes(64)]]
    centre = query(url, "SELECT start, sums FROM ledger_slices WHERE part = 12")[1]
    assert centre == ([(1, (overlap / 4).tobytes())] if count == 12 else [])
    migrate(url)


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_the_proofs_in_a_sliced_ledger_are_kept_in_the_users_units(request, engine):
    url, own = released(request, engine), "(SELECT id FROM experiments WHERE name = 'revenue')"
    with closing(Database(url)) as database:
        with database.writing() as connection:
            upgrade(connection, "0009")
            is_row = f"experiment_id = {own} AND metric = 0"
            arrays = msgspec.msgpack.decode(
                connection.scalar(text(f"SELECT sums FROM ledgers WHERE {is_row}"))
            )
            arrays[7][1], last_row = b"", np.eye(variants := arrays[7][0][0])[0] / 4
            for statement, blob in (
                (f"UPDATE ledgers SET sums = :blob WHERE {is_row}", msgspec.msgpack.encode(arrays)),
                (
                    f"INSERT INTO ledger_slices VALUES ({own}, 0, 7, {variants - 1}, :blob)",
                    last_row.tobytes(),
                ),
            ):
                connection.execute(text(statement), {"blob": blob})
        schema.migrate(database)
        with database.reading() as connection:
            experiment = experiments.get(connection, "revenue")
            proven = sequential_tests.read(connection, experiment, experiment.metric, Extremes(0, 0)).proven
    assert proven[-1, 0] == proven.sum() == experiment.metric.span / 4 > 1
