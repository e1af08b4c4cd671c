"""`whicharm drive`."""

from functools import partial
from pathlib import Path
from typing import get_args

import click
import msgspec
import numpy as np
from urllib3.util import Url

from whicharm.cli.options import json_option, parse_policy, settings_option
from whicharm.cli.tables import print_json, print_line, print_table, progress
from whicharm.offline import visitors
from whicharm.offline.rates import Rates, parse_rates, read_experiment
from whicharm.offline.remote import Remote, is_loopback, parse_url
from whicharm.policies import Goal
from whicharm.problems import Problem, invalid
from whicharm.runtime import folder, keyfile
from whicharm.runtime.settings import Settings

_DEFAULT_URL = "http://127.0.0.1:8000"


@click.command("drive")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", help="Which experiment of FILE to play, if it holds several.")
@click.option("--rates", help="True rates in place of FILE, such as 0.04,0.06.")
@click.option("--url", help=f"The service.  [default: the one on the data folder, or {_DEFAULT_URL}]")
@click.option(
    "--decisions", type=click.IntRange(1), default=10_000, show_default=True, help="How many visitors."
)
@click.option("--policy", default="tuned_thompson", show_default=True, help="A policy's name, or its JSON.")
@click.option("--goal", type=click.Choice(get_args(Goal)), default="earn", show_default=True)
@click.option("--seed", type=click.IntRange(0), help="Fixes the visitors' luck, not the service's draws.")
@click.option(
    "--window", type=click.IntRange(1), default=5, show_default=True, help="Seconds a reward may take."
)
@json_option
@settings_option
def command(
    settings: Settings,
    file: Path | None,
    experiment: str | None,
    rates: str | None,
    url: str | None,
    decisions: int,
    policy: str,
    goal: Goal,
    seed: int | None,
    window: int,
    as_json: bool,
) -> None:
    """Play simulated visitors against a running service, in a new experiment.

    FILE is a CSV with the columns variant, trials, successes and, optionally, experiment.

    \b
    Example:
      whicharm drive --rates 0.04,0.06 --decisions 20000
    """
    source, true_rates = _true_rates(file, experiment, rates)
    address = parse_url(_local_url(settings) if url is None else url)
    remote = Remote(address, _key(settings, address))
    fields = {
        "policy": msgspec.to_builtins(parse_policy(policy, decisions)),
        "goal": goal,
        "window_seconds": window,
    }
    name = visitors.create_experiment(remote, source, true_rates, **fields)
    with progress() as bar:
        advance = partial(bar.advance, bar.add_task("Playing visitors", total=decisions))
        run = visitors.play(remote, name, true_rates, decisions, np.random.default_rng(seed), advance)
        bar.add_task("Waiting out the window", total=None)
        verdict = visitors.await_verdict(remote, run, window)
    if as_json:
        print_json(msgspec.to_builtins(run) | {"verdict": verdict})
    else:
        _print(run, verdict["message"])


def _true_rates(file: Path | None, experiment: str | None, rates: str | None) -> tuple[str, Rates]:
    if file is not None and rates is None:
        return read_experiment(file, experiment)
    if file is None and rates is not None:
        return experiment or "", parse_rates(rates)
    raise invalid("FILE", "or `--rates` is needed, and not both. Try --rates 0.04,0.06.")


def _local_url(settings: Settings) -> str:
    """Where the `serve` on this data folder listens, so that its key does not go to another port."""
    lock = settings.data_dir / folder.LOCK_NAME
    return (lock.read_text().partition(" ")[2].strip() if lock.exists() else "") or _DEFAULT_URL


def _key(settings: Settings, address: Url) -> str:
    if settings.key:
        return settings.key
    if not is_loopback(address):
        detail = (
            f"Set WHICHARM_KEY to an admin key of {address.host}. Local keys go to loopback addresses only."
        )
        raise Problem(401, "key_needed", detail)
    # The keys that `serve` takes under these settings.
    admin_keys = (settings.keys or keyfile.read(settings.data_dir)).admin
    if not admin_keys:
        raise Problem(401, "key_needed", "Set WHICHARM_KEY to an admin key of the service.")
    return admin_keys[0]


def _print(run: visitors.Run, verdict: str) -> None:
    click.echo(f"{run.experiment}: {run.decisions:,} simulated visitors")
    print_table(
        ["variant", "true rate", "trials", "share", "successes", "regret"],
        (
            [
                one.name,
                f"{one.true_rate:.2%}",
                f"{one.trials:,}",
                f"{one.trials / run.decisions:.1%}",
                f"{one.successes:,}",
                f"{one.regret:,.1f}",
            ]
            for one in run.variants
        ),
    )
    share = f" ({run.regret / run.even_split_regret:.0%} of it)" if run.even_split_regret else ""
    click.echo(
        f"True regret: {run.regret:,.1f}, against an even split's {run.even_split_regret:,.1f}{share}."
    )
    print_line(f"Verdict: {verdict}")
    click.echo(f"Next: whicharm report {run.experiment}")
