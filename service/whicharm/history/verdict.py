"""The verdict, as a report words it."""

from datetime import datetime

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from whicharm import policies
from whicharm.analysis import learning, overall
from whicharm.analysis.cohorts import EXCESS, TRIALS
from whicharm.analysis.ledger import Ledger
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats

# An even split of two variants gives an overlap of a quarter of the trials.
_THIN_OVERLAP = 0.01


class Comparison(Struct):
    variant: str
    versus: str
    difference: float | None
    interval: tuple[float, float] | None
    beats: bool


class Verdict(Struct):
    winner: str | None
    leader: str | None
    contenders: list[str]
    matured_trials: int
    judged_trials: int
    first_matures_at: datetime | None
    message: str
    comparisons: list[Comparison]


def leading(experiment: Experiment, ledger: Ledger, sums: Floats, shifts: Floats | None) -> int:
    evidence = learning.counted(sums, experiment.missing, match_variance=True)
    return overall.leader(evidence, sums[TRIALS].sum(-1).clip(0), shifts, _contending(experiment, ledger))


def _contending(experiment: Experiment, ledger: Ledger) -> NDArray[np.bool_]:
    unbeaten = experiment.enabled & ~ledger.beaten(experiment.enabled)
    # They can beat each other in a ring.
    return unbeaten if experiment.half_life_ms is None and unbeaten.any() else experiment.enabled


def verdict(
    experiment: Experiment,
    ledger: Ledger,
    sums: Floats,
    shifts: Floats | None,
    matured: int,
    first_trial_ms: int | None,
) -> Verdict:
    names, enabled = list(experiment.positions), experiment.enabled
    leader, lasting = leading(experiment, ledger, sums, shifts), experiment.half_life_ms is None
    found = Verdict(
        winner=names[leader] if lasting and ledger.winners(enabled)[leader] else None,
        leader=names[leader] if sums[EXCESS].any() else None,
        contenders=[names[at] for at in np.flatnonzero(_contending(experiment, ledger))],
        matured_trials=matured,
        judged_trials=ledger.judged_trials,
        first_matures_at=None
        if first_trial_ms is None
        else to_datetime(first_trial_ms + experiment.window_ms),
        message="",
        comparisons=_comparisons(experiment, ledger, leader),
    )
    overlap = ledger.pairs.totals(slice(leader, leader + 1))[2][0]
    rivals = enabled & ~ledger.pairs.beats[leader] & (np.arange(len(names)) != leader)
    thin = bool((overlap[rivals] < _THIN_OVERLAP * ledger.judged_trials / enabled.sum()).any())
    unjudged = [names[at] for at in np.flatnonzero(enabled & ~ledger.offered)]
    next_step = _next_step(experiment, thin, unjudged if ledger.judged_trials else [])
    found.message = _known(experiment, found) or f"{_standing(experiment, found)} {next_step}"
    return found


def _comparisons(experiment: Experiment, ledger: Ledger, leader: int) -> list[Comparison]:
    variants, beats, found = experiment.definition.variants, ledger.pairs.beats, []
    for versus in dict.fromkeys((experiment.control, leader)):
        # Its differences from all the others, turned round.
        row = ledger.differences(slice(versus, versus + 1))
        differences, highs, lows = ((0 - each[0] * experiment.span).tolist() for each in row)
        found += [
            Comparison(
                variants[at].name,
                variants[versus].name,
                None if np.isnan(differences[at]) else differences[at],
                None if np.isnan(differences[at]) else (lows[at], highs[at]),
                bool(beats[at, versus]),
            )
            for at in range(len(variants))
            if at != versus
        ]
    return found


def _known(experiment: Experiment, found: Verdict) -> str | None:
    """The message, wherever more traffic is not the answer."""
    if found.winner is not None:
        caveat = (
            " That is over all segments together; one of them may favour another."
            if experiment.segments
            else ""
        )
        others = "variant" if experiment.enabled.all() else "enabled variant"
        return f"“{found.winner}” wins: it has beaten every other {others}.{caveat}"
    if experiment.half_life_ms is not None:
        ahead = f" “{found.leader}” is ahead for now." if found.leader else ""
        return f"There is no lasting winner: `half_life_seconds` says that the best variant changes.{ahead}"
    if found.first_matures_at is None:
        return "No trials yet."
    if experiment.enabled.sum() < 2:
        return "Only one variant is enabled, so there is nothing to compare."
    if not found.matured_trials:
        return (
            "No winner yet: a trial is judged only after its window closes, and the first closes on"
            f" {found.first_matures_at:%Y-%m-%d at %H:%M} UTC."
        )
    return None


def _standing(experiment: Experiment, found: Verdict) -> str:
    beaten = int(experiment.enabled.sum()) - len(found.contenders)
    out = f" {beaten:,} of the variants {'is' if beaten == 1 else 'are'} beaten." if beaten else ""
    ahead = f" “{found.leader}” is ahead, which may still be chance." if found.leader else ""
    trials = "trial" if found.matured_trials == 1 else "trials"
    return f"No winner after {found.matured_trials:,} matured {trials}.{ahead}{out}"


def _next_step(experiment: Experiment, thin: bool, unjudged: list[str]) -> str:
    definition = experiment.definition
    if definition.state != "running":
        return f"The experiment is {definition.state}, so it gets no more trials."
    if unjudged:
        return f"“{unjudged[0]}” is new, and waits for its first trials to be judged."
    if definition.goal == "decide" or definition.policy.name == "uniform":
        return "It needs more traffic, or the variants hardly differ."
    if policies.promised_share(definition.policy, definition.min_share):
        return "It needs more traffic; `goal: decide` gets there sooner, at some cost in reward."
    overlap = "leaves almost no overlap" if thin else "may leave too little overlap"
    return (
        f"`{definition.policy.name}` {overlap} between the variants to compare them on."
        " Set `min_share`, or `goal: decide`."
    )
