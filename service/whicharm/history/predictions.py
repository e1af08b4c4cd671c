"""For experiments with attributes: stores each trial's prediction, and each metric's predictor."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import msgpack
from sqlalchemy import delete, insert, select, tuple_, update

from whicharm.history import bulk
from whicharm.history.contexts import attributes_in
from whicharm.history.database import Condition, Connection
from whicharm.history.tables import contexts, predictions, predictors, rewards, trials
from whicharm.history.trials import START, at_positions, count_rows, in_order, page_after, same_decision
from whicharm.learners.context.observations import Contexts
from whicharm.learners.prediction import RECENT_REWARDS, Predictor
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position

# A deferred decision has a context before it is a trial.
_IS_TRIAL = select(trials.c.nonce).where(same_decision(trials, contexts)).scalar_subquery().is_not(None)


class Attributed(NamedTuple):
    """Some trials in order, with their attributes."""

    positions: list[Position]
    contexts: Contexts


class Stored(NamedTuple):
    """A metric's predictor, and where it stands."""

    predictor: Predictor
    after: Position = START  # the last trial that it passed
    widened_at_ms: int = 0  # when the experiment last gained an attribute


def read_predictor(connection: Connection, experiment: Experiment, metric: Metric) -> Stored:
    query = select(predictors).filter_by(experiment_id=experiment.id, metric=metric.position)
    if (row := connection.execute(query).first()) is None:
        return Stored(Predictor())
    predictor = msgpack.decode(row.model, type=Predictor) if row.model else Predictor(trials=row.trials)
    return Stored(predictor, (row.after_ms, row.after_nonce), row.widened_at_ms)


def write_predictor(connection: Connection, experiment: Experiment, metric: Metric, stored: Stored) -> None:
    connection.execute(delete(predictors).filter_by(experiment_id=experiment.id, metric=metric.position))
    predictor, after, widened_at_ms = stored
    row = experiment.id, metric.position, *after, widened_at_ms, predictor.trials, msgpack.encode(predictor)
    connection.execute(insert(predictors).values(row))


def drop_models_if_changed(connection: Connection, old: Experiment, new: Experiment, now_ms: int) -> None:
    """Drops the models if the attributes differ. After a new one, they are fitted as often as at first."""
    if old.attributes != new.attributes:
        anew = {"trials": 0, "widened_at_ms": now_ms} if set(new.attributes) - set(old.attributes) else {}
        connection.execute(update(predictors).filter_by(experiment_id=new.id).values(model=None, **anew))


def add(
    connection: Connection,
    experiment: Experiment,
    metric: Metric,
    predicted: Iterable[tuple[Position, float]],
    compared_at_ms: int,
) -> None:
    """Stores predictions, for the ages that their trials reach after that time. A trial keeps its first."""
    rows = [
        (experiment.id, metric.position, at_ms, nonce, value, max(compared_at_ms - at_ms, 0))
        for (at_ms, nonce), value in predicted
    ]
    bulk.insert_new(connection, predictions, rows)


def recent_delays_ms(connection: Connection, experiment: Experiment, metric: Metric) -> list[int]:
    """Returns how long the rewards of the metric's latest rewarded trials took."""
    query = select(rewards.c.rewarded_at_ms - rewards.c.decided_at_ms)
    query = query.where(rewards.c.experiment_id == experiment.id, rewards.c.metric == metric.position)
    return list(connection.scalars(query.order_by(rewards.c.decided_at_ms.desc()).limit(RECENT_REWARDS)))


def nth_context(
    connection: Connection, experiment: Experiment, after: Position, through: Position, count: int
) -> Position | None:
    """Returns the position of the `count`-th context past `after`, or None if fewer precede `through`."""
    wanted = (contexts.c.experiment_id == experiment.id) & (contexts.c.decided_at_ms <= through[0])
    return page_after(connection, contexts, wanted, after, count - 1)[1]


def start_of_latest(
    connection: Connection, experiment: Experiment, through: Position, count: int
) -> Position:
    """Returns the position after which the last `count` stored contexts up to `through` lie."""
    order = in_order(contexts)
    query = select(*order).filter_by(experiment_id=experiment.id).where(tuple_(*order) <= through)
    query = query.order_by(*(column.desc() for column in order)).offset(count).limit(1)
    row = connection.execute(query).first()
    return (row.decided_at_ms, row.nonce) if row else START


def count_between(connection: Connection, experiment: Experiment, after: Position, through: Position) -> int:
    return count_rows(connection, experiment, contexts, _between(after, through))


def read_between(
    connection: Connection, experiment: Experiment, after: Position, through: Position
) -> Attributed:
    return _read(connection, experiment, _between(after, through))


def read_at(connection: Connection, experiment: Experiment, positions: Collection[Position]) -> Attributed:
    return _read(connection, experiment, *at_positions(contexts, positions))


def _between(after: Position, through: Position) -> Condition:
    position = tuple_(*in_order(contexts))
    return contexts.c.decided_at_ms.between(after[0], through[0]) & (position > after) & (position <= through)


def _read(connection: Connection, experiment: Experiment, *pages: Condition) -> Attributed:
    order = in_order(contexts)
    query = select(*order, contexts.c.context).filter_by(experiment_id=experiment.id).order_by(*order)
    query = query.where(contexts.c.context.is_not(None), _IS_TRIAL)
    rows = [row for wanted in pages for row in connection.execute(query.where(wanted)).all()]
    return Attributed([row[:2] for row in rows], attributes_in(experiment, [row[2] for row in rows]))
