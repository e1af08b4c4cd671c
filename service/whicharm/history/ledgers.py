"""Stores each metric's ledger, and the result of the planned look (the one test at `planned_trials`)."""

import math
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from sqlalchemy import delete, func, insert, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import experiments, ledger_slices, ledgers, looks
from whicharm.history.trials import end_of
from whicharm.inference.gain import GainEstimate
from whicharm.inference.ledger import Ledger
from whicharm.inference.sequential_test import next_checkpoint
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position
from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Packed

# An array with more numbers than this is stored in slices of this many.
_SLICE_NUMBERS = 100_000
# An array's place in `_arrays`, the first of its rows, and those rows as little-endian doubles.
Slice = tuple[int, int, bytes]


def read(connection: Connection, experiment: Experiment, metric: Metric) -> Ledger:
    key = {"experiment_id": experiment.id, "metric": metric.position}
    strata, variants = experiment.shape
    ledger = Ledger(variants, (), strata, metric.planned_trials)
    if sums := connection.scalar(select(ledgers.c.sums).filter_by(**key)):
        restore(ledger, sums, _read_slices(connection, key))
    return ledger


def _read_slices(connection: Connection, key: dict[str, int]) -> Iterator[Slice]:
    """Yields a ledger's slices, one query each, since PostgreSQL's driver would hold them all in memory."""
    listing = select(ledger_slices.c.part, ledger_slices.c.start).filter_by(**key)
    for part, start in connection.execute(listing).all():
        query = listing.with_only_columns(ledger_slices.c.sums).filter_by(part=part, start=start)
        yield part, start, connection.execute(query).scalar_one()


def read_checkpoint(connection: Connection, experiment: Experiment, metric: Metric) -> tuple[int, Position]:
    """Returns the number of matured trials at the next checkpoint, and the last judged trial's position."""
    columns = ledgers.c.checkpoint, ledgers.c.after_ms, ledgers.c.after_nonce
    query = select(*columns).filter_by(experiment_id=experiment.id, metric=metric.position)
    if row := connection.execute(query).first():
        return row.checkpoint, (row.after_ms, row.after_nonce)
    first = next_checkpoint(0, len(experiment.roster), metric.planned_trials)
    return first, end_of(metric.since_ms - 1)


def write(
    connection: Connection, experiment: Experiment, metric: Metric, ledger: Ledger, after: Position
) -> None:
    clear(connection, experiment.id, metric)
    key = {"experiment_id": experiment.id, "metric": metric.position}
    place = {"checkpoint": ledger.test.checkpoint, "after_ms": after[0], "after_nonce": after[1]}
    connection.execute(insert(ledgers), key | place | {"sums": encode(ledger)})
    for piece in slices(ledger):
        bulk.insert_or_skip(connection, ledger_slices, [(*key.values(), *piece)])


def clear(connection: Connection, experiment_id: int, metric: Metric) -> None:
    for table in (ledgers, ledger_slices):
        connection.execute(delete(table).filter_by(experiment_id=experiment_id, metric=metric.position))


def encode(ledger: Ledger) -> bytes:
    """Serialises the ledger's arrays. Of a large array it keeps only the shape: `slices` has the numbers."""
    arrays = _arrays(ledger)
    packed = [Packed(each.shape, b"") if each.size > _SLICE_NUMBERS else Packed.of(each) for each in arrays]
    return msgspec.msgpack.encode(packed)


def slices(ledger: Ledger) -> Iterator[Slice]:
    """Yields the slices of the ledger's large arrays, except those that hold only zeros."""
    for part, array in enumerate(_arrays(ledger)):
        if array.size > _SLICE_NUMBERS:
            # Whole rows, so that each still has its place once variants are added.
            rows, height = array.reshape(-1, array.shape[-1]), _SLICE_NUMBERS // array.shape[-1]
            for start in range(0, len(rows), height):
                if rows[start : start + height].any():
                    yield part, start, rows[start : start + height].astype("<f8").tobytes()


def restore(ledger: Ledger, encoded: bytes, stored_slices: Iterable[Slice]) -> None:
    """Fills an empty ledger from `encode`'s and `slices`' output. Variants and strata may have been added."""
    arrays, stored = _arrays(ledger), msgspec.msgpack.decode(encoded, type=list[Packed])
    for array, packed in zip(arrays, stored, strict=True):
        if packed.data:
            array[...] = packed.unpack(*array.shape)
    for part, start, numbers in stored_slices:
        *leading, width = stored[part].shape
        rows = np.frombuffer(numbers, "<f8").reshape(-1, width)
        places = np.unravel_index(start + np.arange(len(rows)), leading)
        arrays[part][..., :width][places] = rows
    ledger.test.take_stock()
    ledger.gain.trials[...] = ledger.test.judged_trials


def _arrays(ledger: Ledger) -> list[Floats]:
    """Returns the arrays to store. Their order is part of the schema."""
    test, pairs, gain = ledger.test, ledger.test.pairs, ledger.gain
    return [
        *(test.served, test.offers, pairs.segment_trials),
        *(pairs.score, pairs.observed_variance, pairs.expected_variance, pairs.overlap, pairs.proven),
        *(gain.estimate, gain.observed_variance, gain.expected_variance, gain.lowest_probability),
        *(pairs.centre, ledger.personalisation.stacked),
    ]


def read_look(connection: Connection, experiment: Experiment) -> Bools | None:
    """Returns a (slots, slots) matrix of who beat whom at the planned look, or None before that look."""
    if (stored := connection.scalar(select(looks.c.beats).filter_by(experiment_id=experiment.id))) is None:
        return None
    then = math.isqrt(len(stored))
    return np.pad(np.frombuffer(stored, bool).reshape(then, then), (0, len(experiment.roster) - then))


def write_look(connection: Connection, experiment: Experiment, beats: Bools) -> None:
    """Stores the result of the planned look, unless one is stored already."""
    bulk.insert_or_skip(connection, looks, [(experiment.id, beats.tobytes())])


def write_gain(connection: Connection, experiment: Experiment, gain: GainEstimate | None) -> None:
    """Stores the main metric's gain in its own columns, so that summaries need not decode the ledger."""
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
