"""Gives each kind of stored data one form, so that the code need not know the older ones.

The formats are spelled out here, and not imported, since the package's own will go on changing.
"""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op
from alembic.util import CommandError
from msgspec import Raw, json, msgpack
from numpy.typing import NDArray

revision = "0008"
down_revision = "0007"

_REPLACED = ("rewards", "metric_rewards", "totals", "metric_totals")
# The views that read a table and that this role may change, each with the statement that defines it anew.
_OWN_VIEWS = """
    SELECT DISTINCT objid, concat('CREATE OR REPLACE VIEW ', ev_class::regclass,
        ' WITH (' || array_to_string(reloptions, ', ') || ')', ' AS ', pg_get_viewdef(ev_class)) AS statement
    FROM pg_depend JOIN pg_rewrite ON objid = pg_rewrite.oid JOIN pg_class ON ev_class = pg_class.oid
    WHERE refobjid = {table} AND rulename = '_RETURN' AND relkind = 'v' AND pg_has_role(relowner, 'USAGE')
"""
# What else a user has built on the tables and the column that are dropped, and would lose with them.
_DEPENDENTS = {
    "sqlite": f"""
        SELECT type || ' ' || name FROM sqlite_master
        WHERE (type IN ('trigger', 'index') AND sql IS NOT NULL AND tbl_name IN {_REPLACED})
            OR EXISTS (SELECT 1 FROM pragma_foreign_key_list(name) WHERE lower("table") IN {_REPLACED})
    """,
    "postgresql": f"""
        SELECT DISTINCT replace(pg_describe_object(classid, objid, 0), 'rule _RETURN on ', '')
        FROM pg_depend JOIN pg_class old ON refobjid IN (old.oid, old.reltype)
        WHERE relname IN {_REPLACED} AND pg_table_is_visible(old.oid) AND deptype IN ('n', 'a')
            AND (deptype = 'n' OR classid <> ALL ('{{pg_constraint, pg_attrdef}}'::regclass[]))
            AND objid NOT IN (SELECT objid FROM ({_OWN_VIEWS.format(table="old.oid")}) AS own)
        UNION
        SELECT replace(pg_describe_object(classid, objid, 0), 'rule _RETURN on ', '')
        FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE refobjid = 'progress'::regclass AND attname = 'refine_from_ms' AND deptype = 'n'
    """,
}
# Other roles' rights to a table and to its columns.
_RIGHTS = """
    SELECT privilege_type AS privilege, columns, is_grantable,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
    FROM (
        SELECT '' AS columns, coalesce(relacl, acldefault('r', relowner)) AS acl
        FROM pg_class WHERE oid = to_regclass(:name)
        UNION ALL
        SELECT '(' || attname || ')', attacl FROM pg_attribute WHERE attrelid = to_regclass(:name)
    ) AS lists, aclexplode(acl)
    WHERE grantee <> (SELECT oid FROM pg_roles WHERE rolname = current_user)
"""

_UPDATE = np.dtype(
    [
        ("decided_at_ms", "<i8"),
        *[("offer", "u1"), ("stratum", "u1"), ("variant", "<u2")],
        *[("first_metric", "u1"), ("last_metric", "u1"), ("arrival", "<u2"), ("delay_ms", "<i8")],
        *[(name, "<f8") for name in ("trials", "total", "squares", "inverse_trials", "inverse_total")],
    ]
)
# The kinds of an old update. Kind 2 was a reward whose delay is not recorded.
_TRIALS, _COUNTED, _LATE, _REOPENED, _INVERSE = -1, 0, 1, 3, 4

# A page of trials with their rewards. Those that a recount has yet to reach count by its old rules.
_OUTCOMES = """
    SELECT t.decided_at_ms, t.nonce, t.segment, t.variant, a.probabilities,
        COALESCE(old.low, :low) AS low, COALESCE(old.high, :high) AS high, (
            SELECT SUM(r.reward) FROM rewards r
            WHERE r.experiment_id = :id AND r.decided_at_ms = t.decided_at_ms AND r.nonce = t.nonce
                AND r.rewarded_at_ms <= t.decided_at_ms + COALESCE(old.window_ms, :window_ms)
        ) AS reward
    FROM (
        SELECT * FROM trials WHERE experiment_id = :id AND (decided_at_ms, nonce) > (:after_ms, :after_nonce)
        ORDER BY decided_at_ms, nonce LIMIT 5000
    ) t
    JOIN allocations a ON a.experiment_id = :id AND a.id = t.allocation_id
    LEFT JOIN recounts old ON old.experiment_id = :id AND old.metric = 0
        AND (t.decided_at_ms, t.nonce) > (old.after_ms, old.after_nonce)
    ORDER BY t.decided_at_ms, t.nonce
"""

# The places of some arrays in a ledger.
_SERVED, _OVERLAP, _CENTRE, _PERSONALISATION = 0, 6, 12, 13


def upgrade() -> None:
    _refuse_dependents()
    _unite_metrics("rewards")
    _unite_metrics("totals")
    _rename_weighing_columns()
    _name_fields_of_updates()
    _finish_refining()
    _complete_ledgers()
    _settle_public()


def _run(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _refuse_dependents() -> None:
    if dependents := _run(_DEPENDENTS[op.get_bind().dialect.name]).scalars().all():
        raise CommandError(
            "This upgrade turns the tables rewards, metric_rewards, totals and metric_totals into views, and"
            f" drops progress.refine_from_ms. These depend on them: {'; '.join(sorted(dependents))}. Nothing"
            " was changed. Save their definitions, drop them, start Whicharm again, and create them anew."
        )


def _unite_metrics(name: str) -> None:
    """Moves the rows of the tables NAME and metric_NAME into all_NAME, and leaves views in their place."""
    connection = op.get_bind()
    further = sa.Table(f"metric_{name}", sa.MetaData(), autoload_with=connection)
    united = further.to_metadata(further.metadata, name=f"all_{name}")
    united.primary_key.name = None
    for constraint in united.foreign_key_constraints:
        constraint.name = f"all_{name}_of_trials"
    united.dialect_kwargs["sqlite_with_rowid"] = name == "totals"
    united.create(connection)

    all_columns = ", ".join(further.columns.keys())
    main_columns = all_columns.replace("metric, ", "")
    _run(f"INSERT INTO all_{name} (metric, {main_columns}) SELECT 0, {main_columns} FROM {name}")
    _run(f"INSERT INTO all_{name} ({all_columns}) SELECT {all_columns} FROM metric_{name}")
    _set_rights(f"all_{name}", _rights(name) & _rights(f"metric_{name}"))
    _replace_by_view(name, f"SELECT {main_columns} FROM all_{name} WHERE metric = 0")
    _replace_by_view(f"metric_{name}", f"SELECT {all_columns} FROM all_{name} WHERE metric > 0")


def _replace_by_view(name: str, query: str) -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.drop_table(name)
        op.execute(f"CREATE VIEW {name} AS {query}")
        return
    reading = {right for right in _rights(name) if right.privilege == "SELECT"}
    # PostgreSQL ties a view to the table itself and not to its name, so users' views are defined again.
    views = _run(_OWN_VIEWS.format(table="to_regclass(:name)"), name=name).all()
    op.rename_table(name, f"replaced_{name}")
    op.execute(f"CREATE VIEW {name} AS {query}")
    _set_rights(name, reading)
    for view in views:
        _run_verbatim(view.statement)
    op.drop_table(f"replaced_{name}")


def _rights(name: str) -> set[Any]:
    return set(_run(_RIGHTS, name=name)) if op.get_bind().dialect.name == "postgresql" else set()


def _set_rights(name: str, rights: set[Any]) -> None:
    """Gives other roles exactly these rights to a new table or view, whatever the default privileges gave."""
    for role in {right.role for right in _rights(name)}:
        _run_verbatim(f"REVOKE ALL ON {name} FROM {role}")
    for right in rights:
        option = "WITH GRANT OPTION" if right.is_grantable else ""
        _run_verbatim(f"GRANT {right.privilege} {right.columns} ON {name} TO {right.role} {option}")


def _run_verbatim(statement: str) -> None:
    op.get_bind().exec_driver_sql(statement, execution_options={"no_parameters": True})


def _rename_weighing_columns() -> None:
    op.drop_index("progress_by_advice")
    op.alter_column("progress", "advise_after_ms", new_column_name="weigh_after_ms")
    op.alter_column("progress", "advise_at_ms", new_column_name="weigh_at_ms")
    op.create_index("progress_by_weighing", "progress", ["weigh_at_ms"])


def _values(table: str, column: str, key: list[str], where: str = "TRUE") -> Iterator[tuple[Any, Any]]:
    """Yields each row's key and its value in a column. Values can be large, so each has its own query."""
    is_row = " AND ".join(f"{name} = :{name}" for name in key)
    for row in _run(f"SELECT {', '.join(key)} FROM {table} WHERE {where}").mappings().all():
        yield row, _run(f"SELECT {column} FROM {table} WHERE {is_row}", **row).scalar_one()


def _set_value(table: str, column: str, key: Any, value: bytes | str | int) -> None:
    is_row = " AND ".join(f"{name} = :{name}" for name in key)
    _run(f"UPDATE {table} SET {column} = :value WHERE {is_row}", value=value, **key)


def _name_fields_of_updates() -> None:
    """Converts the waiting cohort updates, which were 8 doubles each. They keep their size."""
    for key, blob in _values("recent", "notes", ["experiment_id", "start"]):
        at_ms, packed, variant, trials, total, squares, delay_ms, kind = np.frombuffer(blob, "(8,)<f8").T
        metric = packed // 256**2
        updates = np.zeros(len(kind), _UPDATE)
        updates["decided_at_ms"] = at_ms
        updates["offer"] = packed // 256 % 256
        updates["stratum"] = packed % 256
        updates["variant"] = variant
        updates["first_metric"] = np.where(kind == _TRIALS, 0, metric)
        updates["last_metric"] = metric
        updates["arrival"] = np.select([kind == _COUNTED, kind == _LATE, kind == _REOPENED], [1, 2, 3])
        updates["delay_ms"] = delay_ms
        updates["trials"] = trials * (kind != _INVERSE)
        updates["total"] = total * (kind != _INVERSE)
        updates["squares"] = squares
        updates["inverse_trials"] = trials * (kind == _INVERSE)
        updates["inverse_total"] = total * (kind == _INVERSE)
        _set_value("recent", "notes", key, updates.tobytes())


def _finish_refining() -> None:
    """Replaces cohorts from schema 0001, which had no offers, by updates for the job `weigh` to fold in."""
    _run("DELETE FROM cohorts WHERE experiment_id IN (SELECT experiment_id FROM progress WHERE trials = 0)")
    unfinished = _run("SELECT experiment_id, shard FROM progress WHERE refine_from_ms IS NOT NULL").all()
    for experiment_id, shard in unfinished:
        _empty_main_cohorts(experiment_id)
        _queue_trials(experiment_id)
        _run("INSERT INTO job_requests VALUES (:id, 'weigh', :shard)", id=experiment_id, shard=shard)
    _run("DELETE FROM job_failures WHERE job = 'refine'")
    op.drop_index("progress_by_refining")
    op.drop_column("progress", "refine_from_ms")


def _empty_main_cohorts(experiment_id: int) -> None:
    """Takes the main metric's sums out of the cohorts and the waiting updates. The delays stay."""
    own = f"experiment_id = {experiment_id}"
    for key, blob in _values("cohorts", "sums", ["experiment_id", "metric"], f"{own} AND metric = 0"):
        *_, delays = msgpack.decode(blob)
        no_times, no_sums = _packed(np.zeros(0)), _packed(np.zeros((0, 3, 1, 1, 1)))
        _set_value("cohorts", "sums", key, msgpack.encode([no_times, no_times, no_sums, delays]))
    for key, blob in _values("recent", "notes", ["experiment_id", "start"], own):
        updates = np.frombuffer(blob, _UPDATE).copy()
        for name in ("total", "squares", "inverse_trials", "inverse_total"):
            updates[name][updates["first_metric"] == 0] = 0
        updates["first_metric"][updates["trials"] > 0] = 1
        _set_value("recent", "notes", key, updates.tobytes())


def _queue_trials(experiment_id: int) -> None:
    """Appends a cohort update for each trial, with its reward in the main metric."""
    query = "SELECT definition, offers, recent_bytes FROM experiments JOIN progress ON experiment_id = id"
    text, offers_text, start = _run(f"{query} WHERE id = :id", id=experiment_id).one()
    fields = json.decode(text)
    low, high = fields["reward_range"]  # higher is better: schema 0001 had no `direction`
    missing = fields["missing_reward"]
    offers = [int(word, 16) for word in offers_text.split()]
    room = max(1, min(4000 // ((len(fields["segments"]) + 1) * len(fields["variants"])), 32))
    values = {"id": experiment_id, "low": low, "high": high, "window_ms": 1000 * fields["window_seconds"]}
    after = {"after_ms": -1, "after_nonce": 0}
    while page := _run(_OUTCOMES, **values, **after).all():
        after = {"after_ms": page[-1].decided_at_ms, "after_nonce": page[-1].nonce}
        allocations = dict.fromkeys(row.probabilities for row in page)
        numbers = {allocation: _number_offer(allocation, offers, room) for allocation in allocations}
        earned = [missing if row.reward is None else min(max(row.reward, row.low), row.high) for row in page]
        updates = np.zeros(len(page), _UPDATE)
        updates["decided_at_ms"] = [row.decided_at_ms // 10 * 10 for row in page]
        updates["offer"] = [numbers[row.probabilities] for row in page]
        updates["stratum"] = [row.segment for row in page]
        updates["variant"] = [row.variant for row in page]
        updates["trials"] = 1
        updates["total"] = (np.array(earned) - missing) / (high - low)
        updates["squares"] = updates["total"] ** 2
        notes = updates.tobytes()
        _run("INSERT INTO recent VALUES (:id, :start, :notes)", id=experiment_id, start=start, notes=notes)
        start += len(notes)
    statement = "UPDATE progress SET offers = :offers, recent_bytes = :size WHERE experiment_id = :id"
    _run(statement, id=experiment_id, offers=" ".join(f"{bits:x}" for bits in offers), size=start)


def _number_offer(allocation: bytes, offers: list[int], room: int) -> int:
    """Returns the place of an allocation's offer in `offers`, or of the nearest if a new one has no room."""
    shares = np.frombuffer(allocation, "<f8")
    offered = np.repeat(shares >= 0, np.where(shares < 0, -shares, 1).astype(int))  # −n stands for n NaNs
    bits = int.from_bytes(np.packbits(offered, bitorder="little").tobytes(), "little")
    if bits not in offers and len(offers) < room:
        offers.append(bits)
    return min(range(len(offers)), key=lambda number: (offers[number] ^ bits).bit_count())


def _packed(array: NDArray[np.float64]) -> list[Any]:
    return [array.shape, array.astype("<f8").tobytes()]


def _complete_ledgers() -> None:
    """Gives every sequential test all 14 arrays. Schema 0001 had 12, and schemas before 0006 had 13."""
    for key, blob in _values("ledgers", "sums", ["experiment_id", "metric"]):
        arrays = msgpack.decode(blob)
        shape, served = arrays[_SERVED]
        if len(arrays) == _CENTRE:
            trials, successes, _ = np.frombuffer(served, "<f8").reshape(shape).sum(1).sum(-1)
            arrays.append(_centre(key, arrays[_OVERLAP], successes / max(trials, 1)))
        if len(arrays) == _PERSONALISATION:
            arrays.append(_packed(np.zeros((4, shape[-1]))))
            _set_value("ledgers", "sums", key, msgpack.encode(arrays))


def _centre(key: Any, overlap: list[Any], pooled_rate: float) -> list[Any]:
    """Returns a ledger's `centre`, its `overlap` times the pooled rate, and stores any slices of it."""

    def scaled(numbers: bytes) -> bytes:
        return bytes((np.frombuffer(numbers, "<f8") * pooled_rate).astype("<f8").tobytes())

    where = f"experiment_id = {key['experiment_id']} AND metric = {key['metric']} AND part = {_OVERLAP}"
    for piece, blob in _values("ledger_slices", "sums", ["experiment_id", "metric", "part", "start"], where):
        statement = f"INSERT INTO ledger_slices VALUES (:experiment_id, :metric, {_CENTRE}, :start, :sums)"
        _run(statement, **piece, sums=scaled(blob))
    shape, numbers = overlap
    return [shape, scaled(numbers)]


def _settle_public() -> None:
    """Makes `public` true where it was null or absent, as in schema 0001, since that let public keys in."""
    for key, text in _values("experiments", "definition", ["id", "shard"]):
        if (settled := _with_public(text, True)) != text:
            _set_value("experiments", "definition", key, settled)
            # A new version and revision make the writer publish the definition to Redis again.
            _set_value("experiments", "version", key, secrets.randbits(47))
            _set_value("shards", "revision", {"shard": key["shard"]}, str(secrets.randbits(47)))
    # The request that created the experiment left `public` out. Sent again, it now reads as false.
    for key, text in _values("experiments", "original", ["id"]):
        if (settled := _with_public(text, False)) != text:
            _set_value("experiments", "original", key, settled)


def _with_public(definition: str, default: bool) -> str:
    fields = json.decode(definition, type=dict[str, Raw])  # raw, so that payloads keep their bytes
    if json.decode(fields.get("public", b"null")) is not None:
        return definition
    return json.encode({**fields, "public": default}).decode()
