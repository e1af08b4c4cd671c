"""`whicharm report`."""

import click
import msgspec

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import amount, between, figure, print_json, print_line, print_rows
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.reports.comparisons import Comparison
from whicharm.reports.gain import Gain
from whicharm.reports.metrics import MetricReport
from whicharm.reports.regret import Regret
from whicharm.reports.report import Report
from whicharm.reports.variants import VariantReport
from whicharm.runtime.settings import Settings
from whicharm.runtime.wiring import open_reports


@click.command("report")
@click.argument("name")
@json_option
@settings_option
def command(settings: Settings, name: str, as_json: bool) -> None:
    """Show an experiment's recommendation, rates, metrics, regret and verdict.

    \b
    Example:
      whicharm report checkout
    """
    experiment, report, regret, *_ = open_reports(settings).detail(name)
    if as_json:
        print_json(msgspec.to_builtins(report) | {"regret": regret})
    else:
        _print(experiment, report, regret)


def _print(experiment: Experiment, report: Report, regret: Regret) -> None:
    label = ", simulated" if report.simulated else ""
    click.echo(
        f"{report.experiment} ({report.state}{label}) at {report.as_of:%Y-%m-%d %H:%M:%S} UTC\n"
        f"Trials: {report.trials:,}. Late rewards: {report.late_rewards:,}."
    )
    if statuses := [f"{count:,} {status}" for status, count in report.reward_statuses.items() if count]:
        click.echo(f"Rewards: {', '.join(statuses)}.")
    print_rows(
        {
            "variant": _name(variant),
            "trials": amount(variant.trials),
            "successes": amount(variant.successes),
            "failures": amount(variant.failures),
            "pending": amount(variant.pending),
        }
        for variant in report.variants
    )
    style = _style(experiment.metric)
    print_rows(
        {
            "variant": _name(variant),
            "observed": figure(variant.observed_rate, style),
            "rate": figure(variant.rate, style),
            "95% interval": between(variant.interval, style),
            "P(best)": figure(variant.probability_best, ".1%"),
            "allocation": figure(variant.allocation, ".1%"),
            "regret": figure(lost.regret),
        }
        for variant, lost in zip(report.variants, regret.variants, strict=False)
    )
    if regret.at_most is None:
        print_line(f"Regret: unknown. {regret.reason}")
    else:
        click.echo(
            f"Regret: at most {figure(regret.at_most)}, estimated at {figure(regret.estimate)}. "
            f"An even split's: {figure(regret.even_split)}."
        )
    print_rows(
        {
            "segment: variant": f"{segment.name}: {_name(variant)}",
            "trials": amount(variant.trials),
            "rate": figure(variant.rate, style),
            "P(best)": figure(variant.probability_best, ".1%"),
            "allocation": figure(variant.allocation, ".1%"),
        }
        for segment in report.segments
        for variant in segment.variants
    )
    print_rows(
        {
            "preference": f"{pair.variant} over {pair.rival}",
            "wins": amount(pair.wins),
            "losses": amount(pair.losses),
            "ties": amount(pair.ties),
            "rate": figure(pair.rate, style),
            "95% interval": between(pair.interval, style),
        }
        for pair in report.preferences
        if pair.is_ahead
    )
    for feature in report.features:
        print_line(f"Feature {feature.name}: {feature.message}")
    _print_comparisons(report.verdict.comparisons, style)
    for metric, results in zip(experiment.metrics[1:], report.metrics, strict=True):
        _print_metric(metric, results)
    _print_analysis(report)


def _print_comparisons(comparisons: list[Comparison], style: str) -> None:
    print_rows(
        {
            "comparison": f"{pair.variant} against {pair.versus}",
            "difference": figure(pair.difference, f"+{style}"),
            "interval": between(pair.interval, f"+{style}"),
            "lift": figure(pair.lift, "+.1%"),
            "beats": "yes" if pair.beats else "no",
        }
        for pair in comparisons
        if pair.interval
    )


def _print_metric(metric: Metric, results: MetricReport) -> None:
    style, tolerance = _style(metric), metric.tolerance
    findings = dict.fromkeys(results.cleared or [], "cleared") | dict.fromkeys(results.harmed or [], "harmed")
    role = "" if tolerance is None else f"; a guardrail, with a tolerance of {100 * tolerance:g}%"
    click.echo(f"Metric {metric.name} ({metric.direction} is better{role}):")
    print_rows(
        {
            "variant": variant.name,
            "trials": amount(variant.trials),
            "observed": figure(variant.observed_rate, style),
            "rate": figure(variant.rate, style),
            "95% interval": between(variant.interval, style),
            **({} if tolerance is None else {"guardrail": findings.get(variant.name, "-")}),
        }
        for variant in results.variants
    )
    _print_comparisons(results.comparisons, style)


def _print_analysis(report: Report) -> None:
    print_line(f"Gain over an even split: {_gain(report.gain)}")
    if report.personalisation:
        print_line(f"Gain over the best single variant: {_gain(report.personalisation)}")
    print_line(f"Delay: {report.delay.message}")
    print_line(f"Verdict: {report.verdict.message}")
    for check in report.health:
        if not check.ok:
            print_line(f"Warning: {check.message}")
    print_line(f"Recommendation ({report.recommendation.action}): {report.recommendation.message}")


def _gain(gain: Gain) -> str:
    if gain.interval is None:
        return f"unknown. {gain.reason}"
    return f"{figure(gain.estimate)} ({between(gain.interval)})."


def _style(metric: Metric) -> str:
    return ".2%" if (metric.low, metric.high) == (0, 1) else ",.3f"


def _name(variant: VariantReport) -> str:
    name = f"{variant.name}: {variant.label}" if variant.label else variant.name
    return name if variant.enabled else f"{name} (disabled)"
