"""The list of experiments, with those that need attention first."""

from typing import NamedTuple, get_args

from whicharm.history import experiments
from whicharm.history.database import Connection
from whicharm.model.access import Scope
from whicharm.model.definition import Definition
from whicharm.model.states import State
from whicharm.reports.recap import CALM_RANK, Recap, describe_recap, stored_recaps
from whicharm.reports.report import Results

EXPERIMENTS_A_PAGE = 25


class OverviewRow(NamedTuple):
    definition: Definition
    trials: int
    recap: Recap


class OverviewPage(NamedTuple):
    rows: list[OverviewRow]
    number: int  # from 1
    pages: int


def overview_page(
    connection: Connection, scope: Scope, state: str, text: str, number: int, now_ms: int
) -> OverviewPage:
    """Returns page `number` (from 1, capped at the last), ordered by rank, then state, then name.

    It lists the experiments in `state` with `text` in a name, description or tag. Empty strings match all.
    """
    entries, states = experiments.entries(connection, scope, state, text), get_args(State)
    entries.sort(
        key=lambda each: (
            CALM_RANK if each.rank is None else each.rank,
            states.index(each.state),
            each.name.lower(),
            each.name,
        )
    )
    pages = max(1, -(-len(entries) // EXPERIMENTS_A_PAGE))
    number = min(number, pages)
    shown = entries[(number - 1) * EXPERIMENTS_A_PAGE :][:EXPERIMENTS_A_PAGE]
    by_id = {each.id: each for each in experiments.with_ids(connection, [each.id for each in shown])}
    stored, rows = stored_recaps(connection, by_id, now_ms), []
    for entry in shown:
        recap = stored.get(entry.id) or describe_recap(Results(connection, by_id[entry.id], now_ms))
        rows.append(OverviewRow(by_id[entry.id].definition, entry.trials, recap))
    return OverviewPage(sorted(rows, key=lambda row: row.recap.rank), number, pages)
