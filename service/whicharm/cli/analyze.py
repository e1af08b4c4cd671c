"""`whicharm analyze`."""

import math
from dataclasses import replace
from pathlib import Path

import click
from msgspec import UNSET

from whicharm.cli.breakdowns import LIFT, print_breakdown
from whicharm.cli.features import features_option
from whicharm.cli.options import json_option
from whicharm.cli.output import between, figure, print_json, print_line, print_rows, progress
from whicharm.cli.results_options import results_options
from whicharm.offline.analysis import Analysis, ClassicComparison, analyze, p_text
from whicharm.offline.files import cells, names
from whicharm.offline.files.columns import FEATURE, key
from whicharm.offline.files.results.outcomes import BINARY, SHARES, PastTest
from whicharm.offline.files.results.reader import ResultsFile, read_outcomes
from whicharm.problems import bad_file, invalid


@click.command("analyze")
@click.argument("file", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--experiment", help="Which experiment of FILE, if it holds several.")
@click.option(
    "--control",
    help="The variant to compare with.  [default: one named like control, old or A; else the lowest of a"
    " series such as Ad 1; else the first]",
)
@click.option(
    "--weights",
    help="The planned split: old=90,new=10, or 90,10 in the order in which the variants are printed."
    "  [default: even, or an export's probabilities]",
)
@features_option("Columns of FILE to break the results down by, such as country.", "--by")
@features_option("Columns from before the test that foretell the outcome, to take out noise.", "--covariate")
@results_options
@json_option
def command(
    file: ResultsFile,
    experiment: str | None,
    control: str | None,
    weights: str | None,
    by: list[str],
    covariate: list[str],
    as_json: bool,
) -> None:
    """Report on a finished A/B test: rates, lift, interval, p-value and a check of the split.

    FILE is a CSV or Excel file with a row per user (user_id, group, converted), a row per variant (variant,
    trials, successes) or a column per variant. Outcomes may be 0 or 1, words, or amounts such as revenue.
    Several files are read together. Each that has no variant column is one variant, named after the file.

    --json gives `variants`, `comparisons` and `health`, and the `shape` and `columns` that were read. --by
    adds `breakdowns`. --covariate adds `variance_removed` and, if that is above 0, each `adjusted_rate`.

    \b
    Example:
      whicharm analyze results.csv --reward-column revenue --weights 90,10
      whicharm analyze control.csv test.csv --success purchase
      whicharm analyze users.csv --by country,device --covariate spend_before
    """
    spellings = {key(name): name for name in [*covariate, *by]}
    covariates = [spellings[key(name)] for name in covariate]
    file = replace(file, attributes=list(spellings.values()))
    with progress() as bar:
        bar.add_task("Reading", total=None)
        _, outcomes = read_outcomes(file, experiment)
    _check_comparable(file.name, outcomes)
    variants = list(outcomes.variants)
    control = names.likely_control(variants) if control is None else _variant("--control", control, variants)
    result = analyze(
        outcomes, control, None if weights is None else _weights(weights, variants), by, covariates
    )
    if as_json:
        print_json(result)
    else:
        _print_reading(outcomes, file.success)
        _print(result, outcomes.scale == BINARY)


def _check_comparable(path: str, outcomes: PastTest) -> None:
    if len(outcomes.variants) < 2:
        raise bad_file(path, "it holds fewer than two variants, so there is nothing to compare.")
    if empty := [name for name, sample in outcomes.variants.items() if not sample.trials]:
        cause = ", once the users in more than one variant are left out" if outcomes.crossed_users else ""
        raise bad_file(path, f"variant {empty[0]!r} has no trials{cause}.")
    if silent := [name for name, mean in outcomes.event_means.items() if not mean.events]:
        raise bad_file(path, f"variant {silent[0]!r} has no event, so it has no mean.")
    if outcomes.scale == SHARES and "successes" in outcomes.columns:
        raise bad_file(
            path,
            f"column `{outcomes.columns['successes']}` holds fractions, and successes are whole. Write "
            "percentages with %, or name a column of rates `rate`. For amounts, give a row per user, or "
            "--mean-column and --sd-column.",
        )
    if outcomes.shape == "row_per_user" and all(each.trials == 1 for each in outcomes.variants.values()):
        remedy = "If the rows are totals, name their columns with --trials-column and --successes-column."
        raise bad_file(path, f"each variant has one row, and no column of trials. {remedy}")


def _variant(option: str, typed: str, variants: list[str]) -> str:
    if (name := names.find_name(typed, variants)) is None:
        nearest = names.nearest_name(typed, variants)
        raise invalid(option, f"names {typed!r}, which is not in the file. The nearest is {nearest!r}.")
    return name


def _weights(text: str, variants: list[str]) -> list[float]:
    """Parses `90,10` or `old=90,new=10`, and returns the weights in the variants' order."""
    parts = [part.rpartition("=") for part in text.split(",")]
    try:
        weights = [cells.percentage(weight.strip().removesuffix("%")) for _, _, weight in parts]
    except ValueError:
        weights = [math.nan]
    owners = variants
    if any(sign for _, sign, _ in parts):
        owners = [_variant("--weights", name.strip(), variants) for name, _, _ in parts]
    is_each_once = len(weights) == len(variants) and sorted(owners) == sorted(variants)
    if not (is_each_once and all(1e-9 <= weight <= 1e15 for weight in weights)):
        listed = ", ".join(map(repr, variants[:10]))
        raise invalid("--weights", f"takes a number above 0 for each variant ({listed}), not {text!r}.")
    by_name = dict(zip(owners, weights, strict=True))
    return [by_name[name] for name in variants]


def _print_reading(outcomes: PastTest, success: str | None) -> None:
    parts = ["variants from the files' names"] * outcomes.variants_are_files
    roles = {name: header for name, header in outcomes.columns.items() if not name.startswith(FEATURE)}
    parts += [f"{name} from `{header}`" for name, header in roles.items()]
    print_line(f"Read as a {outcomes.shape.replace('_', ' ')}{': ' if parts else ''}{', '.join(parts)}.")
    if success is not None:
        failures = f" Failures: {names.listed(outcomes.failures)}." if outcomes.failures else ""
        print_line(f"Success: {names.plainly(success)!r}.{failures}")
    if outcomes.event_means:
        click.echo("The means are for each event. A trial with no event adds nothing to them.")
    if outcomes.summed_rows:
        click.echo(f"Added up by variant: {outcomes.summed_rows:,} rows.")
    if outcomes.unmatured_rows:
        click.echo(f"Left out: {outcomes.unmatured_rows:,} trials that have not matured.")


def _print(result: Analysis, is_binary: bool) -> None:
    scale = max(abs(variant.rate) for variant in result.variants)
    # Enough decimals for three figures of a small rate.
    decimals = max(2, 2 - math.floor(math.log10(scale * (100 if is_binary else 1)))) if scale else 2
    style = f",.{decimals}{'%' if is_binary else 'f'}"
    print_rows(
        {
            "variant": each.name,
            "trials": f"{each.trials:,}",
            **({"events": f"{each.events:,}"} if each.events else {}),
            "successes" if is_binary else "total": f"{each.total:,.{0 if is_binary else 2}f}",
            "rate" if is_binary else "mean": f"{each.rate:{style}}",
            **({} if each.adjusted_rate is UNSET else {"with covariates": f"{each.adjusted_rate:{style}}"}),
        }
        for each in result.variants
    )
    if result.variance_removed is not UNSET:
        share = f"{result.variance_removed:.0%}" if result.variance_removed else "none"
        click.echo(f"The covariates take out {share} of the variance.")
    test = "Welch" if result.test == "welch" else "two-proportion"
    print_line(f"Against {result.control!r}, by the {test} test:")
    print_rows(
        {
            "variant": each.variant,
            "difference": figure(each.difference, f"+{style}").replace("%", " pp"),
            "95% interval": between(each.interval, f"+{style}").replace("%", " pp"),
            "lift": figure(each.lift, LIFT),
            "p-value": _p_value(each.p_value),
            **({"adjusted": _p_value(each.adjusted_p_value)} if len(result.comparisons) > 1 else {}),
        }
        for each in result.comparisons
    )
    for check in result.health:
        if not check.ok:
            print_line(f"Warning: {check.message}")
        elif check.check == "allocation_match":
            print_line(check.message)
    if not any(check.is_serious for check in result.health):
        _print_findings([each for each in result.comparisons if each.significant], result.control)
        for breakdown in result.breakdowns or ():
            print_breakdown(breakdown, style)


def _p_value(value: float | None) -> str:
    return "-" if value is None else p_text(value, 3).removeprefix("= ")


def _print_findings(significant: list[ClassicComparison], control: str) -> None:
    for each in significant:
        side = "higher" if each.difference > 0 else "lower"
        lift = f" (lift {between(each.lift_interval, LIFT)})" if each.lift_interval else ""
        print_line(f"{each.variant!r} is {side} than {control!r}, significant at 5%{lift}.")
    if not significant:
        click.echo("No difference is significant at 5%. The intervals show how large one could still be.")
    click.echo(
        "These figures hold if the test's size was fixed before it ran, and not if it was stopped on them."
    )
