"""The log of changes to experiments and keys, and of erasures. It is kept for good, so it has no user id."""

from collections.abc import Mapping
from datetime import datetime
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict
from sqlalchemy import bindparam, delete, func, insert, or_, select

from whicharm.history.database import Condition, Connection
from whicharm.history.scopes import within
from whicharm.history.tables import changes, last_changes
from whicharm.model import amendments
from whicharm.model.access import Caller, Scope
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.validation import means
from whicharm.problems import invalid

Action = Literal["created", "updated", "deleted", "key_created", "key_revoked", "user_erased"]

_PAGE_BYTES = 16 * 1024 * 1024
# The fields of a definition that bear on the variants' shares, or on who shares in them. A guardrail puts a
# floor under the control.
_SPLIT_FIELDS = ("variants", "policy", "min_share", "goal", "metrics", "control", "features", "audience")
_MOST_SPLIT_CHANGES = 100
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Author(NamedTuple):
    """Who made a change: a caller, or the service itself. The service gives a reason for what it does."""

    caller: Caller | None = None
    reason: str | None = None


class Change(Struct):
    at: datetime
    actor: Annotated[str | None, means("The name of the key. Null if the service acted by itself.")]
    experiment: Annotated[str | None, means("Its name. Null for a key or an erasure.")]
    action: Action
    before: Annotated[dict[str, Raw], means("The changed fields as they were; all that was deleted.")]
    after: Annotated[
        dict[str, Raw],
        means(
            "The changed fields as they became; all that was created. `variants` and `metrics` list only"
            " those that changed, and `overrides` is their number."
        ),
    ]
    key_fingerprint: Annotated[str | None, means("Tells apart keys that have had the same name.")]
    reason: Annotated[str | None, means("Why the service made the change.")]


class Log(Struct):
    changes: list[Change]
    next: Annotated[str | None, means("The `cursor` for the next page; null on the last.")]


def log(
    connection: Connection,
    action: Action,
    at_ms: int,
    author: Author,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
    experiment: Experiment | None = None,
) -> None:
    row = {
        "token": new_token(),
        "at_ms": at_ms,
        "actor": author.caller and author.caller.name,
        "key_fingerprint": author.caller and author.caller.fingerprint,
        "reason": author.reason,
        "experiment_id": experiment and experiment.id,
        "experiment": experiment and experiment.name,
        "action": action,
        "fields_before": _without_user_ids(before or {}),
        "fields": _without_user_ids(after or {}),
    }
    connection.execute(insert(changes), row)


def log_creation(connection: Connection, experiment: Experiment, author: Author) -> None:
    fields = asdict(experiment.definition)
    log(connection, "created", experiment.state_since_ms, author, after=fields, experiment=experiment)


def log_update(connection: Connection, old: Experiment, new: Experiment, at_ms: int, author: Author) -> None:
    after = amendments.differences(old.definition, new.definition)
    before = {field: getattr(old.definition, field) for field in after}
    for field in before.keys() & {"variants", "metrics"}:
        now = {item.name: item for item in getattr(new.definition, field)}
        before[field] = [item for item in before[field] if item != now.get(item.name)]
    log(connection, "updated", at_ms, author, before, after, new)
    connection.execute(
        delete(last_changes).filter_by(experiment_id=new.id).where(last_changes.c.field.in_(after))
    )
    if after:
        connection.execute(insert(last_changes).values([(new.id, field, at_ms) for field in after]))


def log_deletion(connection: Connection, experiment: Experiment, at_ms: int, author: Author) -> None:
    log(connection, "deleted", at_ms, author, before=asdict(experiment.definition), experiment=experiment)


def _without_user_ids(fields: Mapping[str, Any]) -> str:
    counted = {"overrides": len(fields["overrides"])} if "overrides" in fields else {}
    return msgspec.json.encode({**fields, **counted}).decode()


def latest(connection: Connection, scope: Scope, name: str, cursor: str, limit: int) -> Log:
    """Returns a page of the scope's changes, the latest first. With a `name`, only those under that name."""
    wanted = within(connection, changes.c.experiment, scope)
    if name:
        wanted &= changes.c.experiment == name
    return _page(connection, wanted, cursor, limit, is_latest_first=True)


def of_experiment(
    connection: Connection, experiment: Experiment, cursor: str, limit: int, is_latest_first: bool = False
) -> Log:
    """Returns a page of its changes. Those of an earlier experiment with the same name are left out."""
    return _page(connection, changes.c.experiment_id == experiment.id, cursor, limit, is_latest_first)


def _page(connection: Connection, wanted: Condition, cursor: str, limit: int, is_latest_first: bool) -> Log:
    """The cursor is a row's token, since ids would tell a scoped key how much happens outside its scope."""
    if cursor:
        last = connection.scalar(select(changes.c.id).where(wanted, changes.c.token == int(cursor)))
        if last is None:
            raise invalid("cursor", "must be the `next` of an earlier page.")
        wanted &= changes.c.id < last if is_latest_first else changes.c.id > last
    order = changes.c.id.desc() if is_latest_first else changes.c.id.asc()
    size = func.length(changes.c.fields) + func.length(changes.c.fields_before)
    sizes = connection.scalars(select(size).where(wanted).order_by(order).limit(limit + 1)).all()
    fitting = max(1, sum(total <= _PAGE_BYTES for total in accumulate(sizes[:limit])))
    rows = connection.execute(select(changes).where(wanted).order_by(order).limit(fitting)).all()
    listed = [
        Change(
            to_datetime(row.at_ms),
            row.actor,
            row.experiment,
            row.action,
            _read_fields(row.fields_before),
            _read_fields(row.fields),
            row.key_fingerprint,
            row.reason,
        )
        for row in rows
    ]
    return Log(listed, str(rows[-1].token) if len(sizes) > fitting else None)


_LAST_CHANGE = select(last_changes.c.at_ms).filter_by(experiment_id=bindparam("id"), field=bindparam("field"))


def last_change_ms(connection: Connection, experiment: Experiment, field: str, since_ms: int) -> int:
    """Returns when that field of the definition last changed, or `since_ms` if that is later."""
    return max(connection.scalar(_LAST_CHANGE, {"id": experiment.id, "field": field}) or 0, since_ms)


def split_changes_ms(connection: Connection, experiment: Experiment) -> list[int]:
    """Returns, in order, the times of the latest changes that may have moved traffic between variants."""
    moves_traffic = or_(*(changes.c.fields.contains(f'"{field}":') for field in _SPLIT_FIELDS))
    query = select(changes.c.at_ms).filter_by(experiment_id=experiment.id, action="updated")
    query = query.where(moves_traffic).order_by(changes.c.id.desc()).limit(_MOST_SPLIT_CHANGES)
    return sorted(connection.scalars(query))
