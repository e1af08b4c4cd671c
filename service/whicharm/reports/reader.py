"""The read-only queries on the history that the HTTP routes and the commands share."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import asdict

from whicharm.history import changes, dead_letters, experiments, jobs, outbox, progress, totals, trials
from whicharm.history.changes import Change, Log
from whicharm.history.database import Database
from whicharm.history.totals import Curve
from whicharm.model import validation
from whicharm.model.access import Scope
from whicharm.model.clock import Clock
from whicharm.model.definition import Definition
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.states import State
from whicharm.model.validation import means
from whicharm.reports import export, gain
from whicharm.reports.duels import count_shown_alone
from whicharm.reports.features import Suited, who_suits_whom
from whicharm.reports.overview import OverviewPage, overview_page
from whicharm.reports.proof import Proof
from whicharm.reports.recap import stored_recaps
from whicharm.reports.recommendation import Advice, Recommendation
from whicharm.reports.regret import Regret, describe_regret
from whicharm.reports.report import Report, Results
from whicharm.reports.retention import trials_since
from whicharm.reports.retired import RetiredPage, RetiredQuery, RetiredVariant, describe_retired
from whicharm.reports.shipping import Hold

# What a detail lists of the two things that grow without end.
_LATEST_CHANGES, _LATEST_RETIRED = 8, 10

_Words = Annotated[str, Meta(max_length=128, pattern=validation.TEXT)]


class Search(Struct, forbid_unknown_fields=True):
    state: Annotated[Literal[State, ""], means("Only experiments in this state; empty for all.")] = ""
    q: Annotated[_Words, means("Part of the name, the description or a tag, in any letter case.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000), means("The most experiments on a page.")] = 100
    cursor: Annotated[_Words, means("The `next` of the page before.")] = ""


_LogCursor = Annotated[str, Meta(pattern=validation.CURSOR), means("The `next` of the page before.")]
_LogLimit = Annotated[int, Meta(ge=1, le=1000), means("The most changes on a page.")]


class LogQuery(Struct, forbid_unknown_fields=True):
    experiment: Annotated[_Words, means("Only the changes under this name, deleted experiments' too.")] = ""
    limit: _LogLimit = 100
    cursor: _LogCursor = ""


class ChangesQuery(Struct, forbid_unknown_fields=True):
    limit: _LogLimit = 1000
    cursor: _LogCursor = ""


class ListedExperiment(Definition, frozen=True, kw_only=True):
    recommendation: Annotated[Recommendation, means("The report's. It can lag new results by a minute.")]


class Listing(Struct):
    experiments: list[ListedExperiment]
    next: Annotated[str | None, means("The `cursor` for the next page; null on the last.")]


class ExperimentDetail(NamedTuple):
    """All that is shown of one experiment, read in one transaction so that its parts agree."""

    experiment: Experiment
    report: Report
    advice: Advice
    regret: Regret
    curve: Curve
    changes: list[Change]  # the latest ones, the last first
    holds: dict[str, Hold]  # by name, for each variant that may not be shipped
    choice: str  # the variant to conclude on, if it must end now
    proofs: list[Proof]  # for each metric, the main one first
    retired: list[RetiredVariant]  # the latest
    trials_since: datetime | None  # the earlier ones have been pruned
    suited: list[Suited]  # with features
    shown_alone: int  # the trials of a duel that had no rival


class Reports:
    def __init__(self, database: Database, signer: Signer, clock: Clock) -> None:
        self._database = database
        self.signer = signer
        self.clock = clock

    def experiment(self, name: str) -> Experiment:
        with self._database.reading() as connection:
            return experiments.get(connection, name)

    def search(self, search: Search, scope: Scope) -> Listing:
        with self._database.reading() as connection:
            page, cursor = experiments.page(
                connection, scope, search.state, search.q, search.cursor, search.limit
            )
            stored = stored_recaps(connection, [each.id for each in page], self.clock())
            listed = [
                ListedExperiment(
                    **asdict(experiment.definition),
                    recommendation=stored[experiment.id].recommendation
                    if experiment.id in stored
                    else Results(connection, experiment, self.clock()).recommendation(),
                )
                for experiment in page
            ]
        return Listing(listed, cursor)

    def overview(self, search: Search, number: int, scope: Scope) -> OverviewPage:
        with self._database.reading() as connection:
            return overview_page(connection, scope, search.state, search.q, number, self.clock())

    def detail(self, name: str) -> ExperimentDetail:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            results = Results(connection, experiment, self.clock())
            holds = {name: results.shipping.hold(slot) for slot, name in enumerate(experiment.roster.names)}
            report = results.report()
            return ExperimentDetail(
                experiment,
                report,
                results.advice,
                describe_regret(results.main),
                totals.read_curve(connection, experiment),
                changes.of_experiment(
                    connection, experiment, "", _LATEST_CHANGES, is_latest_first=True
                ).changes,
                {name: hold for name, hold in holds.items() if hold},
                results.shipping.conclusion().variant,
                results.proofs(),
                describe_retired(connection, experiment, RetiredQuery(_LATEST_RETIRED)).variants,
                trials_since(connection, experiment),
                who_suits_whom(results.main, report.features),
                count_shown_alone(results.main) if experiment.is_duel else 0,
            )

    def summary(self, scope: Scope) -> gain.Summary:
        with self._database.reading() as connection:
            return gain.summary(connection, scope)

    def dead_letters(self) -> int:
        with self._database.reading() as connection:
            return dead_letters.count(connection)

    def failing_jobs(self) -> dict[str, int]:
        with self._database.reading() as connection:
            return jobs.count_failures(connection)

    def webhooks_failing_ms(self) -> int:
        with self._database.reading() as connection:
            return outbox.failing_for_ms(connection, self.clock())

    def log(self, query: LogQuery, scope: Scope) -> Log:
        if query.experiment:
            scope.require(query.experiment)
        with self._database.reading() as connection:
            return changes.latest(connection, scope, query.experiment, query.cursor, query.limit)

    def changes(self, name: str, query: ChangesQuery) -> Log:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            return changes.of_experiment(connection, experiment, query.cursor, query.limit)

    def report(self, name: str) -> Report:
        with self._database.reading() as connection:
            return Results(connection, experiments.get(connection, name), self.clock()).report()

    def retired(self, name: str, query: RetiredQuery) -> RetiredPage:
        with self._database.reading() as connection:
            return describe_retired(connection, experiments.get(connection, name), query)

    def regret(self, name: str) -> Regret:
        with self._database.reading() as connection:
            return describe_regret(Results(connection, experiments.get(connection, name), self.clock()).main)

    def trials_since(self, name: str) -> datetime | None:
        with self._database.reading() as connection:
            return trials_since(connection, experiments.get(connection, name))

    def export(self, name: str, format: export.Format, user_ids: bool = True) -> Iterator[bytes]:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            # Read in the same transaction, so that no exported trial has a variant that was added later.
            through_ms = trials.last_time(connection, experiment)
            pruned_ms = progress.read(connection, experiment).pruned_through_ms
        return export.export(self._database, self.signer, experiment, format, user_ids, pruned_ms, through_ms)
