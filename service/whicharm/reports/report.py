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
from whicharm.policies import Bools
from whicharm.reports.base_rate import BaseRatePoint, describe_base_rate
from whicharm.reports.delay import Delay, describe_delay
from whicharm.reports.evidence import allocator_of
from whicharm.reports.gain import Gain, describe_gain
from whicharm.reports.regret import Regret, describe_regret
from whicharm.reports.variants import SegmentReport, VariantReport, breakdown
from whicharm.reports.verdict import Verdict, describe_verdict
from whicharm.stats import health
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
    base_rate: Annotated[list[BaseRatePoint], means("How the rate has moved, whatever was served.")]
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
        self._allocator = allocator_of(connection, experiment, now_ms, self._cohorts)
        self._overall = self._allocator.overall(self._totals.counts.trials.sum(-1))

    def report(self) -> Report:
        experiment = self._experiment
        variants, segments = breakdown(experiment, self._totals, self._allocator, self._overall)
        return Report(
            experiment=experiment.name,
            state=experiment.definition.state,
            simulated=experiment.definition.simulated,
            as_of=to_datetime(self._now_ms),
            trials=self.progress.trials,
            late_rewards=int(self._totals.late.sum()),
            variants=variants,
            segments=segments,
            base_rate=describe_base_rate(experiment, self._cohorts, self._allocator, self._now_ms),
            delay=describe_delay(experiment, self._cohorts, self._now_ms),
            verdict=self.verdict(),
            gain=describe_gain(self._connection, experiment, self._test),
            health=self._health(),
        )

    def regret(self) -> Regret:
        return describe_regret(
            self._connection, self._experiment, self._totals, self._cohorts, self._allocator
        )

    def verdict(self) -> Verdict:
        experiment, has_rewards = self._experiment, bool(self._allocator.sums.total.any())
        ahead = self._leader(contenders(self._test, experiment.enabled, experiment.is_lasting))
        matured, first_ms = self.progress.matured, first_time(self._connection, experiment)
        return describe_verdict(experiment, self._test, self._totals, ahead, has_rewards, matured, first_ms)

    def _leader(self, among: Bools) -> int:
        return leader(self._overall, self._totals.counts.trials.sum(0) > 0, among)

    def _health(self) -> list[health.Check]:
        names, counts, progress = list(self._experiment.positions), self._totals.counts, self.progress
        late, counted = int(self._totals.late.sum()), int(counts.rewarded.sum())
        enabled = self._experiment.enabled
        highest = self._leader(enabled)
        rivals = self._test.pairs.beats[:, highest] & enabled & self._experiment.is_lasting
        checks = [
            health.allocation_match(names, counts.trials.sum(0), progress.expected_trials(len(names))),
            health.late_rewards(late, counted),
            health.duplicate_rewards(progress.duplicates, counted),
            health.no_rewards(late + counted, progress.trials, progress.matured),
            health.comparable_rates(names[highest], names[rivals.argmax()] if rivals.any() else None),
        ]
        if self._experiment.definition.public or progress.limited:
            checks.append(health.rate_limit(progress.limited, progress.trials))
        return checks
