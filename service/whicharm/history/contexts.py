"""Stores each decision's attributes and, with features, its allocation and the context model."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Select, delete, exists, func, null, select, tuple_, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.jobs import has_ended
from whicharm.history.tables import contexts, experiments, models, progress, trials, unheld_contexts
from whicharm.history.trials import at_positions, in_order, same_decision
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.context.observations import Contexts
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.requests import Value
from whicharm.model.trial import Position

END: Position = (2**63 - 1, 0)  # after every trial
_decode_context = msgspec.json.Decoder(dict[str, Value]).decode
_decode_contexts = msgspec.json.Decoder(list[dict[str, Value]]).decode


class Context(NamedTuple):
    """A row of the table `contexts`."""

    experiment_id: int
    decided_at_ms: int
    nonce: int
    context: str | None
    probabilities: bytes


class Described(NamedTuple):
    """A trial, with its context as JSON."""

    decided_at_ms: int
    nonce: int
    variant: int
    allocation_id: int
    context: str

    def values(self) -> dict[str, Value]:
        return _decode_context(self.context)


class Refit(NamedTuple):
    """An experiment whose model is out of date."""

    experiment_id: int
    attempt: int
    erasures: int
    inputs: str


def add(connection: Connection, rows: Sequence[Context]) -> None:
    bulk.insert_new(connection, contexts, rows)


def remove(connection: Connection, experiment: Experiment, positions: Collection[Position]) -> None:
    for wanted in at_positions(contexts, positions):
        connection.execute(delete(contexts).where(contexts.c.experiment_id == experiment.id, wanted))


def attributes_in(experiment: Experiment, texts: Sequence[str | None]) -> Contexts:
    """Decodes stored contexts. One that was erased, or never stored, has every attribute missing."""
    names, decoded = (
        experiment.attributes,
        _decode_contexts(f"[{','.join([text or '{}' for text in texts])}]"),
    )
    return Contexts.of([tuple(map(each.get, names)) for each in decoded], len(names))


def add_unheld(connection: Connection, experiment: Experiment, positions: Collection[Position]) -> None:
    """Notes deferred decisions that no user holds, so that their contexts are found when they expire."""
    bulk.insert_or_skip(connection, unheld_contexts, [(experiment.id, *position) for position in positions])


def sweep_unheld(connection: Connection, experiment: Experiment, through_ms: int, limit: int) -> int | None:
    """Deletes the contexts of the oldest unheld decisions up to `through_ms`, unless they were exposed.

    Returns the time of the first one that is left, if any.
    """
    own, order = unheld_contexts.c.experiment_id == experiment.id, in_order(unheld_contexts)
    query = select(*order, exists().where(same_decision(trials, unheld_contexts))).order_by(*order)
    if rows := connection.execute(query.where(own, order[0] <= through_ms).limit(limit)).all():
        remove(connection, experiment, [(at_ms, nonce) for at_ms, nonce, is_trial in rows if not is_trial])
        connection.execute(delete(unheld_contexts).where(own, tuple_(*order) <= tuple(rows[-1][:2])))
    first_ms: int | None = connection.scalar(select(func.min(order[0])).where(own))
    return first_ms


def latest(
    connection: Connection, experiment: Experiment, last_ms: int, limit: int
) -> list[tuple[int, dict[str, Value] | None]]:
    """Returns the time and context of the last `limit` decisions up to `last_ms`, the latest first."""
    time_ms, nonce = in_order(contexts)
    query = select(time_ms, contexts.c.context).filter_by(experiment_id=experiment.id)
    query = query.where(time_ms <= last_ms).order_by(time_ms.desc(), nonce.desc()).limit(limit)
    return [(at_ms, _decode_context(text) if text else None) for at_ms, text in connection.execute(query)]


def _rows(experiment: Experiment, with_values: bool) -> Select[*tuple[Any, ...]]:
    """Selects an experiment's rows. `with_values` includes the column `context`, which can be kilobytes."""
    columns = (null() if column.name == "context" and not with_values else column for column in contexts.c)
    return select(*columns).where(contexts.c.experiment_id == experiment.id)


def at(
    connection: Connection, experiment: Experiment, positions: Collection[Position]
) -> dict[Position, Context]:
    """Returns the rows of the decisions at these positions, with `context` left as None."""
    query = _rows(experiment, with_values=False)
    pages = (connection.execute(query.where(wanted)) for wanted in at_positions(contexts, positions))
    return {row[1:3]: Context._make(row) for page in pages for row in page}


def between(
    connection: Connection, experiment: Experiment, first_ms: int, last_ms: int, with_values: bool = True
) -> dict[Position, Context]:
    query = _rows(experiment, with_values)
    rows = connection.execute(query.where(contexts.c.decided_at_ms.between(first_ms, last_ms))).all()
    return {row[1:3]: Context._make(row) for row in rows}


def read_back(
    connection: Connection, experiment: Experiment, limit: int, before: Position = END
) -> list[Described]:
    """Returns the last `limit` trials before `before` that were decided by features, the latest first."""
    order = in_order(trials)
    # Trials from when there were only attributes would make a new feature seem to be left out.
    by_features = contexts.c.probabilities != b""
    # A lookup, since PostgreSQL expects few rows from a join, and then reads and sorts the whole history.
    context = select(contexts.c.context).where(same_decision(contexts, trials), by_features).scalar_subquery()
    query = select(*order, trials.c.variant, trials.c.allocation_id, context).where(
        trials.c.experiment_id == experiment.id, tuple_(*order) < before, context.is_not(None)
    )
    rows = connection.execute(query.order_by(*(column.desc() for column in order)).limit(limit))
    return list(map(Described._make, rows.all()))


def start_model(connection: Connection, experiment: Experiment) -> None:
    """Makes the experiment's context model due to be fitted, if the experiment has features."""
    if experiment.definition.learner == "context":
        bulk.insert_or_skip(connection, models, [(experiment.id, 0, 0, 0, 0, 0, "", None)])
        connection.execute(
            update(models).filter_by(experiment_id=experiment.id).values(due_trials=0, inputs="")
        )


def refits_due(connection: Connection, now_ms: int, stale_ms: int) -> list[Refit]:
    """Returns the models to refit, least recently fitted first. Skips each until its `rests_until_ms`.

    A model is due if its inputs have changed, and either its experiment has reached `due_trials` or it was
    last fitted before the time `stale_ms`.
    """
    inputs = experiments.c.version, progress.c.trials, progress.c.matured, progress.c.reward_statuses
    query = select(models.c.experiment_id, models.c.attempt, models.c.inputs, models.c.erasures, *inputs)
    query = query.where(
        progress.c.experiment_id == models.c.experiment_id,
        experiments.c.id == models.c.experiment_id,
        progress.c.trials > 0,
        has_ended(models.c.rests_until_ms, now_ms),
        (progress.c.trials >= models.c.due_trials) | has_ended(models.c.fitted_at_ms, stale_ms),
    )
    rows = connection.execute(query.order_by(models.c.fitted_at_ms))
    return [Refit(key, attempt, now[0], str(now)) for key, attempt, then, *now in rows if str(now) != then]


def claim(connection: Connection, refit: Refit, until_ms: int) -> bool:
    """Reserves a refit for this node until `until_ms`. Returns False if another node has reserved it."""
    unclaimed = update(models).filter_by(experiment_id=refit.experiment_id, attempt=refit.attempt)
    return bool(connection.execute(unclaimed.values(attempt=new_token(), rests_until_ms=until_ms)).rowcount)


def write_model(connection: Connection, refit: Refit, model: FittedModel | None, **schedule: int) -> None:
    """Stores a fitted model. `schedule` has the columns `fitted_at_ms`, `rests_until_ms` and `due_trials`."""
    values = {"inputs": refit.inputs, "model": model and msgspec.msgpack.encode(model), **schedule}
    connection.execute(update(models).filter_by(experiment_id=refit.experiment_id).values(values))


def last_fit_ms(connection: Connection, experiment: Experiment) -> int:
    return connection.scalar(select(models.c.fitted_at_ms).filter_by(experiment_id=experiment.id)) or 0


def read_model(connection: Connection, experiment: Experiment) -> FittedModel | None:
    stored = connection.scalar(select(models.c.model).filter_by(experiment_id=experiment.id))
    return None if stored is None else msgspec.msgpack.decode(stored, type=FittedModel)
