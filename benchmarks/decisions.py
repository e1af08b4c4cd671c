"""How soon and how well tests end: the recommendation, guardrails, the planned look and health. Ten minutes.

Name some of the parts to run only those.
"""

import sys
from copy import copy

import numpy as np
from scipy.special import ndtri

from whicharm.inference import health as checks
from whicharm.inference.guardrails import LEAST_TRIALS, Harm
from whicharm.inference.pairwise import PairwiseSums
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.inference.silence import Events
from whicharm.inference.stopping import Outlook, StoppingRule
from whicharm.learners.config import LearnerConfig
from whicharm.model.metric import Metric
from whicharm.offline.rehearsal import DECISION_MS
from whicharm.offline.simulation.rates import RatesWorld
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.simulator import Simulation
from whicharm.policies import Policy
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.frame import Block
from whicharm.stats.sums import Extremes, Sums

RUNS = 1000
DEFAULT = Policy("tuned_thompson")
DRIFTS = ("none", "rising", "falling", "sine", "step", "burst")


def start(rates, decisions, config=None, runs=RUNS, **conditions):
    scenario, rng = Scenario(np.array([rates]), decisions, **conditions), np.random.default_rng(11)
    return Simulation(RatesWorld(scenario, config or LearnerConfig(DEFAULT), runs, rng))


def guardrail_test(variants, runs):
    ends = Metric(direction="lower").ends
    return SequentialTest(PairwiseSums(variants, runs), Terms(ends), Extremes(*ends))


def follow(rates, decisions, drift="none", forecast_at=()):
    """Returns when each run first says `ship` or `safe_to_ship`, the rate it names, and its forecasts."""
    simulation = start(rates, decisions, drift=drift)
    rule = StoppingRule(Metric(), np.ones(len(rates), bool), DEFAULT)
    at, chosen, forecasts = np.full(RUNS, np.inf), np.zeros(RUNS), {}
    for stretch in simulation.stretches():
        if not stretch.is_checkpoint:
            continue
        test, named = simulation.scorer.test, simulation.scorer.named
        estimate = simulation.learner.estimate(rule.enabled)
        leader = np.where(named.any(-1), named.argmax(-1), estimate.rates.argmax(-1))
        outlook = Outlook(rule, test, estimate.rates, estimate.variances, leader)
        stops = np.isinf(at) & (outlook.is_safe | named.any(-1))
        at[stops], chosen[stops] = test.judged_trials, np.array(rates)[leader[stops]]
        for trials in forecast_at:
            if test.judged_trials >= trials and trials not in forecasts:
                forecasts[trials] = test.judged_trials, outlook.trials_needed()
    return at, chosen, forecasts


def speed():
    for better in (0.036, 0.033):
        at, chosen, forecasts = follow([0.03, better], 600_000, forecast_at=(5000, 10_000, 20_000, 40_000))
        soon = at <= 60_000
        print(
            f"3% against {better:.1%}: decided by 60,000 in {soon.mean():.1%},"
            f" at a median of {np.median(at):,.0f}; the worse variant in {(chosen == 0.03).mean():.1%}"
        )
        for trials, (judged, needed) in forecasts.items():
            ratios = (needed - judged)[at > judged] / (at - judged)[at > judged]
            low, median, high = np.nanquantile(ratios, [0.25, 0.5, 0.75])
            print(
                f"  forecast at {trials:,}: given in {np.isfinite(ratios).mean():.0%};"
                f" over the true time left {median:.2f} (quartiles {low:.2f} and {high:.2f})"
            )


def loss():
    print("mean loss at 3%, 100,000 trials, for lifts of 0, 5, 10 and 20% (share decided)")
    for drift in DRIFTS:
        cells, losses = [], []
        for lift in (0, 0.05, 0.1, 0.2):
            at, chosen, _ = follow([0.03, best := 0.03 * (1 + lift)], 100_000, drift)
            losses.append(np.where(np.isfinite(at), 1 - chosen / best, 0).mean())
            cells.append(f"{losses[-1]:.2%} ({np.isfinite(at).mean():.0%})")
        print(f"  {drift:<8}{'  '.join(cells)}  mean {np.mean(losses):.2%}", flush=True)


def first_stops(rates, error_rates, decisions, drift="none", tolerance=0):
    """Returns the judged trials at each run's first stop. `error_rates` has a row for each guardrail."""
    simulation = start(rates, decisions, LearnerConfig(DEFAULT, guardrail_control=0), drift=drift)
    metric, rng = Metric(direction="lower", tolerance=tolerance), np.random.default_rng(12)
    test = guardrail_test(len(rates), (len(error_rates), RUNS))
    at = np.full(RUNS, np.inf)
    for stretch in simulation.stretches():
        (block,) = stretch.served.final
        chances = simulation.world.scenario.chances(np.array(error_rates), stretch.end)[:, None]
        errors = rng.binomial(block.sums.trials.astype(int), chances)
        sums = Sums(np.broadcast_to(block.sums.trials, errors.shape), -errors, errors)
        test.pairs.add_block(Block(np.broadcast_to(block.allocation, errors.shape), sums))
        if stretch.is_checkpoint:
            at[np.isinf(at) & Harm(test, metric, 0, len(error_rates)).shown.any((0, 2))] = stretch.end
    return at


def guardrails():
    harmless = [[rate] * 3 for rate in (0.002, 0.01, 0.02, 0.1, 0.2)]
    for drift in DRIFTS:
        stopped = np.isfinite(first_stops([0.04, 0.05, 0.04], harmless, 100_000, drift)).mean()
        print(f"five harmless guardrails, three variants, {drift}: a false stop in {stopped:.1%}", flush=True)
    at = first_stops([0.04, 0.05], [[0.1, 0.12]], 100_000, "step", tolerance=0.2)
    print(
        f"one guardrail, exactly at its tolerance of 20%, step: a false stop in {np.isfinite(at).mean():.1%}"
    )
    at = first_stops([0.03, 0.06], [[0.02, 0.04]], 15_000)
    print(
        f"the leader doubles a 2% error rate: stopped in {np.isfinite(at).mean():.1%},"
        f" at a median of {np.median(at):,.0f}"
    )


def watch_guardrail(rates, drift="none", broken=(), decisions=100_000, runs=500):
    """Plays a guardrail with instant events and a split of 20 to 80, and reads it at each 5% more trials.

    The `broken` variants' events stop halfway. Returns for each run: whether no reward at all was ever
    overdue; the trials at the first other alarm; whether the second variant looks harmed at the end.
    """
    scenario, rng = Scenario(np.array([rates]), decisions, drift=drift), np.random.default_rng(13)
    metric, shares = Metric(direction="lower", position=1, tolerance=0), np.array([0.2, 0.8])
    cohorts, test, enabled = Cohorts((runs, 1, 2)), guardrail_test(2, (runs,)), np.ones(2, bool)
    is_unheard, alarm_at, end, read_at = np.zeros(runs, bool), np.full(runs, np.inf), 0, 0
    while end < decisions:
        size, start_ms = max(20, end // 100), end * DECISION_MS
        end, chances = end + size, scenario.chances(np.array(rates), end)
        trials, now_ms = rng.multinomial(size, shares, runs).astype(float), end * DECISION_MS
        works = ~np.isin([0, 1], broken) | (end <= decisions / 2)
        events = rng.binomial(trials.astype(int), chances * works)
        test.pairs.add_block(Block(np.broadcast_to(shares, trials.shape), Sums(trials, -events, events)))
        cohorts.open(np.array([start_ms], float), np.array([size]), now_ms)
        for sums, added in zip(cohorts.sums, (trials, -events, events), strict=True):
            sums[-1, :, 0, 0] += added
        cohorts.counted_delays[:, 0] += events.sum(-1)
        cohorts.merge(now_ms)
        if end < 1.05 * read_at:
            continue
        read_at, seen = end, cohorts.totals().squares[:, 0]
        is_unheard |= (seen.sum(-1) == 0) & bool(checks.unheard_guardrail(end, 0, metric))
        for run in np.flatnonzero(np.isinf(alarm_at)):
            own = Events(of_run(cohorts, run), metric, now_ms)
            lacks = (seen[run] == 0) & (test.trials[run] >= LEAST_TRIALS) & own.should_have_come(enabled)
            if lacks.any() or own.stopped() or own.stopped_alone(enabled):
                alarm_at[run] = end
    return is_unheard, alarm_at, Harm(test, metric, 0, 1).suspected[:, 1]


def of_run(cohorts, run):
    own = copy(cohorts)
    own._stacked = cohorts._stacked[:, :, run]
    own.counted_delays, own.late_delays = cohorts.counted_delays[run], cohorts.late_delays[run]
    return own


def blindness():
    healthy = [([rate] * 2, "none") for rate in (0.0001, 0.001, 0.01, 0.1)]
    healthy += [([0.001] * 2, drift) for drift in DRIFTS[1:]] + [([0.01, 0.001], "none")]
    for rates, drift in healthy:
        is_unheard, alarm_at, suspected = watch_guardrail(rates, drift)
        print(
            f"{rates}, {drift}: asks for a first reward in {is_unheard.mean():.1%};"
            f" another alarm in {np.isfinite(alarm_at).mean():.1%}; looks harmed in {suspected.mean():.1%}",
            flush=True,
        )
    for rate in (0.001, 0.01):
        for broken in ((0, 1), (1,)):
            _, alarm_at, _ = watch_guardrail([rate] * 2, broken=broken)
            found, later = np.isfinite(alarm_at).mean(), np.median(alarm_at) - 50_000
            print(
                f"{rate}, the events of {len(broken)} stop at 50,000: found in"
                f" {found:.1%}, a median of {later:,.0f} trials later",
                flush=True,
            )


def planned():
    runs, trials = 4000, 20_000
    for rates, drift in (
        ([0.05, 0.05], "none"),
        ([0.05, 0.05], "step"),
        ([0.05] * 3, "none"),
        *(([0.05, each], "none") for each in (0.056, 0.059)),
    ):
        simulation = start(
            rates, 3 * trials, LearnerConfig(Policy("uniform")), runs, drift=drift, planned_trials=trials
        )
        test = simulation.scorer.test
        for stretch in simulation.stretches():
            if stretch.end == trials:
                successes = simulation.world.service.sums.total[:, 0]
                means, pooled = successes / test.trials, successes.sum(-1) / trials
                error = np.sqrt(pooled * (1 - pooled) * (1 / test.trials[:, :2]).sum(-1))
                z_power = ((means[:, 1] - means[:, 0]) / error > ndtri(0.975)).mean()
                our_power = simulation.scorer.named[:, 1].mean()
        wrong = simulation.results().wrong.mean()
        power = f"; power {our_power:.1%}, the z-test's {z_power:.1%}" * (rates[0] != rates[1])
        print(f"{rates}, {drift}, a look at {trials:,} of {3 * trials:,}: false winners {wrong:.1%}{power}")


def health():
    for drift, delay in [*((drift, 0.02) for drift in DRIFTS), ("burst", 0.0001)]:
        alarms = health_alarms(drift, delay)
        share, which = np.mean(list(map(bool, alarms))), ", ".join(sorted(set().union(*alarms))) or "none"
        print(
            f"{drift}, a mean delay of {delay:.2%} of the run: an alarm in {share:.1%} ({which})", flush=True
        )


def health_alarms(drift, delay, runs=500, decisions=50_000):
    """Returns the checks that ever failed in each run. They are run each time the trials grow by 5%."""
    simulation = start([0.03, 0.036, 0.03], decisions, runs=runs, drift=drift, delay=delay, window=5 * delay)
    metric = Metric(window_ms=round(simulation.world.config.window_ms))
    alarms = [set() for _ in range(runs)]
    expected, checked_at = np.zeros((2, runs, 3)), 100
    for stretch in simulation.stretches():
        (block,) = stretch.served.final
        shares, count = block.allocation, block.sums.trials.sum(-1, keepdims=True)
        expected += count * shares, count * shares * (1 - shares)
        if 1.05 * checked_at < stretch.end < decisions:  # at the end the clock has run on by a window
            checked_at = stretch.end
            for run, found in enumerate(alarms):
                results = health_of(simulation, run, expected, metric, stretch.end)
                found.update(check.check for check in results if not check.ok)
    return alarms


def health_of(simulation, run, expected, metric, decisions):
    names, world, test = ["a", "b", "c"], simulation.world, simulation.scorer.test
    sums, cohorts = world.service.sums, of_run(world.service.cohorts, run)
    counted, late = sums.total[run, 0], world.late[run, 0]
    highest = simulation.learner.posterior.rates[run, 0].argmax()
    events = Events(cohorts, metric, decisions * DECISION_MS)
    silence = events.stopped() or next(iter(events.stopped_alone(np.ones(3, bool))), None)
    return [
        checks.allocation_match(names, sums.trials[run, 0], checks.ExpectedTrials(*expected[:, run])),
        checks.no_rewards(counted.sum() + late.sum(), decisions, test.judged_trials, metric),
        checks.late_rewards(names, late, counted),
        checks.stopped_rewards(names, silence, metric),
        checks.comparable_rates("a", "b" if test.beats[run, :, highest].any() else None),
    ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, loss, guardrails, blindness, planned, health)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
