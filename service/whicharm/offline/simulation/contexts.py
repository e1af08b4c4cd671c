"""Plays visitors with contexts through the service's own model, refitted on the writer's schedule."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.learner import ContextLearner
from whicharm.learners.context.learning import MAX_TRIALS, fit, next_fit
from whicharm.learners.context.model import Model
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.learners.learner import AllocationRequest, Knowledge
from whicharm.offline.rehearsal import DECISION_MS
from whicharm.offline.simulation.audiences import Audience
from whicharm.offline.simulation.scenario import Rules, Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Bools, Floats
from whicharm.stats import delay
from whicharm.stats.sums import Ints

# Trials of about one age are taken together to learn the delays, in this many cohorts.
_COHORTS = 100
# An audience's average rates are taken from this many visitors.
_CENSUS = 200_000


@dataclass(frozen=True)
class ContextRun:
    """One run's log, in order of time. Rewards are rescaled."""

    contexts: Contexts
    allocations: Floats  # (decisions, K); NaN where a variant was not on offer
    variants: Ints
    rewards: Floats
    in_time: Bools  # whether the reward came within the window, and so was counted
    means: Floats  # (decisions, K): the true mean rewards, late ones included
    model: Model  # the last that was served

    @property
    def regret(self) -> float:
        """What was lost against giving each visitor the best variant on offer for them."""
        return float(np.take_along_axis(self._gaps(), self.variants[:, None], 1).sum())

    @property
    def even_split_regret(self) -> float:
        return float(np.nanmean(self._gaps(), 1).sum())

    def _gaps(self) -> Floats:
        means = np.where(np.isnan(self.allocations), np.nan, self.means)
        gaps: Floats = np.nanmax(means, 1, keepdims=True) - means
        return gaps


def play(
    audience: Audience,
    scenario: Scenario,
    rules: Rules,
    rng: np.random.Generator,
    advance: Callable[[float], object] = lambda decisions: None,
) -> ContextRun:
    """Plays one run. The audience takes the place of the scenario's rates, and the model of the policy."""
    decisions, count = scenario.decisions, len(audience.variants)
    contexts, chances = audience.draw(decisions, rng)
    chances = _drifted(scenario, chances)
    offered = rng.random((decisions, count)) < scenario.eligible
    offered[~offered.any(1)] = True
    offers = offered @ (1 << np.arange(count))
    mean_delays = np.broadcast_to(scenario.delay, count) * decisions
    window = 2 * float(mean_delays.mean()) if rules.window is None else rules.window * decisions
    half_life = rules.half_life and rules.half_life * decisions
    allocations, variants = np.empty((decisions, count)), np.zeros(decisions, np.intp)
    rewards, delays = np.zeros((2, decisions))
    model, done = None, 0
    while done < decisions:
        seen = slice(max(done - MAX_TRIALS, 0), done)
        trials, successes = _weighed(rewards[seen], delays[seen], window, half_life)
        observations = Observations(
            contexts[seen], variants[seen], trials, successes, offers[seen], seen.start
        )
        model = fit(observations, count, len(audience.features), model)
        rows = slice(done, min(next_fit(done), decisions))
        learner = ContextLearner(
            LearnerConfig(rules.policy, min_share=rules.min_share), Knowledge(model=model)
        )
        allocations[rows] = learner.allocate(AllocationRequest(offered[rows], contexts=contexts[rows])).shares
        variants[rows] = drawn = _draw(allocations[rows], rng)
        succeeds = rng.random(len(drawn)) < chances[rows][np.arange(len(drawn)), drawn]
        rewards[rows], delays[rows] = (
            succeeds * scenario.worth(drawn, rng),
            rng.exponential(mean_delays[drawn]),
        )
        advance(len(drawn))
        done = rows.stop
    assert model is not None
    return ContextRun(
        contexts, allocations, variants, rewards, delays <= window, scenario.means(chances), model
    )


def gains_without_context(
    audience: Audience,
    scenario: Scenario,
    rules: Rules,
    runs: int,
    rng: np.random.Generator,
    advance: Callable[[float], object] = lambda decisions: None,
) -> Floats:
    """Returns what each run of a policy that sees no context gains over an even split.

    To such a policy every visitor is the average one, so the ordinary simulator can play it.
    """
    average = audience.draw(_CENSUS, rng).chances.mean(0, keepdims=True)
    played = simulate(replace(scenario, rates=average), rules, runs, rng, False, advance)
    return played.even_split_regret - played.regret


def _drifted(scenario: Scenario, chances: Floats) -> Floats:
    pieces, start = [], 0
    while start < scenario.decisions:
        end = scenario.steady_until(start)
        pieces.append(scenario.chances(chances[start:end], (start + end) / 2))
        start = end
    return np.concatenate(pieces)


def _draw(allocations: Floats, rng: np.random.Generator) -> Ints:
    ends = np.nan_to_num(allocations).cumsum(1)
    variants: Ints = (ends <= rng.random((len(ends), 1)) * ends[:, -1:]).sum(1)
    return variants


def _weighed(
    rewards: Floats, delays: Floats, window: float, half_life: float | None
) -> tuple[Floats, Floats]:
    """Returns the latest rows' trials and successes as the writer would have them. Times are in decisions."""
    ages = np.arange(len(rewards), 0, -1.0)
    faded, reach = delay.decay(ages, half_life), np.minimum(ages, window)
    arrived = np.where(delays <= reach, rewards, 0)
    if not delays.any():
        return faded, faded * arrived
    cohorts = np.arange(len(ages)) * min(_COHORTS, len(ages)) // len(ages)
    sizes = np.bincount(cohorts).astype(float)
    lived = delay.passed(np.bincount(cohorts, reach) / sizes * DECISION_MS)
    counted = np.bincount(delay.bucket_of(delays[arrived > 0] * DECISION_MS), minlength=delay.BUCKETS)
    shares = delay.arrivals(counted.astype(float), sizes, lived, prior=1)
    return faded * np.minimum(lived @ shares, 1)[cohorts], faded * arrived
