"""Stores each metric's sequential test, in the tables `ledgers` and `ledger_slices`, and the planned look."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
from sqlalchemy import delete, func, insert, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import experiments, ledger_slices, ledgers, looks
from whicharm.history.trials import end_of
from whicharm.inference.gain import GainEstimate
from whicharm.inference.sequential_test import SequentialTest, next_checkpoint
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position
from whicharm.policies import Bools


def read(connection: Connection, experiment: Experiment, metric: Metric) -> SequentialTest:
    key = {"experiment_id": experiment.id, "metric": metric.position}
    sums = connection.scalar(select(ledgers.c.sums).filter_by(**key))
    (segments, variants), planned = experiment.shape, _planned(experiment, metric)
    if sums is None:
        return SequentialTest(variants, (), segments, planned)
    return SequentialTest.from_bytes(sums, variants, segments, _slices(connection, key), planned)


def _planned(experiment: Experiment, metric: Metric) -> int | None:
    return None if metric.position else experiment.definition.planned_trials


def _slices(connection: Connection, key: dict[str, int]) -> Iterator[tuple[int, int, bytes]]:
    """Yields the test's slices, one query each, since PostgreSQL's driver would hold them all in memory."""
    listing = select(ledger_slices.c.part, ledger_slices.c.start).filter_by(**key)
    for part, start in connection.execute(listing).all():
        query = listing.with_only_columns(ledger_slices.c.sums).filter_by(part=part, start=start)
        yield part, start, connection.execute(query).scalar_one()


def read_checkpoint(connection: Connection, experiment: Experiment, metric: Metric) -> tuple[int, Position]:
    """Returns how many matured trials the next checkpoint needs, and the last trial judged."""
    columns = ledgers.c.checkpoint, ledgers.c.after_ms, ledgers.c.after_nonce
    query = select(*columns).filter_by(experiment_id=experiment.id, metric=metric.position)
    if row := connection.execute(query).first():
        return row.checkpoint, (row.after_ms, row.after_nonce)
    return next_checkpoint(0, len(experiment.roster), _planned(experiment, metric)), end_of(
        metric.since_ms - 1
    )


def write(
    connection: Connection, experiment: Experiment, metric: Metric, test: SequentialTest, after: Position
) -> None:
    clear(connection, experiment.id, metric)
    key = {"experiment_id": experiment.id, "metric": metric.position}
    place = {"checkpoint": test.checkpoint, "after_ms": after[0], "after_nonce": after[1]}
    connection.execute(insert(ledgers), key | place | {"sums": test.to_bytes()})
    for piece in test.slices():
        bulk.insert_or_skip(connection, ledger_slices, [(*key.values(), *piece)])


def clear(connection: Connection, experiment_id: int, metric: Metric) -> None:
    for table in (ledgers, ledger_slices):
        connection.execute(delete(table).filter_by(experiment_id=experiment_id, metric=metric.position))


def read_look(connection: Connection, experiment: Experiment) -> Bools | None:
    """Returns which variant beat which at the planned look, or None if it has not been taken."""
    if (stored := connection.scalar(select(looks.c.beats).filter_by(experiment_id=experiment.id))) is None:
        return None
    then = math.isqrt(len(stored))
    return np.pad(np.frombuffer(stored, bool).reshape(then, then), (0, len(experiment.roster) - then))


def write_look(connection: Connection, experiment: Experiment, beats: Bools) -> None:
    """Stores the planned look, unless an earlier one is stored."""
    bulk.insert_or_skip(connection, looks, [(experiment.id, beats.tobytes())])


def write_gain(connection: Connection, experiment: Experiment, gain: GainEstimate | None) -> None:
    """Keeps the gain beside the test, so that a summary need not read every experiment's sums."""
    estimate, variance = gain or (None, None)
    statement = update(ledgers).filter_by(experiment_id=experiment.id, metric=0)
    connection.execute(statement.values(gain=estimate, gain_variance=variance))


def read_gain(connection: Connection, experiment: Experiment) -> GainEstimate | None:
    query = select(ledgers.c.gain, ledgers.c.gain_variance).filter_by(experiment_id=experiment.id)
    row = connection.execute(query.where(ledgers.c.gain.is_not(None))).first()
    return row and GainEstimate(*row)


def gains_by_range(
    connection: Connection, simulated: bool
) -> list[tuple[tuple[float, float], int, GainEstimate]]:
    """Returns each reward range, how many of its experiments have a gain, and the sum of those gains."""
    ranges = experiments.c.reward_range
    query = select(ranges, func.count(), func.sum(ledgers.c.gain), func.sum(ledgers.c.gain_variance)).where(
        ledgers.c.experiment_id == experiments.c.id,
        ledgers.c.gain.is_not(None),
        experiments.c.simulated == simulated,
    )
    return [
        (msgspec.json.decode(text, type=tuple[float, float]), count, GainEstimate(*sums))
        for text, count, *sums in connection.execute(query.group_by(ranges).order_by(ranges))
    ]
