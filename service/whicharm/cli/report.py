"""`whicharm report`."""

import click
import msgspec

from whicharm.cli.options import json_option, settings_option
from whicharm.cli.output import amount, figure, print_json, print_line, print_table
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
    """Show an experiment's counts, rates, regret and verdict.

    \b
    Example:
      whicharm report checkout
    """
    reports = open_reports(settings)
    report, regret = reports.report(name), reports.regret(name)
    if as_json:
        print_json(msgspec.to_builtins(report) | {"regret": regret})
    else:
        _print(report, regret, binary_range=reports.experiment(name).definition.reward_range == (0, 1))


def _print(report: Report, regret: Regret, binary_range: bool) -> None:
    label = ", simulated" if report.simulated else ""
    click.echo(
        f"{report.experiment} ({report.state}{label}) at {report.as_of:%Y-%m-%d %H:%M:%S} UTC\n"
        f"Trials: {report.trials:,}. Late rewards: {report.late_rewards:,}."
    )
    count_rows = []
    for variant in report.variants:
        counts = variant.trials, variant.successes, variant.failures, variant.pending
        count_rows.append([_name(variant), *map(amount, counts)])
    print_table(["variant", "trials", "successes", "failures", "pending"], count_rows)
    style = ".2%" if binary_range else ",.3f"
    print_table(
        ["variant", "observed", "rate", "95% interval", "P(best)", "allocation", "regret"],
        (
            [
                _name(variant),
                figure(variant.observed_rate, style),
                figure(variant.rate, style),
                " to ".join(figure(end, style) for end in variant.interval or [None]),
                figure(variant.probability_best, ".1%"),
                figure(variant.allocation, ".1%"),
                figure(lost.regret),
            ]
            for variant, lost in zip(report.variants, regret.variants, strict=False)
        ),
    )
    if regret.at_most is None:
        print_line(f"Regret: unknown. {regret.reason}")
    else:
        click.echo(
            f"Regret: at most {figure(regret.at_most)}, estimated at {figure(regret.estimate)}. "
            f"An even split's: {figure(regret.even_split)}."
        )
    if report.segments:
        print_table(
            ["segment: variant", "trials", "rate", "P(best)", "allocation"],
            (
                [
                    f"{segment.name}: {_name(variant)}",
                    amount(variant.trials),
                    figure(variant.rate, style),
                    figure(variant.probability_best, ".1%"),
                    figure(variant.allocation, ".1%"),
                ]
                for segment in report.segments
                for variant in segment.variants
            ),
        )
    _print_analysis(report, style)


def _print_analysis(report: Report, style: str) -> None:
    if compared := [pair for pair in report.verdict.comparisons if pair.interval]:
        print_table(
            ["comparison", "difference", "interval", "beats"],
            (
                [
                    f"{pair.variant} against {pair.versus}",
                    figure(pair.difference, f"+{style}"),
                    " to ".join(figure(end, f"+{style}") for end in pair.interval or ()),
                    "yes" if pair.beats else "no",
                ]
                for pair in compared
            ),
        )
    gain = report.gain
    gain_text = gain.interval and f"{figure(gain.estimate)} ({' to '.join(map(figure, gain.interval))})."
    print_line(f"Gain over an even split: {gain_text or f'unknown. {gain.reason}'}")
    print_line(f"Delay: {report.delay.message}")
    print_line(f"Verdict: {report.verdict.message}")
    for check in report.health:
        if not check.ok:
            print_line(f"Warning: {check.message}")


def _name(variant: VariantReport) -> str:
    return variant.name if variant.enabled else f"{variant.name} (disabled)"
