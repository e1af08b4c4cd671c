"""The list of experiments, with those that need attention first."""

from typing import NamedTuple

from whicharm.history import experiments, listings
from whicharm.history.database import Connection
from whicharm.model.access import Scope
from whicharm.model.experiment import Experiment
from whicharm.reports.recap import CALM_RANK, Recap, describe_recap, stored_recaps
from whicharm.reports.report import Results

EXPERIMENTS_A_PAGE = 25


class OverviewRow(NamedTuple):
    experiment: Experiment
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
    matching = listings.matching(connection, scope, state, text)
    pages = max(1, -(-listings.count(connection, matching) // EXPERIMENTS_A_PAGE))
    number = min(number, pages)
    start = (number - 1) * EXPERIMENTS_A_PAGE
    shown = listings.ranked(connection, matching, CALM_RANK, start, EXPERIMENTS_A_PAGE)
    by_id = {each.id: each for each in experiments.with_ids(connection, list(shown))}
    stored, rows = stored_recaps(connection, by_id, now_ms), []
    for experiment_id, trials in shown.items():
        experiment = by_id[experiment_id]
        recap = stored.get(experiment_id) or describe_recap(Results(connection, experiment, now_ms))
        rows.append(OverviewRow(experiment, trials, recap))
    return OverviewPage(sorted(rows, key=lambda row: row.recap.rank), number, pages)
