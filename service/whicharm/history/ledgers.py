"""Stores the main metric's ledger, its gain, and a second ledger of just the pruned trials."""

import msgspec
from sqlalchemy import delete, func, insert, select, update

from whicharm.history.database import Connection
from whicharm.history.scopes import within
from whicharm.history.tables import experiments, ledgers, pruned_ledgers
from whicharm.history.trials import START
from whicharm.inference.gain import GainEstimate
from whicharm.inference.ledger import Ledger
from whicharm.model.access import Scope
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position
from whicharm.policies import Floats
from whicharm.stats.sums import Packed


def read(connection: Connection, experiment: Experiment) -> tuple[Ledger, Position]:
    """Returns the ledger, and the position of the last trial in it. Variants may have been added since."""
    if (row := connection.execute(select(ledgers).filter_by(experiment_id=experiment.id)).first()) is None:
        return _decode(experiment, None), START
    return _decode(experiment, row.sums), (row.after_ms, row.after_nonce)


def read_pruned(connection: Connection, experiment: Experiment) -> Ledger:
    query = select(pruned_ledgers.c.sums).filter_by(experiment_id=experiment.id)
    return _decode(experiment, connection.scalar(query))


def write(connection: Connection, experiment: Experiment, ledger: Ledger, after: Position) -> None:
    clear(connection, experiment.id)
    sums = _encode(ledger)
    row = {"experiment_id": experiment.id, "after_ms": after[0], "after_nonce": after[1], "sums": sums}
    connection.execute(insert(ledgers), row)


def write_pruned(connection: Connection, experiment: Experiment, ledger: Ledger) -> None:
    connection.execute(delete(pruned_ledgers).filter_by(experiment_id=experiment.id))
    connection.execute(insert(pruned_ledgers).values((experiment.id, _encode(ledger))))


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int]) -> None:
    """Renumbers both ledgers. The caller then stores the gain again."""
    ledger, after = read(connection, experiment)
    if after != START:
        ledger.keep(kept)
        write(connection, experiment, ledger, after)
    if (pruned := read_pruned(connection, experiment)).trials:
        pruned.keep(kept)
        write_pruned(connection, experiment, pruned)


def clear(connection: Connection, experiment_id: int) -> None:
    connection.execute(delete(ledgers).filter_by(experiment_id=experiment_id))


def _encode(ledger: Ledger) -> bytes:
    return msgspec.msgpack.encode(list(map(Packed.of, _arrays(ledger))))


def _decode(experiment: Experiment, sums: bytes | None) -> Ledger:
    ledger = Ledger(len(experiment.roster))
    if sums:
        stored = msgspec.msgpack.decode(sums, type=list[Packed])
        for array, packed in zip(_arrays(ledger)[: len(stored)], stored, strict=True):
            array[...] = packed.unpack(*array.shape)
        ledger.take_stock()
    return ledger


def _arrays(ledger: Ledger) -> list[Floats]:
    """Returns the arrays to store. Their order is part of the schema, and the last two may be missing."""
    gain = ledger.gain
    of_gain = gain.estimate, gain.observed_variance, gain.expected_variance, gain.lowest_probability
    return [ledger.served, *of_gain, ledger.personalisation.stacked, ledger.retired, ledger.most_variants]


def write_gain(connection: Connection, experiment: Experiment, gain: GainEstimate | None) -> None:
    """Stores the main metric's gain in its own columns, so that summaries need not decode the ledger."""
    estimate, variance = gain or (None, None)
    statement = update(ledgers).filter_by(experiment_id=experiment.id)
    connection.execute(statement.values(gain=estimate, gain_variance=variance))


def read_gain(connection: Connection, experiment: Experiment) -> GainEstimate | None:
    query = select(ledgers.c.gain, ledgers.c.gain_variance).filter_by(experiment_id=experiment.id)
    row = connection.execute(query.where(ledgers.c.gain.is_not(None))).first()
    return row and GainEstimate(*row)


def gains_by_range(
    connection: Connection, scope: Scope, simulated: bool
) -> list[tuple[tuple[float, float], int, GainEstimate]]:
    """Returns each reward range, how many of its experiments have a gain, and the sum of those gains."""
    ranges = experiments.c.reward_range
    query = select(ranges, func.count(), func.sum(ledgers.c.gain), func.sum(ledgers.c.gain_variance)).where(
        ledgers.c.experiment_id == experiments.c.id,
        ledgers.c.gain.is_not(None),
        experiments.c.simulated == simulated,
        within(connection, experiments.c.name, scope),
    )
    return [
        (msgspec.json.decode(text, type=tuple[float, float]), count, GainEstimate(*sums))
        for text, count, *sums in connection.execute(query.group_by(ranges).order_by(ranges))
    ]
