"""Gain over an even split, for one experiment and over all."""

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, func, select

from whicharm.analysis.gain import margin
from whicharm.analysis.ledger import Ledger
from whicharm.history.ledgers import no_gain_because
from whicharm.history.tables import experiments, ledgers, totals
from whicharm.model.experiment import Experiment


class Gain(Struct):
    estimate: float | None
    interval: tuple[float, float] | None
    reason: str | None


class RangeGain(Struct):
    reward_range: tuple[float, float]
    experiments: int
    gain: Gain


class Total(Struct):
    experiments: int
    trials: int
    rewards: int
    gain: Gain
    gain_by_range: list[RangeGain]


class Summary(Total):
    simulated: Total


def of(experiment: Experiment, ledger: Ledger) -> Gain:
    if reason := no_gain_because(experiment, ledger):
        return Gain(None, None, reason)
    return _gain(
        float(ledger.gain.estimate) * experiment.span, float(ledger.gain.variance) * experiment.span**2
    )


def summary(connection: Connection) -> Summary:
    real, simulated = _total(connection, simulated=False), _total(connection, simulated=True)
    return Summary(**msgspec.structs.asdict(real), simulated=simulated)


def _gain(estimate: float, variance: float) -> Gain:
    half = float(margin(variance))
    return Gain(estimate, (estimate - half, estimate + half), None)


def _total(connection: Connection, simulated: bool) -> Total:
    chosen = experiments.c.simulated == simulated
    count = connection.execute(select(func.count()).where(chosen)).scalar_one()
    counted = select(func.sum(totals.c.trials), func.sum(totals.c.rewarded))
    trials, rewards = connection.execute(
        counted.where(totals.c.experiment_id == experiments.c.id, chosen)
    ).one()
    # Conversions and money cannot be added, so each range has its own sum.
    sums = select(
        experiments.c.reward_range, func.count(), func.sum(ledgers.c.gain), func.sum(ledgers.c.gain_variance)
    )
    sums = sums.where(ledgers.c.experiment_id == experiments.c.id, ledgers.c.gain.is_not(None), chosen)
    by_range = [
        RangeGain(msgspec.json.decode(text, type=tuple[float, float]), number, _gain(estimate, variance))
        for text, number, estimate, variance in connection.execute(
            sums.group_by(experiments.c.reward_range).order_by(experiments.c.reward_range)
        )
    ]
    headline = [each.gain for each in by_range if len(by_range) == 1 or each.reward_range == (0, 1)]
    reason = (
        "The ranges differ: see `gain_by_range`." if by_range else "No experiment's log supports a gain yet."
    )
    gain = headline[0] if headline else Gain(None, None, reason)
    return Total(count, int(trials or 0), int(rewards or 0), gain, by_range)
