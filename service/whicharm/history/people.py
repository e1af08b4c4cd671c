"""Brings trials in line with the links. The caller holds the locks of the experiments' shards.

A person's first trial, in the order of `links.people`, has their account's `user_id`. If a device started it,
it is *handed over*, and keeps that device's id as its `anonymous_id`. Pruned trials take part too.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import Table, bindparam, exists, select, update

from whicharm.history import bulk, links, tables
from whicharm.history.bulk import with_any
from whicharm.history.database import Connection
from whicharm.history.tables import crossings, sticky_users, trials
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Trial

_KEY = trials.primary_key.columns.keys()
_ANY_PRUNED = select(sticky_users.c.nonce).limit(1)


class _PrunedTrial(Trial):
    """A row of the table `sticky_users`."""


_ROW_TYPES = {trials: Trial, sticky_users: _PrunedTrial}
_SET_IDS = {
    row_type: update(table).where(*(table.c[name] == bindparam(f"its_{name}") for name in _KEY))
    for table, row_type in _ROW_TYPES.items()
}


def make_way(connection: Connection, new: Sequence[Trial]) -> set[str]:
    """Readies SQL for new trials, and returns the accounts to `settle` once those are inserted.

    Their people's trials are handed back meanwhile, so that SQL refuses just an id's own second trial.
    """
    ids, experiment_ids = {each.user_id for each in new if each.user_id}, {each.experiment_id for each in new}
    account_of = links.accounts_of(connection, ids)
    handed = [each for each in _trials_of(connection, experiment_ids, ids, account_of) if each.anonymous_id]
    _set_ids(connection, [(each, each.holder) for each in handed])
    return {*account_of.values(), *(each.user_id for each in handed if each.user_id)}


def accounts_to_settle(connection: Connection, after: int, through: int) -> set[str]:
    """Returns the accounts of the links with these numbers, where the device has a trial."""
    link = tables.links.c
    new = select(link.user_id).where(link.number > after, link.number <= through, link.holds)
    has_trial = (
        exists().where(column == link.anonymous_id)
        for table in _tables_in_use(connection)
        for column in table.c["user_id", "anonymous_id"]
    )
    return {account for condition in has_trial for account in connection.scalars(new.where(condition))}


def settle(
    connection: Connection, experiment_ids: Collection[int], accounts: Collection[str]
) -> Counter[int]:
    """Hands the people's trials over. Returns how many are newly seen with two variants, by experiment."""
    places = {
        each: (account, place)
        for account, ids in links.people(connection, accounts).items()
        for place, each in enumerate(ids)
    }
    by_person: defaultdict[tuple[int, str], dict[int, Trial]] = defaultdict(dict)
    owners: list[tuple[Trial, str | None]] = []
    for trial in _trials_of(connection, experiment_ids, places, places):
        if trial.holder in places:
            account, place = places[trial.holder]
            by_person[trial.experiment_id, account][place] = trial
        else:  # its device is being erased
            owners.append((trial, trial.holder))
    firsts, crossed = [], []
    for (_, account), by_place in by_person.items():
        first, *others = own = [by_place[place] for place in sorted(by_place)]
        firsts.append((first, account))
        owners += [(each, each.holder) for each in others]
        crossed += [own] if any(each.variant != first.variant for each in others) else []
    _set_ids(connection, [*owners, *firsts])  # in this order, since an id may have only one trial
    return _add_crossings(connection, crossed)


def trial_of(connection: Connection, experiment: Experiment, user_id: str) -> Trial | None:
    """Returns the trial that an id is served: its own, or else its person's first."""
    account = links.accounts_of(connection, [user_id]).get(user_id, user_id)
    ids = [user_id, *links.people(connection, [account]).get(account, ())]
    by_holder = {each.holder: each for each in _trials_of(connection, [experiment.id], ids, ids)}
    return next((by_holder[each] for each in ids if each in by_holder), None)


def _tables_in_use(connection: Connection) -> list[Table]:
    return [trials, sticky_users] if connection.execute(_ANY_PRUNED).first() else [trials]


def _trials_of(
    connection: Connection,
    experiment_ids: Collection[int],
    user_ids: Collection[str],
    devices: Collection[str],
) -> set[Trial]:
    found: set[Trial] = set()
    for table in _tables_in_use(connection):
        # Adding 0 stops SQLite from reading whole experiments, or trying each id in each of them.
        query = select(table).where((table.c.experiment_id + 0).in_(experiment_ids))
        for column, ids in ((table.c.user_id, user_ids), (table.c.anonymous_id, devices)):
            found.update(map(_ROW_TYPES[table]._make, with_any(connection, query, column, ids)))
    return found


def _set_ids(connection: Connection, owners: list[tuple[Trial, str | None]]) -> None:
    """Gives each trial that `user_id`."""
    for row_type, statement in _SET_IDS.items():
        rows = [
            {f"its_{name}": getattr(trial, name) for name in _KEY}
            | {"user_id": owner, "anonymous_id": None if owner == trial.holder else trial.holder}
            for trial, owner in owners
            if type(trial) is row_type and trial.user_id != owner
        ]
        if rows:
            connection.execute(statement, rows)


def _add_crossings(connection: Connection, crossed: list[list[Trial]]) -> Counter[int]:
    """Takes each person's trials in one experiment, and marks one of them unless one is marked already."""
    times_ms = {trial.decided_at_ms for own in crossed for trial in own}
    query = select(crossings).where(crossings.c.experiment_id.in_({own[0].experiment_id for own in crossed}))
    marked = set(map(tuple, with_any(connection, query, crossings.c.decided_at_ms, times_ms)))
    keys = ([(each.experiment_id, *each.position) for each in own] for own in crossed)
    new = [own[0] for own in keys if marked.isdisjoint(own)]
    bulk.insert_or_skip(connection, crossings, new)
    return Counter(experiment_id for experiment_id, _, _ in new)
