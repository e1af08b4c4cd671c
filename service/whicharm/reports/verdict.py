"""The verdict: who leads, who has won, and how far the comparisons reach."""

from datetime import datetime
from itertools import compress
from typing import Annotated

from msgspec import Struct

from whicharm.model.clock import to_datetime
from whicharm.model.validation import means
from whicharm.reports.comparisons import Comparison, comparisons
from whicharm.reports.metric_results import MetricResults


class Verdict(Struct):
    winner: Annotated[str | None, means("The variant that has beaten every other enabled one.")]
    leader: Annotated[str | None, means("The contender that looks best so far; null while all are alike.")]
    contenders: Annotated[list[str], means("The enabled variants that none has beaten.")]
    matured_trials: Annotated[int, means("Trials whose outcome is final.")]
    judged_trials: Annotated[int, means("The matured trials that the comparisons have taken in.")]
    horizon_seconds: Annotated[
        float, means("The age of trials up to which the comparisons reach, at most the window.")
    ]
    first_matures_at: Annotated[datetime | None, means("When the first trial is final.")]
    last_trial_at: Annotated[datetime | None, means("When traffic last came.")]
    message: Annotated[str, means("The same as the recommendation's.")]
    comparisons: Annotated[list[Comparison], means("Each variant against the control, and the leader.")]


def describe_verdict(main: MetricResults, message: str) -> Verdict:
    names, leader, traffic = main.roster.names, main.leader, main.traffic
    return Verdict(
        winner=names[leader] if main.winners.named[leader] else None,
        leader=names[leader] if main.has_leader else None,
        contenders=list(compress(names, main.contenders)),
        matured_trials=main.progress.matured,
        judged_trials=main.test.judged_trials,
        horizon_seconds=min(main.horizon_ms, main.metric.window_ms) / 1000,
        first_matures_at=to_datetime(traffic.first_ms + main.metric.final_age_ms)
        if traffic.first_ms
        else None,
        last_trial_at=to_datetime(traffic.last_ms) if traffic.last_ms else None,
        message=message,
        comparisons=comparisons(main, leader),
    )
