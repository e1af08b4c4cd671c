"""Everything that can be asked of the history, for routes and commands alike."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from sqlalchemy import Connection

from whicharm.history import curve, experiments, export, failures, gain, records, regret, report, set_aside
from whicharm.history.curve import Curve
from whicharm.history.database import Database
from whicharm.history.regret import Regret
from whicharm.history.report import Report
from whicharm.history.verdict import Verdict
from whicharm.model import validation
from whicharm.model.clock import Clock
from whicharm.model.definition import Definition, State
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer

_Words = Annotated[str, Meta(max_length=128, pattern=validation.TEXT)]


class Search(Struct, forbid_unknown_fields=True):
    state: Literal[State, ""] = ""
    q: _Words = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: _Words = ""


class Listing(Struct):
    experiments: list[Definition]
    next: str | None


class Glance(NamedTuple):
    definition: Definition
    trials: int
    verdict: Verdict


class Whole(NamedTuple):
    """From one snapshot, so that its parts agree."""

    experiment: Experiment
    report: Report
    regret: Regret
    curve: Curve
    changes: list[experiments.Change]


class History:
    def __init__(self, database: Database, signer: Signer, clock: Clock) -> None:
        self._database = database
        self.signer = signer
        self._clock = clock

    def experiment(self, name: str) -> Experiment:
        with self._database.reading() as connection:
            return experiments.get(connection, name)

    def search(self, search: Search) -> Listing:
        with self._database.reading() as connection:
            found, cursor = _page(connection, search)
        return Listing([experiment.definition for experiment in found], cursor)

    def glances(self, search: Search) -> tuple[list[Glance], str | None]:
        with self._database.reading() as connection:
            found, cursor = _page(connection, search)
            return [
                Glance(each.definition, *report.at_a_glance(connection, each, self._clock()))
                for each in found
            ], cursor

    def whole(self, name: str) -> Whole:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            return Whole(
                experiment,
                report.report(connection, experiment, self._clock()),
                regret.regret(connection, experiment),
                curve.to_date(connection, experiment),
                experiments.log_of(connection, experiment),
            )

    def summary(self) -> gain.Summary:
        with self._database.reading() as connection:
            return gain.summary(connection)

    def set_aside(self) -> int:
        with self._database.reading() as connection:
            return set_aside.count(connection)

    def failing_jobs(self) -> dict[str, int]:
        with self._database.reading() as connection:
            return failures.count_by_job(connection)

    def changes(self, name: str) -> list[experiments.Change]:
        with self._database.reading() as connection:
            return experiments.log_of(connection, experiments.get(connection, name))

    def report(self, name: str) -> Report:
        with self._database.reading() as connection:
            return report.report(connection, experiments.get(connection, name), self._clock())

    def regret(self, name: str) -> Regret:
        with self._database.reading() as connection:
            return regret.regret(connection, experiments.get(connection, name))

    def export(self, name: str, format: export.Format, user_ids: bool = True) -> Iterator[bytes]:
        with self._database.reading() as connection:
            experiment = experiments.get(connection, name)
            # From one snapshot, so that no exported trial has a variant that was added later.
            through_ms = records.last_time(connection, experiment)
        return export.export(self._database, self.signer, experiment, format, user_ids, through_ms)


def _page(connection: Connection, search: Search) -> tuple[list[Experiment], str | None]:
    return experiments.page(connection, search.state, search.q, search.cursor, search.limit)
