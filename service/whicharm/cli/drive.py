"""`whicharm drive`."""

from functools import partial
from pathlib import Path
from typing import get_args

import click
import msgspec
import numpy as np

from whicharm.cli.connection import connected, url_option
from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import print_json, print_line, print_rows, progress
from whicharm.cli.policy_option import parse_policy
from whicharm.cli.results_options import results_options
from whicharm.offline import drive
from whicharm.offline.files.rates import Rates, parse_rates, read_experiment
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.policies import Goal
from whicharm.problems import invalid
from whicharm.runtime.settings import Settings


@click.command("drive", context_settings={"show_default": True})
@click.argument("file", nargs=-1, type=click.Path(path_type=Path))
@click.option("--experiment", help="Which experiment of FILE to play, if it holds several.")
@click.option(
    "--rates", help="True rates in place of FILE, such as 0.04,0.06, for variants v1, v2 and so on."
)
@url_option
@click.option("--decisions", type=click.IntRange(1), default=10_000, help="How many visitors.")
@click.option("--per-second", type=click.IntRange(1), help="Visitors a second.  [default: no limit]")
@click.option(
    "--policy",
    default="tuned_thompson",
    help="""A policy's name, or JSON such as {"name": "ucb", "delta": 0.01}."""
    " Plain ucb takes --decisions as its horizon.",
)
@click.option("--goal", type=click.Choice(get_args(Goal)), default="earn", help="The experiment's goal.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    help="Fixes the visitors' luck but not the service's draws, so runs still differ.",
)
@click.option("--window", type=click.IntRange(1), default=5, help="The experiment's window, in seconds.")
@results_options
@json_option
@settings_option
def command(
    settings: Settings,
    file: ResultsFile | None,
    experiment: str | None,
    rates: str | None,
    url: str | None,
    decisions: int,
    per_second: int | None,
    policy: str,
    goal: Goal,
    seed: int | None,
    window: int,
    as_json: bool,
) -> None:
    """Play simulated visitors against a running service, in a new experiment.

    Prints the true regret and an even split's and, once the last window has closed, the recommendation.
    Pausing or concluding the experiment, or adding a variant, ends the run with an error.

    FILE is a CSV or Excel file with a row per variant (variant, trials, successes), a row per user or a
    column per variant. A headline column becomes the payload. Totals by date are played period by period.

    \b
    Example:
      whicharm drive --rates 0.04,0.06 --decisions 20000
    """
    source, true_rates, headlines = _true_rates(file, experiment, rates)
    fields = {
        "variants": [{"name": name, "payload": headlines.get(name)} for name in true_rates.names],
        "policy": msgspec.to_builtins(parse_policy(policy, decisions)),
        "goal": goal,
        "window_seconds": window,
    }
    with connected(settings, url) as client, progress() as bar:
        name = drive.create_experiment(client, source, fields)
        advance = partial(bar.advance, bar.add_task("Playing visitors", total=decisions))
        batches = drive.arrivals(decisions, per_second)
        run = drive.play(client, name, true_rates, batches, decisions, np.random.default_rng(seed), advance)
        bar.add_task("Waiting out the window", total=None)
        verdict = drive.await_verdict(client, run, window)
    if as_json:
        print_json(msgspec.to_builtins(run) | {"verdict": verdict})
    else:
        _print(run, verdict["message"])


def _true_rates(
    file: ResultsFile | None, experiment: str | None, rates: str | None
) -> tuple[str, Rates, dict[str, str]]:
    if file is not None and rates is None:
        return read_experiment(file, experiment)
    if file is None and rates is not None:
        return experiment or "", Rates.steady(parse_rates(rates)), {}
    raise invalid("FILE", "or `--rates` is needed, and not both. Try --rates 0.04,0.06.")


def _print(run: drive.DriveResult, verdict: str) -> None:
    click.echo(f"{run.experiment}: {run.decisions:,} simulated visitors")
    print_rows(
        {
            "variant": variant.name,
            "true rate": f"{variant.true_rate:.2%}",
            "trials": f"{variant.trials:,}",
            "share": f"{variant.trials / run.decisions:.1%}",
            "successes": f"{variant.successes:,}",
            "regret": f"{variant.regret:,.1f}",
        }
        for variant in run.variants
    )
    even_split = run.even_split_regret
    share = f" ({run.regret / even_split:.0%} of it)" if even_split else ""
    click.echo(f"True regret: {run.regret:,.1f}, against an even split's {even_split:,.1f}{share}.")
    print_line(verdict)
    click.echo(f"Next: whicharm report {run.experiment}")
