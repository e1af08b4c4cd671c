"""What an experiment will need and cost, before it runs."""

import math

import numpy as np
from msgspec import Struct
from scipy import special

from whicharm.inference import bounds
from whicharm.inference.fixed_horizon import ALPHA
from whicharm.inference.sequential_test import LOOK_RATE
from whicharm.learners.config import LearnerConfig
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import simulate
from whicharm.policies import Floats, Goal, Policy

# Runs times variants squared is kept near this, so that the simulation takes seconds.
_PAIRS = 4000
_FEWEST_RUNS, _MOST_RUNS = 20, 200
MAX_SIMULATED_VARIANTS = 50
_DESIGNS: tuple[tuple[Policy, Goal], ...] = (
    (Policy("tuned_thompson"), "earn"),
    (Policy("tuned_thompson"), "decide"),
    (Policy("uniform"), "earn"),
)


class RegretBounds(Struct):
    even_split: float
    ucb1: float
    ucb: float
    lai_robbins: float
    worst_case: float


class TimeToVerdict(Struct):
    policy: str
    goal: Goal
    runs: int
    correct: float
    median_decisions: int | None  # null where too few runs had named the best variant by the end
    p90_decisions: int | None
    regret: float
    median_days: int | None = None
    p90_days: int | None = None


class ClassicTest(Struct):
    power: float
    alpha: float  # two-sided, for one pair
    samples: int
    planned_trials: int
    look_alpha: float  # the service's planned look is stricter, since its sequential test takes the rest
    look_power: float
    days: int | None = None


class Plan(Struct):
    """What `plan` prints. Tolerances and regret are in the user's units, and samples are per variant."""

    delta: float
    tolerance: float | None
    samples: int | None
    hoeffding_samples: int | None = None
    hoeffding_tolerance: float | None = None
    kl_samples: int | None = None
    kl_tolerance: float | None = None
    decisions: int | None = None
    regret_bounds: RegretBounds | None = None
    time_to_verdict: list[TimeToVerdict] | None = None
    visitors_per_day: float | None = None
    hoeffding_days: int | None = None
    kl_days: int | None = None
    samples_days: int | None = None
    classic_test: ClassicTest | None = None


def sizes(
    tolerance: float | None, samples: int | None, delta: float, rates: list[float], span: float
) -> Plan:
    """Returns the samples needed to know a rate to ±`tolerance`, and the tolerance that `samples` give.

    `delta` is the chance of a larger error, and `span` the width of the reward range. The
    Kullback-Leibler figures depend on the rate, and are for the worst of `rates`.
    """
    plan = Plan(delta, tolerance, samples)
    if tolerance is not None:
        plan.hoeffding_samples = bounds.hoeffding_samples(tolerance / span, delta)
        kl_samples = (bounds.kl_samples(rate, tolerance / span, delta) for rate in rates)
        plan.kl_samples = max(kl_samples, default=None)
    if samples is not None:
        plan.hoeffding_tolerance = span * bounds.hoeffding_tolerance(samples, delta)
        kl_tolerances = (span * bounds.kl_tolerance(rate, samples, delta) for rate in rates)
        plan.kl_tolerance = max(kl_tolerances, default=None)
    return plan


def classic_test(rates: list[float], power: float) -> ClassicTest:
    """Sizes an even split so that the pooled z-test tells the best two distinct rates apart with `power`.

    Rewards are taken to be 0 or 1, which have the greatest variance, so for amounts this is an upper bound.
    """
    second, best = sorted(set(rates))[-2:]
    gap, pooled = best - second, (best + second) / 2
    spread_if_equal = math.sqrt(2 * pooled * (1 - pooled))
    spread = math.sqrt(best * (1 - best) + second * (1 - second))
    alpha, look_alpha = ALPHA / (len(rates) - 1), LOOK_RATE / (len(rates) - 1)
    bar, look_bar = (spread_if_equal * float(special.ndtri(1 - each / 2)) for each in (alpha, look_alpha))
    samples = math.ceil(((bar + spread * float(special.ndtri(power))) / gap) ** 2)
    margin = gap * math.sqrt(samples) - look_bar
    look_power = float(special.ndtr(margin / spread) if spread else margin > 0)
    return ClassicTest(power, alpha, samples, samples * len(rates), look_alpha, look_power)


def add_days(plan: Plan, visitors_per_day: float, variants: int) -> None:
    """Fills in how many days each of the plan's sample sizes takes, if variants share visitors evenly."""

    def days(trials: int | None, times: int = 1) -> int | None:
        return None if trials is None else math.ceil(trials * times / visitors_per_day)

    plan.visitors_per_day = visitors_per_day
    plan.samples_days = days(plan.samples, variants)
    plan.hoeffding_days = days(plan.hoeffding_samples, variants)
    plan.kl_days = days(plan.kl_samples, variants)
    if plan.classic_test:
        plan.classic_test.days = days(plan.classic_test.planned_trials)
    for design in plan.time_to_verdict or []:
        design.median_days, design.p90_days = days(design.median_decisions), days(design.p90_decisions)


def regret_bounds(rates: Floats, decisions: int, span: float) -> RegretBounds:
    at = np.array([float(decisions)])
    ucb1 = bounds.regret_bound(Policy("ucb1"), rates, at)
    ucb = bounds.regret_bound(Policy("ucb", horizon=decisions), rates, at)
    assert ucb1 is not None and ucb is not None
    return RegretBounds(
        even_split=span * decisions * float((rates.max() - rates).mean()),
        ucb1=span * ucb1.item(),
        ucb=span * ucb.item(),
        lai_robbins=span * bounds.lai_robbins(rates, at).item(),
        worst_case=span * bounds.worst_case(len(rates), decisions),
    )


def times_to_verdict(
    rates: Floats, decisions: int, span: float, rng: np.random.Generator
) -> list[TimeToVerdict]:
    """Simulates how soon the best variant is named, under each of a few policies and goals."""
    count = min(max(_PAIRS // len(rates) ** 2, _FEWEST_RUNS), _MOST_RUNS)
    times = []
    for policy, goal in _DESIGNS:
        runs = simulate(Scenario(rates[None], decisions), LearnerConfig(policy, goal), count, rng)
        named_at = np.where(runs.correct, runs.verdict_at, np.inf)
        quantiles = np.quantile(named_at, [0.5, 0.9], method="higher")
        median, p90 = (int(at) if np.isfinite(at) else None for at in quantiles)
        regret = span * float(runs.regret.mean())
        times.append(TimeToVerdict(policy.name, goal, count, float(runs.correct.mean()), median, p90, regret))
    return times
