"""`whicharm simulate`."""

from functools import partial
from pathlib import Path
from typing import get_args

import click
import numpy as np

from whicharm.cli.options import json_option, parse_policy
from whicharm.cli.tables import figure, print_json, print_table, progress
from whicharm.offline import plots
from whicharm.offline.rates import Rates, parse_rates, read_experiment, read_experiments
from whicharm.offline.scenario import Drift, Scenario
from whicharm.offline.summaries import Study, Summary, by_size
from whicharm.policies import Goal
from whicharm.problems import invalid


@click.command("simulate", context_settings={"show_default": True})
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", help="Only this experiment of FILE.")
@click.option("--rates", help="True rates in place of FILE, such as 0.04,0.06.")
@click.option(
    "--policy",
    "names",
    multiple=True,
    default=["tuned_thompson", "thompson"],
    help="A name or JSON; repeat it.",
)
@click.option("--decisions", type=click.IntRange(1, 10**8), default=20_000, help="In each run.")
@click.option("--runs", type=click.IntRange(1, 100_000), default=200, help="Of each experiment.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--goal", type=click.Choice(get_args(Goal)), default="earn")
@click.option("--min-share", type=click.FloatRange(0, 0.5), default=0.0, help="A floor under each variant.")
@click.option("--drift", type=click.Choice(get_args(Drift)), help="Moves all rates together.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="A .png, .svg or .pdf to draw.")
@json_option
def command(
    file: Path | None,
    experiment: str | None,
    rates: str | None,
    names: tuple[str, ...],
    decisions: int,
    runs: int,
    seed: int,
    goal: Goal,
    min_share: float,
    drift: Drift | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Compare policies on known rates, with no server.

    FILE is a CSV with the columns variant, trials, successes and, optionally, experiment.

    \b
    Example:
      whicharm simulate --rates 0.04,0.06 --policy thompson --policy ucb1 --plot regret.png
    """
    policies = [parse_policy(name, decisions) for name in names]
    experiments = _experiments(file, experiment, rates)
    if not min_share * max(map(len, experiments)) <= 1:
        raise invalid("--min-share", "times the number of variants must be at most 1.")
    if plot and (plot.suffix.lower() not in plots.FORMATS or not plot.parent.is_dir()):
        raise invalid(
            "--plot", f"takes a file in an existing folder, ending in {' or '.join(plots.FORMATS)}."
        )
    study = Study(by_size(experiments, Scenario(np.empty(0), decisions, drift)), runs, seed, goal, min_share)
    with progress() as bar:
        task = bar.add_task("Simulating", total=len(policies) * len(experiments) * runs * decisions)
        played = [(policy, study.play(policy, partial(bar.advance, task))) for policy in policies]
    if plot:
        plots.plot_regret(plot, study, played)
    summaries = [study.summarise(policy, each) for policy, each in played]
    if as_json:
        print_json({"policies": summaries})
    else:
        click.echo(
            f"{len(experiments) * runs:,} runs of {decisions:,} decisions. Regret is in successes lost."
        )
        _print(summaries)


def _experiments(file: Path | None, name: str | None, rates: str | None) -> list[Rates]:
    if file is not None and rates is None:
        return [read_experiment(file, name)[1]] if name else read_experiments(file)
    if file is None and rates is not None:
        return [parse_rates(rates)]
    raise invalid("FILE", "or `--rates` is needed, and not both. Try --rates 0.04,0.06.")


def _print(summaries: list[Summary]) -> None:
    print_table(
        ["policy", "mean regret", "± se", "95th", "99th", "bound"],
        (
            [
                one.policy,
                *map(figure, (one.regret.mean, one.regret.se, one.regret.p95, one.regret.p99, one.bound)),
            ]
            for one in summaries
        ),
    )
    print_table(
        ["policy", "right winner", "wrong winner", "median decisions", "gain coverage"],
        (
            [
                one.policy,
                figure(one.verdicts.correct, ".1%"),
                figure(one.verdicts.wrong, ".1%"),
                figure(one.verdicts.median_decisions, ","),
                figure(one.gain_coverage, ".1%"),
            ]
            for one in summaries
        ),
    )
    click.echo(f"An even split's regret: {figure(summaries[0].even_split_regret)}.")
