"""Refits the context models from the history, and publishes them to Redis.

A fit can take seconds, so it runs in a thread of its own and holds no lock. Each fit reads the latest trials
from scratch, so a late reward, or a wider window or range, needs no handling here.
"""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from whicharm.history import contexts, experiments, jobs, progress, recaps, rewards, totals, trials
from whicharm.history.cohorts import read_cohorts
from whicharm.history.contexts import Refit
from whicharm.history.database import Connection, Database, DatabaseError
from whicharm.history.jobs import LONGEST_PAUSE_MS
from whicharm.history.progress import Progress
from whicharm.history.shards import lock_shard, note_erasure
from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.mistakes import Mistake, find_mistakes
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.live import loading
from whicharm.live.store import Store, Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment, shard_of_id
from whicharm.model.metric import Metric, Tally
from whicharm.model.requests import Value
from whicharm.stats.delay import decay, due_shares
from whicharm.stats.offers import Offers
from whicharm.writer.notices import request_announcement

_LOOK_SECONDS = 0.1
# New rewards, or too few new trials for a refit, are taken in after this long.
_STALE_MS = 2000
# If a fit fails or its node dies, it is due again after this long.
_CLAIM_MS = 30_000
# An experiment rests for this many times as long as its last fit took.
_REST_FACTOR = 3
_PAGE_TRIALS = 1000
# Callers choose a context's size, so a fit's memory is capped: bytes read, plus a cost per distinct text.
MAX_BYTES = 100_000_000
_BYTES_A_TEXT = 200
# A fit to this many trials replaces a model even if pruning has left it far fewer than that one had.
_ENOUGH_TRIALS = 2000


class TrainingSet(NamedTuple):
    observations: Observations
    mistakes: dict[str, Mistake]  # by feature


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
        """Refits each model that is due, unless another node claims it first."""
        with self._database.reading() as connection:
            due = contexts.refits_due(connection, self._clock(), self._clock() - _STALE_MS)
        for refit in due:
            with self._database.writing() as connection:
                is_ours = contexts.claim(connection, refit, self._clock() + _CLAIM_MS)
            if is_ours:
                self._refit(refit)

    def _refit(self, refit: Refit) -> None:
        started = time.monotonic()
        failure = None
        try:
            with self._database.reading() as connection:
                if (experiment := experiments.find(connection, refit.experiment_id)) is None:
                    return
                state = progress.read(connection, experiment)
                due_trials = next_fit(state.trials)
                previous = contexts.read_model(connection, experiment)
                sample = read_sample(connection, experiment, self._clock())
            model = None
            if state.pruned_through_ms and previous and previous.erasures == refit.erasures:
                model = _kept(previous, experiment, state, sample)
            model = model or (sample and _fit(experiment, sample, previous, refit.erasures))
        except DatabaseError:
            raise
        except Exception as error:
            failure = error  # recorded below, like any job's
        now_ms = self._clock()
        rest_ms = min(round(1000 * self._rest_factor * (time.monotonic() - started)), LONGEST_PAUSE_MS)
        with self._database.writing() as connection:
            lock_shard(connection, shard_of_id(refit.experiment_id))
            if (current := experiments.find(connection, refit.experiment_id)) is None:
                return
            with jobs.isolated(connection, "fit", current.id, now_ms, Unavailable):
                if failure:
                    raise failure
                times_ms = {"fitted_at_ms": now_ms, "rests_until_ms": now_ms + rest_ms}
                contexts.write_model(connection, refit, model, due_trials=due_trials, **times_ms)
                recaps.outdate(connection, current.id)
                request_announcement(connection, current)
                loading.set_model(self._store, current, model)
                if previous and previous.erasures != refit.erasures:
                    recaps.discard(connection, current.id)  # its message may quote an erased value
                    note_erasure(connection, current.shard)  # so the old model is scrubbed from disk


def _kept(
    fitted: FittedModel, experiment: Experiment, state: Progress, sample: TrainingSet | None
) -> FittedModel | None:
    """Returns the stored model if pruning has left too little for a better one, and else None."""
    if (model := fitted.model_for(experiment)) is None:
        return None
    if sample is None or model.trials == state.trials == state.of(experiment.metric).matured:
        is_better = sample and sample.observations.weights.sum() >= model.weight
        return None if is_better else fitted
    is_current = experiment.is_lasting and model.variants == len(experiment.roster)
    if is_current and sample.observations.weights.sum() < min(model.weight / 2, _ENOUGH_TRIALS):
        return replace(fitted, mistakes=sample.mistakes)
    return None


def _fit(
    experiment: Experiment, sample: TrainingSet, previous: FittedModel | None, erasures: int
) -> FittedModel:
    features = experiment.definition.features
    start = previous.model_for(experiment) if previous else None
    forget = previous is not None and previous.erasures != erasures
    model = fit(sample.observations, len(experiment.roster), len(features), start, forget)
    return FittedModel(features, model.to_bytes(), erasures, sample.mistakes, experiment.roster.ids)


def read_sample(connection: Connection, experiment: Experiment, now_ms: int) -> TrainingSet | None:
    """Returns the latest trials that have a context, weighted by reward delay and age, or None if none do.

    It leaves out those of retired variants.
    """
    metric, features = experiment.metric, experiment.definition.features
    parts: list[Contexts] = []
    rows: list[tuple[int, int, int, float, int]] = []  # time, variant, allocation id, excess and events
    latest: list[dict[str, Value]] = []
    before, trials_read, bytes_read = contexts.END, 0, 0
    read_back = partial(contexts.read_back, connection, experiment)
    while page := read_back(min(_PAGE_TRIALS, MAX_TRIALS - trials_read), before):
        before, trials_read = (page[-1].decided_at_ms, page[-1].nonce), trials_read + len(page)
        if not (page := [trial for trial in page if trial.variant in experiment.variants]):
            continue
        period = page[-1].decided_at_ms, page[0].decided_at_ms
        tallies = rewards.tallies_between(connection, experiment, metric, *period)
        outcomes = {position: _outcome(metric, tally) for position, tally in tallies.items()}
        rows += [
            (at_ms, variant, allocation_id, *outcomes.get((at_ms, nonce), (0.0, 0)))
            for at_ms, nonce, variant, allocation_id, _ in page
        ]
        sent = [trial.values() for trial in reversed(page)]
        values = [tuple(map(context.get, features)) for context in sent]
        parts.append(Contexts.of(values, len(features), like=parts[0] if parts else None))
        latest = latest or sent
        bytes_read += sum(len(trial.context.encode()) for trial in page)
        if bytes_read + _BYTES_A_TEXT * sum(map(len, parts[0].texts)) > MAX_BYTES:
            break
    if not rows:
        return None
    times_ms, variants, allocation_ids, earned, events = zip(*reversed(rows), strict=True)
    state, described = progress.read(connection, experiment), Contexts.joined(parts[::-1])
    used = trials.stored_allocations(connection, experiment, allocation_ids)
    offers = Offers(experiment.shape, state.offers).numbers(used, experiment.roster)
    (cohorts,) = read_cohorts(connection, experiment, state, now_ms, 1)
    config = LearnerConfig.of(experiment, metric)
    arrivals = cohorts.weigh(now_ms, config.wait_ms, None).arrivals
    ages_ms = np.maximum(now_ms - np.array(times_ms, float), 0)
    due = due_shares(arrivals, np.minimum(ages_ms, config.wait_ms))
    decayed = decay(ages_ms, experiment.half_life_ms)
    observations = Observations(
        contexts=described,
        variants=np.array([experiment.roster.slot_of[variant] for variant in variants]),
        trials=due * decayed,
        total=np.array(earned) * decayed,
        offers=np.array([offers[allocation_id] for allocation_id in allocation_ids]),
        earlier=max(state.trials - len(rows), 0),
        scale=config.scale(totals.read(connection, experiment).extremes),
        events=np.array(events, float) if metric.is_mean else None,
        phase_starts=np.searchsorted(times_ms, cohorts.changes_ms).tolist(),
    )
    return TrainingSet(observations, find_mistakes(features, latest, described))


def _outcome(metric: Metric, tally: Tally) -> tuple[float, int]:
    """Returns a trial's excess, which under a mean is the sum over its events, and how many rewards count."""
    return metric.outcome(tally), tally.counted_rewards
