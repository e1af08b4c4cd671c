"""What a report says of the gain over an even split, for one experiment and summed over all experiments."""

from typing import Annotated

import msgspec
from msgspec import Struct

from whicharm import policies
from whicharm.history import ledgers, totals
from whicharm.history.database import Connection
from whicharm.inference.gain import GainEstimate, margin
from whicharm.inference.ledger import Ledger
from whicharm.learners.registry import LEARNERS
from whicharm.model.access import Scope
from whicharm.model.experiment import Experiment
from whicharm.model.validation import means
from whicharm.stats.sums import Extremes


class Gain(Struct):
    estimate: Annotated[float | None, means("The extra reward earned.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%.")]
    reason: Annotated[str | None, means("Why there is no estimate.")]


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


def describe_gain(connection: Connection, experiment: Experiment, ledger: Ledger, extremes: Extremes) -> Gain:
    if reason := _no_gain_because(experiment, ledger, extremes):
        return Gain(None, None, reason)
    # The stored gain can cover trials past the ledger's last checkpoint.
    return _with_interval(ledgers.read_gain(connection, experiment) or _gain_of(ledger))


def estimate_gain(experiment: Experiment, ledger: Ledger, extremes: Extremes) -> GainEstimate | None:
    """Returns the gain, if the trials support an interval for it."""
    return None if _no_gain_because(experiment, ledger, extremes) else _gain_of(ledger)


def earns_nothing_because(experiment: Experiment) -> str | None:
    """Returns the reason shown to users, if the main metric's outcomes cannot be added up as earnings."""
    if experiment.metric.is_mean:
        return "A mean for each event has no total to gain."
    return LEARNERS[experiment.definition.learner].earns_nothing_because


def _gain_of(ledger: Ledger) -> GainEstimate:
    return GainEstimate(float(ledger.gain.estimate), float(ledger.gain.variance))


def summary(connection: Connection, scope: Scope) -> Summary:
    real, simulated = _total(connection, scope, simulated=False), _total(connection, scope, simulated=True)
    return Summary(**msgspec.structs.asdict(real), simulated=simulated)


def _with_interval(gain: GainEstimate) -> Gain:
    half = float(margin(gain.variance))
    return Gain(gain.estimate, (gain.estimate - half, gain.estimate + half), None)


def _total(connection: Connection, scope: Scope, simulated: bool) -> Total:
    # Conversions and money cannot be added, so each range has its own sum.
    by_range = [
        RangeGain(reward_range, count, _with_interval(gain))
        for reward_range, count, gain in ledgers.gains_by_range(connection, scope, simulated)
    ]
    headline = [entry.gain for entry in by_range if len(by_range) == 1 or entry.reward_range == (0, 1)]
    reason = (
        "The ranges differ: see `gain_by_range`." if by_range else "No experiment has enough results yet."
    )
    gain = headline[0] if headline else Gain(None, None, reason)
    return Total(*totals.count_all(connection, scope, simulated), gain, by_range)


def _no_gain_because(experiment: Experiment, ledger: Ledger, extremes: Extremes) -> str | None:
    definition = experiment.definition
    if reason := earns_nothing_because(experiment):
        return reason
    promised = policies.promised_share(definition.policy, definition.min_share)
    if not promised:
        return (
            f"`{definition.policy.name}` keeps no traffic on the variants that it gives up on, so nothing"
            " says how an even split would have done. Set `min_share`, or set `policy` to `tuned_thompson`."
        )
    if not ledger.trials:
        return "Too few visitors have had their time."
    if not ledger.gain_has_floor(promised):
        return "A variant's share was too low for this many visitors. A higher `min_share` prevents that."
    if not ledger.has_enough_rewards(extremes):
        return "The results so far are too few, or too alike."
    return None
