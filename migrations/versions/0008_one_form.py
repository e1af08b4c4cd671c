"""Gives each kind of stored data one form, so that the code need not know the older ones.

The formats are spelled out here, and not imported, since the package's own will go on changing.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from alembic.util import CommandError

revision = "0008"
down_revision = "0007"

# What a user has built on the tables and the column that are dropped, and would break or go with them.
_DEPENDENTS = {
    "sqlite": """
        SELECT 'trigger ' || name FROM sqlite_master
        WHERE type = 'trigger' AND tbl_name IN ('rewards', 'metric_rewards', 'totals', 'metric_totals')
    """,
    "postgresql": """
        SELECT DISTINCT replace(pg_describe_object(classid, objid, 0), 'rule _RETURN on ', '')
        FROM pg_depend LEFT JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE (
            refobjid = ANY ('{rewards, metric_rewards, totals, metric_totals}'::regclass[])
            OR (refobjid = 'progress'::regclass AND attname = 'refine_from_ms')
        ) AND (deptype = 'n' OR classid = ANY ('{pg_trigger, pg_policy, pg_publication_rel}'::regclass[]))
    """,
}
# The GRANT statements that give back each right to read a table, or one of its columns.
_GRANTS = """
    SELECT concat('GRANT SELECT ', columns, ' ON ', CAST(:name AS text), ' TO ',
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
        CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM (
        SELECT '' AS columns, coalesce(relacl, acldefault('r', relowner)) AS acl
        FROM pg_class WHERE oid = to_regclass(:name)
        UNION ALL
        SELECT '(' || attname || ')', attacl FROM pg_attribute WHERE attrelid = to_regclass(:name)
    ) AS lists, aclexplode(acl)
    WHERE privilege_type = 'SELECT'
"""


def upgrade() -> None:
    _refuse_dependents()
    _unite_metrics("rewards")
    _unite_metrics("totals")
    _rename_weighing_columns()


def _run(statement: str, **values: Any) -> sa.CursorResult[Any]:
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
    _replace_by_view(name, f"SELECT {main_columns} FROM all_{name} WHERE metric = 0")
    _replace_by_view(f"metric_{name}", f"SELECT {all_columns} FROM all_{name} WHERE metric > 0")


def _replace_by_view(name: str, query: str) -> None:
    has_roles = op.get_bind().dialect.name == "postgresql"
    grants = _run(_GRANTS, name=name).scalars().all() if has_roles else []
    op.drop_table(name)
    op.execute(f"CREATE VIEW {name} AS {query}")
    for grant in grants:
        op.execute(grant.replace(":", r"\:"))  # a colon in a role's name marks no parameter


def _rename_weighing_columns() -> None:
    op.drop_index("progress_by_advice")
    op.alter_column("progress", "advise_after_ms", new_column_name="weigh_after_ms")
    op.alter_column("progress", "advise_at_ms", new_column_name="weigh_at_ms")
    op.create_index("progress_by_weighing", "progress", ["weigh_at_ms"])
