"""Stores the links between devices and accounts. Whoever changes them holds the lock of the links' shard."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import delete, exists, func, select

from whicharm.history import bulk, shards
from whicharm.history.bulk import with_any
from whicharm.history.database import Connection
from whicharm.history.tables import links, placeholders
from whicharm.model.experiment import LINK_SHARD
from whicharm.model.requests import MAX_DEVICES

_HOLDING = select(links).where(links.c.holds)
_IS_PERSON = ~exists().where(placeholders.c.user_id == links.c.user_id)


class Link(NamedTuple):
    """A row of the table `links`."""

    number: int
    user_id: str
    anonymous_id: str
    holds: bool


def add(connection: Connection, pairs: Sequence[tuple[str, str]], *, keep_refused: bool = False) -> bool:
    """Links each account to its device, in order. Returns whether all of these links now hold.

    An id stays an account or a device, whichever it first was. A device keeps its first account, unless that
    is a placeholder. With `keep_refused`, a link that these rules refuse is stored for erasures to follow.
    """
    ids = {each for pair in pairs for each in pair}
    as_device = list(map(Link._make, with_any(connection, select(links), links.c.anonymous_id, ids)))
    link_of = {each.anonymous_id: each for each in as_device if each.holds}
    known = {(each.user_id, each.anonymous_id) for each in as_device}
    crowded = _placeholders_among(connection, ids | {each.user_id for each in link_of.values()})
    counting = select(links.c.user_id, func.count()).where(links.c.holds).group_by(links.c.user_id)
    devices = defaultdict[str, int](
        int, map(tuple, with_any(connection, counting, links.c.user_id, ids - crowded))
    )
    last = number = shards.last_link(connection)
    new: dict[int, Link] = {}
    newly_crowded, all_hold = [], True
    for account, device in pairs:
        old = link_of.get(device)
        if old and old.user_id == account:
            continue
        is_free = old is None or (old.user_id in crowded and account not in crowded)
        holds = is_free and account not in link_of and not devices[device] and device not in crowded
        all_hold &= holds
        if holds or (keep_refused and (account, device) not in known):
            number += 1
            new[number] = Link(number, account, device, holds)
            known.add((account, device))
        if holds:
            if old and not new.pop(old.number, None):
                connection.execute(delete(links).filter_by(number=old.number))
            link_of[device] = new[number]
            devices[account] += 1
            if devices[account] > MAX_DEVICES and account not in crowded:
                crowded.add(account)
                newly_crowded.append((account,))
    if number > last:
        all_hold &= len(bulk.insert_new(connection, links, list(new.values()))) == len(new)
        bulk.insert_or_skip(connection, placeholders, newly_crowded)
        shards.move_link_cursor(connection, [LINK_SHARD], number)
    return all_hold


def remove(connection: Connection, user_ids: Sequence[str]) -> bool:
    """Deletes the ids' links. Returns whether one was a placeholder whose devices were not all among them."""
    connection.execute(delete(links).where(links.c.anonymous_id.in_(user_ids)))
    gone = delete(placeholders).where(placeholders.c.user_id.in_(user_ids)).returning(placeholders.c.user_id)
    crowded = set(connection.scalars(gone))
    accounts = connection.scalars(
        delete(links).where(links.c.user_id.in_(user_ids)).returning(links.c.user_id)
    )
    shards.note_erasure(connection, LINK_SHARD)
    return not crowded.isdisjoint(accounts)


def accounts_of(connection: Connection, user_ids: Collection[str]) -> dict[str, str]:
    """Returns the account of each id that is a linked device, placeholder or not."""
    query = select(links.c.anonymous_id, links.c.user_id).where(links.c.holds)
    return dict(map(tuple, with_any(connection, query, links.c.anonymous_id, user_ids)))


def people(connection: Connection, accounts: Collection[str]) -> dict[str, list[str]]:
    """Returns, for each account that is no placeholder, that account and then its devices in order."""
    found = {account: [account] for account in {*accounts} - _placeholders_among(connection, accounts)}
    for link in sorted(map(Link._make, with_any(connection, _HOLDING, links.c.user_id, found))):
        found[link.user_id].append(link.anonymous_id)
    return found


def ids_to_erase(connection: Connection, user_id: str) -> set[str]:
    """Returns the id, the accounts linked to it other than placeholders, and all their devices."""
    its_accounts = select(links.c.user_id).where(links.c.anonymous_id == user_id, _IS_PERSON)
    accounts = {user_id, *connection.scalars(its_accounts)}
    devices = with_any(connection, select(links.c.anonymous_id), links.c.user_id, accounts)
    return accounts | {device for (device,) in devices}


def knows_any(connection: Connection, user_ids: Sequence[str], through: int) -> bool:
    """Returns whether one of the ids is in a link numbered up to `through`."""
    earlier = select(links.c.number).where(links.c.number + 0 <= through).limit(1)
    return any(
        with_any(connection, earlier, side, user_ids) for side in (links.c.user_id, links.c.anonymous_id)
    )


def read_page(connection: Connection, after: int, size: int) -> list[Link]:
    """Returns, in order, up to `size` links that hold and are numbered past `after`."""
    query = _HOLDING.where(links.c.number > after).order_by(links.c.number).limit(size)
    return list(map(Link._make, connection.execute(query).all()))


def read_placeholders(connection: Connection) -> list[str]:
    return list(connection.scalars(select(placeholders.c.user_id)))


def count_ids(connection: Connection) -> int:
    """Returns how many devices, accounts and placeholders there are."""
    counts = (
        select(func.count()).where(links.c.holds),
        select(func.count(links.c.user_id.distinct())).where(links.c.holds, _IS_PERSON),
        select(func.count()).select_from(placeholders),
    )
    return sum(connection.execute(query).scalar_one() for query in counts)


def _placeholders_among(connection: Connection, user_ids: Collection[str]) -> set[str]:
    return {each for (each,) in with_any(connection, select(placeholders), placeholders.c.user_id, user_ids)}
