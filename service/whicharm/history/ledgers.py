"""Stores the main metric's ledger, and its gain."""

import msgspec
from sqlalchemy import delete, func, insert, select, update

from whicharm.history.database import Connection
from whicharm.history.scopes import within
from whicharm.history.tables import experiments, ledgers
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
    ledger = Ledger(len(experiment.roster))
    if (row := connection.execute(select(ledgers).filter_by(experiment_id=experiment.id)).first()) is None:
        return ledger, START
    stored = msgspec.msgpack.decode(row.sums, type=list[Packed])
    for array, packed in zip(_arrays(ledger)[: len(stored)], stored, strict=True):
        array[...] = packed.unpack(*array.shape)
    ledger.take_stock()
    return ledger, (row.after_ms, row.after_nonce)


def write(connection: Connection, experiment: Experiment, ledger: Ledger, after: Position) -> None:
    clear(connection, experiment.id)
    sums = msgspec.msgpack.encode(list(map(Packed.of, _arrays(ledger))))
    row = {"experiment_id": experiment.id, "after_ms": after[0], "after_nonce": after[1], "sums": sums}
    connection.execute(insert(ledgers), row)


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int]) -> None:
    """Renumbers the ledger. The caller then stores its gain again."""
    ledger, after = read(connection, experiment)
    if after != START:
        ledger.keep(kept)
        write(connection, experiment, ledger, after)


def clear(connection: Connection, experiment_id: int) -> None:
    connection.execute(delete(ledgers).filter_by(experiment_id=experiment_id))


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
