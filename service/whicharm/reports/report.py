"""An experiment's report, from its rollups alone."""

from datetime import datetime
from typing import Annotated

from msgspec import Struct

from whicharm.history import progress, sequential_tests, totals
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.history.trials import first_time
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.states import State
from whicharm.model.validation import means
from whicharm.reports.delay import Delay, describe_delay
from whicharm.reports.evidence import preview, snapshot_of
from whicharm.reports.gain import Gain, describe_gain
from whicharm.reports.variants import SegmentReport, VariantReport, breakdown
from whicharm.reports.verdict import Verdict, describe_verdict
from whicharm.stats import health
from whicharm.stats.evidence import Allocator
from whicharm.stats.shifts import Shift, shifts
from whicharm.stats.verdict import contenders, leader


class Report(Struct):
    experiment: str
    state: State
    simulated: bool
    as_of: datetime
    trials: int
    late_rewards: Annotated[int, means("Trials whose only reward came after the window.")]
    variants: list[VariantReport]
    segments: list[SegmentReport]
    delay: Delay
    verdict: Verdict
    gain: Gain
    health: list[health.Check]


class Results:
    """An experiment's rollups, read once, and the parts of a report that follow from them."""

    def __init__(self, connection: Connection, experiment: Experiment, now_ms: int) -> None:
        self._connection, self._experiment, self._now_ms = connection, experiment, now_ms
        self.progress = progress.read(connection, experiment)
        self._totals = totals.read(connection, experiment)
        self._test = sequential_tests.read(connection, experiment)
        self._cohorts = read_cohorts(connection, experiment, self.progress, now_ms)
        snapshot = snapshot_of(connection, experiment, now_ms, self._cohorts)
        self._allocator = Allocator.of(experiment, self._totals.counts, snapshot, now_ms)

    def report(self) -> Report:
        experiment = self._experiment
        variants, segments = breakdown(experiment, self._totals, self._allocator)
        return Report(
            experiment=experiment.name,
            state=experiment.definition.state,
            simulated=experiment.definition.simulated,
            as_of=to_datetime(self._now_ms),
            trials=self.progress.trials,
            late_rewards=int(self._totals.late.sum()),
            variants=variants,
            segments=segments,
            delay=describe_delay(experiment, self._cohorts, self._now_ms),
            verdict=self.verdict(),
            gain=describe_gain(experiment, self._test),
            health=self._health(),
        )

    def verdict(self, *, is_last_look: bool = False) -> Verdict:
        """Returns the verdict. At a last look, the leader also goes by trials that are not yet judged."""
        connection, experiment, shift = self._connection, self._experiment, self._allocator.shift
        if is_last_look and experiment.is_lasting:
            shift = shifts(preview(connection, experiment, self._now_ms)).sure
        ahead, has_rewards = self._leader(shift), bool(self._allocator.sums.total.any())
        matured, first_ms = self.progress.matured, first_time(connection, experiment)
        return describe_verdict(experiment, self._test, self._totals, ahead, has_rewards, matured, first_ms)

    def _leader(self, shift: Shift | None) -> int:
        experiment = self._experiment
        among = contenders(self._test, experiment.enabled, experiment.is_lasting)
        return leader(self._allocator.sums, experiment.metric.missing, shift, among)

    def _health(self) -> list[health.Check]:
        names, counts, progress = list(self._experiment.positions), self._totals.counts, self.progress
        late, counted = int(self._totals.late.sum()), int(counts.rewarded.sum())
        checks = [
            health.allocation_match(names, counts.trials.sum(0), progress.expected_trials(len(names))),
            health.late_rewards(late, counted),
            health.duplicate_rewards(progress.duplicates, counted),
            health.no_rewards(late + counted, progress.trials, progress.matured),
            health.comparable_rates(names[self._leader(None)], names[self._leader(self._allocator.shift)]),
        ]
        if self._experiment.definition.public or progress.limited:
            checks.append(health.rate_limit(progress.limited, progress.trials))
        return checks
