"""An experiment's report, from its rollups alone."""

from datetime import datetime
from functools import cache, cached_property, partial
from typing import Annotated, get_args

from msgspec import Struct

from whicharm.history import progress
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.inference.group_table import Breakdown
from whicharm.inference.health import Check
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.duel import DuelLearner
from whicharm.learners.rates.learner import RatesLearner
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Status
from whicharm.model.states import State
from whicharm.model.validation import means
from whicharm.reports.base_rate import BaseRatePoint, describe_base_rate
from whicharm.reports.breakdowns import BreakdownResults
from whicharm.reports.comparisons import VarianceRemoved
from whicharm.reports.delay import Delay, describe_delay
from whicharm.reports.duels import Preference, describe_preferences
from whicharm.reports.features import FeatureReport, describe_features, describe_personalisation
from whicharm.reports.gain import Gain, describe_gain
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.health import other_checks
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.metrics import MetricReport, describe_metric
from whicharm.reports.proof import Proof
from whicharm.reports.recommendation import Advice, Adviser, Recommendation
from whicharm.reports.retired import RetiredSummary
from whicharm.reports.shipping import Shipping
from whicharm.reports.variants import SegmentReport, VariantReport, describe_variants
from whicharm.reports.verdict import Verdict, describe_verdict
from whicharm.stats.cohorts import Cohorts


class Report(Struct):
    experiment: str
    state: State
    simulated: bool
    as_of: datetime
    recommendation: Recommendation
    trials: int
    crossed_users: Annotated[int, means("People who are known, through links, to have had two variants.")]
    late_rewards: Annotated[int, means("Trials whose only reward came after the window.")]
    reward_statuses: Annotated[
        dict[Status, int],
        means(
            "How many rewards got each, over all metrics. A Redis restore can repeat a few uncounted ones."
        ),
    ]
    variants: list[VariantReport]
    retired: Annotated[RetiredSummary, means("The retired variants together. /retired lists each.")]
    segments: list[SegmentReport]
    breakdowns: Annotated[list[Breakdown], means("The main metric by each attribute, features too.")]
    metrics: Annotated[list[MetricReport], means("The further metrics.")]
    base_rate: Annotated[list[BaseRatePoint], means("How the rate has moved, whatever was served.")]
    delay: Delay
    verdict: Verdict
    variance_removed: VarianceRemoved
    gain: Gain
    health: list[Check]
    features: Annotated[list[FeatureReport], means("Which of the enabled variants suits whom.")] = []
    personalisation: Annotated[
        Gain | None, means("With features: the gain over the best single variant.")
    ] = None
    preferences: Annotated[list[Preference], means("In a duel: each variant against each other.")] = []


class Results:
    """An experiment's rollups, each read once, and the parts of a report that follow from them."""

    def __init__(self, connection: Connection, experiment: Experiment, now_ms: int) -> None:
        self.progress = progress.read(connection, experiment)
        read = cache(partial(read_cohorts, connection, experiment, self.progress, now_ms))
        # A recommendation needs the cohorts of the main metric and the guardrails.
        needed = 1 + max((metric.position for metric in experiment.guardrails), default=0)

        def cohorts_of(position: int) -> Cohorts:
            return read(needed if position < needed else None)[position]

        self.main, *self._further = (
            MetricResults(
                connection,
                experiment,
                metric,
                self.progress.of(metric),
                now_ms,
                partial(cohorts_of, position),
            )
            for position, metric in enumerate(experiment.metrics)
        )
        self.metrics = self.main, *self._further
        self._guardrails = {
            each: GuardrailResults(each, self.main) for each in self._further if each.metric.is_guardrail
        }
        self._breakdowns = BreakdownResults(self.main)
        self.shipping = Shipping(self.main, list(self._guardrails.values()), self.progress)

    def report(self) -> Report:
        main, experiment, statuses = self.main, self.main.experiment, self.progress.reward_statuses
        variants, segments = describe_variants(main)
        recommendation, retired = self.recommendation(), main.totals.retired
        report = Report(
            experiment=experiment.name,
            state=experiment.definition.state,
            simulated=experiment.definition.simulated,
            as_of=to_datetime(main.now_ms),
            recommendation=recommendation,
            trials=self.progress.trials,
            crossed_users=self.progress.crossed_users,
            late_rewards=int(main.totals.late.sum()) + retired.late,
            reward_statuses={status: statuses.get(status, 0) for status in get_args(Status)},
            variants=variants,
            retired=RetiredSummary(len(experiment.retired_names), retired.trials, retired.rewarded),
            segments=segments,
            breakdowns=self._breakdowns.describe(),
            metrics=[
                describe_metric(each, main.leader, self._guardrails.get(each)) for each in self._further
            ],
            base_rate=[],
            delay=describe_delay(main),
            verdict=describe_verdict(main, recommendation.message),
            variance_removed=main.test.variance_removed(),
            gain=describe_gain(main.connection, experiment, main.ledger, main.totals.extremes),
            health=self.health(),
        )
        match main.learner:  # what only one learner can tell
            case RatesLearner() as learner:
                report.base_rate = describe_base_rate(experiment, main.cohorts, learner, main.now_ms)
            case ContextLearner():
                report.features = describe_features(main)
                report.personalisation = describe_personalisation(main)
            case DuelLearner(preferences=preferences):
                report.preferences = describe_preferences(main.roster.names, preferences)
        return report

    @cached_property
    def advice(self) -> Advice:
        return Adviser(self.shipping, self._further, self._breakdowns).advise()

    def recommendation(self) -> Recommendation:
        return self.advice.recommendation

    def proofs(self) -> list[Proof]:
        return [Proof(each) for each in self.metrics]

    def health(self) -> list[Check]:
        others = other_checks(self.main, self._further, self.shipping.guardrails, self.progress)
        return self.shipping.set_up_checks + others
