"""Stores each metric's sequential test, its stragglers, and the result of the planned look.

A straggler is a trial or reward that was stored after the test had passed its age, as when a deferred
decision is exposed, or a node stalls. It waits in a table until the test is next brought up to date.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import bindparam, delete, insert, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import looks, sequential_test_slices, sequential_tests, stragglers
from whicharm.history.trials import in_order
from whicharm.inference.ages import ages_ms, has_too_many_pairs
from whicharm.inference.contrast import DUEL_RHO, RHO
from whicharm.inference.pairwise import PairwiseSums, places_for
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position, Reward, Trial
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Extremes, Packed

# The sums are stored in slices of this many numbers, so that storing them makes no whole copy.
_SLICE_NUMBERS = 100_000
_PROOF = np.dtype([("winner", "<u2"), ("loser", "<u2"), ("least", "<f8")])

# Every report reads these for each metric, and building a query takes longer than running it.
_KEY: dict[str, Any] = {name: bindparam(name) for name in ("experiment_id", "metric")}
_STANDING = select(*sequential_tests.c["compared_at_ms", "trials", "proofs", "has_predictions"]).filter_by(
    **_KEY
)
_SLICE = select(sequential_test_slices.c.sums).filter_by(**_KEY, start=bindparam("start"))


class Standing(NamedTuple):
    """How far a stored test has come."""

    compared_at_ms: int  # it holds the trials and rewards as they stood at this time; 0 if it is empty
    trials: Floats  # `PairwiseSums.trials`, in the shape that it was stored with
    proofs: bytes
    has_predictions: bool = False  # whether the sums were stored with those of predictions


class Stragglers(NamedTuple):
    trials: set[Position]
    rewarded: set[Position]  # the trials that have a straggling reward


def ages_of(experiment: Experiment, metric: Metric) -> list[int]:
    """Returns the ages, in ms, at which the metric's trials are compared."""
    return [int(age) for age in ages_ms(metric.final_age_ms, has_one_age(experiment))]


def has_one_age(experiment: Experiment) -> bool:
    return experiment.has_one_age or has_too_many_pairs(1 + len(experiment.segments), len(experiment.roster))


def is_adjusted(experiment: Experiment) -> bool:
    """Returns whether comparisons are adjusted by attributes. A duel's visitor sees both variants already."""
    return bool(experiment.attributes) and not experiment.is_duel


def empty_sums(
    experiment: Experiment, metric: Metric, ages: int, has_predictions: bool = False
) -> PairwiseSums:
    # A duel's rate is a mean over the duels that were answered.
    aggregate = "mean" if experiment.is_duel else metric.aggregate
    return PairwiseSums(
        len(experiment.roster), (), 1 + len(experiment.segments), ages, aggregate, has_predictions
    )


def read_standing(connection: Connection, experiment: Experiment, metric: Metric) -> Standing:
    row = connection.execute(_STANDING, _key(experiment, metric)).first()
    places = places_for(len(ages_of(experiment, metric)))
    # An experiment that grows too wide for several ages starts again with one.
    if row and row.compared_at_ms and len(trials := Packed.from_bytes(row.trials).unpack()) == places:
        return Standing(row.compared_at_ms, trials, row.proofs, row.has_predictions)
    return Standing(0, np.zeros((places, 0, 0)), row.proofs if row else b"")


def read(
    connection: Connection,
    experiment: Experiment,
    metric: Metric,
    extremes: Extremes,
    standing: Standing | None = None,
) -> SequentialTest:
    """Returns the metric's test. It may have gained variants, segments or attributes since it was stored."""
    _, trials, proofs, has_predictions = standing or read_standing(connection, experiment, metric)
    pairs = empty_sums(experiment, metric, len(ages_of(experiment, metric)), has_predictions)
    places, segments, variants = trials.shape
    pairs.trials[:, :segments, :variants] = trials
    shape = *pairs.sums.shape[:2], places, segments, variants
    # One query for each slice, since PostgreSQL's driver would hold them all in memory.
    for start in range(0, math.prod(shape), _SLICE_NUMBERS // max(variants, 1)):
        if numbers := connection.scalar(_SLICE, _key(experiment, metric) | {"start": start}):
            rows = np.frombuffer(numbers, "<f8").reshape(-1, variants)
            pairs.sums[..., :variants][np.unravel_index(start + np.arange(len(rows)), shape)] = rows
    pairs.keep_predictions(is_adjusted(experiment))
    shared_by = 1 if metric.is_main else len(experiment.metrics) - 1
    rho = DUEL_RHO if experiment.is_duel else RHO
    terms = Terms(metric.ends, bool(metric.planned_trials), shared_by, rho, len(experiment.retired_names))
    test = SequentialTest(pairs, terms, extremes)
    test.proven = _decode_proofs(proofs, len(experiment.roster))
    return test


def read_beats(connection: Connection, experiment: Experiment) -> Bools:
    """Returns a (slots, slots) matrix of who has beaten whom in the main metric, without reading the sums."""
    query = select(sequential_tests.c.proofs).filter_by(**_key(experiment, experiment.metric))
    return _decode_proofs(connection.scalar(query) or b"", len(experiment.roster)) > 0


def write(
    connection: Connection, experiment: Experiment, metric: Metric, test: SequentialTest, compared_at_ms: int
) -> None:
    clear(connection, experiment, metric)
    key, sums = _key(experiment, metric), test.pairs.sums
    proofs = np.rec.fromarrays([*np.nonzero(test.beats), test.proven[test.beats]], dtype=_PROOF).tobytes()
    row = {"compared_at_ms": compared_at_ms, "trials": Packed.of(test.pairs.trials).to_bytes()}
    row |= {"proofs": proofs, "has_predictions": test.pairs.has_predictions}
    connection.execute(insert(sequential_tests), key | row)
    rows, height = sums.reshape(-1, sums.shape[-1]), _SLICE_NUMBERS // sums.shape[-1]
    for start in range(0, len(rows), height):
        if (piece := rows[start : start + height]).any():
            values = *key.values(), start, piece.astype("<f8").tobytes()
            bulk.insert_or_skip(connection, sequential_test_slices, [values])


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int]) -> None:
    for metric in experiment.metrics:
        standing = read_standing(connection, experiment, metric)
        if standing.compared_at_ms or standing.proofs:
            test = read(connection, experiment, metric, Extremes(0, 0), standing)
            test.keep(kept)
            write(connection, experiment, metric, test, standing.compared_at_ms)
        else:  # sums of other ages may be stored, which would fit again once the variants are fewer
            clear(connection, experiment, metric)


def keep_final_age(connection: Connection, experiment: Experiment) -> None:
    """Stores each metric's test as one with a single age, without reading any trial."""
    for metric in experiment.metrics:
        if (standing := read_standing(connection, experiment, metric)).compared_at_ms:
            test = read(connection, experiment, metric, Extremes(0, 0), standing)
            test.pairs.keep_final_age()
            write(connection, experiment, metric, test, standing.compared_at_ms)


def write_time(connection: Connection, experiment: Experiment, metric: Metric, compared_at_ms: int) -> None:
    """Moves a stored test on to a time by which it has gained nothing. 0 empties it, but for its proofs."""
    statement = update(sequential_tests).filter_by(**_key(experiment, metric))
    connection.execute(statement.values(compared_at_ms=compared_at_ms))


def clear(connection: Connection, experiment: Experiment, metric: Metric) -> None:
    for table in (sequential_tests, sequential_test_slices):
        connection.execute(delete(table).filter_by(**_key(experiment, metric)))


def _key(experiment: Experiment, metric: Metric) -> dict[str, int]:
    return {"experiment_id": experiment.id, "metric": metric.position}


def _decode_proofs(encoded: bytes, variants: int) -> Floats:
    proofs, proven = np.frombuffer(encoded, _PROOF), np.zeros((variants, variants))
    proven[proofs["winner"], proofs["loser"]] = proofs["least"]
    return proven


def note_trials(
    connection: Connection, experiment: Experiment, trials: Iterable[Trial], compared_at_ms: int
) -> None:
    """Lists as stragglers those new trials that a test, brought up to that time, may have passed."""
    passed_ms = [compared_at_ms - ages_of(experiment, metric)[0] for metric in experiment.metrics]
    latest_ms = max(passed_ms)
    rows = [
        (experiment.id, position, *trial.position, True, "")
        for trial in trials
        if trial.decided_at_ms <= latest_ms
        for position, through_ms in enumerate(passed_ms)
        if trial.decided_at_ms <= through_ms
    ]
    bulk.insert_or_skip(connection, stragglers, rows)


def note_rewards(
    connection: Connection, metric: Metric, rewards: Iterable[Reward], compared_at_ms: int
) -> bool:
    """Lists as stragglers the new rewards that arrived by that time, and returns whether there are any."""
    rows = [
        (reward.experiment_id, metric.position, *reward.position, False, reward.event_id)
        for reward in rewards
        if reward.rewarded_at_ms <= compared_at_ms
    ]
    bulk.insert_or_skip(connection, stragglers, rows)
    return bool(rows)


def read_stragglers(connection: Connection, experiment: Experiment, metric: Metric) -> Stragglers:
    query = select(stragglers.c.is_trial, *in_order(stragglers)).filter_by(**_key(experiment, metric))
    waiting = Stragglers(set(), set())
    for is_trial, decided_at_ms, nonce in connection.execute(query):
        (waiting.trials if is_trial else waiting.rewarded).add((decided_at_ms, nonce))
    return waiting


def clear_stragglers(connection: Connection, experiment: Experiment, metric: Metric) -> None:
    connection.execute(delete(stragglers).filter_by(**_key(experiment, metric)))


def read_look(connection: Connection, experiment: Experiment) -> Bools | None:
    """Returns a (slots, slots) matrix of who beat whom at the planned look, or None before that look."""
    if (stored := connection.scalar(select(looks.c.beats).filter_by(experiment_id=experiment.id))) is None:
        return None
    then = math.isqrt(len(stored))
    return np.pad(np.frombuffer(stored, bool).reshape(then, then), (0, len(experiment.roster) - then))


def write_look(connection: Connection, experiment: Experiment, beats: Bools) -> None:
    """Stores the result of the planned look, unless one is stored already."""
    bulk.insert_or_skip(connection, looks, [(experiment.id, beats.tobytes())])
