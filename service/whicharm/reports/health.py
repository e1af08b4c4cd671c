"""Runs the health checks on an experiment's rollups."""

from whicharm.history import changes, latest
from whicharm.history.progress import Progress
from whicharm.inference import health, turnout
from whicharm.inference.health import Check
from whicharm.reports.features import feature_mistakes
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.reward_checks import reward_checks, silence_checks
from whicharm.reports.turnover import has_newcomers
from whicharm.reports.wide_range import range_check


def set_up_checks(main: MetricResults, progress: Progress) -> list[Check]:
    """Runs the main metric's checks whose failure can be serious. They are quick: no learner is fitted."""
    names, stored = main.roster.titles, main.totals
    checks = [
        health.allocation_match(
            names, stored.counts.trials.sum(0), progress.expected_trials(len(names)), progress.exposures > 0
        ),
        *reward_checks(main),
        *silence_checks(main),
    ]
    if main.experiment.definition.features:
        checks.append(health.feature_values(list(feature_mistakes(main).values())))
    if (definition := main.experiment.definition).audience and definition.state == "running":
        attributes = {condition.attribute for condition in definition.audience}
        checks.append(turnout.audience_check(progress.turnout, attributes, progress.trials))
    return checks


def other_checks(
    main: MetricResults, further: list[MetricResults], guardrails: list[GuardrailResults], progress: Progress
) -> list[Check]:
    experiment = main.experiment
    names, best = main.roster.titles, main.estimate.highest_rate(main.roster.enabled)
    rivals = main.test.beats[:, best] & experiment.roster.enabled & experiment.is_lasting
    checks = [
        health.duplicate_rewards(progress.duplicates, _rewarded(main)),
        health.comparable_rates(names[best], names[rivals.argmax()] if rivals.any() else None),
        range_check(main, guardrails),
    ]
    if further:
        faults = {each.metric.name: [each.fault] for each in guardrails if each.fault}
        by_metric = {each.metric.name: reward_checks(each) for each in further} | faults
        checks.append(health.further_metrics(by_metric, is_blind=bool(faults)))
    if experiment.definition.public or progress.limited:
        checks.append(health.rate_limit(progress.limited, progress.trials))
    definition = experiment.definition
    if attributes := [name for name in definition.attributes if name not in definition.features]:
        since_ms = changes.last_change_ms(main.connection, experiment, "attributes", 0)
        sent = latest.read_contexts(main.connection, experiment, since_ms)
        checks.append(turnout.attributes_check(attributes, sent))
    if progress.exposures:
        rewarded = max(map(_rewarded, (main, *further)))
        checks.append(health.exposed_by_reward(progress.exposures_by_reward, rewarded))
        if progress.exposures_after_reward:
            checks.append(health.rewards_before_exposure(progress.exposures_after_reward, rewarded))
    if progress.crossed_users:
        checks.append(health.crossed_users(progress.crossed_users, progress.trials))
    if progress.placeholders:
        checks.append(health.placeholder_ids(progress.placeholders, progress.trials))
    if progress.unavailable_lately >= 1 and definition.state == "running":
        has_only_narrowed = len(experiment.enabled) < experiment.id_count and not has_newcomers(main)
        lately = progress.unavailable_lately, progress.choices_lately
        checks.append(health.unavailable(*lately, has_only_narrowed))
    return checks


def _rewarded(results: MetricResults) -> int:
    return int(results.totals.counts.rewarded.sum()) + results.totals.retired.rewarded
