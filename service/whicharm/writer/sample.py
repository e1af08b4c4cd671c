"""Reads the trials that a context model is fitted to: the latest, up to a number and a size."""

from typing import NamedTuple

import numpy as np

from whicharm.history import contexts, progress, rewards, trials
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.learners.context.learning import MAX_TRIALS
from whicharm.learners.context.mistakes import Mistake, find_mistakes
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Value
from whicharm.stats.delay import decay, due_shares
from whicharm.stats.offers import Offers

_PAGE_TRIALS = 1000
# Callers set the size of a context. This bounds what is read, plus what is kept for each distinct text.
MAX_BYTES = 100_000_000
_BYTES_A_TEXT = 200


class TrainingSet(NamedTuple):
    observations: Observations
    mistakes: dict[str, Mistake]  # by feature


def read_sample(connection: Connection, experiment: Experiment, now_ms: int) -> TrainingSet | None:
    """Returns the latest trials that have a context, weighted by reward delay and age. None if none has."""
    metric, features = experiment.metric, experiment.definition.features
    parts: list[Contexts] = []
    rows: list[tuple[int, int, int, float]] = []  # each trial's time, variant, allocation id and outcome
    latest: list[dict[str, Value]] = []
    before, bytes_read = contexts.END, 0
    while page := contexts.read_back(
        connection, experiment, min(_PAGE_TRIALS, MAX_TRIALS - len(rows)), before
    ):
        tallies = rewards.tallies_between(
            connection, experiment, metric, page[-1].decided_at_ms, page[0].decided_at_ms
        )
        outcomes = {position: metric.outcome(tally) for position, tally in tallies.items()}
        rows += [
            (at_ms, variant, allocation_id, outcomes.get((at_ms, nonce), metric.missing))
            for at_ms, nonce, variant, allocation_id, _ in page
        ]
        sent = [trial.values() for trial in reversed(page)]
        values = [tuple(map(context.get, features)) for context in sent]
        parts.append(Contexts.of(values, len(features), like=parts[0] if parts else None))
        latest, before = latest or sent, (page[-1].decided_at_ms, page[-1].nonce)
        bytes_read += sum(len(trial.context.encode()) for trial in page)
        if bytes_read + _BYTES_A_TEXT * sum(map(len, parts[0].texts)) > MAX_BYTES:
            break
    if not rows:
        return None
    times_ms, variants, allocation_ids, earned = zip(*reversed(rows), strict=True)
    state, described = progress.read(connection, experiment), Contexts.joined(parts[::-1])
    used = trials.stored_allocations(connection, experiment, allocation_ids)
    offers = Offers(experiment.shape, state.offers).numbers(used, experiment.roster)
    (cohorts,) = read_cohorts(connection, experiment, state, now_ms, 1)
    arrivals = cohorts.weigh(now_ms, metric.window_ms, None).arrivals
    ages_ms = np.maximum(now_ms - np.array(times_ms, float), 0)
    due = due_shares(arrivals, np.minimum(ages_ms, metric.window_ms))
    decayed = decay(ages_ms, experiment.half_life_ms)
    observations = Observations(
        contexts=described,
        variants=np.array([experiment.roster.slot_of[variant] for variant in variants]),
        trials=due * decayed,
        successes=(np.array(earned) - metric.missing * (1 - due)) * decayed,
        offers=np.array([offers[allocation_id] for allocation_id in allocation_ids]),
        earlier=max(state.trials - len(rows), 0),
    )
    return TrainingSet(observations, find_mistakes(features, latest, described))
