"""The review shown before a new experiment starts: how long it should take, and likely mistakes."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from whicharm.inference.contrast import SHARE_TO_FINISH
from whicharm.inference.stopping import StoppingRule, trials_to_decide
from whicharm.model import payloads
from whicharm.model.clock import in_words, to_ms
from whicharm.model.definition import DAY_SECONDS, Definition, MetricSource
from whicharm.model.metric import Metric
from whicharm.plain.labels import Caption
from whicharm.plain.numbers import percent
from whicharm.plain.tables import guardrail_rule

# Order values with a standard deviation of 0.7 times their mean, as the simulator's have.
_SPREAD_OF_AMOUNTS = 1.5

GUESS_LABELS = {
    "visitors": Caption("New visitors a day", "Those who reach the place that you are testing."),
    "rate": Caption("Share who convert now"),
    "lift": Caption("Improvement worth finding", "20% takes a rate of 5% to 6%."),
}


class Guesses(Struct):
    visitors: Annotated[float, Meta(ge=1, le=1e9)] = 1000
    rate: Annotated[float, Meta(ge=0.00001, le=0.99)] = 0.05
    lift: Annotated[float, Meta(ge=0.001, le=10)] = 0.2


def review(definition: Definition, guesses: Guesses, now_ms: int) -> list[str]:
    """Returns the review's sentences: the estimated duration, then notes on what its settings mean."""
    notes = [
        f"On “{metric.name}”, {metric.direction} is better. {guardrail_rule(metric.guardrail.tolerance)}"
        for metric in definition.metrics
        if metric.guardrail
    ]
    if definition.kind != "duel":
        notes.append(f"“{_control(definition)}” is the control, which the others are compared with.")
    if not definition.policy.kind.learns and definition.kind != "duel":
        notes.append(_split(definition))
    names = [definition.metric, *(metric.name for metric in definition.metrics)]
    for name, fields in zip(names, definition.all_metrics, strict=True):
        if fields.aggregate == "mean":
            notes.append(f"“{name}” is an average for each event, so a visitor with none adds nothing to it.")
        if fields.delivery_seconds:
            delay = in_words(fields.delivery_seconds)
            notes.append(f"“{name}” may be sent up to {delay} late, with its `occurred_at`.")
    if definition.audience:
        notes.append("The estimate takes all of those visitors to be in the audience.")
    bare = [variant.name for variant in definition.variants if variant.payload == payloads.NULL]
    if 0 < len(bare) < len(definition.variants):
        notes.append(f"“{bare[0]}” has no payload, unlike others. It cannot get one after the first visitor.")
    return [_duration(definition, guesses, now_ms), *notes]


def _split(definition: Definition) -> str:
    weights = {variant.name: variant.weight for variant in definition.variants if variant.enabled}
    if len(set(weights.values())) == 1:
        return "Visitors are split evenly."
    shares = (f"“{name}” gets {percent(weight / sum(weights.values()))}" for name, weight in weights.items())
    return f"Of the visitors, {', '.join(shares)}."


def _control(definition: Definition) -> str:
    return definition.control_among([variant.name for variant in definition.variants if variant.enabled])


def _duration(definition: Definition, guesses: Guesses, now_ms: int) -> str:
    enabled, layer = np.array([variant.enabled for variant in definition.variants]), definition.layer
    daily = guesses.visitors * definition.traffic * (layer.end - layer.start if layer else 1)
    if definition.half_life_seconds:
        return "It names no winner: with a half-life, the best variant is taken to change."
    if definition.kind == "duel":
        return "A duel's length depends on how strongly people prefer one variant, so there is no estimate."
    if not daily or enabled.sum() < 2:
        return "It cannot end as it is: it needs visitors, and two enabled variants."
    rule = StoppingRule(Metric(), enabled, definition.policy, definition.goal, definition.tolerated_loss)
    spread = 1 if definition.reward_range == (0, 1) else _SPREAD_OF_AMOUNTS
    weights = {variant.name: variant.weight for variant in definition.variants if variant.enabled}
    mean_weight, control_weight = sum(weights.values()) / len(weights), weights.pop(_control(definition))
    # The variance of the control against the least weighted other, over that of an even split.
    unevenness = mean_weight * (1 / control_weight + 1 / min(weights.values())) / 2
    trials = definition.planned_trials or unevenness * trials_to_decide(
        rule, guesses.rate, guesses.lift, spread
    )
    if not math.isfinite(trials):
        return "It may never end: an improvement that small cannot be found."
    awaited: list[MetricSource] = [definition, *(each for each in definition.metrics if each.guardrail)]
    window = max(each.window_seconds + each.delivery_seconds for each in awaited)
    enrolling = trials / daily * DAY_SECONDS
    if definition.planned_trials:
        total = enrolling + window
        made_of = f"{definition.planned_trials:,} visitors, and then {in_words(window)} for their rewards"
    else:
        # Trials are compared as they age, but the first few must have seen the whole window.
        total = max(enrolling, window / (1 - SHARE_TO_FINISH))
        made_of = f"{int(float(f'{trials:.2g}')):,} visitors"
        if total > enrolling:
            made_of += f" come sooner, but the first must have had {in_words(window)} for their rewards"
    ends_first = definition.ends_at and to_ms(definition.ends_at) < now_ms + 1000 * total
    end = " The end that you have set comes before that." if ends_first else ""
    if definition.planned_trials:
        return f"The planned look comes after about {in_words(total)}: {made_of}.{end}"
    return (
        f"A decision should take about {in_words(total)}: {made_of}. That is if one variant is"
        f" {100 * guesses.lift:g}% better than the rest, and luck can halve or double it.{end}"
    )
