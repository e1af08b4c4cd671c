"""`whicharm simulate`."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import click
import numpy as np

from whicharm.cli.options import encoding_option, finite, json_option
from whicharm.cli.output import figure, print_json, print_table, progress
from whicharm.cli.policy_option import ComparesPolicies, parse_policy
from whicharm.offline.files.rates import parse_rates, read_experiment, read_experiments
from whicharm.offline.files.table import TextFile
from whicharm.offline.simulation import plots
from whicharm.offline.simulation.scenario import Drift, Scenario
from whicharm.offline.simulation.study import Study, Summary, by_size
from whicharm.policies import Goal
from whicharm.problems import invalid


@click.command("simulate", cls=ComparesPolicies, context_settings={"show_default": True})
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", help="Only this experiment of FILE.")
@click.option(
    "--rates", multiple=True, help="True rates in place of FILE, as 0.04,0.06. Repeat it for segments."
)
@click.option(
    "--policy",
    "names",
    multiple=True,
    default=["tuned_thompson", "thompson"],
    help="A name or JSON. Give several to compare.",
)
@click.option("--decisions", type=click.IntRange(1, 10**8), default=20_000, help="In each run.")
@click.option("--runs", type=click.IntRange(1, 100_000), default=200, help="Of each experiment.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--goal", type=click.Choice(get_args(Goal)), default="earn")
@click.option(
    "--min-share",
    type=click.FloatRange(0, 0.5),
    callback=finite,
    default=0.0,
    help="A floor under each variant.",
)
@click.option("--drift", type=click.Choice(get_args(Drift)), help="Moves all rates together, or swaps them.")
@click.option(
    "--delay",
    type=click.FloatRange(0, 10),
    callback=finite,
    default=0.0,
    help="A reward's mean delay, as a share of the run.",
)
@click.option(
    "--half-life",
    type=click.FloatRange(1e-6, 100),
    callback=finite,
    help="How fast evidence fades, as a share of the run.",
)
@click.option("--orders", help="Each variant's mean order as a share of the reward range, as 0.12,0.14.")
@click.option(
    "--eligible",
    type=click.FloatRange(0, 1, min_open=True),
    callback=finite,
    default=1.0,
    help="A variant's chance of being on offer.",
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="A .png, .svg or .pdf to draw.")
@encoding_option
@json_option
def command(
    file: Path | None,
    experiment: str | None,
    rates: tuple[str, ...],
    names: tuple[str, ...],
    decisions: int,
    runs: int,
    seed: int,
    goal: Goal,
    min_share: float,
    drift: Drift | None,
    delay: float,
    half_life: float | None,
    orders: str | None,
    eligible: float,
    plot: Path | None,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Compare policies on known rates, with no server.

    FILE is a CSV with the columns variant, trials, successes and, optionally, experiment.

    \b
    Example:
      whicharm simulate --rates 0.04,0.06 --policy thompson --policy ucb1 --plot regret.png
    """
    policies = [parse_policy(name, decisions) for name in names]
    if half_life and goal == "decide":
        raise invalid(
            "--goal decide", "waits for a lasting winner, and `--half-life` says that there is none."
        )
    worth = None if orders is None else np.array(list(parse_rates(orders, "--orders").values()))
    template = Scenario(np.empty(0), decisions, drift, worth, delay, eligible)
    scenarios = _scenarios(TextFile(file, encoding) if file else None, experiment, rates, template)
    sizes, experiments = (
        {each.rates.shape[-1] for each in scenarios},
        sum(len(each.rates) for each in scenarios),
    )
    if min_share * max(sizes) > 1:
        raise invalid("--min-share", "times the number of variants must be at most 1.")
    if worth is not None and sizes != {len(worth)}:
        raise invalid("--orders", "needs one figure for each variant.")
    if plot and (plot.suffix.lower() not in plots.FORMATS or not plot.parent.is_dir()):
        raise invalid(
            "--plot", f"takes a file in an existing folder, ending in {' or '.join(plots.FORMATS)}."
        )
    if plot and not find_spec("matplotlib"):
        raise invalid("--plot", "needs Matplotlib. Install Whicharm with its extra: pip install '.[plot]'")
    study = Study(scenarios, runs, seed, goal, min_share, half_life)
    with progress() as bar:
        task = bar.add_task("Simulating", total=len(policies) * experiments * runs * decisions)
        played = [
            (name, policy, study.play(policy, partial(bar.advance, task)))
            for name, policy in zip(names, policies, strict=True)
        ]
    if plot:
        plots.plot_regret(plot, study, played)
    summaries = [study.summarise(*each) for each in played]
    if as_json:
        print_json({"policies": summaries})
    else:
        click.echo(f"{experiments * runs:,} runs of {decisions:,} decisions. Regret is in successes lost.")
        _print(summaries)


def _scenarios(
    file: TextFile | None, name: str | None, rates: tuple[str, ...], world: Scenario
) -> list[Scenario]:
    if file is not None and not rates:
        return by_size([read_experiment(file, name)[1]] if name else read_experiments(file), world)
    if file is None and rates:
        if name is not None:
            raise invalid("--experiment", "picks from a FILE, so it cannot go with --rates.")
        segments = [list(parse_rates(each).values()) for each in rates]
        if len(set(map(len, segments))) > 1:
            raise invalid("--rates", "must give each segment as many variants.")
        return [replace(world, rates=np.array([segments] if len(segments) > 1 else segments))]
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
