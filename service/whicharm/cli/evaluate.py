"""`whicharm evaluate`."""

from functools import partial
from pathlib import Path
from typing import get_args

import click
import numpy as np
from msgspec import Struct

from whicharm.cli.features import features_option, print_value
from whicharm.cli.options import (
    encoding_option,
    float_option,
    json_option,
    range_option,
    settings_option,
    sheet_option,
)
from whicharm.cli.output import figure, print_json, print_table, progress
from whicharm.cli.policy_option import ALWAYS, ComparesPolicies, parse_policy
from whicharm.learners.registry import LEARNERS
from whicharm.model.definition import MAX_CONTEXT_VARIANTS
from whicharm.model.metric import Direction
from whicharm.offline.evaluation import targets
from whicharm.offline.evaluation.estimates import PolicyValue, evaluate, whole_trials
from whicharm.offline.evaluation.features import FeaturesValue, evaluate_features
from whicharm.offline.evaluation.log import Log
from whicharm.offline.files import cells, logs, names
from whicharm.offline.files.table import TextFile
from whicharm.problems import invalid
from whicharm.reports.retention import pruned_note
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_reports


class Evaluation(Struct, omit_defaults=True):
    """What the command prints."""

    rows: int
    unmatured_rows: int
    missing_rewards: int
    missing_reward: float
    reward_range: tuple[float, float]
    logged_value: float
    policies: list[PolicyValue]
    features: FeaturesValue | None = None


def _parse_probability(_ctx: click.Context, _option: object, text: str | None) -> logs.Probability | None:
    if text is None:
        return None
    try:
        return "even" if text == "even" else cells.probability(text, ",")
    except ValueError:
        raise invalid(
            "--probability", f"takes `even`, or a number above 0 and at most 1, not {text!r}."
        ) from None


@click.command("evaluate", cls=ComparesPolicies)
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", help="Which experiment of FILE; without FILE, whose history to use.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    help="uniform, always:VARIANT, or a learning policy's name or JSON. Give several to compare.",
)
@features_option("Columns of the log. Tells whether learning from them would have paid.")
@click.option(
    "--variant-column",
    help="The column of the variant.  [default: variant, item_id, action, arm, group and the like]",
)
@click.option(
    "--reward-column",
    help="The column of the reward. In an export, value:NAME is a further metric."
    "  [default: an export's value; reward, click, converted and the like]",
)
@click.option(
    "--probability-column",
    help="The column of the chance with which the variant was drawn, above 0 and at most 1."
    "  [default: probability, propensity_score, propensity]",
)
@click.option(
    "--probability",
    metavar="P|even",
    callback=_parse_probability,
    help="Every trial's probability, for a log without that column. `even` is 1 over the number of variants.",
)
@range_option
@float_option(
    "--missing-reward", type=float, help="What an empty reward is worth.  [default: an export's own]"
)
@click.option(
    "--direction", type=click.Choice(get_args(Direction)), help="Which rewards are better.  [default: higher]"
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Fixes the replays of learning policies.",
)
@encoding_option
@sheet_option
@json_option
@settings_option
def command(
    settings: Settings,
    file: Path | None,
    experiment: str | None,
    policies: tuple[str, ...],
    features: list[str],
    probability: logs.Probability | None,
    reward_range: tuple[float, float] | None,
    missing_reward: float | None,
    direction: Direction | None,
    seed: int,
    encoding: str | None,
    sheet: str | None,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Estimate what other policies would have earned on logged trials.

    FILE is CSV, Excel or JSON Lines: a row per trial in order of time, with its variant, reward and
    probability. A reward outside --reward-range is refused. By default the range is 0,1 if the rewards fit,
    and otherwise their own. Without FILE, the experiment brings its own range, direction and missing reward.

    --json gives `rows`, `logged_value` and `policies`, each with its `estimate` and `interval`, or a `reason`
    why it has none. --features adds `features`, with `difference`, `interval`, `paid` and `findings`.

    \b
    Example:
      whicharm evaluate --experiment checkout --policy uniform --policy always:new
      whicharm evaluate clicks.csv --features device,basket
    """
    if not policies and not features:
        raise invalid("--policy", "or `--features` is needed. Try --policy uniform.")
    for text in policies:  # Catch a mistyped policy before reading a long log.
        if not text.startswith(ALWAYS):
            parse_policy(text, 2, also=f"{ALWAYS}VARIANT, ")
    low, high = reward_range or (-np.inf, np.inf)
    if missing_reward is not None and not low <= missing_reward <= high:
        raise invalid("--missing-reward", "must be within --reward-range.")
    named = {key.removesuffix("_column"): header for key, header in columns.items() if header}
    if probability and "probability" in named:
        raise invalid("--probability", "is for a log without that column. Leave out --probability-column.")
    if file is not None:
        chunks = logs.file_chunks(TextFile(file, encoding, sheet), named, probability is None, features)
        chunks = logs.of_experiment(file, chunks, experiment)
    elif experiment is not None:
        if reward_range or direction or missing_reward is not None or named or probability:
            complaint = "brings its own columns, range, direction and missing reward. Leave those out."
            raise invalid("--experiment", complaint)
        reports = open_reports(settings)
        definition = reports.experiment(experiment).definition
        if LEARNERS[definition.learner].earns_nothing_because:
            raise invalid("--experiment", "is a duel, whose answers are no rewards. Try `whicharm report`.")
        if definition.aggregate == "mean":
            raise invalid(
                "--experiment", "has a mean for each event, but a policy is valued by what each trial earns."
            )
        reward_range, missing_reward = definition.reward_range, definition.missing_reward
        direction = definition.direction
        # Contexts come with the user ids, as both are for admins.
        pages = reports.export(experiment, "jsonl", user_ids=bool(features))
        if since := reports.trials_since(experiment):
            click.echo(pruned_note(since), err=True)
        chunks = logs.export_chunks(experiment, pages, features)
    else:
        raise invalid("FILE", "or `--experiment` is needed.")
    builder = logs.LogBuilder(reward_range, missing_reward, probability, features)
    with progress() as bar:
        task = bar.add_task("Reading", total=None)
        for chunk in chunks:
            builder.add(chunk)
            if chunk.rows:
                bar.update(task, description=f"Reading row {chunk.rows[-1]:,}")
        log = builder.finish(file or str(experiment))
        bar.remove_task(task)
        named_targets = [(text, _target(text, log, seed, direction or "higher")) for text in policies]
        estimates = [evaluate(log, *target) for target in bar.track(named_targets, description="Evaluating")]
        value = None
        if features:
            if len(log.names) > MAX_CONTEXT_VARIANTS:
                complaint = (
                    f"takes up to {MAX_CONTEXT_VARIANTS} variants, and the log has {len(log.names):,}."
                )
                raise invalid("--features", complaint)
            contexts = builder.features.finish(file or str(experiment))
            advance = partial(bar.advance, bar.add_task("Learning from the features", total=len(log)))
            value = evaluate_features(log, features, contexts, direction or "higher", advance)
    result = Evaluation(
        len(log),
        builder.unmatured_rows,
        builder.rewards.missing,
        builder.rewards.missing_reward,
        log.reward_range,
        float(log.rewards.mean()),
        estimates,
        value,
    )
    (print_json if as_json else _print)(result)


def _target(text: str, log: Log, seed: int, direction: Direction) -> targets.Target:
    if text.startswith(ALWAYS):
        name = text.removeprefix(ALWAYS)
        if (variant := names.find_name(name, log.names)) is None:
            nearest = names.nearest_name(name, log.names)
            raise invalid("--policy", f"names {name!r}, which is not in the log. The nearest is {nearest!r}.")
        return targets.Always(log.names.index(variant))
    policy = parse_policy(text, len(log))
    if not policy.kind.learns:
        return targets.Uniform()
    return targets.Replay(policy, len(log.names), np.random.default_rng(seed), direction)


def _print(result: Evaluation) -> None:
    style = ",.2f" if abs(result.logged_value) >= 100 else ".4g"
    click.echo(f"{result.rows:,} trials earned {result.logged_value:{style}} a decision.")
    if result.unmatured_rows:
        click.echo(f"Left out: {result.unmatured_rows:,} trials that have not matured.")
    if missing := result.missing_rewards:
        click.echo(f"{missing:,} trials have no reward, and count as {result.missing_reward:g}.")
    value = result.features
    estimates = result.policies + ([value.with_features, value.without_features] if value else [])
    print_table(
        ["policy", "estimate", "95% interval", "IPS", "doubly robust", "effective size"],
        (
            [
                target.policy,
                figure(target.estimate, style),
                " to ".join(figure(end, style) for end in target.interval or [None]),
                figure(target.ips, style),
                figure(target.doubly_robust, style),
                f"{whole_trials(target.effective_sample_size):,}",
            ]
            for target in estimates
        ),
    )
    for target in estimates:
        if target.reason:
            click.echo(f"No estimate for {target.policy!r}. {target.reason}")
        elif target.rows < result.rows:
            click.echo(f"{target.policy!r} is judged on the {target.rows:,} trials where it was on offer.")
    if value:
        print_value(value, style)
