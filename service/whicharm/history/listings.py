"""A short row for each experiment, so that a list is searched and sorted without reading any definition."""

from typing import get_args

from sqlalchemy import Select, case, func, insert, select, update

from whicharm.history.database import Connection
from whicharm.history.scopes import within
from whicharm.history.tables import listings, progress
from whicharm.model.access import Scope
from whicharm.model.experiment import Experiment
from whicharm.model.searching import folded, search_text
from whicharm.model.states import State

_STATE_ORDER = case({state: place for place, state in enumerate(get_args(State))}, value=listings.c.state)


def add(connection: Connection, experiment: Experiment) -> None:
    connection.execute(insert(listings), {"experiment_id": experiment.id} | _row(experiment))


def replace(connection: Connection, experiment: Experiment) -> None:
    connection.execute(update(listings).filter_by(experiment_id=experiment.id), _row(experiment))


def write_rank(connection: Connection, experiment: Experiment, rank: int) -> None:
    connection.execute(update(listings).filter_by(experiment_id=experiment.id), {"rank": rank})


def _row(experiment: Experiment) -> dict[str, object]:
    definition = experiment.definition
    return {"name": definition.name, "state": definition.state, "search_text": search_text(definition)}


def matching(connection: Connection, scope: Scope, state: str, text: str) -> Select[int]:
    """Selects the ids in the scope and that state, with `text` in a name, description or tag.

    An empty `state` or `text` matches all.
    """
    query = select(listings.c.experiment_id).where(within(connection, listings.c.name, scope))
    if state:
        query = query.filter_by(state=state)
    return query.where(listings.c.search_text.contains(folded(text), autoescape=True)) if text else query


def count(connection: Connection, ids: Select[int]) -> int:
    return connection.execute(select(func.count()).select_from(ids.subquery())).scalar_one()


def ranked(connection: Connection, ids: Select[int], unranked: int, start: int, limit: int) -> dict[int, int]:
    """Returns the trials by id of a slice of `matching` experiments, ordered by rank, state and name."""
    name = listings.c.name
    order = func.coalesce(listings.c.rank, unranked), _STATE_ORDER, func.lower(name), name
    page = connection.scalars(ids.order_by(*order).offset(start).limit(limit)).all()
    query = select(progress.c.experiment_id, progress.c.trials).where(progress.c.experiment_id.in_(page))
    trials = dict(connection.execute(query).all())
    return {each: trials[each] for each in page}
