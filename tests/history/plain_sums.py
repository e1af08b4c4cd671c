"""What the sequential tests should hold, from a plain pass over the rows."""

from collections import defaultdict

import numpy as np
from sqlalchemy import select

from whicharm.history import progress, sequential_tests, tables, totals
from whicharm.history.trials import START, read_trials, stored_allocations
from whicharm.model.metric import IN_FLIGHT_MS
from whicharm.model.trial import Reward, decode_allocations


def plain_sums(connection, experiment, metric, at_ms):
    """Returns the trials and sums that the metric's test should hold at that time, trial by trial."""
    ages_ms, variants = sequential_tests.ages_of(experiment, metric), len(experiment.roster)
    is_adjusted = sequential_tests.is_adjusted(experiment)
    expected = sequential_tests.empty_sums(experiment, metric, len(ages_ms), is_adjusted)
    own, counted = {"experiment_id": experiment.id}, defaultdict(list)
    columns = (tables.rewards.c[name] for name in Reward._fields)
    for row in connection.execute(select(*columns).filter_by(**own, metric=metric.position)):
        if (reward := Reward(*row)).counts_in(metric):
            counted[reward.position].append(reward)
    contexts = connection.execute(select(tables.contexts).filter_by(**own))
    personal = {(row.decided_at_ms, row.nonce): row.probabilities for row in contexts}
    predicted = connection.execute(select(tables.predictions).filter_by(**own, metric=metric.position))
    predictions = {(row.decided_at_ms, row.nonce): row for row in predicted}
    trials = read_trials(connection, experiment, START, limit=10**6)
    shared = stored_allocations(connection, experiment, (trial.allocation_id for trial in trials))
    for trial in (trial for trial in trials if trial.decided_at_ms >= metric.since_ms):
        encoded = personal.get(trial.position) or shared[trial.allocation_id]
        shares, segment = np.nan_to_num(decode_allocations([encoded], experiment.roster)[0][0]), trial.stratum
        if experiment.is_duel:
            weights, segment = 0.5 * np.isin(range(variants), [trial.variant, trial.stratum - 1]), 0
        elif experiment.definition.features:
            weights = (shares > 0) / (2 * shares[trial.variant] * (shares > 0).sum())
            weights[trial.variant] = 0.5 / shares[trial.variant]
        else:
            weights = shares / (shares + shares[trial.variant])
        for age, age_ms in enumerate([*ages_ms, ages_ms[-1]][: len(expected.trials)]):
            if age in (0, len(ages_ms)):  # the last place has whole outcomes
                x0 = e0 = 0
            if trial.decided_at_ms + age_ms > at_ms:
                break
            came = [
                each
                for each in counted[trial.position]
                if each.rewarded_at_ms <= trial.decided_at_ms + age_ms
            ]
            amounts = [each.reward for each in came]
            values = amounts if metric.is_mean or not amounts else [sum(amounts)]
            x, e = sum(metric.excess(metric.cap(value)) for value in values), len(amounts)
            moments = [1, x - x0, x * x - x0 * x0, (x - x0) ** 2, e - e0, e * x - e0 * x0]
            moments = [*moments, e * e - e0 * e0][: expected.sums.shape[1] - 4 * is_adjusted]
            made = predictions.get(trial.position)
            z = made.prediction if made and made.after_age_ms < age_ms else 0
            moments += [z, z * z, z * (x - x0), z * (e - e0)] * is_adjusted
            expected.trials[age, segment, trial.variant] += 1
            for power in (0, 1):
                added = np.outer(moments, weights ** (1 + power))
                expected.sums[power, :, age, segment, trial.variant] += added
            x0, e0 = x, e
    return expected


def assert_sums_are_of_the_rows(service, name):
    """Also asserts that each test is up to date, or will be: it waits for no pause but its own."""
    experiment, now_ms = service.parts.reports.experiment(name), service.clock()
    ends_ms = experiment.state_since_ms if experiment.definition.state == "archived" else 2**62
    with service.database.reading() as connection:
        state = progress.read(connection, experiment)
        for metric in experiment.metrics:
            at_ms = sequential_tests.read_standing(connection, experiment, metric).compared_at_ms
            extremes = totals.read(connection, experiment, metric).extremes
            stored = sequential_tests.read(connection, experiment, metric, extremes).pairs
            due_ms = state.guard_at_ms if metric.is_guardrail else state.compare_at_ms
            # With nothing due, there must be nothing left to add, however long one waits.
            for time_ms in {at_ms, max(at_ms, min(now_ms - IN_FLIGHT_MS, ends_ms) if due_ms else ends_ms)}:
                expected = plain_sums(connection, experiment, metric, time_ms)
                np.testing.assert_array_equal(stored.trials, expected.trials, metric.name)
                np.testing.assert_allclose(stored.sums, expected.sums, atol=1e-9, err_msg=metric.name)
    assert service.sql("SELECT * FROM stragglers") == service.sql("SELECT * FROM job_failures") == []
