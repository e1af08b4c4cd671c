"""Checks that one metric's rewards are arriving as they should."""

import numpy as np

from whicharm.history import latest
from whicharm.inference import guardrails, health
from whicharm.inference.health import Check
from whicharm.inference.silence import Events, Silence, longest_usual_delay_ms
from whicharm.reports.metric_results import MetricResults


def reward_checks(results: MetricResults) -> list[Check]:
    """Checks any metric for rewards that are late or capped, and a mean for unequal reporting."""
    metric, stored, roster = results.metric, results.totals, results.roster
    checks = [_late(results)]
    if metric.clips or metric.adds_up or stored.capped.any():
        checks.append(_capped(results))
    if metric.is_mean:
        trials, rewarded = stored.counts.trials.sum(0), stored.counts.rewarded.sum(0)
        expected = _events(results).expected(roster.enabled)
        checks.append(health.equal_reporting(roster.titles, roster.enabled, trials, rewarded, expected))
    return checks


def silence_checks(main: MetricResults) -> list[Check]:
    """Checks whether the main metric's rewards never came, or have stopped for all variants or for one."""
    metric, stored, names = main.metric, main.totals, main.roster.titles
    count, trials = int(stored.counted_rewards.sum() + stored.late_rewards.sum()), stored.counts.trials.sum()
    count += stored.retired.counted_rewards + stored.retired.late_rewards
    heard = health.no_rewards(count, int(trials) + stored.retired.trials, main.progress.matured, metric)
    if not count:
        return [heard]
    silences = _silences(main)
    # Elsewhere zeros prove nothing: the call that reports failures may outlive the one for successes.
    if metric.is_mean or health.is_silence_best(metric):
        silences = _unanswered(main, silences)
    # One variant's silence comes last, and is serious even where that of all variants is not.
    silence = silences[-1 if health.is_silence_best(metric) else 0] if silences else None
    return [heard, health.stopped_rewards(names, silence, metric)]


def guardrail_fault(results: MetricResults) -> Check | None:
    """Returns a guardrail's first serious failed check, if any. It is then blind: unable to detect harm."""
    metric, stored, names = results.metric, results.totals, results.roster.titles
    if serious := [check for check in reward_checks(results) if check.is_serious]:
        return serious[0]
    if not (stored.counted_rewards.any() or stored.retired.counted_rewards):
        late = int(stored.late_rewards.sum()) + stored.retired.late_rewards
        return health.unheard_guardrail(results.progress.matured, late, metric)
    if (unheard := _unheard_variant(results)) is not None:
        return health.unheard_variant(names[unheard], metric)
    silences = _unanswered(results, _silences(results))
    return health.silent_guardrail(names, silences[0], metric) if silences else None


def _late(results: MetricResults) -> Check:
    late, counted = results.totals.late_rewards.sum(0), results.totals.counted_rewards.sum(0)
    check = health.late_rewards(results.roster.titles, late, counted)
    if check.ok and (retired := results.totals.retired).late_rewards:
        lately = _latest_rewards(results)
        still_late, count = lately.late_rewards, lately.rewards
        if not count:  # so few have come that all are among the latest
            still_late = int(late.sum()) + retired.late_rewards
            count = still_late + int(counted.sum()) + retired.counted_rewards
        return health.late_among_latest(still_late, count)
    if check.ok or not health.hit_alike(late, late + counted, results.cohorts.sums.trials.sum((1, 2))):
        return check
    lately = _latest_rewards(results)
    return health.mended(check) if lately.late_rewards < health.LATE_SHARE / 2 * lately.rewards else check


def _capped(results: MetricResults) -> Check:
    stored = results.totals
    capped, rewarded = stored.capped.sum(0), stored.counts.rewarded.sum(0)
    check = health.capped_rewards(results.roster.titles, capped, rewarded)
    if check.ok or not health.hit_alike(capped, rewarded, results.cohorts.sums.trials.sum((1, 2))):
        return check
    lately = _latest_rewards(results)
    return health.mended(check) if lately.capped < health.CAPPED_SHARE / 2 * lately.rewarded else check


def _latest_rewards(results: MetricResults) -> latest.RewardCounts:
    """Counts the rewards of the latest trials that are old enough to have had them all, late ones too."""
    last_ms = int(results.now_ms - longest_usual_delay_ms(results.cohorts, results.now_ms))
    return latest.read_rewards(results.connection, results.experiment, results.metric, last_ms)


def _events(results: MetricResults) -> Events:
    return Events(results.cohorts, results.metric, results.now_ms)


def _unheard_variant(results: MetricResults) -> int | None:
    """Returns an enabled variant with no counted reward, where the others' events show that one is due."""
    stored, enabled = results.totals, results.roster.enabled
    is_unheard = (stored.counted_rewards.sum(0) == 0) & (stored.expired.sum(0) >= guardrails.LEAST_TRIALS)
    if (is_unheard := is_unheard & enabled).any():
        is_unheard &= _events(results).should_have_come(enabled)
    return int(is_unheard.argmax()) if is_unheard.any() else None


def _silences(results: MetricResults) -> list[Silence]:
    """Returns the silence of all variants, if any, and then those of single variants."""
    events = _events(results)
    # A duel's answers belong to pairs, and a leader that is shown alone gets none.
    is_duel = results.experiment.definition.learner == "duel"
    alone = [] if is_duel else events.stopped_alone(results.roster.enabled)
    return list(filter(None, [events.stopped(), *alone]))


def _unanswered(results: MetricResults, silences: list[Silence]) -> list[Silence]:
    """Leaves out the silences in which a reward of zero has shown that the call still works."""
    zeros_ms = np.array([results.progress.zero_reward_trial_ms.get(each, 0) for each in results.roster.ids])
    return [
        silence
        for silence in silences
        if (zeros_ms.max() if silence.variant is None else zeros_ms[silence.variant]) < silence.evident_ms
    ]
