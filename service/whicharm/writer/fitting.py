"""Refits the context models from the history, and publishes them to Redis.

A fit can take seconds, so it runs in a thread of its own and holds no lock. It reads only the latest trials,
and reads them afresh, so late rewards and widenings need no handling here.
"""

import threading
import time
from contextlib import suppress

import msgspec
import numpy as np

from whicharm.history import contexts, experiments, jobs, progress, rewards, trials
from whicharm.history.cohorts import read_cohorts
from whicharm.history.contexts import Described, Refit
from whicharm.history.database import Connection, Database, DatabaseError
from whicharm.history.shards import lock_shard, note_erasure
from whicharm.live import loading
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment, shard_of_id
from whicharm.model.metric import Tally
from whicharm.model.requests import Value
from whicharm.model.trial import Position
from whicharm.stats.context import MAX_TRIALS, Observations, fit, next_fit
from whicharm.stats.delay import due_shares, fade
from whicharm.stats.fitted_model import FittedModel
from whicharm.stats.offers import Offers
from whicharm.writer.notices import request_announcement

_LOOK_SECONDS = 0.1
# New rewards, or too few new trials for a refit, are taken in after this long.
_STALE_MS = 2000
# If a fit fails or its node dies, it is due again after this long.
_CLAIM_MS = 30_000
# An experiment rests for so many times as long as its last fit took.
_REST_FACTOR = 3
_PAGE_TRIALS = 5000
_SAMPLE_CONTEXTS = 500
_decode = msgspec.json.Decoder(dict[str, Value]).decode


class Fitter:
    def __init__(
        self, database: Database, store: Store, clock: Clock, rest_factor: float = _REST_FACTOR
    ) -> None:
        self._database = database
        self._store = store
        self._clock = clock
        self._rest_factor = rest_factor

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_SECONDS):
            with suppress(Unavailable, DatabaseError):  # an outage, which the writer logs
                self.round()

    def round(self) -> None:
        with self._database.reading() as connection:
            due = contexts.refits_due(connection, self._clock(), self._clock() - _STALE_MS)
        for refit in due:
            with self._database.writing() as connection:
                is_ours = contexts.claim(connection, refit, self._clock() + _CLAIM_MS)
            if is_ours:
                self._refit(refit)

    def _refit(self, refit: Refit) -> None:
        started, failure, previous, model, trial_count = time.monotonic(), None, None, None, 0
        try:
            with self._database.reading() as connection:
                if (experiment := experiments.find(connection, refit.experiment_id)) is None:
                    return
                trial_count = progress.read(connection, experiment).trials
                previous = contexts.read_model(connection, experiment)
                observations = read_observations(connection, experiment, self._clock())
            model = observations and _fit(experiment, observations, previous, refit.erasures)
        except DatabaseError:
            raise
        except Exception as error:
            failure = error  # recorded below, like any job's
        now_ms, rest_ms = self._clock(), round(1000 * self._rest_factor * (time.monotonic() - started))
        with self._database.writing() as connection:
            lock_shard(connection, shard_of_id(refit.experiment_id))
            if (current := experiments.find(connection, refit.experiment_id)) is None:
                return
            with jobs.isolated(connection, "fit", current.id, now_ms, Unavailable):
                if failure:
                    raise failure
                schedule = {
                    "fitted_at_ms": now_ms,
                    "rests_until_ms": now_ms + rest_ms,
                    "due_trials": next_fit(trial_count),
                }
                contexts.write_model(connection, refit, model, **schedule)
                request_announcement(connection, current)
                loading.set_model(self._store, current, model)
                if previous and previous.erasures != refit.erasures:
                    note_erasure(connection, current.shard)  # so that the files forget the old model


def _fit(
    experiment: Experiment, observations: Observations, previous: FittedModel | None, erasures: int
) -> FittedModel:
    features, enabled = experiment.definition.features, experiment.enabled
    start = previous.model_for(experiment) if previous else None
    forget = previous is not None and previous.erasures != erasures
    model = fit(observations, len(enabled), len(features), start, forget)
    latest = observations.contexts[-_SAMPLE_CONTEXTS:]
    minimum = experiment.definition.min_share
    shares = model.allocate(latest, np.tile(enabled, (len(latest), 1)), minimum)
    return FittedModel(features, model.to_bytes(), np.nan_to_num(shares).mean(0).tolist(), erasures)


def read_observations(connection: Connection, experiment: Experiment, now_ms: int) -> Observations | None:
    """Returns the latest trials that have a context, weighted by reward delay and age, if there are any."""
    metric, state = experiment.metric, progress.read(connection, experiment)
    described: list[Described] = []
    tallies: dict[Position, Tally] = {}
    before = trials.end_of(trials.last_time(connection, experiment))
    while page := contexts.read_back(
        connection, experiment, before, min(_PAGE_TRIALS, MAX_TRIALS - len(described))
    ):
        described += page
        tallies |= rewards.tallies_between(
            connection, experiment, metric, page[-1].decided_at_ms, page[0].decided_at_ms
        )
        before = page[-1].decided_at_ms, page[-1].nonce
    if not described:
        return None
    described.reverse()
    used = trials.allocations_of(connection, experiment, (trial.allocation_id for trial in described))
    offers, features = Offers(experiment.shape, state.offers).numbers(used), experiment.definition.features
    (cohorts,) = read_cohorts(connection, experiment, state, now_ms, 1)
    arrivals = cohorts.weigh(now_ms, metric.window_ms, None).arrivals
    ages_ms = np.maximum(now_ms - np.array([trial.decided_at_ms for trial in described], float), 0)
    due, faded = (
        due_shares(arrivals, np.minimum(ages_ms, metric.window_ms)),
        fade(ages_ms, experiment.half_life_ms),
    )
    outcomes = [
        metric.outcome(tally) if (tally := tallies.get(trial[:2])) else metric.missing for trial in described
    ]
    return Observations(
        contexts=[tuple(map(_decode(trial.context).get, features)) for trial in described],
        variants=np.array([trial.variant for trial in described]),
        trials=due * faded,
        successes=(np.array(outcomes) - metric.missing * (1 - due)) * faded,
        offers=np.array([offers[trial.allocation_id] for trial in described]),
        earlier=max(state.trials - len(described), 0),
    )
