"""Keeps each experiment's ledger up with its matured trials."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from sqlalchemy import Connection, delete, insert, select, update

from whicharm import policies
from whicharm.analysis.arrays import Packed
from whicharm.analysis.blocks import Block
from whicharm.analysis.ledger import FIRST_CHECKPOINT, Ledger
from whicharm.analysis.shifts import shifts
from whicharm.history import bulk, records
from whicharm.history.records import Record
from whicharm.history.rewards import Position
from whicharm.history.tables import ledger_slices, ledgers
from whicharm.model.experiment import Experiment

# Keeps a transaction short.
_PREVIEW_TRIALS = 50_000


def read(connection: Connection, experiment: Experiment) -> Ledger:
    sums = connection.scalar(select(ledgers.c.sums).where(ledgers.c.experiment_id == experiment.id))
    segments, variants = experiment.shape
    if sums is None:
        return Ledger(variants, (), segments)
    return Ledger.from_bytes(sums, variants, segments, _slices(connection, experiment))


def _slices(connection: Connection, experiment: Experiment) -> Iterator[tuple[int, int, bytes]]:
    """One query each, since PostgreSQL's driver would fetch them all at once."""
    own = select(ledger_slices.c.part, ledger_slices.c.start).filter_by(experiment_id=experiment.id)
    for part, start in connection.execute(own).all():
        query = own.with_only_columns(ledger_slices.c.sums).filter_by(part=part, start=start)
        yield part, start, connection.execute(query).scalar_one()


def advance(connection: Connection, experiment: Experiment, matured: int, through_ms: int) -> bool:
    """Judges each checkpoint that the matured trials have reached, and says whether there was one."""
    checkpoint, start = _place(connection, experiment)
    if matured < checkpoint:
        return False
    if experiment.definition.state == "archived":
        # Rewards are ignored from then on, so later windows were cut short.
        through_ms = min(through_ms, experiment.state_since_ms - experiment.window_ms)
    ledger = read(connection, experiment)
    if (after := _feed(connection, experiment, ledger, start, matured, through_ms)) == start:
        return False
    clear(connection, experiment.id)
    place = {"checkpoint": ledger.checkpoint, "after_ms": after[0], "after_nonce": after[1]}
    sure = shifts(ledger).sure
    blobs = {"shifts": Packed.of(sure).to_bytes() if sure.any() else None, "sums": ledger.to_bytes()}
    connection.execute(
        insert(ledgers), {"experiment_id": experiment.id} | place | blobs | _gain(experiment, ledger)
    )
    for piece in ledger.slices():
        bulk.insert_or_skip(connection, ledger_slices, [(experiment.id, *piece)])
    return True


def stored_shifts(connection: Connection, experiment: Experiment) -> Packed | None:
    """The sure ones, kept apart since the sums of a wide experiment take long to read."""
    stored = connection.scalar(select(ledgers.c.shifts).where(ledgers.c.experiment_id == experiment.id))
    return None if stored is None else Packed.from_bytes(stored)


def preview(connection: Connection, experiment: Experiment, through_ms: int) -> Ledger:
    """With the next trials as they stand, matured or not. It proves nothing, and is never stored."""
    ledger, (_, after) = read(connection, experiment), _place(connection, experiment)
    _feed(connection, experiment, ledger, after, ledger.judged_trials + _PREVIEW_TRIALS, through_ms)
    return ledger


def _place(connection: Connection, experiment: Experiment) -> tuple[int, Position]:
    """The next checkpoint, and the last trial judged."""
    place = select(ledgers.c.checkpoint, ledgers.c.after_ms, ledgers.c.after_nonce)
    row = connection.execute(place.where(ledgers.c.experiment_id == experiment.id)).first()
    return (row.checkpoint, (row.after_ms, row.after_nonce)) if row else (FIRST_CHECKPOINT, records.START)


def _feed(
    connection: Connection,
    experiment: Experiment,
    ledger: Ledger,
    after: Position,
    most: int,
    through_ms: int,
) -> Position:
    """Whole checkpoints only, until the ledger has `most` trials. Gives the last trial that it took."""
    while ledger.checkpoint <= most:
        wanted = ledger.checkpoint - ledger.judged_trials
        trials = records.page(connection, experiment, after, through_ms, wanted)
        if len(trials) < wanted:
            break
        for block in _blocks(connection, experiment, trials):
            ledger.add(block)
        ledger.judge()
        after = trials[-1].position
    return after


def restate_gain(connection: Connection, experiment: Experiment) -> None:
    """Whether a gain can be given depends on the definition too."""
    gain = _gain(experiment, read(connection, experiment))
    connection.execute(update(ledgers).where(ledgers.c.experiment_id == experiment.id), gain)


def clear(connection: Connection, experiment_id: int) -> None:
    for table in (ledgers, ledger_slices):
        connection.execute(delete(table).where(table.c.experiment_id == experiment_id))


def _gain(experiment: Experiment, ledger: Ledger) -> dict[str, float | None]:
    if no_gain_because(experiment, ledger):
        return {"gain": None, "gain_variance": None}
    sums, span = ledger.gain, experiment.span
    return {"gain": float(sums.estimate) * span, "gain_variance": float(sums.variance) * span**2}


def no_gain_because(experiment: Experiment, ledger: Ledger) -> str | None:
    definition = experiment.definition
    promised = policies.promised_share(definition.policy, definition.min_share)
    if not promised:
        return (
            f"`{definition.policy.name}` keeps no traffic on the variants that it gives up on, so the log"
            " cannot say what an even split would have earned. Set `min_share`, or use `tuned_thompson`."
        )
    if not ledger.judged_trials:
        return "Too few trials have matured."
    if not ledger.gain_has_floor(promised):
        return "A variant's probability was too low for this many trials. A higher `min_share` prevents that."
    if not ledger.gain_has_rewards():
        return "The matured trials hold too few successes, or too few failures."
    return None


def _blocks(connection: Connection, experiment: Experiment, trials: list[Record]) -> Iterator[Block]:
    variants, missing = len(experiment.definition.variants), experiment.definition.missing_reward
    for start in range(0, len(trials), records.PAGE_TRIALS):
        page = trials[start : start + records.PAGE_TRIALS]
        groups: defaultdict[int, list[Record]] = defaultdict(list)
        for trial in page:
            groups[trial.allocation_id].append(trial)
        allocations = records.allocations_of(connection, experiment, page)
        for allocation_id, group in groups.items():
            allocation = np.full(variants, np.nan)
            allocation[: len(allocations[allocation_id])] = allocations[allocation_id]
            served = np.array([trial.variant for trial in group])
            rewards = np.array(
                [experiment.rescale(missing if each.reward is None else each.reward) for each in group]
            )
            sums = [np.bincount(served, rewards**power, variants).astype(float) for power in range(3)]
            yield Block(allocation, sums[0], sums[1], sums[2], group[0].segment)
