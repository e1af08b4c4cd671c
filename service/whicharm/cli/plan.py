"""`whicharm plan`."""

import click
import numpy as np

from whicharm.cli.options import float_option, json_option, range_option
from whicharm.cli.output import figure, print_json, print_rows, print_table, progress
from whicharm.offline import planning
from whicharm.offline.files.rates import parse_rates
from whicharm.problems import invalid

# The smallest tolerance, as a share of the reward range. A smaller one needs over 10¹⁸ samples.
_FINEST = 1e-9


@click.command("plan", context_settings={"show_default": True})
@float_option(
    "--tolerance",
    type=float,
    help="How far a variant's mean may be off, in reward units. Gives the trials needed."
    "  [default: with --rates, half the gap between the best two]",
)
@click.option(
    "--samples",
    type=click.IntRange(1, 10**15),
    help="Trials of one variant. Gives the tolerance that they reach.",
)
@float_option(
    "--delta",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.05,
    help="The chance of being off by more than the tolerance, on one side.",
)
@click.option(
    "--rates",
    help="The rates you expect, such as 0.04,0.06. For amounts, the means as shares of --reward-range.",
)
@float_option(
    "--power",
    type=click.FloatRange(0.5, 1, max_open=True),
    help="With --rates, sizes a classic test that finds the gap with this chance, such as 0.8.",
)
@range_option
@click.option(
    "--decisions",
    type=click.IntRange(2, 10**8),
    default=100_000,
    help="With --rates, the run's length, for regret and the time to a verdict.",
)
@float_option(
    "--visitors-per-day",
    type=click.FloatRange(0.001),
    help="New visitors over all variants, to answer in days. Assumes two variants unless --rates has more.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Fixes the simulation.")
@json_option
def command(
    tolerance: float | None,
    samples: int | None,
    delta: float,
    rates: str | None,
    power: float | None,
    reward_range: tuple[float, float] | None,
    decisions: int,
    visitors_per_day: float | None,
    seed: int,
    as_json: bool,
) -> None:
    """Work out sample sizes, regret bounds and the likely time to a verdict.

    Rewards are from 0 to 1 unless --reward-range is given. --json gives `hoeffding_samples` and
    `kl_samples`, or `hoeffding_tolerance` and `kl_tolerance`; `regret_bounds`, `time_to_verdict` and
    `classic_test`.

    \b
    Examples:
      whicharm plan --tolerance 0.01 --delta 0.05
      whicharm plan --rates 0.04,0.06 --visitors-per-day 2000
      whicharm plan --rates 0.10,0.12 --power 0.8
    """
    expected = [] if rates is None else list(parse_rates(rates).values())
    if power is not None and len(set(expected)) < 2:
        raise invalid("--power", "needs `--rates` that differ. Try --rates 0.10,0.12.")
    if tolerance is None and samples is None and rates is None:
        raise invalid("--tolerance", "or `--samples` or `--rates` is needed. Try --rates 0.04,0.06.")
    low, high = reward_range or (0.0, 1.0)
    span = high - low
    if tolerance is not None and not _FINEST <= tolerance / span <= 1:
        complaint = f"must be from {_FINEST * span:g} to {span:g}, the width of --reward-range."
        raise invalid("--tolerance", complaint)
    if (gaps := np.diff(np.unique(expected))).size and gaps[-1] < 2 * _FINEST:
        raise invalid("--rates", "are too close to tell apart. Give equal rates, or a wider gap.")
    if tolerance is None and gaps.size:
        tolerance = span * float(gaps[-1]) / 2
    plan = planning.sizes(tolerance, samples, delta, expected, span)
    if power is not None:
        plan.classic_test = planning.classic_test(expected, power)
    if expected:
        plan.decisions = decisions
        plan.regret_bounds = planning.regret_bounds(np.array(expected), decisions, span)
    if 0 < len(expected) <= planning.MAX_SIMULATED_VARIANTS:
        with progress() as bar:
            bar.add_task("Simulating", total=None)
            rng = np.random.default_rng(seed)
            plan.time_to_verdict = planning.times_to_verdict(np.array(expected), decisions, span, rng)
    variants = len(expected) or 2
    if visitors_per_day:
        planning.add_days(plan, visitors_per_day, variants)
    if as_json:
        print_json(plan)
    else:
        _print(plan, variants)


def _when(decisions: int | None, days: int | None) -> str:
    return figure(decisions, ",") + ("" if days is None else f" (day {days:,})")


def _print_classic(test: planning.ClassicTest) -> None:
    click.echo(
        f"A classic test at {100 * test.alpha:.3g}% with a power of {100 * test.power:g}% needs"
        f" {test.samples:,} trials a variant, {_when(test.planned_trials, test.days)} in all.\n"
        f'Set "policy": "uniform" and "planned_trials": {test.planned_trials}.\n'
        f"The planned look tests at {100 * test.look_alpha:.3g}%, and leaves the rest to the sequential test,"
        f" so its own power is {test.look_power:.1%}.\n"
    )


def _print(plan: planning.Plan, variants: int) -> None:
    if plan.classic_test:
        _print_classic(plan.classic_test)
    pace = f"days for {variants} variants, at {figure(plan.visitors_per_day, ',.10g')} visitors a day"
    rows = []
    if plan.tolerance is not None:
        label = f"samples for a tolerance of {plan.tolerance:g}"
        rows.append([label, figure(plan.hoeffding_samples, ","), figure(plan.kl_samples, ",")])
        if plan.visitors_per_day:
            rows.append([pace, figure(plan.hoeffding_days, ","), figure(plan.kl_days, ",")])
    if plan.samples is not None:
        label = f"tolerance from {plan.samples:,} samples"
        rows.append([label, figure(plan.hoeffding_tolerance, ".4g"), figure(plan.kl_tolerance, ".4g")])
        if plan.visitors_per_day:
            rows.append([pace, figure(plan.samples_days, ","), figure(plan.samples_days, ",")])
    if rows:
        print_table([f"each variant, delta {plan.delta:g}", "Hoeffding", "KL (needs --rates)"], rows)
    if not (regret := plan.regret_bounds):
        return
    print_table(
        [f"regret in {plan.decisions:,} decisions", "rewards", "kind"],
        [
            ["even split", figure(regret.even_split), "expected"],
            ["ucb1", figure(regret.ucb1), "bound"],
            ["ucb", figure(regret.ucb), "bound"],
            ["thompson, kl_ucb (Lai-Robbins)", figure(regret.lai_robbins), "guide"],
            ["worst case over all gaps", figure(regret.worst_case), "guide"],
        ],
    )
    if plan.time_to_verdict is None:
        click.echo(f"Past {planning.MAX_SIMULATED_VARIANTS} variants, `whicharm simulate` times the verdict.")
        return
    print_rows(
        {
            "policy": design.policy,
            "goal": design.goal,
            "names the best": f"{design.correct:.0%}",
            "in half of runs by": _when(design.median_decisions, design.median_days),
            "in 90% by": _when(design.p90_decisions, design.p90_days),
            "regret": figure(design.regret),
        }
        for design in plan.time_to_verdict
    )
    click.echo(
        f"From {plan.time_to_verdict[0].runs} simulated runs each; a dash means not within --decisions. "
        "A verdict also needs a little over one reward window to have passed since the start."
    )
