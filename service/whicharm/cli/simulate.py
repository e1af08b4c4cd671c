"""`whicharm simulate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from whicharm.cli.features import features_option, print_findings
from whicharm.cli.options import float_option, is_given, json_option, refuse_others
from whicharm.cli.output import figure, print_json, print_rows, print_table, progress
from whicharm.cli.policy_option import ComparesPolicies, parse_policy
from whicharm.cli.results_options import results_options
from whicharm.learners.config import LearnerConfig
from whicharm.model.clock import in_words
from whicharm.model.definition import DAY_SECONDS, MAX_DUEL_VARIANTS
from whicharm.offline.files.features import read_classified
from whicharm.offline.files.rates import parse_rates, read_experiment, read_experiments
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.simulation import audiences, plots, study
from whicharm.offline.simulation.duels import DuelWorld
from whicharm.offline.simulation.scenario import Drift, Scenario
from whicharm.offline.simulation.simulator import Advance, Runs, Simulation, simulate
from whicharm.policies import Goal
from whicharm.problems import invalid

# The parameters allowed with --preferences, --context and --class-column.
_COMMON = {"decisions", "runs", "seed", "as_json"}
_WITH_AUDIENCE = _COMMON | {"names", "min_share", "delay", "half_life", "orders", "eligible"}
_WITH_PREFERENCES = _COMMON | {"preferences", "first_bias", "goal"}
_WITH_CONTEXT = _WITH_AUDIENCE | {"context", "drift"}
# No --drift: with --class-column, each chance of success is 0 or 1.
_WITH_CLASSES = _WITH_AUDIENCE | {"class_column", "file", "features", "encoding", "sheet"}

_REGRET_HEADERS = ["policy", "mean regret", "std error", "95th", "99th"]
_DEFAULT_POLICY = "tuned_thompson"
_MAX_DECISIONS = 10**8
_DEFAULT_DAYS = 28
# Few, since runs with features are simulated one at a time, and each keeps all its trials in memory.
_AUDIENCE_RUNS = 10
_MAX_LOGGED = 10_000_000
# All runs of a duel are played at once, each with a number for every pair.
_MAX_PAIRS = 2_000_000


@dataclass(frozen=True)
class _Options:
    """The options shared by the kinds of simulation: rates, contexts and duels. `names` are the policies."""

    names: tuple[str, ...]
    decisions: int
    runs: int
    seed: int
    goal: Goal
    min_share: float
    drift: Drift
    delay: float
    half_life: float | None
    orders: str | None
    eligible: float
    per_day: int | None
    as_json: bool

    def config(self, policy: str) -> LearnerConfig:
        return LearnerConfig(parse_policy(policy, self.decisions), self.goal, self.min_share)

    def scenario(self) -> Scenario:
        """Returns the scenario that the options describe, with no rates yet."""
        if self.half_life and self.goal == "decide":
            complaint = "waits for a lasting winner, and `--half-life` says that there is none."
            raise invalid("--goal decide", complaint)
        orders = None if self.orders is None else np.array(_numbers(self.orders, "--orders"))
        return Scenario(
            np.empty(0),
            self.decisions,
            self.drift,
            orders,
            self.delay,
            self.eligible,
            half_life=self.half_life,
            per_day=self.per_day,
        )

    def check_variants(self, counts: set[int], described: str) -> None:
        """Raises unless --min-share and --orders suit every number of variants in `counts`.

        `described` names the variants in the error, as in "each of the 3 variants".
        """
        if self.min_share * max(counts) > 1:
            raise invalid("--min-share", "times the number of variants must be at most 1.")
        if self.orders is not None and counts != {len(_numbers(self.orders, "--orders"))}:
            raise invalid("--orders", f"needs one figure for {described}.")


@click.command("simulate", cls=ComparesPolicies, context_settings={"show_default": True})
@click.argument("file", nargs=-1, type=click.Path(path_type=Path))
@click.option("--experiment", help="Which experiment of FILE.  [default: all]")
@click.option(
    "--rates",
    multiple=True,
    help="True rates in place of FILE, as 0.04,0.06. Repeat it for segments of equal size.",
)
@click.option(
    "--policy",
    "names",
    multiple=True,
    default=[_DEFAULT_POLICY, "thompson"],
    help="A policy's name or JSON. Give several to compare.",
)
@click.option(
    "--decisions", type=click.IntRange(1, _MAX_DECISIONS), default=20_000, help="Decisions in each run."
)
@click.option(
    "--per-day",
    type=click.IntRange(1, _MAX_DECISIONS),
    help="Decisions a day. Gives runs the default 7-day window, and 28 days unless --decisions is given."
    " Adds the median days to a verdict, if most runs have one.",
)
@click.option("--runs", type=click.IntRange(1, 100_000), default=200, help="Runs of each experiment.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Repeats the output on the same machine.")
@click.option("--goal", type=click.Choice(get_args(Goal)), default="earn", help="The experiment's goal.")
@float_option(
    "--min-share",
    type=click.FloatRange(0, 0.5),
    default=0.0,
    help="The least share of traffic for each variant.",
)
@click.option(
    "--drift",
    type=click.Choice(get_args(Drift)),
    default="none",
    help="Multiplies all rates: rising from 0.6 to 1.6, falling the reverse, sine by 0.5 to 1.5 over five"
    " cycles, step by 2 from 15% of the run on, burst by 4 from 10% to 15% of it. swap reverses the"
    " variants' rates halfway.",
)
@float_option(
    "--delay",
    type=click.FloatRange(0, 10),
    default=0.0,
    help="A reward's mean delay, as a share of the run. Delays are exponential. Without --per-day, the"
    " window is twice the mean.",
)
@float_option(
    "--half-life", type=click.FloatRange(1e-6, 100), help="How fast evidence fades, as a share of the run."
)
@click.option("--orders", help="Each variant's mean order as a share of the reward range, as 0.12,0.14.")
@float_option(
    "--eligible",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Each variant's chance of being on offer, drawn again at each new allocation. If none is, all are.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draws the regret curves to a .png, .svg or .pdf. Needs the extra: pip install '.[plot]'",
)
@results_options
@click.option(
    "--preferences",
    multiple=True,
    help="Plays duels. Give it once for each variant: its chances of being preferred to each in turn,"
    " itself included, as 0.5,0.6,0.7.",
)
@float_option(
    "--first-bias",
    type=click.FloatRange(-0.5, 0.5),
    default=0.0,
    help="What being shown first adds to a chance in a duel.",
)
@click.option(
    "--context",
    type=click.Choice(get_args(audiences.Case)),
    help="Plays a made-up shop with four variants and eight features. useless: the features change nothing."
    " base: they move all rates together. category: each device has its own best variant. number: the"
    " basket's size decides. junk: category, with three misleading features. equal: each variant suits a"
    " quarter of the day.",
)
@click.option(
    "--class-column",
    metavar="HEADER",
    help="Plays FILE's rows as visitors, shuffled and repeated as needed. Each of this column's 2 to 50"
    " classes is a variant, which earns 1 on its own rows.",
)
@features_option("With --class-column, the columns to learn from.  [default: all others]")
@json_option
def command(
    file: ResultsFile | None,
    experiment: str | None,
    rates: tuple[str, ...],
    plot: Path | None,
    preferences: tuple[str, ...],
    first_bias: float,
    context: audiences.Case | None,
    class_column: str | None,
    features: list[str],
    **shared: Any,
) -> None:
    """Compare policies on known rates, with no server.

    FILE is a CSV or Excel file with a row per variant (variant, trials, successes), a row per user or a
    column per variant. Totals by date are played period by period.

    Prints each policy's regret, with a proved bound where there is one, how often and how soon it named a
    winner, and how often its gain's interval held the true gain.

    --context and --class-column compare learning from features with each --policy without them. The defaults
    are then 10 runs and tuned_thompson, and --decisions times the features (or the variants, if more) may be
    10 million at most. --preferences compares adaptive pairs with even ones. These three refuse the options
    that do not apply to them.

    \b
    Example:
      whicharm simulate --rates 0.04,0.06 --policy thompson --policy ucb1 --plot regret.png
      whicharm simulate --rates 0.03,0.036 --policy uniform --per-day 4000
      whicharm simulate --context category --decisions 50000
      whicharm simulate --preferences 0.5,0.6 --preferences 0.4,0.5
    """
    options = _Options(**shared)
    if options.per_day and not is_given("decisions"):
        options = replace(options, decisions=min(_DEFAULT_DAYS * options.per_day, _MAX_DECISIONS))
    if preferences:
        refuse_others("--preferences", _WITH_PREFERENCES)
        _play_duels(preferences, first_bias, options)
    elif is_given("first_bias"):
        raise invalid("--first-bias", "needs --preferences.")
    elif context is not None:
        refuse_others("--context", _WITH_CONTEXT)
        _play_audience(audiences.shop(context), options)
    elif class_column is not None:
        refuse_others("--class-column", _WITH_CLASSES)
        if file is None:
            raise invalid("--class-column", "names a column of FILE, and no FILE is given.")
        if file.more:
            raise invalid("--class-column", "takes one FILE.")
        _play_audience(audiences.of_classes(read_classified(file.text, class_column, features)), options)
    elif features:
        raise invalid("--features", "needs FILE and --class-column.")
    else:
        configs = [(name, options.config(name)) for name in options.names]
        _play_rates(_scenarios(file, experiment, rates, options.scenario()), configs, plot, options)


def _play_rates(
    scenarios: list[Scenario], configs: list[tuple[str, LearnerConfig]], plot: Path | None, options: _Options
) -> None:
    options.check_variants({scenario.rates.shape[-1] for scenario in scenarios}, "each variant")
    if plot and (plot.suffix.lower() not in plots.FORMATS or not plot.parent.is_dir()):
        suffixes = " or ".join(plots.FORMATS)
        raise invalid("--plot", f"takes a file in an existing folder, ending in {suffixes}.")
    if plot and not find_spec("matplotlib"):
        raise invalid("--plot", "needs Matplotlib. Install Whicharm with its extra: pip install '.[plot]'")
    runs = options.runs * sum(len(scenario.rates) for scenario in scenarios)
    played = []
    with _progress_bar(len(configs) * runs * options.decisions) as advance:
        for name, config in configs:
            rng = np.random.default_rng(options.seed)
            parts = [simulate(each, config, options.runs, rng, advance=advance) for each in scenarios]
            played.append((name, Runs.joined(parts), study.proved_bound(scenarios, config)))
    if plot:
        plots.plot_regret(plot, scenarios, played)
    summaries = [study.PolicySummary.of(*result, scenarios[0]) for result in played]
    if options.as_json:
        print_json({"policies": summaries})
        return
    click.echo(f"{runs:,} runs of {options.decisions:,} decisions. Regret is in successes lost.")
    print_table([*_REGRET_HEADERS, "bound"], ([*_regret_row(each), figure(each.bound)] for each in summaries))
    print_rows(
        {
            "policy": summary.policy,
            "right winner": figure(summary.verdicts.correct, ".1%"),
            "wrong winner": figure(summary.verdicts.wrong, ".1%"),
            "median decisions": figure(summary.verdicts.median_decisions, ","),
            **({"median days": figure(summary.verdicts.median_days)} if options.per_day else {}),
            "gain coverage": figure(summary.gain_coverage, ".1%"),
        }
        for summary in summaries
    )
    if options.per_day and any(summary.verdicts.median_days is None for summary in summaries):
        length = in_words(options.decisions / options.per_day * DAY_SECONDS)
        click.echo(f"No days are given where most runs had no verdict in their {length} of traffic.")
    click.echo(f"An even split's regret: {figure(summaries[0].even_split_regret)}.")


def _play_audience(audience: audiences.Audience, options: _Options) -> None:
    decisions, count = options.decisions, len(audience.variants)
    runs = options.runs if is_given("runs") else _AUDIENCE_RUNS
    blind = {
        name: options.config(name) for name in (options.names if is_given("names") else [_DEFAULT_POLICY])
    }
    options.check_variants({count}, f"each of the {count} variants")
    if decisions > (most := _MAX_LOGGED // max(count, len(audience.features))):
        raise invalid("--decisions", f"can be at most {most:,} with these contexts.")
    with _progress_bar((1 + len(blind)) * runs * decisions) as advance:
        summary = study.compare_with_features(
            audience, options.scenario(), options.config(_DEFAULT_POLICY), blind, runs, options.seed, advance
        )
    if options.as_json:
        print_json(summary)
        return
    click.echo(f"{runs:,} runs of {decisions:,} decisions. Regret is against the best for each visitor.")
    regrets = [study.PolicyRegret("with features", summary.regret), *summary.without_features]
    print_table(_REGRET_HEADERS, map(_regret_row, regrets))
    click.echo(f"An even split's regret: {figure(summary.even_split_regret)}.\n\nIn the first run:")
    print_findings(summary.findings)


def _play_duels(texts: tuple[str, ...], first_bias: float, options: _Options) -> None:
    runs, decisions = options.runs, options.decisions
    rows = [_numbers(text, "--preferences") for text in texts]
    if {len(row) for row in rows} != {len(rows)} or len(rows) > MAX_DUEL_VARIANTS:
        complaint = (
            f"must be given once for each of up to {MAX_DUEL_VARIANTS} variants, with as many chances."
        )
        raise invalid("--preferences", complaint)
    preferences = np.array(rows)
    if not np.allclose(preferences + preferences.T, 1):
        complaint = "must give two variants chances that add up to 1, and 0.5 against itself."
        raise invalid("--preferences", complaint)
    if runs > (most := _MAX_PAIRS // preferences.size):
        raise invalid("--runs", f"can be at most {most:,} with so many variants.")
    summaries = []
    for name in (_DEFAULT_POLICY, "uniform"):
        rng = np.random.default_rng(options.seed)
        world = DuelWorld(preferences, decisions, options.config(name), runs, rng, first_bias)
        summaries.append(study.DuelSummary.of(name, Simulation(world).run()))
    if options.as_json:
        print_json({"policies": summaries})
        return
    click.echo(
        f"{runs:,} runs of {decisions:,} duels. Regret is undefined where every variant loses to another."
    )
    print_table(
        ["policy", "mean regret", "right winner", "wrong winner"],
        (
            [each.policy, figure(each.regret), figure(each.correct, ".1%"), figure(each.wrong, ".1%")]
            for each in summaries
        ),
    )


def _scenarios(
    file: ResultsFile | None, name: str | None, rates: tuple[str, ...], template: Scenario
) -> list[Scenario]:
    if file is not None and not rates:
        return study.by_size([read_experiment(file, name)[1]] if name else read_experiments(file), template)
    if file is None and rates:
        if name is not None:
            raise invalid("--experiment", "picks from a FILE, so it cannot go with --rates.")
        segments = [_numbers(text, "--rates") for text in rates]
        if len(set(map(len, segments))) > 1:
            raise invalid("--rates", "must give each segment as many variants.")
        return [replace(template, rates=np.array([segments] if len(segments) > 1 else segments))]
    raise invalid("FILE", "or `--rates` is needed, and not both. Try --rates 0.04,0.06.")


def _numbers(text: str, option: str) -> list[float]:
    return list(parse_rates(text, option).values())


def _regret_row(summary: study.PolicyRegret) -> list[str]:
    regret = summary.regret
    return [summary.policy, *map(figure, (regret.mean, regret.se, regret.p95, regret.p99))]


@contextmanager
def _progress_bar(decisions: int) -> Iterator[Advance]:
    with progress() as bar:
        yield partial(bar.advance, bar.add_task("Simulating", total=decisions))
