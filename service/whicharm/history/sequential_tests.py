"""Stores each experiment's sequential test, in the tables `ledgers` and `ledger_slices`."""

from collections.abc import Iterator

import msgspec
from sqlalchemy import delete, func, insert, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import experiments, ledger_slices, ledgers
from whicharm.history.trials import START
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position
from whicharm.stats.gain import GainEstimate
from whicharm.stats.sequential_test import FIRST_CHECKPOINT, SequentialTest


def read(connection: Connection, experiment: Experiment) -> SequentialTest:
    sums = connection.scalar(select(ledgers.c.sums).filter_by(experiment_id=experiment.id))
    segments, variants = experiment.shape
    if sums is None:
        return SequentialTest(variants, (), segments)
    return SequentialTest.from_bytes(sums, variants, segments, _slices(connection, experiment))


def _slices(connection: Connection, experiment: Experiment) -> Iterator[tuple[int, int, bytes]]:
    """Yields the test's slices, one query each, since PostgreSQL's driver would hold them all in memory."""
    listing = select(ledger_slices.c.part, ledger_slices.c.start).filter_by(experiment_id=experiment.id)
    for part, start in connection.execute(listing).all():
        query = listing.with_only_columns(ledger_slices.c.sums).filter_by(part=part, start=start)
        yield part, start, connection.execute(query).scalar_one()


def read_checkpoint(connection: Connection, experiment: Experiment) -> tuple[int, Position]:
    """Returns how many matured trials the next checkpoint needs, and the last trial judged."""
    columns = ledgers.c.checkpoint, ledgers.c.after_ms, ledgers.c.after_nonce
    row = connection.execute(select(*columns).filter_by(experiment_id=experiment.id)).first()
    return (row.checkpoint, (row.after_ms, row.after_nonce)) if row else (FIRST_CHECKPOINT, START)


def write(connection: Connection, experiment: Experiment, test: SequentialTest, after: Position) -> None:
    clear(connection, experiment.id)
    place = {"checkpoint": test.checkpoint, "after_ms": after[0], "after_nonce": after[1]}
    connection.execute(insert(ledgers), {"experiment_id": experiment.id, "sums": test.to_bytes()} | place)
    for piece in test.slices():
        bulk.insert_or_skip(connection, ledger_slices, [(experiment.id, *piece)])


def clear(connection: Connection, experiment_id: int) -> None:
    for table in (ledgers, ledger_slices):
        connection.execute(delete(table).filter_by(experiment_id=experiment_id))


def write_gain(connection: Connection, experiment: Experiment, gain: GainEstimate | None) -> None:
    """Keeps the gain beside the test, so that a summary need not read every experiment's sums."""
    estimate, variance = gain or (None, None)
    statement = update(ledgers).filter_by(experiment_id=experiment.id)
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
