"""About how long a new experiment will take, from three guesses."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from whicharm.model.clock import in_words
from whicharm.model.definition import DAY_SECONDS, Definition
from whicharm.model.metric import Metric
from whicharm.stats.stopping import Rule, trials_to_decide
from whicharm.web.dashboard.labels import Label

# Order values with a standard deviation of 0.7 times their mean, as the simulator's have.
_SPREAD_OF_AMOUNTS = 1.5

GUESS_LABELS = {
    "visitors": Label("New visitors a day", "Those who reach the place that you are testing."),
    "rate": Label("Share who convert now"),
    "lift": Label("Improvement worth finding", "20% takes a rate of 5% to 6%."),
}


class Guesses(Struct):
    visitors: Annotated[float, Meta(ge=1, le=1e9)] = 1000
    rate: Annotated[float, Meta(ge=0.00001, le=0.99)] = 0.05
    lift: Annotated[float, Meta(ge=0.001, le=10)] = 0.2


def describe_duration(definition: Definition, guesses: Guesses) -> str:
    enabled, layer = np.array([variant.enabled for variant in definition.variants]), definition.layer
    daily = guesses.visitors * definition.traffic * (layer.end - layer.start if layer else 1)
    if definition.half_life_seconds:
        return "It has no end: with a half-life, traffic keeps following whichever variant is doing best."
    if definition.kind == "duel":
        return "A duel's length depends on how strongly people prefer one variant, so there is no estimate."
    if not daily or enabled.sum() < 2:
        return "It cannot end as it is: it needs visitors, and two enabled variants."
    rule = Rule(Metric(), enabled, definition.policy, definition.goal, definition.tolerated_loss)
    spread = 1 if definition.reward_range == (0, 1) else _SPREAD_OF_AMOUNTS
    trials = definition.planned_trials or trials_to_decide(rule, guesses.rate, guesses.lift, spread)
    if not math.isfinite(trials):
        return "It may never end: an improvement that small cannot be found."
    total, window = trials / daily * DAY_SECONDS + definition.window_seconds, definition.window_seconds
    amount = definition.planned_trials or int(float(f"{trials:.2g}"))
    made_of = f"{amount:,} trials, and then {in_words(window)} for their rewards"
    if definition.planned_trials:
        return f"The planned look comes after about {in_words(total)}: {made_of}."
    return (
        f"A decision should take about {in_words(total)}: {made_of}. That is if one variant is"
        f" {100 * guesses.lift:g}% better than the rest, and luck can halve or double it."
    )
