"""The list of experiments, with those that need attention first."""

import heapq
import threading
from typing import NamedTuple, get_args

from cachetools import LRUCache

from whicharm.history import experiments
from whicharm.history.database import Connection
from whicharm.history.experiments import Entry
from whicharm.model.access import Scope
from whicharm.model.definition import Definition
from whicharm.model.states import State
from whicharm.reports.recommendation import Recommendation
from whicharm.reports.report import Results
from whicharm.reports.verdict import Verdict, describe_verdict

EXPERIMENTS_A_PAGE = 25
# A rank needs a recommendation, which takes milliseconds. So only the busiest are ranked, and it is cached.
RANKED = 100
_RANK_LASTS_MS = 60_000
_URGENT = ("fix_setup", "ship", "safe_to_ship")
_CALM = len(_URGENT) + 1


class ExperimentSummary(NamedTuple):
    definition: Definition
    trials: int
    verdict: Verdict
    recommendation: Recommendation
    is_healthy: bool
    has_guardrail_stop: bool  # in an experiment that is still live
    has_overruled_guardrail: bool  # likewise: a variant that was caught is enabled
    is_winner_held: bool  # the verdict has a winner, which may not be shipped

    @property
    def is_stalled(self) -> bool:
        """Whether the experiment is running or paused with only one variant enabled."""
        return _is_live(self.definition.state) and self.recommendation.action == "none"

    @property
    def rank(self) -> int:
        """The sort key, lowest first: experiments that need action, those with a warning, then the rest."""
        if self.recommendation.action in _URGENT:
            return _URGENT.index(self.recommendation.action)
        has_failed = _is_live(self.definition.state) and not self.is_healthy
        return _CALM - (
            has_failed or self.is_stalled or self.has_guardrail_stop or self.has_overruled_guardrail
        )


class OverviewPage(NamedTuple):
    rows: list[ExperimentSummary]
    number: int  # from 1
    pages: int
    is_all_ranked: bool


class Overview:
    def __init__(self) -> None:
        self._ranks, self._lock = LRUCache[tuple[int, int, int], int](10 * RANKED), threading.Lock()

    def page(
        self, connection: Connection, scope: Scope, state: str, text: str, number: int, now_ms: int
    ) -> OverviewPage:
        """Returns page `number` (from 1, capped at the last), ordered by rank, then state, then name.

        It lists the experiments in `state` whose name contains `text`. An empty string matches all.
        Only the RANKED busiest live experiments can move to an earlier page by their rank.
        """
        entries, states = experiments.entries(connection, scope, state, text), get_args(State)
        live = [each for each in entries if each.trials and _is_live(each.state)]
        busiest = heapq.nlargest(RANKED, live, key=lambda each: (each.trials, each.id))
        ranks = {
            each.id: self._rank(connection, each, now_ms)
            for each in busiest
            if len(entries) > EXPERIMENTS_A_PAGE
        }
        entries.sort(
            key=lambda each: (
                ranks.get(each.id, _CALM),
                states.index(each.state),
                each.name.lower(),
                each.name,
            )
        )
        pages = max(1, -(-len(entries) // EXPERIMENTS_A_PAGE))
        number = min(number, pages)
        shown = entries[(number - 1) * EXPERIMENTS_A_PAGE :][:EXPERIMENTS_A_PAGE]
        rows = sorted((_summary(connection, each, now_ms) for each in shown), key=lambda row: row.rank)
        return OverviewPage(rows, number, pages, len(live) <= RANKED)

    def _rank(self, connection: Connection, entry: Entry, now_ms: int) -> int:
        # Adding the id staggers the expiry times, so that the ranks are not all renewed by one request.
        key = entry.id, entry.version, (now_ms + entry.id) // _RANK_LASTS_MS
        with self._lock:
            rank = self._ranks.get(key)
        if rank is None:
            rank = _summary(connection, entry, now_ms).rank
            with self._lock:
                self._ranks[key] = rank
        return rank


def _is_live(state: State) -> bool:
    return state in ("running", "paused")


def _summary(connection: Connection, entry: Entry, now_ms: int) -> ExperimentSummary:
    experiment = experiments.get(connection, entry.id)
    results = Results(connection, experiment, now_ms)
    recommendation, enabled = results.recommendation(), experiment.roster.enabled
    verdict = describe_verdict(results.main, recommendation.message)
    guardrails = results.shipping.guardrails if _is_live(experiment.definition.state) else []
    return ExperimentSummary(
        experiment.definition,
        results.progress.trials,
        verdict,
        recommendation,
        is_healthy=all(check.ok for check in results.health()),
        has_guardrail_stop=any(each.stopped[~enabled].any() for each in guardrails),
        has_overruled_guardrail=any(each.stopped[enabled].any() for each in guardrails),
        is_winner_held=bool(verdict.winner and results.shipping.hold(results.main.leader)),
    )
