"""Refits the context models from the history, and publishes them to Redis.

A fit can take seconds, so it runs in a thread of its own and holds no lock. It reads only the latest trials,
and reads them afresh, so late rewards and widenings need no handling here.
"""

import threading
import time
from contextlib import suppress

from whicharm.history import contexts, experiments, jobs, progress
from whicharm.history.contexts import Refit
from whicharm.history.database import Database, DatabaseError
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.history.shards import lock_shard, note_erasure
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.context.learning import fit, next_fit
from whicharm.live import loading
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment, shard_of_id
from whicharm.writer.notices import request_announcement
from whicharm.writer.sample import TrainingSet, read_sample

_LOOK_SECONDS = 0.1
# New rewards, or too few new trials for a refit, are taken in after this long.
_STALE_MS = 2000
# If a fit fails or its node dies, it is due again after this long.
_CLAIM_MS = 30_000
# An experiment rests for so many times as long as its last fit took.
_REST_FACTOR = 3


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
                sample = read_sample(connection, experiment, self._clock())
            model = sample and _fit(experiment, sample, previous, refit.erasures)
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
                    "rests_until_ms": now_ms + min(rest_ms, LONGEST_PAUSE_MS),
                    "due_trials": next_fit(trial_count),
                }
                contexts.write_model(connection, refit, model, **schedule)
                request_announcement(connection, current)
                loading.set_model(self._store, current, model)
                if previous and previous.erasures != refit.erasures:
                    note_erasure(connection, current.shard)  # so that the files forget the old model


def _fit(
    experiment: Experiment, sample: TrainingSet, previous: FittedModel | None, erasures: int
) -> FittedModel:
    features = experiment.definition.features
    start = previous.model_for(experiment) if previous else None
    forget = previous is not None and previous.erasures != erasures
    model = fit(sample.observations, len(experiment.roster), len(features), start, forget)
    return FittedModel(features, model.to_bytes(), erasures, sample.mistakes)
