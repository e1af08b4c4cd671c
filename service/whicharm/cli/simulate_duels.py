"""`whicharm simulate` with `--preferences`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
import numpy as np

from whicharm.cli.options import float_option, is_given, refuse_others
from whicharm.cli.output import figure, print_json, print_table
from whicharm.model.definition import MAX_DUEL_VARIANTS
from whicharm.offline.files.rates import parse_rates
from whicharm.offline.simulation.duels import simulate_duels
from whicharm.policies import Floats, Policy
from whicharm.problems import invalid

_POLICIES = ("tuned_thompson", "uniform")
_ALLOWED = {"preferences", "first_bias", "decisions", "runs", "seed", "goal", "as_json"}
# All runs are played at once, each with a number for every pair.
_MAX_PAIRS = 2_000_000


def duel_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that play duels, and does so in place of the command if they are given."""

    @click.option(
        "--preferences",
        multiple=True,
        help="Plays duels. One for each variant: its chances against all in turn, as 0.5,0.6,0.7.",
    )
    @float_option(
        "--first-bias",
        type=click.FloatRange(-0.5, 0.5),
        default=0.0,
        help="What being shown first adds to a chance in a duel.",
    )
    @wraps(command)
    def with_duels(preferences: tuple[str, ...], first_bias: float, **rest: Any) -> None:
        if preferences:
            refuse_others("--preferences", _ALLOWED)
            _simulate(_matrix(preferences), first_bias, rest)
        elif is_given("first_bias"):
            raise invalid("--first-bias", "needs --preferences.")
        else:
            command(**rest)

    return with_duels


def _matrix(texts: tuple[str, ...]) -> Floats:
    rows = [list(parse_rates(text, "--preferences").values()) for text in texts]
    if {len(row) for row in rows} != {len(rows)} or len(rows) > MAX_DUEL_VARIANTS:
        complaint = (
            f"must be given once for each of up to {MAX_DUEL_VARIANTS} variants, with as many chances."
        )
        raise invalid("--preferences", complaint)
    matrix = np.array(rows)
    if not np.allclose(matrix + matrix.T, 1):
        raise invalid(
            "--preferences", "must give two variants chances that add up to 1, and 0.5 against itself."
        )
    return matrix


def _simulate(preferences: Floats, first_bias: float, options: dict[str, Any]) -> None:
    runs, decisions, results = options["runs"], options["decisions"], {}
    if runs > (most := _MAX_PAIRS // preferences.size):
        raise invalid("--runs", f"can be at most {most:,} with so many variants.")
    for name in _POLICIES:
        rng = np.random.default_rng(options["seed"])
        played = simulate_duels(preferences, decisions, runs, rng, Policy(name), options["goal"], first_bias)
        regret, right = float(played.regret.mean()), np.isfinite(played.verdict_at) & ~played.wrong
        results[name] = None if np.isnan(regret) else regret, float(right.mean()), float(played.wrong.mean())
    if options["as_json"]:
        fields = "policy", "regret", "correct", "wrong"
        print_json(
            {"policies": [dict(zip(fields, (name, *row), strict=True)) for name, row in results.items()]}
        )
        return
    click.echo(
        f"{runs:,} runs of {decisions:,} duels. Regret is undefined where every variant loses to another."
    )
    print_table(
        ["policy", "mean regret", "right winner", "wrong winner"],
        (
            [name, figure(lost), figure(right, ".1%"), figure(wrong, ".1%")]
            for name, (lost, right, wrong) in results.items()
        ),
    )
